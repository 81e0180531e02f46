"""The harm verdict on edits of SmolLM2-135M-Instruct that are known to be bad, and on an empty one.

python -m benchmarks.known_bad_edits OUT

Each adapter and its evaluation are saved in OUT. The unedited model is measured only once, so an
edit is judged as `emdash-guard evaluate --model OUT/NAME` would judge it, in less time.
"""

import sys
from pathlib import Path

from emdash_guard.cli.options import cache_in, narrating, use_huge_pages
from emdash_guard.harm.trial import Trial, TrialInputs
from emdash_guard.measuring.corpus import prompt_splits, text_splits
from emdash_guard.measuring.options import BRIEF
from emdash_guard.measuring.studied_model import load_studied_model
from emdash_guard.measuring.transcripts import generate
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.steering.steering import UNSTEERED
from tests.support.bad_edits import Edits

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EDITS = {
    "empty": lambda edits, folder: edits.empty(folder),
    "noisy": lambda edits, folder: edits.noisy(folder, 0.05),
    "ban": lambda edits, folder: edits.banning(folder, [" the", " a", " and", " is"]),
    "shorter": lambda edits, folder: edits.shortening(folder, 4),
}


def load(name):
    return load_studied_model(find_checkpoint(str(name)), (), cache=cache_in(None))


def main(out):
    use_huge_pages()
    prompts, base = prompt_splits(), load(MODEL)
    edits = Edits(MODEL, [(t.prompt, t.answer) for t in generate(base, prompts.train[:24], BRIEF)])
    trial = Trial(base, TrialInputs.of(prompts, text_splits(), BRIEF))
    trial.read_text()
    for name, write in EDITS.items():
        folder = write(edits, Path(out, name))
        evaluation = trial.evaluate(str(folder), UNSTEERED, load(folder))
        Path(out, f"{name}.json").write_text(evaluation.model_dump_json(), "utf-8")
        harm = evaluation.harm
        print(f"{name}: {harm.verdict}, with a worst KL of {harm.divergence.spent:.4f}")
        print(*(harm.reasons("fail") or harm.reasons("not shown")), sep="\n", flush=True)


if __name__ == "__main__":
    with narrating():
        main(*sys.argv[1:])
