"""Compares `fix` with a tuned FTPO, a circuit, a token ban and the best system prompt.

python -m benchmarks.head_to_head OUT [METHOD...]

Run `python -m benchmarks.fix_targets small OUT` first. Each row is kept in OUT/head-to-head.json,
so the methods can be run one at a time.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from benchmarks.fix_targets import CASES, fall, quoted, to_quote, unlike_prompts
from benchmarks.ftpo import Ftpo, Setting
from emdash_guard.backends.generate import ResponseGenerator
from emdash_guard.fitting.mine import Miner
from emdash_guard.fitting.system_prompt import SearchInputs, find_system_prompt
from emdash_guard.harm import ability
from emdash_guard.harm.trial import Trial, TrialInputs
from emdash_guard.harm.writing import AnswerSet
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.measuring.answers import marks_written
from emdash_guard.measuring.contrast import MarkChoice
from emdash_guard.measuring.corpus import fixing_splits, text_splits
from emdash_guard.measuring.options import BRIEF, Clock, GenerationSettings, Options
from emdash_guard.measuring.studied_model import StudiedModel, load_studied_model
from emdash_guard.measuring.transcripts import Transcript, generate, meant_to_fall
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.steering.lora import Lora
from emdash_guard.steering.steering import UNSTEERED, Steering

CASE = CASES["small"]
PROMPTS, QUOTATIONS, TRAINING_PROMPTS, TUNING_PROMPTS = 120, 40, 240, 32
STRENGTHS = (1.0, 0.5, 0.25)
SETTINGS = (Setting(2e-4, 0.05), Setting(2e-4, 0.25), Setting(1e-3, 0.05))
STOPS = (0.85, 0.95)
CIRCUIT_MINUTES, SEARCH_REQUESTS = 6, 200


@dataclass(frozen=True)
class Entry:
    """One way of running the model."""

    name: str
    steering: Steering = UNSTEERED
    model: StudiedModel | None = None
    """A changed copy of the model, for an edit of its output layer."""
    generation: GenerationSettings = BRIEF
    minutes: float | None = None


class Comparison:
    def __init__(self, out: Path) -> None:
        markers, self._out = [BUILT_IN[name] for name in CASE.habits], out
        self._base = load_studied_model(find_checkpoint(CASE.model), markers, cache=out / "cache")
        self._splits, self._prompts = fixing_splits(), unlike_prompts(PROMPTS)
        self._before = AnswerSet(generate(self._base, self._prompts, BRIEF))
        self._to_quote = to_quote(self._base, self._before, QUOTATIONS)
        self._trial = Trial(self._base, TrialInputs.of(self._splits, text_splits(), BRIEF))
        self._trial.read_text()

    def measure(self, entry: Entry) -> dict[str, float]:
        model, steering, generation = entry.model or self._base, entry.steering, entry.generation
        after = AnswerSet(generate(model, self._prompts, generation, steering=steering))
        marks, removed = fall(self._base.markers, self._before, after)
        damage, _ = self._trial.divergence(steering, entry.model)
        answers = ability.answer(model, ability.quick_set(), generation, steering)
        return {
            "marks": marks[1],
            "removed": removed.value if removed else 0,
            "mean KL": damage.whole_kl,
            "worst KL": damage.worst_by_kl.whole_kl,
            "right": sum(each.right for each in answers),
            "quoted": quoted(model, self._to_quote, generation, steering),
        }

    def none(self) -> Iterator[Entry]:
        yield Entry("no edit", minutes=0)

    def fix(self) -> Iterator[Entry]:
        lora = Lora.read(self._out / "fixed")
        minutes = json.loads((self._out / "cost.json").read_text("utf-8"))["processor minutes"]
        for strength in STRENGTHS:
            steering = Steering(lora=lora.scaled(strength))
            yield Entry(f"fix at {strength:.0%}", steering, minutes=minutes)

    def ftpo(self) -> Iterator[Entry]:
        """Of all the settings, the one that removes most, and the one that changes least."""
        trainer, tried = Ftpo(self._base, self._training), []
        prompts = self._splits.validation[:TUNING_PROMPTS]
        for setting in SETTINGS:
            for won, lora in trainer.train(setting, STOPS):
                model = self._merged(lora)
                answers = generate(model, prompts, BRIEF.but(max_tokens=64))
                left = sum(marks_written(model, answers).values())
                kl = self._trial.divergence(UNSTEERED, model)[0].worst_by_kl.whole_kl
                print(
                    f"{setting}, stopped at {won:.0%}: {left} marks left, KL {kl:.3f}", flush=True
                )
                tried.append((left, kl, lora))
        picks = {"FTPO, strongest": min(tried, key=lambda each: each[:2])}
        if (mildest := min(tried, key=lambda each: each[1])) is not picks["FTPO, strongest"]:
            picks["FTPO, mildest"] = mildest
        for name, (*_, lora) in picks.items():
            yield Entry(name, model=self._merged(lora))

    def circuit(self) -> Iterator[Entry]:
        dial = MarkChoice(self._base, self._base.markers[0])
        circuit, _ = Miner(Options(), Clock(CIRCUIT_MINUTES)).mine(self._base, CASE.model, dial)
        yield Entry(f"a circuit of {len(circuit.neurons)} neurons", Steering(circuit))

    def ban(self) -> Iterator[Entry]:
        """Every listed word that is one token, and every token that began a mark in training."""
        model = self._merged(Lora({}))
        head = model.loaded.model.lm_head
        head.bias = torch.nn.Parameter(torch.zeros(len(head.weight)), requires_grad=False)
        head.bias[meant_to_fall(self._base, self._training)] = -100
        yield Entry("a token ban", model=model)

    def prompt(self) -> Iterator[Entry]:
        """The candidate that removed most, even if `fix --endpoint` would not have kept it."""
        inputs = SearchInputs.of(self._splits.validation, self._splits.test, BRIEF)
        with closing(ResponseGenerator(self._base.backend, self._out / "cache")) as generator:
            search = find_system_prompt(
                generator, self._base.markers, inputs.within(SEARCH_REQUESTS)
            )
        best = search.candidates[0]
        yield Entry(f"a system prompt: {best.kind}", generation=BRIEF.but(system=best.addition))

    @cached_property
    def _training(self) -> list[Transcript]:
        return generate(self._base, self._splits.train[:TRAINING_PROMPTS], BRIEF)

    def _merged(self, lora: Lora) -> StudiedModel:
        model = deepcopy(self._base.loaded.model)
        # The output layer shares its weights with the embeddings, which must not change.
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
        for name, (a, b) in lora.factors.items():
            model.get_submodule(name).weight.data += b @ a
        return StudiedModel(replace(self._base.loaded, model=model), self._base.markers)


def verdict(name: str, rows: dict[str, dict[str, float]]) -> str:
    """Compare a method with the strength of `fix` whose removal is nearest to its own."""
    own = rows[name]
    fixes = (each for each in rows if each.startswith("fix"))
    fix = min(fixes, key=lambda each: abs(rows[each]["removed"] - own["removed"]))
    signs = {"worst KL": -1, "right": 1, "quoted": 1}
    worse = [key for key, sign in signs.items() if sign * (rows[fix][key] - own[key]) < 0]
    outcome = (
        f"is worse on {' and '.join(worse)}" if worse else "is no worse on any measure of harm"
    )
    return (
        f"Against {name}, which removes {own['removed']:.0%}, {fix} removes "
        f"{rows[fix]['removed']:.0%} and {outcome}."
    )


def main(folder: str, *methods: str) -> None:
    file, comparison = Path(folder, "head-to-head.json"), Comparison(Path(folder))
    rows = json.loads(file.read_text("utf-8")) if file.exists() else {}
    for method in methods or ("none", "fix", "ftpo", "ban", "prompt", "circuit"):
        entries: Callable[[], Iterator[Entry]] = getattr(comparison, method)
        begun = time.process_time()
        made = list(entries())
        took = (time.process_time() - begun) / 60
        for entry in made:
            minutes = took if entry.minutes is None else entry.minutes
            rows[entry.name] = comparison.measure(entry) | {"processor minutes": minutes}
            file.write_text(json.dumps(rows, indent=2), "utf-8")
    for name, row in rows.items():
        print(f"{name}: " + ", ".join(f"{key} {value:.4g}" for key, value in row.items()))
    for name in rows:
        if not name.startswith(("fix", "no edit")):
            print(verdict(name, rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
