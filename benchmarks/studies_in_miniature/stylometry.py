"""From the stylometry study: entropy after each mark, and dash-like characters in Japanese."""

from collections import defaultdict

import numpy as np
from bench import table, with_interval

from emdash_guard.analysis.compare.counts import script
from emdash_guard.markers.sizes import count_morphemes
from emdash_guard.records.responses import read_responses
from emdash_guard.stats import intervals
from emdash_guard.stats.significance import clustered_tally, mann_whitney
from emdash_guard.stats.verdicts import ERROR_RATE
from emdash_guard.studies.entropy import STEPS, Entropy, measure_entropy
from emdash_guard.studies.entropy_contexts import MARKS, read_clauses

LOOK_ALIKES = "ー-―—–"
STUDY = "stylometry_base_vs_instruct.json"
GPT_OSS = "shaberi_ja_gpt-oss-20b_harmony.jsonl"


def entropy(bench):
    clauses = read_clauses()

    def compute(choice):
        return measure_entropy(choice.studied.loaded, "base", clauses, MARKS)

    rows = defaultdict(list)
    for gap in bench.kept("entropy", "base", clauses, Entropy, compute).gaps:
        clear = "*" * (gap.corrected_p < ERROR_RATE)
        rows[gap.mark].append(with_interval(gap.bits, "+.2f") + clear)
    yield "The base model's bits after an em dash, less another mark's (* corrected p < 0.05)."
    header = ["less", *(f"token {step + 1}" for step in range(STEPS))]
    yield table(header, [[f"`{mark}`", *cells] for mark, cells in rows.items()])


def japanese(bench):
    if not (bench.data and (bench.data / STUDY).is_file()):
        yield f"Skipped: --data names no folder that holds {STUDY}."
        return
    groups = defaultdict(list)
    for row in read_responses(bench.data / STUDY, where={"lang": "ja"}):
        groups[f"{row.record.get('family')} {row.record.get('type')}"].append(row)
    if (bench.data / GPT_OSS).is_file():
        groups["gpt-oss-20b"] = list(read_responses(bench.data / GPT_OSS))
    answers = {name: [row for row in rows if row.answer.strip()] for name, rows in groups.items()}
    survey = [
        [
            name,
            f"{len(rows)} of {len(groups[name])}",
            sum(script(row.answer) == "ja" for row in rows),
            *(sum(row.answer.count(mark) for row in rows) for mark in LOOK_ALIKES),
        ]
        for name, rows in answers.items()
    ]
    characters = [f"`{mark}` U+{ord(mark):04X}" for mark in LOOK_ALIKES]
    yield table(["model", "answered", "in Japanese", *characters], survey)
    changes = [
        [
            family,
            f"`{mark}`",
            *_change(answers[f"{family} base"], answers[f"{family} instruct"], mark),
        ]
        for family in ("gemma3", "llama3", "qwen3")
        for mark in LOOK_ALIKES[:2]
    ]
    yield table(["family", "per 1,000 morphemes", "base", "instruct", "Mann-Whitney p"], changes)


def _change(base, instruct, mark):
    cells, rates = [], []
    for rows in (base, instruct):
        counts = np.array([row.answer.count(mark) for row in rows])
        sizes = np.array([count_morphemes(row.answer) for row in rows])
        prompts = np.unique([row.prompt for row in rows], return_inverse=True)[1]
        rate = intervals.rate(clustered_tally(counts, sizes, prompts), ERROR_RATE)
        cells.append(with_interval(rate, ".1f"))
        rates.append(counts / sizes)
    return [*cells, f"{mann_whitney(*rates)[0]:.2g}"]
