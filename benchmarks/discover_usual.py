"""Write the figures that `discover` compares the built-in markers with, when it has no reference.

python -m benchmarks.discover_usual [--data FOLDER]

Run it again after adding or changing a built-in marker.
"""

import argparse
import json
from collections import defaultdict
from statistics import median

from benchmarks.real_outputs import ESSAYS, add_data_option
from emdash_guard import shipped
from emdash_guard.analysis.discover.known import USUAL_FIGURES
from emdash_guard.gate.cases import load_suite
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.document import Document
from emdash_guard.records.responses import read_responses

# suites/habits.suite.yaml uses the same three, and says why it leaves out Qwen3's base model.
BASE_MODELS = (
    "llama3-8b-base",
    "hf.co/QuantFactory/Meta-Llama-3.1-8B-GGUF:Q4_K_M",
    "gemma3-27b-base",
)
SOURCE = (
    "Counted in the English essays that Llama 3 8B, Llama 3.1 8B and Gemma 3 27B, as base models, "
    'wrote for the study "On LLM Writing Style, Revisited" (Flowers-of-Romance/llm-stylometry, '
    "CC0). Each figure is the median of the three, and rates are per 1,000 words. The essays were "
    "cut short, so a marker of endings has its limit in suites/habits.suite.yaml instead, or else "
    "the limit there on closing offers."
)


def usual_figures(data):
    essays = defaultdict(list)
    for file in ESSAYS:
        for row in read_responses(data / file, where=["lang=en"]):
            if row.record.get("model") in BASE_MODELS and row.answer.strip():
                essays[row.record.get("model")].append(Document(row.answer))

    def figures(marker):
        rates, shares = [], []
        for documents in essays.values():
            counts = [document.count(marker) for document in documents]
            rates.append(1000 * sum(counts) / sum(d.size("words") for d in documents))
            shares.append(sum(map(bool, counts)) / len(counts))
        return {"rate": round(median(rates), 2), "share": round(median(shares), 2)}

    cases = load_suite(shipped.SUITES / "habits.suite.yaml")
    limits = {case.marker.name: case.test.share.max for case in cases if case.test.share}
    return {
        "source": SOURCE,
        "words": sum(d.size("words") for documents in essays.values() for d in documents),
        "base_models": {name: figures(m) for name, m in BUILT_IN.items() if not m.at_ending},
        "shipped_limits": {
            name: limits.get(name, limits["closing_offer"])
            for name, marker in BUILT_IN.items()
            if marker.at_ending
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    figures = usual_figures(parser.parse_args().data)
    USUAL_FIGURES.parent.mkdir(exist_ok=True)
    USUAL_FIGURES.write_text(json.dumps(figures, indent=1) + "\n")
    print(f"Wrote {USUAL_FIGURES}.")


if __name__ == "__main__":
    main()
