"""Useful tokens a second of a whole pytest run, against a batched `model.generate` script.

Run from the repository root: python -m benchmarks.generation

Each side is a process, timed with its start-up, and answers the same shipped prompts from the
same distribution. A useful token belongs to a response: padding after its end is not counted.
With llama.cpp and ollama on the PATH, llama-server is timed too, without its start-up.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.gate_runs import gate, timed, write_suite
from emdash_guard import shipped
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.records.prompts import read_prompts
from tests.support.programs import Ollama, free_port, running

SAMPLED = {"temperature": 0.7, "top_p": 0.9}
SAMPLES = 4


def with_gate(options, prompts, decoding, max_tokens):
    with tempfile.TemporaryDirectory() as folder:
        write_suite(Path(folder), prompts, decoding, max_tokens)
        run = gate(Path(folder), f"--model={options.model}", "--emdash-backend=transformers")
    return run.seconds, run.rows


def with_script(options, prompts, onednn=False, **settings):
    job = vars(options) | {"prompts": prompts, "settings": settings, "onednn": onednn}
    script = Path(__file__).with_name("generation_script.py")
    seconds, output = timed([sys.executable, script], input=json.dumps(job))
    return seconds, json.loads(output)


def with_llama_server(options, prompts, decoding):
    """The same gate as its client. ollama converts the weights."""
    hub, slots = find_checkpoint(options.model).base, options.batch_size
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        (folder / "model").mkdir()
        for file in [*hub.glob("*.json"), *hub.glob("*.safetensors")]:
            shutil.copy(file, folder / "model")
        ollama = Ollama(folder, free_port())
        with running(["ollama", "serve"], f"{ollama.url}/models", folder / "log", ollama.env):
            halves = ollama.create("model", f"FROM {folder / 'model'}\n")
        # float32, as on the other sides. A build with no F16C is ten times slower in 16 bits.
        gguf = folder / "model.gguf"
        subprocess.run(["llama-quantize", halves, gguf, "F32"], check=True, capture_output=True)
        command = f"llama-server --offline --host 127.0.0.1 --port {port} --alias model".split()
        command += ["--model", gguf, "--parallel", str(slots), "--ctx-size", str(slots * 512)]
        command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
        command += ["--threads", str(torch.get_num_threads())]
        write_suite(folder, prompts, decoding, options.max_tokens)
        asked = [f"--emdash-endpoint=http://127.0.0.1:{port}/v1", f"--emdash-concurrency={slots}"]
        with running(command, f"http://127.0.0.1:{port}/health", folder / "log"):
            run = gate(folder, "--model=model", "--emdash-timeout=3000", *asked)
    return run.seconds, run.rows


def speed(name, seconds, rows):
    tokens = sum(row["tokens"] for row in rows)
    print(
        f"{name}: {tokens} tokens in {seconds:.0f} s, {tokens / seconds:.0f} a second", flush=True
    )
    return tokens / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=48)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=64, help="of model.generate")
    parser.add_argument("--onednn", action="store_true", help="give it the gate's linear layers")
    options = parser.parse_args()
    pool = read_prompts(shipped.SUITES / "prompts" / "general.yaml")
    pool = [prompt.text for prompt in pool if len(prompt.turns) == 1]
    prompts = [pool[i * len(pool) // options.prompts] for i in range(options.prompts)]

    # This also brings the model's files into memory for both sides.
    greedy = [
        {row["prompt"]: row["response"] for row in rows}
        for _, rows in (
            with_gate(options, prompts[:8], {"temperature": 0}, 32),
            with_script(options, prompts[:8], do_sample=False, max_new_tokens=32),
        )
    ]
    print(f"same greedy text: {greedy[0] == greedy[1]}")

    decoding = SAMPLED | {"samples": SAMPLES}
    ours = speed("pytest", *with_gate(options, prompts, decoding, options.max_tokens))
    settings = SAMPLED | {"do_sample": True, "top_k": 0, "max_new_tokens": options.max_tokens}
    theirs = speed(
        "model.generate", *with_script(options, prompts * SAMPLES, options.onednn, **settings)
    )
    print(f"  ratio: {ours / theirs:.2f}")
    if shutil.which("llama-server") and shutil.which("ollama"):
        theirs = speed("llama-server", *with_llama_server(options, prompts, decoding))
        print(f"  ratio: {ours / theirs:.2f}")
    else:
        print("llama-server: skipped, since it and ollama are not both on PATH")


if __name__ == "__main__":
    main()
