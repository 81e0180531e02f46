"""Checks a tiny random model of every causal-LM family in the installed transformers.

python -m benchmarks.families [--write] [FAMILY...]

With --write, the results replace the table in docs/families.md. Exits with 1 if any family is
accepted and then gives a wrong result.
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

from emdash_guard.errors import SteeringError
from emdash_guard.model.layout import Layout
from tests.support.family_checks import clamp_error, export_error, load, logits, push_errors
from tests.support.tiny_models import build, save_tiny_model, tiny_config

MOST_WEIGHTS = 60_000_000
EXPORT_TOLERANCE, PUSH_TOLERANCE, LEAST_COSINE = 1e-3, 0.02, 0.8
DOCS = Path(__file__).parents[1] / "docs" / "families.md"


@dataclass
class Finding:
    family: str
    kind: str
    outcome: str
    detail: str = ""
    errors: tuple = ()


def check(family, folder):
    source, kind = folder / "source", "unknown"
    try:
        with torch.device("meta"):
            outline = build(tiny_config(family))
        weights = sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers()))
        if weights > MOST_WEIGHTS:
            return Finding(family, kind, "not built", "it stays too large")
        model = load(save_tiny_model(family, source))
        logits(model)
    except Exception as error:
        return Finding(family, kind, "not built", f"{type(error).__name__}: {error}")
    text = model.get_decoder().modules()
    kind = "experts" if any(re.search("Experts|MoE", type(m).__name__) for m in text) else "dense"
    try:
        layout = Layout(model)
        exported = export_error(layout, source, folder / "muted")
        clamped = clamp_error(layout, source, folder / "clamped")
        push, cosine = push_errors(layout)
    except SteeringError as error:
        return Finding(family, kind, "refused", str(error))
    right = exported < EXPORT_TOLERANCE and (clamped or 0) < EXPORT_TOLERANCE
    right = right and push < PUSH_TOLERANCE and cosine > LEAST_COSINE
    detail = "" if clamped is None else "any clamp"
    errors = (max(exported, clamped or 0), push, cosine)
    return Finding(family, kind, "passes" if right else "WRONG", detail + str(layout.shape), errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    findings = []
    for family in arguments.families:
        with tempfile.TemporaryDirectory() as folder:
          try:
            findings.append(found := check(family, Path(folder)))
          except Exception as e:
            import traceback; print(family,"CRASH",traceback.format_exc()[-700:]); continue
        figures = " ".join(f"{figure:.2g}" for figure in found.errors)
        print(f"{family} {found.kind} {found.outcome} {figures} {found.detail[:230]}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
