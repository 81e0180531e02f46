"""What happens inside: separation, the dial under instructions, patching, and two ways to mine."""

import numpy as np
from behaviour import INSTRUCTIONS
from bench import MODELS, PLAIN, PUNCHY, table, with_interval

from emdash_guard.gate.separation import Contexts, at_marks, separation
from emdash_guard.measuring.corpus import pair_splits, prompt_splits
from emdash_guard.measuring.options import PUBLISHED_SIZE
from emdash_guard.measuring.replay import best, positions_in
from emdash_guard.model.shape import Neuron
from emdash_guard.report import studies as patch_report
from emdash_guard.studies.patch import Patching, at_end, patch, prompt_pairs, shift
from emdash_guard.studies.probe import contexts_of, excerpts_of, read_dial, require_family

HALF_WRITTEN = 24
PATCHED = 16
MINING_PROMPTS = 96
POOL = 442
"""The size of the study's pool of candidates."""
Readings = tuple[list[float], list[float]]


def separations(bench):
    written = bench.responses("demo", PUNCHY) + bench.responses("demo", PLAIN)
    saved = bench.kept(
        "contexts", "demo", written, Contexts, lambda demo: contexts_of(demo, "demo", written)
    )
    require_family([bench.checkpoint(model) for model in MODELS], bench.circuit, saved)
    contexts, marked = saved.contexts, at_marks(saved.contexts)
    dials, rows = {}, []
    for model in MODELS:
        dials[model], chances = _readings(bench, model, saved, lambda _: excerpts_of(saved))
        found = with_interval(separation(contexts, dials[model]), ".2f")
        rows.append([model, found, f"{chances[marked].mean():.2%}"])
    yield f"{marked.sum()} dash and {(~marked).sum()} comma contexts of {len(contexts)} prompts."
    yield table(["model", "separation", "P(dash) at dash contexts"], rows)
    pairs = [("instruct", "base"), ("demo", "instruct"), ("comma", "instruct")]
    pairs += [("masked", "instruct"), ("masked", "comma")]
    changes = [
        [f"{a} less {b}", with_interval(separation(contexts, dials[a] - dials[b]), "+.3f")]
        for a, b in pairs
    ]
    yield table(["paired", "change"], changes)


def dial_shifts(bench):
    written = bench.responses("demo", PUNCHY)

    def read(instruction, side):
        def excerpts(demo):
            twins = prompt_pairs(demo, written, instruction)[:HALF_WRITTEN]
            return [at_end(getattr(each, side)) for each in twins]

        return _readings(bench, "demo", [written, instruction, side, HALF_WRITTEN], excerpts)

    dial, chance = read(INSTRUCTIONS[0], "plain")
    rows = []
    for instruction in INSTRUCTIONS:
        moved, new_chance = read(instruction, "instructed")
        changes = [shift(*pair).change for pair in ((dial, moved), (chance, new_chance))]
        cells = [with_interval(change, "+.3f") for change in changes]
        rows.append([instruction, *cells, (new_chance >= 0.5).sum()])
    yield f"{len(dial)} answers, at dial {dial.mean():.2f}, P(dash) {chance.mean():.2f}."
    yield table(["added to the prompt", "shift in the dial", "in P(dash)", "still above 0.5"], rows)


def patching(bench):
    written = bench.responses("demo", PUNCHY) + bench.responses("demo", PLAIN)
    asked = (written, INSTRUCTIONS[0], bench.circuit, PATCHED)
    found = bench.kept("patching", "demo", asked, Patching, lambda s: patch(s, "demo", *asked))
    yield patch_report.summary(found)
    yield f"Whole change in log-odds: {with_interval(found.log_odds.change, '+.2f')}."
    layers = [
        [each.layer, with_interval(each.change, "+.3f"), with_interval(each.share, ".0%")]
        for each in found.layers
    ]
    yield table(["layer", "change in log-odds", "share"], layers)
    strongest = found.upstream[: patch_report.COMPONENTS_SHOWN]
    feeders = [[each.component, with_interval(each.drop, "+.2f")] for each in strongest]
    yield table(["component", "drop in the dial"], feeders)
    yield from found.notes


def overlap(bench):
    mined = bench.responses("demo", prompt_splits().train[:MINING_PROMPTS])
    parts = pair_splits()
    pairs = parts.train + parts.validation + parts.test

    # Two halves of the generations show how much overlap sampling noise alone leaves.
    rankings = {
        "generations": _rankings(bench, mined, lambda demo: demo.decisions(mined)),
        "pairs": _rankings(bench, pairs, lambda demo: demo.in_pairs(pairs)),
        "one half": _rankings(bench, mined[::2], lambda demo: demo.decisions(mined[::2])),
        "the other": _rankings(bench, mined[1::2], lambda demo: demo.decisions(mined[1::2])),
    }
    marks, commas = map(positions_in, bench.choice("demo").decisions(mined))
    yield f"{marks} dash and {commas} comma decisions from generations."
    yield _shared_neurons(rankings)
    pool = rankings["pairs"]["gap"]
    five = rankings["generations"]["gap x push"][:5]
    places = [f"{n}: {pool.index(n) + 1 if n in pool else 'absent'}" for n in five]
    yield f"The generations' top five, among the pairs' {POOL} largest gaps: {'; '.join(places)}."


def _shared_neurons(rankings):
    sizes = (5, PUBLISHED_SIZE, POOL)
    rows = [
        [f"{a}, {b}", name, *(len({*ranked[:n]} & {*rankings[b][name][:n]}) for n in sizes)]
        for a, b in (("generations", "pairs"), ("one half", "the other"))
        for name, ranked in rankings[a].items()
    ]
    return table(["mined from", "ranking", *(f"shared of {size}" for size in sizes)], rows)


def _rankings(bench, inputs, sides):
    def compute(demo):
        gap = demo.gaps(sides(demo))
        scores = {"gap": gap.abs(), "gap x push": gap * demo.push}
        neuron_at = demo.studied.layout.shape.neuron_at
        return {name: [*map(neuron_at, best(score, POOL))] for name, score in scores.items()}

    return bench.kept("rankings", "demo", [inputs, POOL], dict[str, list[Neuron]], compute)


def _readings(bench, model, inputs, excerpts):
    def compute(subject):
        return tuple(each.tolist() for each in read_dial(subject, bench.circuit, excerpts(subject)))

    return np.array(bench.kept("dial", model, [inputs, bench.circuit.digest()], Readings, compute))
