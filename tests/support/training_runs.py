"""Tiny real training runs, on a model whose kind of answer a test can set at each step.

Run as a module, it is the two-process test's worker.
"""

import hashlib
import json
import os
import sys
from pathlib import Path

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from emdash_guard.api import EmdashError, HabitCallback
from tests.support.gate_runs import prompts, suite
from tests.support.tiny_models import tiny_model, tiny_tokenizer

KEY = "habits/house/no_dashes/sampled/"
_WORDS = [" the", " and", " of", " to", " is", " it", " in", " rain", " sun", " well", " night"]
_TOKENS = {
    "plain": _WORDS,
    "dashed": [*_WORDS, "—and", "—the"],
    "blank": ["<|im_end|>"],
    "loop": [" night"],
}
_TESTS = """
max_tokens: 40
decoding: {sampled: {temperature: 1}}
tests: [{name: no dashes, rate: {max: 0.5}}]
"""


def house_suite(folder, tests=_TESTS):
    return suite(folder, prompts(6), tests, "house.suite.yaml")


class Script(TrainerCallback):
    """From each given step on, the model generates only that kind of answer."""

    def __init__(self, model, kinds):
        self._kinds, self._step, tokenizer = kinds, 0, tiny_tokenizer()
        self._allowed = {k: [tokenizer.encode(t)[0] for t in v] for k, v in _TOKENS.items()}
        model.get_output_embeddings().register_forward_hook(self._restrict)

    def on_step_end(self, args, state, control, **kwargs):
        self._step = state.global_step

    on_train_begin = on_step_end

    def _restrict(self, head, _, logits):
        if torch.is_grad_enabled():
            return logits
        kind = self._kinds[max(step for step in self._kinds if step <= self._step)]
        if kind == "nan":
            return logits * torch.nan
        penalty = torch.full_like(logits, -1e4)
        penalty[..., self._allowed[kind]] = 0
        return logits + penalty


def arguments(folder, **given):
    return {
        "output_dir": str(folder),
        "use_cpu": True,
        "max_steps": 7,
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-3,
        "logging_steps": 2,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | given


def token_rows():
    tokens = torch.randint(256, (16, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens]


def plain_trainer(folder, callbacks, kinds=None, *, model=None, has_tokenizer=True, **given):
    model = model or tiny_model("llama", attention_dropout=0.2)
    return Trainer(
        model,
        TrainingArguments(**arguments(folder, **given)),
        train_dataset=token_rows(),
        eval_dataset=token_rows()[:2],
        processing_class=tiny_tokenizer() if has_tokenizer else None,
        callbacks=[Script(model, kinds or {0: "plain"}), *callbacks],
    )


def weights(model):
    data = (weight.detach().float().numpy().tobytes() for weight in model.parameters())
    return hashlib.sha256(b"".join(data)).hexdigest()


def checks(trainer):
    """Each check's figures, by its step."""
    entries = [entry for entry in trainer.state.log_history if KEY + "passed" in entry]
    assert len({entry["step"] for entry in entries}) == len(entries)
    return {e["step"]: {k.removeprefix(KEY): v for k, v in e.items()} for e in entries}


def _work(folder):
    from torch.distributed.fsdp import fully_shard

    def trained(callbacks, kinds=None, **given):
        trainer = plain_trainer(folder, callbacks, kinds, ddp_backend="gloo", **given)
        trainer.train()
        return trainer

    def refusal(**given):
        try:
            trained([HabitCallback(path)], **given)
        except EmdashError as error:
            return str(error)
        return None

    # The processes meet through a file, since torch's TCP store listens on every interface.
    meeting, rank = (folder / "meeting").as_uri(), int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", meeting, world_size=2, rank=rank)
    path = folder / "house.suite.yaml"
    watched, stopper = (
        trained([HabitCallback(path, 3)]),
        HabitCallback(path, 2, stop_on_failure=True),
    )
    stopped = trained([stopper], {0: "plain", 3: "dashed"})
    found = {
        "processes": watched.args.world_size,
        "weights": [weights(watched.model), weights(trained([]).model)],
        "checks": checks(watched),
        "stopped": [stopped.state.global_step, stopper.stopped_at],
        "no tokenizer": refusal(has_tokenizer=False),
        "sharded": refusal(model=fully_shard(tiny_model("llama"))),
    }
    (folder / f"{rank}.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
