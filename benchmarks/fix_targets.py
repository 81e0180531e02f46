"""Runs `fix` on a real model, and measures it on prompts that are unlike those it was fitted on.

python -m benchmarks.fix_targets CASE OUT [OPTION OF FIX...]

CASE is small, experts or reasoning. OUT holds the fix and the cache. If it has a fix already, that
one is only measured.
"""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from emdash_guard.analysis.discover.sampling import shipped_prompts
from emdash_guard.harm.removal import literal_prompts
from emdash_guard.harm.writing import AnswerSet
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.measuring.corpus import in_turn
from emdash_guard.measuring.fix_record import read_fix
from emdash_guard.measuring.options import GenerationSettings
from emdash_guard.measuring.studied_model import StudiedModel, load_studied_model
from emdash_guard.measuring.transcripts import generate, generate_greedily
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.records.prompts import Prompt, read_prompts
from emdash_guard.shipped import SUITES
from emdash_guard.stats import intervals
from emdash_guard.stats.intervals import Estimate, Tally
from emdash_guard.stats.verdicts import ERROR_RATE
from emdash_guard.steering.lora import Lora
from emdash_guard.steering.steering import UNSTEERED, Steering


@dataclass(frozen=True)
class Case:
    model: str
    habits: tuple[str, ...]
    prompts: int
    quotations: int
    samples: int = 1
    """With the prompts, enough for 200 marks."""


CASES = {
    "small": Case(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        ("stock_words", "stock_phrases", "opener", "bold"),
        240,
        80,
        samples=2,
    ),
    "experts": Case("ibm-granite/granite-3.1-1b-a400m-instruct", (), 128, 30),
    "reasoning": Case(
        "HuggingFaceTB/SmolLM3-3B", ("em_dash", "opener", "bold", "stock_words"), 104, 10
    ),
}


def unlike_prompts(count: int) -> list[Prompt]:
    """The gate's English prompts, without those that `fix` reads to find habits."""
    seen, sets = set(shipped_prompts()), []
    for name in ("essays", "general", "conversational"):
        kinds: dict[str | None, list[Prompt]] = {}
        for prompt in read_prompts(SUITES / "prompts" / f"{name}.yaml"):
            if "en" in prompt.labels and prompt not in seen:
                kinds.setdefault(prompt.category, []).append(prompt)
        sets.append(in_turn(kinds.values()))
    return in_turn(sets)[:count]


def fall(
    markers: Sequence[Marker], before: AnswerSet, after: AnswerSet
) -> tuple[tuple[int, int], Estimate | None]:
    """The marks of these habits together on each side, and the fall in their rate."""
    old, new = (
        Tally.of(
            [sum(map(document.count, markers)) for document in side.documents],
            [document.size("chars") for document in side.documents],
            [at // side.samples for at in range(len(side))],
        )
        for side in (before, after)
    )
    return (round(old.marks), round(new.marks)), intervals.fall(old, new, ERROR_RATE)


def to_quote(studied: StudiedModel, answers: AnswerSet, count: int) -> list[Prompt]:
    """Requests to quote the removed words, each with a few words from an answer around it."""
    lists = [m for m in studied.markers if m.phrasing and m.phrasing.words] or studied.markers
    asked = (
        [text for d in answers.documents for text in literal_prompts(m, [d]).get("quote", [])]
        for m in lists
    )
    return [Prompt(prompt=text) for text in list(dict.fromkeys(in_turn(asked)))[:count]]


def quoted(
    studied: StudiedModel,
    asked: Sequence[Prompt],
    generation: GenerationSettings,
    steering: Steering,
) -> int:
    """How many greedy answers hold one of the marks that they were asked to quote."""

    def marks(text: str) -> set[str]:
        spans = (span for marker in studied.markers for span in Document(text).spans(marker))
        return {text[start:end].casefold() for start, end in spans}

    answers = generate_greedily(studied, asked, generation.but(max_tokens=32), steering)
    return sum(bool(marks(each.prompt) & marks(each.answer)) for each in answers)


def run_fix(case: Case, out: Path, options: Sequence[str]) -> None:
    habits = [f"--marker={name}" for name in case.habits]
    places = [f"--model={case.model}", f"--out={out / 'fixed'}", f"--cache={out / 'cache'}"]
    begun = time.monotonic()
    program = str(Path(sys.executable).with_name("emdash-guard"))
    subprocess.run([program, "fix", *places, *habits, *options], check=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    cost = {
        "minutes": round((time.monotonic() - begun) / 60, 2),
        "processor minutes": round((used.ru_utime + used.ru_stime) / 60, 2),
        "gigabytes": round(used.ru_maxrss * 1024 / 1e9, 2),
    }
    (out / "cost.json").write_text(json.dumps(cost), "utf-8")


class Fixed:
    """A fix that `run_fix` wrote, with the model that it is for."""

    def __init__(self, case: Case, out: Path) -> None:
        record = read_fix(out / "fixed")
        if not record:
            raise SystemExit(f"{out} holds no fix. Run benchmarks.fix_targets first.")
        self._case, self.verdict = case, record.figures["harm"]
        self.lora, self.generation = Lora.read(out / "fixed"), record.generation
        self.studied = load_studied_model(
            find_checkpoint(case.model), record.find_markers(), cache=out / "cache"
        )

    def answers(self, steering: Steering) -> AnswerSet:
        prompts, samples = unlike_prompts(self._case.prompts), self._case.samples
        generation = self.generation.but(max_tokens=96)
        found = generate(self.studied, prompts, generation, range(samples), steering)
        return AnswerSet(found, samples)


def describe(share: Estimate | None) -> str:
    return f"{share.value:.1%} ({share.low:.0%} to {share.high:.0%})" if share else "not known"


def main(name: str, folder: str, *options: str) -> None:
    case, out = CASES[name], Path(folder)
    if not read_fix(out / "fixed"):
        run_fix(case, out, options)
    print("cost:", (out / "cost.json").read_text("utf-8"), flush=True)
    fixed = Fixed(case, out)
    print("harm verdict:", fixed.verdict)
    studied, sides = fixed.studied, (UNSTEERED, Steering(lora=fixed.lora))
    before, after = map(fixed.answers, sides)
    groups = {marker.name: [marker] for marker in studied.markers} | {"all": studied.markers}
    for habit, markers in groups.items():
        (old, new), share = fall(markers, before, after)
        print(f"{habit}: {old} to {new}, {describe(share)}", flush=True)
    asked = to_quote(studied, before, case.quotations)
    old, new = (quoted(studied, asked, fixed.generation, side) for side in sides)
    print(f"quoted on request: {old} of {len(asked)} before, and {new} after")


if __name__ == "__main__":
    main(*sys.argv[1:])
