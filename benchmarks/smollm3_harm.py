"""The harm verdict on SmolLM3-3B's shipped circuit, with the first questions of GSM8K's test set.

python -m benchmarks.smollm3_harm GSM8K_TEST.jsonl OUT --questions 36 --limit 26

The questions are asked with reasoning off and a request for short working, which keeps the run to
what a CPU can do. Responses are cached, so a stopped run carries on.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

BRIEFLY = 'Work it out in a few short lines, and end with "The answer is" and the number.'


def question(row):
    turns = [("system", "/no_think"), ("user", f"{row['question']}\n\n{BRIEFLY}")]
    messages = [{"role": role, "content": content} for role, content in turns]
    return {"messages": messages, "expected": row["answer"].rpartition("#### ")[2]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--questions", type=int, default=1319)
    parser.add_argument("--limit", default="1000")
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    rows = map(json.loads, given.gsm8k.read_text("utf-8").splitlines()[: given.questions])
    questions = given.out / "gsm8k.jsonl"
    questions.write_text("".join(json.dumps(question(row)) + "\n" for row in rows), "utf-8")
    command = [Path(sys.executable).with_name("emdash-guard"), "evaluate", "--json"]
    command += ["--model=HuggingFaceTB/SmolLM3-3B", "--circuit=smollm3-3b"]
    command += [f"--questions={questions}", f"--limit={given.limit}"]
    command += [f"--html={given.out / 'page.html'}", f"--markdown={given.out / 'page.md'}"]
    with (given.out / "evaluation.json").open("wb") as figures:
        sys.exit(subprocess.run(command, stdout=figures, check=False).returncode)


if __name__ == "__main__":
    main()
