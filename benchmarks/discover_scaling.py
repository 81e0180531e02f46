"""Time and peak memory of `emdash-guard discover` on N and on 10 N responses.

python -m benchmarks.discover_scaling [--responses 100000]

Each response answers a prompt of its own, in about 1,000 characters. Its words are drawn from the
50,000 commonest in English, at their own frequencies, and one response in twenty has a habit.
"""

import argparse
import json
import random
import sys
import tempfile
from itertools import accumulate
from pathlib import Path

from wordfreq import top_n_list, word_frequency

from benchmarks.whole_command import measure

HABIT = "make no mistake about it"
WORDS = top_n_list("en", 50_000)
TOTALS = list(accumulate(word_frequency(word, "en") for word in WORDS))


def write(path: Path, count: int, *, has_habit: bool) -> Path:
    chance = random.Random(path.name)

    def sentence() -> str:
        return " ".join(chance.choices(WORDS, cum_weights=TOTALS, k=chance.randint(8, 22)))

    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            sentences = [sentence() for _ in range(12)]
            sentences[5:5] = [HABIT] * (has_habit and number % 20 == 0)
            text = " ".join(f"{one.capitalize()}." for one in sentences)
            print(json.dumps({"prompt": f"Task {number}", "response": text}), file=file)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--responses", type=int, default=100_000)
    count = parser.parse_args().responses
    alone, against = [], []
    with tempfile.TemporaryDirectory() as folder:
        for size in (count // 10, count):
            new = write(Path(folder, "new.jsonl"), size, has_habit=True)
            old = write(Path(folder, "old.jsonl"), size, has_habit=False)
            alone.append(measure("discover", new))
            against.append(measure("discover", new, "--against", old))
            if HABIT not in (habit["text"] for habit in against[-1].printed["habits"]):
                sys.exit("The planted habit was not found.")
    for name, (small, large) in {"with no reference": alone, "against as many": against}.items():
        print(f"{count:,} responses {name}: {large.against(small)}")


if __name__ == "__main__":
    main()
