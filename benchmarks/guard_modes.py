"""How a model reads unguarded, under `ban` and under `redirect`, on the same prompts and seeds.

    python benchmarks/guard_modes.py --prompts 120 --max-tokens 48 --save responses.jsonl

Perplexity is that of each response after its prompt, under a stock model that wrote none of them.
It is the geometric mean over responses. Brackets hold 95% intervals, paired by prompt.
"""

import argparse
import json
import math
import re
from itertools import combinations
from pathlib import Path

import numpy as np
import torch

from emdash_guard import shipped
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.document import Document
from emdash_guard.model.decoding import Decoder
from emdash_guard.model.loading import load_model
from emdash_guard.model.request import Request, Sampling
from emdash_guard.records.prompts import read_prompts
from emdash_guard.stats.means import pooled_mean
from emdash_guard.steering.decoding import guarding
from emdash_guard.steering.guard.modes import MODES

UNGUARDED = "unguarded"
SOBER_CATEGORIES = ("explanation", "question", "advice")
MALFORMED = {
    "doubled punctuation": r"[,;:] ?[,;:.!?]|(?<!\.)[.!?] ?[,;:]",
    "glued words": r"[a-z]{2}[,;:!?][A-Za-z]|[a-z]{2}\.[A-Z]",
    "stray hyphens": r"\w --?[A-Za-z]|[a-z]- (?!and|or|to)|\d\u2013[a-z]",
    "stray bytes": r"\ufffd(?!\Z)|[\u2010\u2012\u2016\u2017]|\w[\u2018\u201c]",
}


def respond(loaded, requests, mode):
    observer = None if mode == UNGUARDED else guarding(loaded, mode)
    rows = sorted(Decoder(loaded).generate(requests, observer), key=lambda row: row.index)
    return [row.response() for row in rows]


def counts(response):
    document, text = Document(response.answer), response.answer
    marks = {name: document.count(BUILT_IN[name]) for name in ("any_dash", "colon", "semicolon")}
    return {
        **marks,
        "commas": text.count(","),
        "sentence ends": len(re.findall(r"[.!?]+(?!\S)", text)),
        "hyphenated words": len(re.findall(r"[a-z]-[a-z]", text)),
        "words": document.size("words"),
        "cut off": int(response.truncated),
        **{name: len(re.findall(pattern, text)) for name, pattern in MALFORMED.items()},
    }


@torch.inference_mode()
def surprisal(judge, prompt, answer):
    """The answer's mean loss per token."""
    context = judge.tokenizer.encode(f"Request: {prompt}\nReply:")
    targets = torch.tensor(judge.tokenizer.encode(f" {answer}"), device=judge.model.device)
    tokens = torch.cat([targets.new_tensor(context), targets[:-1]])
    logits = judge.model(tokens[None], logits_to_keep=len(targets)).logits[0].float()
    return float(torch.nn.functional.cross_entropy(logits, targets))


def interval(values, shown=float):
    mean = pooled_mean(values, np.ones(len(values)))
    return f"{shown(mean.value):.2f} ({shown(mean.low):.2f} to {shown(mean.high):.2f})"


def print_table(counted, losses):
    pairs = list(combinations(counted, 2))
    rows = [["per response", *counted, *(f"{b} against {a}" for a, b in pairs)]]
    rows.append(["---"] * len(rows[0]))
    for name in counted[UNGUARDED][0]:
        of = {mode: np.array([each[name] for each in counted[mode]]) for mode in counted}
        means = [f"{values.mean():.2f}" for values in of.values()]
        rows.append([name, *means, *(interval(of[b] - of[a]) for a, b in pairs)])
    means = [f"{math.exp(values.mean()):.2f}" for values in losses.values()]
    ratios = ["x" + interval(losses[b] - losses[a], math.exp) for a, b in pairs]
    rows.append(["perplexity", *means, *ratios])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="demo")
    parser.add_argument("--judge", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--prompts", type=int, default=120)
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--save", type=Path, help="a JSONL file for the responses, side by side")
    options = parser.parse_args()

    pool = read_prompts(shipped.FIXTURES / "mining" / "prompts.yaml")
    pool = [prompt for prompt in pool if prompt.category not in SOBER_CATEGORIES]
    sampling = Sampling(temperature=0.7, top_p=0.9)
    requests = [
        Request(
            pool[i * len(pool) // options.prompts].turns,
            sampling=sampling,
            max_tokens=options.max_tokens,
        )
        for i in range(options.prompts)
    ]
    loaded = load_model(options.model)
    responses = {mode: respond(loaded, requests, mode) for mode in (UNGUARDED, *MODES)}
    sides = [
        {"prompt": request.prompt} | {mode: each[i].answer for mode, each in responses.items()}
        for i, request in enumerate(requests)
    ]
    if options.save:
        options.save.write_text("".join(json.dumps(side) + "\n" for side in sides))

    judge = load_model(options.judge)
    losses = {
        mode: np.array([surprisal(judge, side["prompt"], side[mode]) for side in sides])
        for mode in responses
    }
    print_table({mode: list(map(counts, each)) for mode, each in responses.items()}, losses)


if __name__ == "__main__":
    main()
