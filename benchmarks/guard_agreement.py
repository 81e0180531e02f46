"""Whether the guard stops just what the gate counts, when real outputs are put through it.

    python -m benchmarks.guard_agreement [--data FOLDER] [--tokenizer NAME]

Each output is tried as it is, and again with a comma in place of everything that the gate counts.
"""

import argparse
import time

from benchmarks.real_outputs import add_data_option, read_all
from emdash_guard.markers import library
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.dashes import POSSIBLE_DASH
from emdash_guard.markers.marker import custom_marker
from tests.support.guarded_text import SMOL, guarded, marks, without_marks

# The guard blocks a stock word in every sense, so it is compared with a count of the plain list.
WORDS = (custom_marker("words", words=library.WORDS, inflect=True), BUILT_IN["stock_phrases"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add_data_option(parser)
    parser.add_argument("--tokenizer", default=SMOL)
    options = parser.parse_args()
    texts = [output.text for output in read_all(options.data)]
    for name, bare, words in [
        ("dashes", False, ()),
        ("dashes and stock words", False, WORDS),
        ("a bare processor", True, ()),
    ]:
        under, clean = guarded(options.tokenizer, bare), [without_marks(t, words) for t in texts]
        marked = [text for text in texts if marks(text, words)]
        stopped = sum(not under.can_write(text, words=words) for text in marked)
        wrong = list(filter(None, (under.disagreement(text, words) for text in marked)))
        tokens = [under.encode(text) for text in clean]
        under.draft(words=words).add(0)
        start = time.process_time()
        changed = sum(under.stop(each, words=words) is not None for each in tokens)
        microseconds = 1e6 * (time.process_time() - start) / sum(map(len, tokens))
        alike = sum(len(POSSIBLE_DASH.findall(text)) for text in clean)
        print(
            f"{name}: changed {changed} of {len(clean):,} outputs with no mark, which hold "
            f"{alike:,} look-alikes; stopped {stopped:,} of {len(marked):,} with a mark, and "
            f"disagreed with the gate on {len(wrong)}; {microseconds:.0f} µs a token",
            *wrong[:10],
            sep="\n  ",
            flush=True,
        )


if __name__ == "__main__":
    main()
