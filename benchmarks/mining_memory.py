"""Peak GPU memory of each stage of mining, on random weights of gpt-oss-20b's shape, in bf16.

Run from the repository root: python -m benchmarks.mining_memory
"""

import time
from contextlib import contextmanager

import torch
from transformers import AutoModelForCausalLM, GptOssConfig

from emdash_guard.mining.corpus import prompt_parts
from emdash_guard.mining.damage import DamageMeter
from emdash_guard.mining.replay import Excerpt
from emdash_guard.mining.scores import best, costs, effects, gaps
from emdash_guard.mining.subject import Subject
from emdash_guard.mining.transcripts import generate
from emdash_guard.model.loading import LoadedModel
from tests.support.tiny_models import tiny_tokenizer


@contextmanager
def stage(name: str):
    torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    yield
    peak = torch.cuda.max_memory_allocated() / 2**30
    print(f"{name:32} {peak:5.1f} GiB {time.perf_counter() - started:6.1f} s", flush=True)


def answers(count: int) -> list[Excerpt]:
    """Prompts of 100 tokens, each with an answer of 96."""
    rows = torch.randint(200_000, (count, 197)).tolist()
    return [Excerpt(tokens, range(100, 196)) for tokens in rows]


def main() -> None:
    torch.manual_seed(0)
    with stage("weights"), torch.device("cuda"):
        config = GptOssConfig(num_hidden_layers=24, num_local_experts=32)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    subject = Subject(LoadedModel(model, tiny_tokenizer(), ""))
    with stage("push"):
        neurons = len(subject.push)
    print(f"{model.num_parameters() / 1e9:.1f}B parameters, {neurons:,} neurons")
    with stage("160 responses"):
        generate(subject, prompt_parts().mining, 96)
    with stage("gaps"):
        gaps(subject, answers(20), answers(20))
    for count in (10, 100):
        with stage(f"effects on {count} responses"):
            effect = effects(subject, answers(count))
    with stage("costs"):
        costs(subject, answers(20))
    with stage("damage of 100 neurons"):
        meter = DamageMeter(subject, answers(20))
        chosen = map(subject.layout.shape.neuron_at, best(effect, 100))
        with subject.steered(dict.fromkeys(chosen, 0.0)):
            meter.damage()


if __name__ == "__main__":
    main()
