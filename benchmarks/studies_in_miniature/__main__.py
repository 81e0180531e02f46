"""Repeats the two em dash studies on SmolLM2-135M, and prints the findings as Markdown.

    python benchmarks/studies_in_miniature [STAGE...] [--data FOLDER] [--work FOLDER]

Whatever a model computes is kept in the work folder, so a run that was stopped carries on.
"""

import argparse
from pathlib import Path

import behaviour
import internals
import stylometry
from bench import Bench

from emdash_guard.cli.options import narrating

STAGES = {
    "rates": behaviour.rates,
    "chinese": behaviour.chinese,
    "instructions": behaviour.instructions,
    "separation": internals.separations,
    "dial": internals.dial_shifts,
    "patching": internals.patching,
    "overlap": internals.overlap,
    "entropy": stylometry.entropy,
    "japanese": stylometry.japanese,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(STAGES))
    parser.add_argument("--data", type=Path, help="the folder of public outputs, for `japanese`")
    parser.add_argument("--work", type=Path, default=Path("emdash-runs/studies"))
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - STAGES.keys():
        parser.error(f"no stage is called {min(unknown)}")
    with narrating() as say:
        bench = Bench(arguments.work, arguments.data, say)
        for name in arguments.stages or STAGES:
            print(f"## {name}\n", flush=True)
            for paragraph in STAGES[name](bench):
                print(paragraph, end="\n\n", flush=True)


main()
