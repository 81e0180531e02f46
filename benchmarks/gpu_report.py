"""Every GPU test, then the overhead benchmark, in one file. It installs and downloads nothing.

python benchmarks/gpu_report.py [FILE]
"""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
TEST_SECONDS, BENCHMARK_SECONDS = 170, 290
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(str(ROOT / part) for part in ("", "plugins", "tui")),
    **dict.fromkeys(("HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"), "1"),
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
PYTEST = ["-m", "pytest", "-q", "-rs", "--tb=short", "-p", "no:cacheprovider"]


def run(arguments, seconds):
    """A verdict, and what was printed."""
    try:
        done = subprocess.run(
            [sys.executable, "-u", *arguments],
            cwd=ROOT,
            env=os.environ | ENVIRONMENT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=seconds,
            check=False,
        )
    except subprocess.TimeoutExpired as late:
        return f"FAILED: over {seconds} s", (late.stdout or b"").decode(errors="replace")
    printed = done.stdout.decode(errors="replace")
    if done.returncode and (missing := re.search(r"No module named '?(\w+)", printed)):
        return f"skipped: {missing[1]} is not installed", ""
    if "pytest" in arguments and re.search(r"^\d+ skipped\b", printed.splitlines()[-1]):
        return "skipped", printed
    return "FAILED" if done.returncode else "ok", printed


def has_gpu():
    check = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return run(["-c", check], TEST_SECONDS)[0] == "ok"


def main(out="emdash-runs/gpu-report.txt"):
    start, gpu = time.monotonic(), has_gpu()
    files = [
        f for f in sorted(ROOT.glob("tests/*/test_*.py")) if "mark.gpu" in f.read_text("utf-8")
    ]
    jobs = {str(file.relative_to(ROOT)): [*PYTEST, "-m", "gpu", str(file)] for file in files}
    engine = "tests/vllm_engine/test_per_request.py"
    results = {engine: ("skipped: " + ("vllm is not installed" if gpu else "no GPU"), "")}
    if gpu and find_spec("vllm"):
        jobs[engine] = [*PYTEST, engine, "-k", "qwen3-compiled"]
    with ThreadPoolExecutor(len(jobs)) as pool:
        verdicts = pool.map(lambda arguments: run(arguments, TEST_SECONDS), jobs.values())
        results |= dict(zip(jobs, verdicts, strict=True))
    benchmark = "benchmarks/steering_overhead.py"
    results[benchmark] = run([benchmark], BENCHMARK_SECONDS)
    lines = [] if gpu else ["NO GPU WAS FOUND. These are a CPU's figures."]
    lines += [f"{name}: {verdict}" for name, (verdict, _) in results.items()]
    lines.append(f"{time.monotonic() - start:.0f} s in all")
    details = [f"\n== {name}\n{printed}" for name, (_, printed) in results.items() if printed]
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    Path(out).write_text("\n".join([*lines, *details]), "utf-8")
    print(*lines, f"Wrote {out}", sep="\n")
    return not gpu or any(verdict.startswith("FAILED") for verdict, _ in results.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
