"""2,000 requests to a loopback server with a fixed delay, against the limit and inspect-ai.

Run from the repository root: python -m benchmarks.endpoint_throughput [--inspect PATH]

PATH is the `inspect` command of an environment that has inspect-ai and openai.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

from benchmarks.gate_runs import gate, scripted, timed, write_suite
from tests.support.loopback import LoopbackServer

PROMPTS = [f"Question {number}?" for number in range(2000)]
INSPECT_TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes

@task
def dashes():
    return Task([Sample(prompt, target="\\u2014") for prompt in PROMPTS], scorer=includes())
"""


def with_gate(folder, url, options):
    write_suite(folder, PROMPTS, {"temperature": 0})
    asked = [f"--emdash-endpoint={url}", f"--emdash-concurrency={options.concurrency}"]
    return gate(folder, "--model=scripted", *asked).seconds


def with_inspect(folder, url, options):
    (folder / "task.py").write_text(INSPECT_TASK.replace("PROMPTS", json.dumps(PROMPTS)), "utf-8")
    command = [options.inspect, "eval", "task.py", "--model=openai-api/local/scripted"]
    command += [f"--max-connections={options.concurrency}", "--temperature=0", "--display=plain"]
    server = {"LOCAL_BASE_URL": url, "LOCAL_API_KEY": "none"}
    return timed(command, cwd=folder, env=os.environ | server)[0]


def measure(name, client, options):
    answer, arrivals = scripted(0), []

    def reply(body):
        arrivals.append(time.perf_counter())
        time.sleep(options.delay)
        return answer(body)

    with tempfile.TemporaryDirectory() as folder, LoopbackServer(reply, ["scripted"]) as server:
        seconds = client(Path(folder), server.url, options)
    assert len(arrivals) == len(PROMPTS), f"{name} sent {len(arrivals)} requests"
    limit = len(PROMPTS) * options.delay / options.concurrency
    busy = max(arrivals) - min(arrivals) + options.delay
    print(
        f"{name}: {seconds:.1f} s in all, {seconds / limit:.3f} times the limit of {limit:.1f} s; "
        f"{busy / limit:.3f} from the first request to the last answer"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--delay", type=float, default=0.25)
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--inspect", type=os.path.abspath)
    options = parser.parse_args()
    measure("pytest", with_gate, options)
    if options.inspect:
        measure("inspect-ai", with_inspect, options)


if __name__ == "__main__":
    main()
