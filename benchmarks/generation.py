"""Useful tokens per second of the transformers backend, against a batched `model.generate`.

    python benchmarks/generation.py --prompts 32 --max-tokens 256

Both sides share one loaded model and answer the same shipped prompts from the same distribution.
A useful token belongs to a response: padding after its end is not counted.
"""

import argparse
import time

import torch

from emdash_guard import shipped
from emdash_guard.backends.exchange import Request, Sampling
from emdash_guard.backends.local.decoding import Decoder
from emdash_guard.backends.local.loading import load_model
from emdash_guard.backends.local.rendering import render
from emdash_guard.files.prompts import read_prompts

SAMPLED = Sampling(temperature=0.7, top_p=0.9)


def with_decoder(loaded, requests):
    rows = sorted(Decoder(loaded).generate(requests), key=lambda row: row.index)
    return [row.tokens for row in rows]


def with_generate(loaded, requests, batch_size):
    """What a careful script does: prompts sorted by length, padded on the left."""
    prompts = [list(render(loaded.tokenizer, request).tokens) for request in requests]
    order = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))
    sampling, end = requests[0].sampling, loaded.tokenizer.eos_token_id
    settings = {"do_sample": not sampling.greedy, "repetition_penalty": 1.0}
    if not sampling.greedy:
        settings |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0}
    written = {}
    for start in range(0, len(order), batch_size):
        chosen = order[start : start + batch_size]
        batch = loaded.tokenizer.pad(
            {"input_ids": [prompts[i] for i in chosen]}, padding_side="left", return_tensors="pt"
        ).to(loaded.model.device)
        output = loaded.model.generate(**batch, max_new_tokens=requests[0].max_tokens, **settings)
        for i, tokens in zip(chosen, output[:, batch.input_ids.shape[1] :].tolist(), strict=True):
            written[i] = tokens[: tokens.index(end) + 1] if end in tokens else tokens
    return [written[i] for i in range(len(prompts))]


def speed(name, work):
    start, busy = time.perf_counter(), time.process_time()
    tokens = sum(map(len, work()))
    seconds, busy = time.perf_counter() - start, time.process_time() - busy
    print(f"{name}: {tokens} tokens, {tokens / seconds:.1f} a second ({busy:.0f} s of CPU)")
    return tokens / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=64, help="of model.generate")
    options = parser.parse_args()

    torch.manual_seed(0)
    loaded = load_model(options.model)
    pool = read_prompts(shipped.SUITES / "prompts" / "general.yaml")
    prompts = [pool[i * len(pool) // options.prompts].turns for i in range(options.prompts)]

    greedy = [Request(turns, max_tokens=16) for turns in prompts[:4]]
    same = with_decoder(loaded, greedy) == with_generate(loaded, greedy, options.batch_size)
    print(f"same greedy text: {same}; {torch.get_num_threads()} threads on {loaded.model.device}")

    requests = [
        Request(turns, sampling=SAMPLED, max_tokens=options.max_tokens, sample=sample)
        for turns in prompts
        for sample in range(options.samples)
    ]
    ours = speed("emdash-guard", lambda: with_decoder(loaded, requests))
    theirs = speed("model.generate", lambda: with_generate(loaded, requests, options.batch_size))
    print(f"ratio: {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
