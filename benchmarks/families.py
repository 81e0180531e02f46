"""Checks a tiny random model of every causal-LM family in the installed transformers.

python -m benchmarks.families [--write] [FAMILY...]

--write puts the results in recorded/families.md. The exit status is 1 if any family is accepted
and then gives a wrong result.
"""

import argparse
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from emdash_guard.errors import EmdashError, SteeringError
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.measuring.contrast import MarkChoice
from emdash_guard.measuring.options import GenerationSettings
from emdash_guard.measuring.replay import effects, lowest_replayed, replays
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import generate
from emdash_guard.model.layout import Layout
from emdash_guard.model.loading import LoadedModel
from emdash_guard.records.prompts import Prompt
from tests.support import family_checks as checks
from tests.support.tiny_models import build, save_tiny_model, tiny_config, tiny_tokenizer

MOST_WEIGHTS = 60_000_000
RECORD = Path(__file__).parent / "recorded" / "families.md"
OUTCOMES = ("pass", "refused", "wrong")


@dataclass
class Result:
    family: str
    outcome: str
    reason: str = ""
    kind: str = ""
    errors: tuple = ()
    """Of the export, of push, and push's cosine."""
    any_clamp: bool = False
    mines: bool = False


def check(family, folder):
    source = folder / "source"
    try:
        with torch.device("meta"):
            outline = build(tiny_config(family))
        if sum(tensor.numel() for tensor in outline.state_dict().values()) > MOST_WEIGHTS:
            return Result(family, "not built", "it stays too large")
        model = checks.load(save_tiny_model(family, source))
        checks.logits(model)
    except Exception as error:  # a configuration that cannot be shrunk fails in any way
        return Result(family, "not built", " ".join(str(error).split())[:150])
    classes = {type(module).__name__ for module in model.get_decoder().modules()}
    kind = "with experts" if any(re.search("Experts|MoE", name) for name in classes) else "dense"
    try:
        layout = Layout(model)
        muted = checks.export_error(layout, source, folder / "muted")
        clamped = checks.clamp_error(layout, source, folder / "clamped")
        push, cosine = checks.push_errors(layout)
    except SteeringError as error:
        return Result(family, "refused", str(error).partition(": ")[2].removesuffix("."), kind)
    exported = torch.tensor([muted, clamped or 0]).max().item()
    right = exported < checks.EXPORT_TOLERANCE and push < checks.PUSH_TOLERANCE
    errors, loaded = (exported, push, cosine), LoadedModel(model, tiny_tokenizer(), "")
    try:
        decoded = checks.decoding_error(loaded)
    except EmdashError:
        decoded = None
    if decoded is not None and not decoded < checks.EXPORT_TOLERANCE:
        return Result(family, "wrong", f"the decode loop is {decoded:.2g} off", kind, errors)
    outcome = "pass" if right and cosine > checks.LEAST_COSINE else "wrong"
    mines = decoded is not None and has_gradients(loaded)
    return Result(family, outcome, "", kind, errors, clamped is not None, mines)


def has_gradients(loaded):
    studied = StudiedModel(loaded)
    transcripts = generate(
        studied, [Prompt(prompt="Go"), Prompt(prompt="Go on")], GenerationSettings(3)
    )
    top = lowest_replayed(studied, studied.layout.mlps[-1].layer)
    choice = MarkChoice(studied, BUILT_IN["em_dash"])
    habits = (
        (replay, lambda replay=replay: choice.log_odds(replay.logits()).sum())
        for replay in replays(studied, [t.whole_answer() for t in transcripts], top)
    )
    return bool(effects(studied, habits, top).isfinite().all())


def report(results):
    def listed(wanted):
        return ", ".join(f"`{result.family}`" for result in results if wanted(result))

    lines = [f"transformers {transformers.__version__} has {len(results)} families.", ""]
    lines += ["| | built | pass | refused | wrong |", "|---|---|---|---|---|"]
    built = [result for result in results if result.outcome != "not built"]
    for kind in dict.fromkeys(["dense", "with experts", *(result.kind for result in built)]):
        own = [result.outcome for result in built if result.kind == kind]
        passed, refused, wrong = map(own.count, OUTCOMES)
        share = f"{passed} ({passed / max(len(own), 1):.1%})"
        lines.append(f"| {kind} | {len(own)} | {share} | {refused} | {wrong} |")
    unbuilt = sum(result.outcome == "not built" for result in results)
    lines += ["", f"The other {unbuilt} could not be built and run as tiny text models."]
    if errors := [result.errors for result in results if result.outcome == "pass"]:
        exported, push, cosine = zip(*errors, strict=True)
        lines.append(
            f"Among those that pass, the worst errors are {max(exported):.0e} for an export and "
            f"{max(push):.1%} for push, and the least cosine is {min(cosine):.2f}."
        )
    rows = {
        "Dense, and pass": listed(lambda r: (r.outcome, r.kind) == ("pass", "dense")),
        "With experts, and pass": listed(lambda r: (r.outcome, r.kind) == ("pass", "with experts")),
        "Pass, and can hold any clamp": listed(lambda r: r.any_clamp),
        "Pass, but the gate and `mine` cannot sample from them": listed(
            lambda r: r.outcome == "pass" and not r.mines
        ),
        "Wrong": listed(lambda r: r.outcome == "wrong"),
        "Not built": listed(lambda r: r.outcome == "not built"),
    }
    lines += ["", "| result | `model_type` |", "|---|---|"]
    lines += [f"| {title} | {families} |" for title, families in rows.items() if families]
    refusals = defaultdict(list)
    for result in results:
        if result.outcome == "refused":
            refusals[result.reason].append(f"`{result.family}`")
    lines += ["", "| refused | reason given |", "|---|---|"]
    lines += [f"| {', '.join(families)} | {reason} |" for reason, families in refusals.items()]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    results = []
    for family in arguments.families:
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = check(family, Path(folder))
            except Exception as error:  # a traceback is no refusal
                result = Result(
                    family, "wrong", f"{type(error).__name__}: {error}"[:300], "crashed"
                )
        results.append(result)
        figures = [f"{figure:.2g}" for figure in result.errors]
        print(family, result.outcome, *figures, result.reason, flush=True)
    print(f"\n{report(results)}")
    if arguments.write:
        prose, heading, _ = RECORD.read_text(encoding="utf-8").partition("\n## Results\n")
        RECORD.write_text(f"{prose}{heading}\n{report(results)}", encoding="utf-8")
    return any(result.outcome == "wrong" for result in results)


if __name__ == "__main__":
    sys.exit(main())
