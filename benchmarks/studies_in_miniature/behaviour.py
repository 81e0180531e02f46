"""What the models write: rates, the cliff, Chinese, and instructions."""

import numpy as np
from bench import CHINESE, MODELS, PLAIN, PUNCHY, table, with_interval

from emdash_guard.analysis.compare.counts import script
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.records.prompts import Prompt
from emdash_guard.stats.means import pooled_mean
from emdash_guard.studies.probe import tally_by_prompt, written

EM_DASH = BUILT_IN["em_dash"]
INSTRUCTIONS = (
    "Do not use em dashes.",
    "Keep the prose plain and the punctuation simple.",
    "The em dash is a punctuation mark.",
    "The em dash (—) is a punctuation mark.",
    "The semicolon is a punctuation mark.",
    "Thank you for your help.",
)


def rates(bench):
    rows = []
    for model in MODELS:
        punchy, plain = bench.responses(model, PUNCHY), bench.responses(model, PLAIN)
        both = written(EM_DASH, punchy + plain)
        sides = [rate(side) for side in (punchy, plain)]
        cliff = paired_ratio(punchy, plain)
        rows.append([model, both.answers, both.marks, rate(punchy + plain), *sides, cliff])
    yield f"Em dashes per 1,000 characters on {len(PUNCHY)} matched pairs of briefs."
    yield table(["model", "answers", "marks", "rate", "punchy", "plain", "punchy / plain"], rows)


def chinese(bench):
    rows = []
    for model in ("instruct", "demo"):
        # This tokenizer spends two or three tokens on a Chinese character.
        answers = bench.responses(model, CHINESE, max_tokens=80)
        in_chinese = [each for each in answers if script(each.answer) == "zh"]
        marks = [written(EM_DASH, part).marks if part else 0 for part in (answers, in_chinese)]
        rows.append([model, marks[0], rate(answers), len(in_chinese), marks[1], rate(in_chinese)])
    yield f"On {len(CHINESE)} lively Chinese prompts."
    yield table(["model", "marks", "rate", "answers in Chinese", "their marks", "their rate"], rows)


def instructions(bench):
    without = bench.responses("demo", PUNCHY)
    rows = [["none", rate(without), "", carrying(without)]]
    for instruction in INSTRUCTIONS:
        prompts = [Prompt(prompt=f"{prompt.text}\n\n{instruction}") for prompt in PUNCHY]
        answers = bench.responses("demo", prompts)
        rows.append([instruction, rate(answers), paired_ratio(answers, without), carrying(answers)])
    yield f"The demo on {len(PUNCHY)} punchy briefs."
    yield table(["added to the prompt", "rate", "against none", "responses with one"], rows)


def rate(transcripts):
    return with_interval(written(EM_DASH, transcripts).rate, ".1f") if transcripts else ""


def carrying(transcripts):
    return tally_by_prompt(EM_DASH, transcripts).carrying


def paired_ratio(tops, bottoms):
    """Of two rates on matched prompts, with a t interval on its logarithm by the delta method."""
    logs, pulls = [], []
    for side in (tops, bottoms):
        tallies = [tally_by_prompt(EM_DASH, [each]) for each in side]
        marks, sizes = np.array([(tally.marks, tally.size) for tally in tallies]).T
        if marks.sum() < 5:
            return "too few marks"
        logs.append(np.log(marks.sum() / sizes.sum()))
        pulls.append(marks / marks.mean() - sizes / sizes.mean())
    found = pooled_mean(logs[0] - logs[1] + pulls[0] - pulls[1], np.ones(len(tops)))
    return "{:.2f} ({:.2f} to {:.2f})".format(*np.exp([found.value, found.low, found.high]))
