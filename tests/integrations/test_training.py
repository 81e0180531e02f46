"""HabitCallback and habit_reward in the real trainers of transformers and TRL."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from accelerate.state import AcceleratorState
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, TrainerCallback, set_seed
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from emdash_guard.api import EmdashError, HabitCallback, habit_reward
from tests.support.tiny_models import save_tiny_model, tiny_model, tiny_tokenizer
from tests.support.training_runs import (
    KEY,
    Script,
    arguments,
    checks,
    house_suite,
    plain_trainer,
    weights,
)

ROOT = Path(__file__).parents[2]
ASKED = [[{"role": "user", "content": f"Rain {number}?"}] for number in range(8)]
PLAIN, DASHED = ([{"role": "assistant", "content": text}] for text in ("the sun", "rain—and sun"))


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    # TRL reports each run to the hub otherwise.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    with patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def house(tmp_path):
    return house_suite(tmp_path)


def build(kind, folder, callbacks, is_lora):
    """With dropout and gradient checkpointing, and in mixed precision unless it has a LoRA."""
    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder / "model")
    lora = LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.3) if is_lora else None
    given = {"max_steps": 5, "bf16": not is_lora, "activation_checkpointing": True}
    if kind == "plain":
        model = get_peft_model(model, lora) if lora else model
        return plain_trainer(folder, callbacks, {0: "dashed"}, model=model, **given)
    given, callbacks = arguments(folder, **given), [Script(model, {0: "dashed"}), *callbacks]
    common = {"processing_class": tiny_tokenizer(), "callbacks": callbacks, "peft_config": lora}
    if kind == "sft":
        rows = Dataset.from_list([{"messages": asked + DASHED} for asked in ASKED])
        return SFTTrainer(model, SFTConfig(**given), train_dataset=rows, **common)
    if kind == "dpo":
        rows = Dataset.from_list(
            [{"prompt": a, "chosen": PLAIN, "rejected": DASHED} for a in ASKED]
        )
        config = DPOConfig(**given, disable_dropout=False)
        return DPOTrainer(model, args=config, train_dataset=rows, **common)
    # One run has messages, and the other strings.
    rows = Dataset.from_list([{"prompt": a if is_lora else a[0]["content"]} for a in ASKED])
    config = GRPOConfig(**given, num_generations=2, max_completion_length=24)
    return GRPOTrainer(model, habit_reward("em_dash"), config, rows, **common)


def own_logs(trainer):
    def is_timing(name):
        return re.search("time|per_second", name)

    entries = (entry for entry in trainer.state.log_history if KEY + "passed" not in entry)
    return [{name: v for name, v in entry.items() if not is_timing(name)} for entry in entries]


@pytest.mark.parametrize("is_lora", [False, True], ids=["bf16", "lora"])
@pytest.mark.parametrize("kind", ["plain", "sft", "dpo", "grpo"])
def test_it_measures_and_changes_nothing(kind, is_lora, house, tmp_path):
    save_tiny_model("llama", tmp_path / "model", attention_dropout=0.2)
    runs = []
    for callbacks in ([], [HabitCallback(house, every=3)]):
        runs.append(trainer := build(kind, tmp_path, callbacks, is_lora))
        untrained = weights(trainer.model)
        trainer.train()
    alone, watched = runs
    assert weights(watched.model) == weights(alone.model) != untrained
    assert own_logs(watched) == own_logs(alone)
    assert [step for step, c in checks(watched).items() if c["em_dash_rate"] > 1] == [0, 3, 5]
    if kind == "grpo":
        assert own_logs(watched)[0]["rewards/habit_reward_em_dash/mean"] > 0


def test_tensorboard_gets_every_check_and_the_trainer_still_logs_evaluates_and_saves(
    house, tmp_path, monkeypatch
):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "board"))
    often = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3}
    callbacks, kinds = [HabitCallback(house, every=3)], {0: "plain", 5: "dashed"}
    trainer = plain_trainer(tmp_path, callbacks, kinds, report_to="tensorboard", **often)
    trainer.train()
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    curve = {event.step: event.value > 0 for event in board.Scalars(f"train/{KEY}em_dash_rate")}
    assert curve == {0: False, 3: False, 6: True, 7: True}
    assert [event.step for event in board.Scalars("train/loss")] == [2, 4, 6]
    assert [event.step for event in board.Scalars("eval/loss")] == [3, 6, 7]
    assert {path.name[-1] for path in tmp_path.glob("checkpoint-*")} == set("367")
    assert [c["habits/house/passed"] for c in checks(trainer).values()] == [1, 1, 0, 0]


def test_it_stops_only_if_asked_and_says_why(house, tmp_path, capsys):
    for asked, last in ((False, 7), (True, 4)):
        callback = HabitCallback(house, every=2, stop_on_failure=asked)
        trainer = plain_trainer(tmp_path, [callback], {0: "plain", 3: "dashed"})
        assert trainer.train().global_step == last
        assert callback.stopped_at == (last if asked else None)
    [failure] = callback.failures
    assert re.search(r"no dashes\[sampled\]: em_dash rate .* breaks the bound, max 0.5", failure)
    assert f"Stopping at step 4, as the suite fails.\n  {failure}" in capsys.readouterr().err


def test_a_model_that_starts_with_the_habit_has_until_the_next_check(house, tmp_path, capsys):
    callback = HabitCallback(house, every=3, stop_on_failure=True)
    assert plain_trainer(tmp_path, [callback], {0: "dashed", 2: "plain"}).train().global_step == 7
    assert "fails before training" in capsys.readouterr().err
    assert (callback.failures, callback.stopped_at) == ([], None)


def test_a_checkpoint_without_evidence_is_no_zero(house, tmp_path, capsys):
    kinds = {0: "plain", 1: "blank", 2: "loop", 3: "nan", 4: "plain"}
    house.write_text(house.read_text().replace("max_tokens: 40", "max_tokens: 60"))
    trainer = plain_trainer(tmp_path, [HabitCallback(house, every=1)], kinds, max_steps=4)
    trainer.train()
    found = [
        (c.get("em_dash_rate"), c["passed"], c["no_evidence"]) for c in checks(trainer).values()
    ]
    assert found == [(0, 1, 0), *[(None, 0, 1)] * 3, (0, 1, 0)]
    assert re.search("(?s)hold no answer.*in a loop.*NaN", capsys.readouterr().err)


def test_answers_cut_before_their_ending_are_no_zero(tmp_path):
    tests = "max_tokens: 20\ndecoding: {sampled: {temperature: 1}}\n"
    tests += "tests: [{name: no dashes, share: {marker: closing_offer, max: 50%}}]"
    callback = HabitCallback(house_suite(tmp_path, tests))
    (trainer := plain_trainer(tmp_path, [callback], max_steps=1)).train()
    assert "closing_offer_share" not in checks(trainer)[1]
    assert "raise max_tokens" in callback.failures[0]


def test_every_check_asks_the_same_whatever_it_finds(house, tmp_path):
    # The gate would go on sampling, since six short answers settle nothing.
    trainer = plain_trainer(tmp_path, [HabitCallback(house, every=1)], max_steps=2, learning_rate=0)
    rows = []
    trainer.model.register_forward_hook(
        lambda m, _, out: rows.append(m.training or len(out.logits))
    )
    trainer.train()
    assert max(rows) == 6
    first, *later = ({**c, "step": 0, "epoch": 0} for c in checks(trainer).values())
    assert later == [first, first]
    assert len(rows) < 3 * 50


def test_a_run_that_another_callback_ends_is_checked_at_its_end(house, tmp_path):
    class Impatient(TrainerCallback):
        def on_evaluate(self, args, state, control, **kwargs):
            control.should_training_stop = True

    callbacks = [HabitCallback(house, every=100), Impatient()]
    trainer = plain_trainer(tmp_path, callbacks, eval_strategy="steps", eval_steps=3)
    trainer.train()
    assert list(checks(trainer)) == [0, 3]
    assert "train_loss" in trainer.state.log_history[-1]


def test_a_resumed_run_has_the_same_curve_and_weights(house, tmp_path):
    def run(checkpoint=None):
        saving = {"save_strategy": "steps", "save_steps": 2}
        saving["restore_callback_states_from_checkpoint"] = True
        trainer = plain_trainer(tmp_path, [HabitCallback(house, 3)], {0: "dashed"}, **saving)
        trainer.train(checkpoint and str(tmp_path / checkpoint))
        return checks(trainer), weights(trainer.model)

    assert run() == run("checkpoint-4") == run("checkpoint-6")


def test_a_trainer_without_a_tokenizer(house, tmp_path):
    def run(model=None, **given):
        callbacks = [HabitCallback(house, **given)]
        trainer = plain_trainer(tmp_path, callbacks, model=model, has_tokenizer=False, max_steps=1)
        trainer.train()
        return checks(trainer)[0]

    saved = AutoModelForCausalLM.from_pretrained(save_tiny_model("llama", tmp_path / "model"))
    assert run(saved) == run(tokenizer=tiny_tokenizer())
    tiny_model("llama").save_pretrained(tmp_path / "bare")
    for model in (None, AutoModelForCausalLM.from_pretrained(tmp_path / "bare")):
        with pytest.raises(EmdashError, match="processing_class=tokenizer"):
            run(model)


def test_a_mistake_in_the_set_up_is_raised_before_the_first_step(house, tmp_path):
    (tokenizer := tiny_tokenizer()).chat_template = None
    trainer = plain_trainer(tmp_path, [HabitCallback(house, tokenizer=tokenizer)])
    with pytest.raises(EmdashError, match="format: raw"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_weights_that_deepspeed_has_sharded_are_refused(house, tmp_path):
    (model := tiny_model("llama")).lm_head.weight.ds_id = 0
    with pytest.raises(EmdashError, match="shards it with DeepSpeed ZeRO-3"):
        plain_trainer(tmp_path, [HabitCallback(house)], model=model)


@pytest.mark.usefixtures("house")
def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = str(save_tiny_model("llama", tmp_path / "model"))
    given = arguments(tmp_path, max_steps=1, bf16=False)
    sft, grpo = re.findall(
        r"(?s)```python\n(.*?)```", (ROOT / "docs/training.md").read_text("utf-8")
    )
    rows = Dataset.from_list([{"prompt": asked, "completion": PLAIN} for asked in ASKED])
    exec(sft, names := {"model": model, "args": SFTConfig(**given), "dataset": rows})
    assert names["habits"].stopped_at is None
    names["args"] = GRPOConfig(**given, num_generations=2, max_completion_length=4)
    exec(grpo, names)
    assert f"`rewards/{names['reward'].__name__}`" in (ROOT / "docs/training.md").read_text("utf-8")


@pytest.mark.usefixtures("house")
def test_two_processes(tmp_path):
    shared = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.support.training_runs", tmp_path],
            cwd=ROOT,
            env={**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in "01"
    ]
    try:
        printed = [worker.communicate(timeout=400)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0], printed
    main, other = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01")
    for found in (main, other):
        assert found["processes"] == 2
        assert set(found["weights"]) == {main["weights"][0]}
        assert (list(found["checks"]), found["checks"]) == (list("0367"), main["checks"])
        assert found["stopped"] == [4, 4]
        assert "needs the model's tokenizer" in found["no tokenizer"]
        assert "needs the whole model" in found["sharded"]
    assert [text.count(KEY + "passed") for text in printed] == [4 + 3, 0]
    assert [text.count("Stopping at step 4") for text in printed] == [1, 0]
