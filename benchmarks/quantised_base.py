"""How much of an adapter's removal survives on a quantised base, served by llama-server.

Run from the repository root: python -m benchmarks.quantised_base ADAPTER OUT

It needs llama-server and llama-quantize on the PATH, and ollama to convert the base unless --gguf
is given. Each form of the base is gated through the endpoint with the adapter's own suite, with
and without the exported adapter. A finished run in OUT is not repeated.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import yaml
from gguf import GGUFReader

from emdash_guard.api import run_suite
from emdash_guard.gate.run_folder import read_run
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.records.prompts import read_prompts
from emdash_guard.stats.intervals import Tally, fall
from emdash_guard.stats.verdicts import ERROR_RATE
from emdash_guard.steering.export import export
from tests.support.programs import Ollama, free_port, running

TOGETHER = "all together"


def write_suite(options):
    """The adapter's suite, cut to the size that was asked for."""
    source = options.suite or options.adapter / "fix.suite.yaml"
    suite = yaml.safe_load(source.read_bytes())
    if files := suite.get("markers_file"):
        files = [files] if isinstance(files, str) else files
        suite["markers_file"] = [str((source.parent / file).resolve()) for file in files]
    if isinstance(prompts := suite["prompts"], str):
        read = read_prompts(source.parent / prompts)
        prompts = [each.model_dump(mode="json", exclude_defaults=True) for each in read]
    count = min(options.prompts or len(prompts), len(prompts))
    suite["prompts"] = [prompts[at * len(prompts) // count] for at in range(count)]
    if options.max_tokens:
        suite["max_tokens"] = options.max_tokens
    for decoding in suite["decoding"].values():
        if decoding.get("temperature"):
            decoding |= {"samples": options.samples, "max_samples": options.samples}
    if options.marker:
        tests = {test["rate"]["marker"]: test for test in suite["tests"] if "rate" in test}
        if unknown := set(options.marker) - tests.keys():
            sys.exit(f"{source} has no rate test of {min(unknown)}. It has: {', '.join(tests)}.")
        suite["tests"] = [tests[name] for name in options.marker]
    path, text = options.out / "served.suite.yaml", yaml.safe_dump(suite, allow_unicode=True)
    text = f"# For the adapter {find_checkpoint(str(options.adapter)).fingerprint()}\n{text}"
    if path.exists() and path.read_text("utf-8") != text:
        sys.exit(f"{options.out} holds runs of another adapter or size. Name a new folder.")
    path.write_text(text, "utf-8")
    return path


def convert(base, out):
    """llama.cpp's converter does not come with its programs, so ollama's is used."""
    with tempfile.TemporaryDirectory(dir=out.parent) as name:
        folder = Path(name).resolve()
        (folder / "model").mkdir()
        for file in [*base.glob("*.json"), *base.glob("*.safetensors"), *base.glob("*.model")]:
            shutil.copy(file, folder / "model")
        ollama = Ollama(folder, free_port())
        with running(["ollama", "serve"], f"{ollama.url}/models", folder / "log", ollama.env):
            ollama.create("model", f"FROM {folder / 'model'}\n").rename(out)


def quantised(source, kind, out):
    if not out.exists():
        partial = out.with_suffix(".partial")
        subprocess.run(["llama-quantize", source, partial, kind], check=True, capture_output=True)
        partial.rename(out)
    return out


def contents(path):
    """Q4_K_M falls back on finer types where a row's length is not a multiple of 256."""
    tensors, weights = GGUFReader(path).tensors, Counter()
    for tensor in tensors:
        weights[tensor.tensor_type.name] += int(tensor.n_elements)
    bits = 8 * sum(int(tensor.n_bytes) for tensor in tensors) / weights.total()
    shares = ((kind, count / weights.total()) for kind, count in weights.most_common())
    return f"{bits:.1f} bits a weight: " + ", ".join(f"{s:.0%} {k}" for k, s in shares if s > 0.005)


@contextmanager
def llama_server(options, name, base, lora):
    url, slots = f"http://127.0.0.1:{(port := free_port())}", options.slots
    command = f"llama-server --offline --host 127.0.0.1 --port {port} --alias {name}".split()
    command += ["--model", base, *(["--lora", lora] if lora else [])]
    command += ["--parallel", str(slots), "--ctx-size", str(slots * options.context)]
    command += ["--threads", str(options.threads), "--cache-ram", "0"]
    # A build with no F16C is far slower with keys and values in 16 bits.
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    with running(command, f"{url}/health", options.out / f"{name}.log"):
        yield f"{url}/v1"


@contextmanager
def ollama_server(options, name, base, lora):
    """ollama runs llama.cpp too. conda-forge's build of it uses AVX, unlike its llama-server."""
    lines = [f"FROM {base.resolve()}", *([f"ADAPTER {lora.resolve()}"] if lora else [])]
    lines += [f"PARAMETER num_thread {options.threads}", f"PARAMETER num_ctx {options.context}"]
    with tempfile.TemporaryDirectory(dir=options.out) as home:
        ollama, log = Ollama(Path(home).resolve(), free_port()), options.out / f"{name}.log"
        env = ollama.env | {"OLLAMA_NUM_PARALLEL": str(options.slots)}
        with running(["ollama", "serve"], f"{ollama.url}/models", log, env):
            ollama.create(name, "\n".join(lines))
            yield ollama.url


SERVERS = {"llama-server": llama_server, "ollama": ollama_server}


def gate(options, suite, base, lora=None):
    name = f"{options.server}-{base.stem}-{'fixed' if lora else 'base'}".lower()
    folder = options.out / name
    if not ((folder / "run.json").exists() and read_run(folder).finished):
        with SERVERS[options.server](options, name, base, lora) as url:
            started, cache = time.perf_counter(), options.out / "cache"
            asked = {"endpoint": url, "concurrency": options.slots, "timeout": 3000}
            run_suite(suite, name, out=folder, cache=cache, all_samples=True, **asked)
            print(f"{name}: {time.perf_counter() - started:.0f} s", file=sys.stderr, flush=True)
    return read_run(folder)


def tallies(run):
    """The marks of each rate test. The samples of a prompt count as one unit."""
    figures = {
        result.marker: result.groups[0].figures
        for result in run.results.values()
        if result.assertion == "rate"
    }
    marks = {marker: each.marks for marker, each in figures.items()}
    sizes = {marker: each.sizes for marker, each in figures.items()}
    if len(figures) > 1:
        marks[TOGETHER], sizes[TOGETHER] = sum(marks.values()), next(iter(sizes.values()))
    return {name: Tally.of(own, sizes[name], np.arange(len(own))) for name, own in marks.items()}


def verdict(run):
    results = run.results.values()
    passes = f"passes {sum(result.passed for result in results)} of {len(results)} tests"
    asked = [result.groups[0] for result in results if result.assertion == "answers"]
    return passes + "".join(f", with {g.right} of {g.answers} right answers" for g in asked)


def report(kind, path, plain, fixed, reference):
    """`reference` collects each habit's removal on the first form of the base."""
    print(f"\n{kind} ({contents(path)})")
    print(f"  The base {verdict(plain)}. With the adapter it {verdict(fixed)}.")
    after = tallies(fixed)
    for marker, before in tallies(plain).items():
        line = f"  {marker}: {before.marks:.0f} marks before, {after[marker].marks:.0f} after"
        if removed := fall(before, after[marker], ERROR_RATE):
            line += f"; the rate fell by {removed.value:.0%}"
            line += f" ({removed.low:.0%} to {removed.high:.0%})"
            first, whole = reference.setdefault(marker, (kind, removed.value))
            if first != kind and whole > 0:
                line += f", which is {removed.value / whole:.0%} of its fall at {first}"
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("adapter", type=Path, help="a folder that `emdash-guard fix` wrote")
    parser.add_argument("out", type=Path)
    parser.add_argument("--suite", type=Path, help="by default, the adapter's fix.suite.yaml")
    parser.add_argument("--marker", action="append", help="run only these markers' tests")
    parser.add_argument("--prompts", type=int, help="how many of the suite's prompts to ask")
    parser.add_argument("--samples", type=int, default=1, help="for each prompt")
    parser.add_argument("--max-tokens", type=int)
    parser.add_argument("--types", default="F16,Q8_0,Q4_K_M", help="as llama-quantize names them")
    parser.add_argument("--server", choices=SERVERS, default="llama-server")
    parser.add_argument(
        "--gguf", type=Path, help="the unquantised base, if ollama cannot convert it"
    )
    # From 32 tokens in a step, llama.cpp multiplies through BLAS. Without AVX, that is far faster.
    parser.add_argument("--slots", type=int, default=64, help="requests that run at once")
    parser.add_argument("--context", type=int, default=512, help="tokens for each of them")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    suite, lora = write_suite(options), options.out / "adapter.gguf"
    if not lora.exists():
        export(str(options.adapter), None, lora, format="gguf")
    if not (source := options.gguf or options.out / "base.gguf").exists() and not options.gguf:
        convert(find_checkpoint(str(options.adapter)).base, source)
    reference = {}
    for kind in options.types.upper().split(","):
        path = quantised(source, kind, options.out / f"{kind}.gguf")
        plain, fixed = gate(options, suite, path), gate(options, suite, path, lora)
        report(kind, path, plain, fixed, reference)


if __name__ == "__main__":
    main()
