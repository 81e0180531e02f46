"""How often `discover` finds a habit that is not there, and misses one that is.

python -m benchmarks.discover_errors [--data FOLDER] [--splits 100]
"""

import argparse
import random
import re
from collections import defaultdict
from itertools import accumulate, islice

from wordfreq import top_n_list, word_frequency

from benchmarks.library_accuracy import share
from benchmarks.real_outputs import ESSAYS, RECORDED, STORIES, add_data_option, read_outputs
from emdash_guard.analysis.discover.diagnosis import diagnose

PHRASES = (
    "as the old ferryman used to say",
    "at the end of the day",
    "make no mistake",
    "in a manner of speaking",
    "quietly devastating",
    "and that is the whole point",
    "lo and behold",
    "for what it's worth",
    "a veritable cornucopia",
    "truth be told",
)
PLANTED_SHARE = 0.05
FEW, PLANTED_SHARE_OF_FEW = 60, 0.15
CHATS = "smollm2-360m.jsonl"


def finds_anything(answers, chance):
    shuffled = chance.sample(answers, len(answers))
    return bool(diagnose(shuffled[::2], shuffled[1::2]).habits)


def finds_planted(answers, reference, phrase, chance, planted_share=PLANTED_SHARE):
    """It counts only if a habit names the phrase, or at least half of its words."""
    planted = list(answers)
    for number in chance.sample(range(len(planted)), round(planted_share * len(planted))):
        prompt, text, truncated = planted[number]
        at = chance.choice([match.end() for match in re.finditer(r"\. |\A", text)])
        planted[number] = prompt, f"{text[:at]}{phrase.capitalize()}. {text[at:]}", truncated
    habits = diagnose(planted, reference).habits
    return any(
        phrase in text or (text in phrase and 2 * len(text.split()) >= len(phrase.split()))
        for text in (part.text for habit in habits for part in (habit, *habit.includes))
    )


def ordinary_english(chance):
    """Answers whose words are drawn at their frequencies in English."""
    words = [word for word in top_n_list("en", 50_000) if word.isalpha()]
    totals = list(accumulate(word_frequency(word, "en") for word in words))

    def sentence():
        return " ".join(chance.choices(words, cum_weights=totals, k=chance.randint(8, 22)))

    while True:
        texts = (" ".join(f"{sentence().capitalize()}." for _ in range(10)) for _ in range(FEW))
        yield [(f"Task {number}", text, False) for number, text in enumerate(texts)]


def halved(answers, chance):
    """Each answer's paragraphs, dealt out to two answers to its prompt."""
    sides = [], []
    for prompt, text, _ in answers:
        paragraphs = chance.sample(parts := text.split("\n\n"), len(parts))
        for side, own in zip(sides, (paragraphs[::2], paragraphs[1::2]), strict=True):
            side.append((prompt, "\n\n".join(own), False))
    return sides


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    parser.add_argument("--splits", type=int, default=100, help="for each story writer")
    parser.add_argument("--plantings", type=int, default=20, help="for each reference")
    arguments = parser.parse_args()
    stories, essays = defaultdict(list), defaultdict(list)
    for name, file in STORIES.items():
        stories[name] = [(o.prompt, o.text, False) for o in read_outputs(arguments.data, file)]
    for output in read_outputs(arguments.data, *ESSAYS):
        essays[output.model].append((output.prompt, output.text, False))

    chance = random.Random(0)
    print("Splits of one model's answers with any finding")
    for name, answers in stories.items():
        found = [finds_anything(answers, chance) for _ in range(arguments.splits)]
        print(f"  {name}: {share(sum(found), len(found))}", flush=True)
    found = [finds_anything(answers, chance) for answers in essays.values() for _ in range(10)]
    print(f"  {len(essays)} essay writers: {share(sum(found), len(found))}", flush=True)

    chats = {o.prompt: (o.prompt, o.text, False) for o in read_outputs(RECORDED, CHATS)}
    chats = list(chats.values())
    found = [finds_anything(chance.sample(chats, 2 * FEW), chance) for _ in range(40)]
    print(f"  {FEW} chat answers a side: {share(sum(found), len(found))}", flush=True)

    print(f"With {FEW} answers and no reference")
    found = [bool(diagnose(side).habits) for side in islice(ordinary_english(chance), 40)]
    print(f"  any finding in random English words: {share(sum(found), len(found))}", flush=True)
    found = [
        finds_planted(chance.sample(chats, FEW), None, phrase, chance, PLANTED_SHARE_OF_FEW)
        for phrase in PHRASES * 2
    ]
    print(f"  found, when planted in {PLANTED_SHARE_OF_FEW:.0%}: {share(sum(found), len(found))}")

    print(f"Found, when planted in {PLANTED_SHARE:.0%} of 300 answers")
    references = {
        "the same model, same prompts": lambda own, _: halved(own, chance),
        "another model, same prompts": lambda own, other: (own, other),
        "the same model, no prompts": lambda own, _: _unpaired(*halved(own, chance)),
    }
    for name, sides in references.items():
        found = []
        for trial in range(arguments.plantings):
            models = [stories["gpt"], stories["llama"]][:: 1 if trial // len(PHRASES) % 2 else -1]
            found.append(finds_planted(*sides(*models), PHRASES[trial % len(PHRASES)], chance))
        print(f"  against {name}: {share(sum(found), len(found))}", flush=True)


def _unpaired(ours, theirs):
    return ours, [(None, text, truncated) for _, text, truncated in theirs]


if __name__ == "__main__":
    main()
