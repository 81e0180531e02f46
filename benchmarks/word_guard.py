"""The guard for words on a real model, beside a ban on each word's last token, as in `bad_words`.

    python benchmarks/word_guard.py [--model M]

The 1,000 entries are the 200 long words that the model writes most on other prompts, every form of
`stock_words`, and a sample of `stock_phrases`. A word is broken if it is a stub of the listed one,
or is rarer in English than once in ten million words.
"""

import argparse
import random
import re
import time
from collections import Counter, defaultdict

from wordfreq import zipf_frequency

from emdash_guard import shipped
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import custom_marker
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.model.decoding import Decoder, Observer
from emdash_guard.model.loading import load_model
from emdash_guard.model.request import DEFAULT_SAMPLING, Request
from emdash_guard.records.prompts import read_prompts
from emdash_guard.steering.decoding import guarding
from emdash_guard.steering.guard.runner import PENALTY

ENTRIES, OWN_WORDS, RESPONSES, TOKENS = 1000, 200, 500, 64
RARE = 2.0
WORD = re.compile(r"[^\W\d_]+")


class LastToken(Observer):
    """Drawing again without the token gives what banning it would, and shows each intervention."""

    def __init__(self, tokenizer, entries):
        self._before, self._avoided = defaultdict(list), {}
        for entry in entries:
            for spelling in (entry, f" {entry}"):
                *before, last = tokenizer.encode(spelling, add_special_tokens=False)
                self._before[last].append(before)

    def rewrite(self, logits, rows):
        for at, row in enumerate(rows):
            logits[at, self._avoided.get((row, len(row.tokens)), [])] -= PENALTY
        return logits

    def rewinds(self, row):
        *earlier, last = row.tokens
        if not any(earlier[len(earlier) - len(b) :] == b for b in self._before.get(last, ())):
            return False
        row.rewind(len(earlier))
        self._avoided.setdefault((row, len(earlier)), []).append(last)
        return True


class Noting(Observer):
    """Keeps, for each row, the places where it was stopped and what it had written by then."""

    def __init__(self, inner):
        self.rewrite, self._inner, self.stops = inner.rewrite, inner, defaultdict(dict)

    def rewinds(self, row):
        meant = list(row.tokens)
        if not self._inner.rewinds(row):
            return False
        kept = {at: tokens for at, tokens in self.stops[row].items() if at <= len(row.tokens)}
        self.stops[row] = {len(row.tokens): meant} | kept
        return True


def replaced_words(tokenizer, row, stops):
    """Each stopped word, with the word that stands in its place."""
    text = tokenizer.decode(row.tokens)
    for at, tokens in stops.items():
        offset, meant = len(tokenizer.decode(row.tokens[:at])), tokenizer.decode(tokens)
        listed = next((w for w in WORD.finditer(meant) if w.end() > offset), None)
        start = min(offset, listed.start()) if listed else offset
        word = WORD.search(text, start)
        if listed and word and word.end() < len(text):  # a word at the very end may be cut off
            yield listed[0], word[0], start < offset


def is_broken(listed, word, mid_word):
    return zipf_frequency(word, "en") < RARE or (mid_word and listed.startswith(word))


def requests_for(path, count):
    prompts = [p for p in read_prompts(path) if p.text.isascii()]
    asked = ((prompts[n % len(prompts)], n // len(prompts)) for n in range(count))
    return [Request(p.turns, "chat", DEFAULT_SAMPLING, TOKENS, sample=n) for p, n in asked]


def entries_for(decoder):
    rows = decoder.generate(requests_for(shipped.FIXTURES / "mining" / "prompts.yaml", 200))
    written = Counter(w for row in rows for w in WORD.findall(row.response().answer.lower()))
    own = [word for word, _ in written.most_common() if len(word) >= 8][:OWN_WORDS]
    words, phrases = (
        BUILT_IN[n].phrasing.word_list.forms for n in ("stock_words", "stock_phrases")
    )
    shuffled = random.Random(0).sample(phrases, len(phrases))
    return list(dict.fromkeys([*own, *words, *shuffled]))[:ENTRIES]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    loaded = load_model(find_checkpoint(parser.parse_args().model))
    decoder, tokenizer = Decoder(loaded), loaded.tokenizer
    marker = custom_marker("listed", words=(entries := entries_for(decoder)))
    requests = requests_for(shipped.SUITES / "prompts" / "general.yaml", RESPONSES)
    print(f"{len(entries):,} entries, {len(requests)} responses of up to {TOKENS} tokens")
    for name, observer in {
        "unguarded": Observer(),
        "the guard": guarding(loaded, None, [marker])(),
        "last token": LastToken(tokenizer, entries),
    }.items():
        noting, start = Noting(observer), time.process_time()
        rows = list(decoder.generate(requests, lambda noting=noting: noting))
        seconds = time.process_time() - start
        counts = [Document(row.response().answer).count(marker) for row in rows]
        pairs = [pair for row in rows for pair in replaced_words(tokenizer, row, noting.stops[row])]
        broken = [
            f"{listed} > {word}" for listed, word, mid in pairs if is_broken(listed, word, mid)
        ]
        print(
            f"{name}: {sum(counts)} listed words in {sum(map(bool, counts))} responses; "
            f"{sum(row.rewinds for row in rows)} rewinds; {len(broken)} of {len(pairs)} "
            f"interventions left a broken word; {seconds:.0f} s\n  {', '.join(broken[:40])}",
            flush=True,
        )


if __name__ == "__main__":
    main()
