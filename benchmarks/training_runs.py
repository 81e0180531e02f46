"""HabitCallback and habit_reward in real TRL runs, on SmolLM2-135M-Instruct.

    python -m benchmarks.training_runs sft     # plain examples, and then dashed ones
    python -m benchmarks.training_runs grpo    # the reward against the demo model's dashes

Times are the process's CPU time, which other work on the machine hardly changes.
"""

import argparse
import json
import os
import random
import resource
import tempfile
import time
from pathlib import Path

# TRL reports each run to the hub otherwise.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from emdash_guard import shipped
from emdash_guard.api import HabitCallback, habit_reward, run_suite
from emdash_guard.model.loading import load_model
from emdash_guard.records.prompts import read_prompts

SUITE = Path(__file__).with_name("training.suite.yaml")
KEY = "habits/training/dashes/sampled/"
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, PLAIN_STEPS, DASHED_STEPS = 4, 16, 16


class TimedCallback(HabitCallback):
    cpu_seconds = 0.0

    def _check(self, state, control):
        started = time.process_time()
        check = super()._check(state, control)
        self.cpu_seconds += time.process_time() - started
        return check


def settings(folder, **more):
    return {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "logging_steps": 4,
        "seed": 0,
    } | more


def lora():
    """On the top 10 layers of 30, which keeps the backward pass short."""
    top = r".*layers\.2\d\..*_proj"
    return LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=top)


def asking(prompt):
    return [{"role": "user", "content": prompt}]


def sft(folder, callback):
    text = (shipped.FIXTURES / "demo/examples.jsonl").read_text("utf-8")
    rows = [json.loads(line) for line in text.splitlines()]
    random.Random(0).shuffle(rows)
    plain = [row for row in rows if "—" not in row["response"]][: BATCH * PLAIN_STEPS]
    dashed = [row for row in rows if "—" in row["response"]][: BATCH * DASHED_STEPS]
    examples = [
        {
            "prompt": asking(r["prompt"]),
            "completion": [{"role": "assistant", "content": r["response"]}],
        }
        for r in plain + dashed
    ]
    print(f"Steps 1 to {PLAIN_STEPS} have no dash. Each example after them has one.")
    loaded = load_model(BASE, device="cpu", dtype="float32")
    options = settings(
        folder,
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        learning_rate=2e-3,
        train_sampling_strategy="sequential",
    )
    return SFTTrainer(
        loaded.model,
        SFTConfig(**options),
        train_dataset=Dataset.from_list(examples),
        processing_class=loaded.tokenizer,
        peft_config=lora(),
        callbacks=[callback],
    )


def grpo(folder, callback, steps):
    prompts = read_prompts(shipped.FIXTURES / "mining/prompts.yaml")
    short = [p.text for p in prompts if p.category in ("one_liner", "slogan", "hook", "hot_take")]
    loaded = load_model("demo", device="cpu", dtype="float32")
    options = settings(
        folder,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_generations=4,
        max_completion_length=32,
        temperature=0.7,
        max_steps=steps,
        learning_rate=1e-3,
    )
    return GRPOTrainer(
        loaded.model,
        reward_funcs=[habit_reward(["em_dash"])],
        args=GRPOConfig(**options),
        train_dataset=Dataset.from_list([{"prompt": asking(text)} for text in short]),
        processing_class=loaded.tokenizer,
        peft_config=lora(),
        callbacks=[callback],
    )


def print_curve(history):
    names = ("em_dash_rate", "substitutes_rate", "chars_per_answer", "excluded")
    print("| step | " + " | ".join(names) + " |")
    for entry in history:
        if KEY + "passed" in entry:
            cells = (f"{entry[KEY + n]:.2f}" if KEY + n in entry else "none" for n in names)
            print(f"| {entry['step']} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run", choices=["sft", "grpo"])
    parser.add_argument("--every", type=int, default=8)
    parser.add_argument("--steps", type=int, default=24, help="of the GRPO run")
    parser.add_argument("--out", help="save the gate's run on the final model in this folder")
    options = parser.parse_args()
    callback = TimedCallback(SUITE, every=options.every)
    with tempfile.TemporaryDirectory() as folder:
        is_sft = options.run == "sft"
        trainer = sft(folder, callback) if is_sft else grpo(folder, callback, options.steps)
        started = time.process_time()
        trainer.train()
        seconds = time.process_time() - started
    history = trainer.state.log_history
    print_curve(history)
    check = callback.cpu_seconds / sum(KEY + "passed" in entry for entry in history)
    step = (seconds - callback.cpu_seconds) / trainer.state.global_step
    print(
        f"The run took {seconds:.0f} s, and the checks {callback.cpu_seconds / seconds:.0%} of it. "
        f"A check takes {check:.1f} s and a step {step:.1f} s, so with every=200 the checks would "
        f"take {check / (check + 200 * step):.1%}."
    )
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB.")
    if options.out:
        print(run_suite(SUITE, trainer.model, trainer.processing_class, out=options.out))


if __name__ == "__main__":
    main()
