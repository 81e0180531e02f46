"""Peak GPU memory of each stage of mining, on random weights of gpt-oss-20b's shape, in bf16.

Run from the repository root: python -m benchmarks.mining_memory
"""

import time
from contextlib import contextmanager

import torch
from transformers import AutoModelForCausalLM, GptOssConfig

from emdash_guard.fitting.habit import HabitReplay
from emdash_guard.fitting.neurons import Fit
from emdash_guard.harm.divergence import Budget
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.measuring.contrast import MarkChoice
from emdash_guard.measuring.corpus import prompt_splits, text_splits
from emdash_guard.measuring.options import BRIEF, Clock, Options
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import Marks, Transcript, generate
from emdash_guard.model.loading import LoadedModel
from emdash_guard.model.request import Request
from tests.support.tiny_models import tiny_tokenizer

TOP = 16


@contextmanager
def stage(name: str):
    torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    yield
    peak = torch.cuda.max_memory_allocated() / 2**30
    print(f"{name:32} {peak:5.1f} GiB {time.perf_counter() - started:6.1f} s", flush=True)


def answers(count: int) -> list[Transcript]:
    """Prompts of 100 tokens, each with an answer of 96 that has a mark in every eight."""
    marks = Marks(dict.fromkeys(range(100, 196), 0.0), list(range(107, 196, 8)), 12)
    rows = torch.randint(200_000, (count, 197)).tolist()
    return [
        Transcript(Request(()), "", tokens, {"em_dash": marks}, [*marks.chances]) for tokens in rows
    ]


def main() -> None:
    torch.manual_seed(0)
    with stage("weights"), torch.device("cuda"):
        config = GptOssConfig(num_hidden_layers=24, num_local_experts=32)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    studied = StudiedModel(LoadedModel(model, tiny_tokenizer(), ""))
    dial = MarkChoice(studied, BUILT_IN["em_dash"])
    with stage("push"):
        neurons = len(dial.push)
    print(f"{model.num_parameters() / 1e9:.1f}B parameters, {neurons:,} neurons")
    with stage("160 responses"):
        generate(studied, prompt_splits().train, BRIEF)
    with stage("replay of 150 responses"):
        habits = tuple(HabitReplay(studied, answers(n), TOP, dial) for n in (100, 50))
        fit = Fit(studied, habits, TOP, TOP, Options(mute_only=True, budget=0.005))
    with stage("ordinary text"):
        fit.estimate_damage(text_splits(), Clock())
    with stage("fitting"):
        list(fit.steps([], Budget(0.005), Clock()))


if __name__ == "__main__":
    main()
