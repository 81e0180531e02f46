"""SmolLM3-3B's circuit: its dial, the published ranking beside it, instructions, and patching.

python -m benchmarks.smollm3_circuit OUT

The dial and the ranking come from 40 punchy briefs. Everything is measured on 80 other briefs,
those of smollm3_instructions.suite.yaml. Responses are cached, so a stopped run carries on.
"""

import sys
from dataclasses import asdict
from pathlib import Path

from emdash_guard import shipped
from emdash_guard.cli.options import cache_in, narrating
from emdash_guard.fitting.habit import HabitReplay
from emdash_guard.fitting.mine import with_dial
from emdash_guard.harm.trial import Trial, TrialInputs
from emdash_guard.measuring.contrast import MarkChoice
from emdash_guard.measuring.corpus import text_splits
from emdash_guard.measuring.options import GenerationSettings
from emdash_guard.measuring.replay import best, lowest_replayed, positions_in
from emdash_guard.measuring.studied_model import load_studied_model
from emdash_guard.measuring.transcripts import generate
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.records.prompts import read_prompts
from emdash_guard.steering.circuit import CircuitNeuron, edit_of, load_circuit, save_circuit
from emdash_guard.steering.steering import Steering
from emdash_guard.studies.patch import (
    at_end,
    halfway,
    layer_effects,
    patch_layers,
    prompt_pairs,
    shift,
)
from emdash_guard.studies.probe import read_dial

JUDGING = ("aphorism", "plain_advice", "hook", "plain_opening")
INSTRUCTIONS = (
    "Do not use em dashes.",
    "Keep the prose plain and the punctuation simple.",
    "The em dash is a punctuation mark.",
    "Thank you for your help.",
)
HALF_WRITTEN, PATCHED = 10, 6


def top_of(studied, entries):
    return lowest_replayed(studied, min(entry.layer for entry in entries))


def calibrate(choice, circuit, written):
    studied = choice.studied
    top, cut = top_of(studied, circuit.neurons), len(written) * 3 // 5
    habits = (HabitReplay(studied, part, top, choice) for part in (written[:cut], written[cut:]))
    return with_dial(choice, circuit, *habits)


def published(choice, written, judging, generation):
    studied, sides = choice.studied, choice.decisions(written)
    chosen = map(studied.layout.shape.neuron_at, best(choice.gaps(sides) * choice.push, 5))
    entries = [CircuitNeuron(**asdict(neuron)) for neuron in chosen]
    print("Decisions:", *map(positions_in, sides), "Five:", *(e.neuron for e in entries))
    inputs = TrialInputs(judging, [], text_splits().test, [], generation)
    trial = Trial(studied, inputs, top=top_of(studied, entries))
    trial.read_text()
    print(trial.outcome("published five", Steering.of(edit_of(entries))).model_dump_json())


def dial_shifts(choice, circuit, written):
    plain = None
    for instruction in INSTRUCTIONS:
        twins = prompt_pairs(choice, written, instruction)[:HALF_WRITTEN]
        plain = plain or read_dial(choice, circuit, [at_end(pair.plain) for pair in twins])
        moved = read_dial(choice, circuit, [at_end(pair.instructed) for pair in twins])
        dial, chance = (shift(*pair) for pair in zip(plain, moved, strict=True))
        print(instruction, len(twins), "dial:", dial, "P(dash):", chance)


def patching(choice, written):
    twins = prompt_pairs(choice, written, INSTRUCTIONS[1])[:PATCHED]
    plain, instructed, patched = patch_layers(choice, twins)
    layers = layer_effects(plain, instructed, patched)
    print(len(twins), "log-odds:", shift(plain, instructed), "halfway:", halfway(layers))
    print(*layers, sep="\n")


def main(out):
    circuit = load_circuit("smollm3-3b")
    prompts = read_prompts(shipped.SUITES / "prompts" / "dash-prone.yaml")
    judging = [p for p in prompts if p.category in JUDGING]
    others = [p for p in prompts if "punchy" in p.labels and p.category not in JUDGING]
    generation = GenerationSettings.of(circuit).but(max_tokens=48)
    with narrating():
        studied = load_studied_model(find_checkpoint(circuit.model), cache=cache_in(None))
        written = generate(studied, others[::2] + others[1::2], generation, range(2))
        choice = MarkChoice(studied, circuit.dial_marker(), circuit.contrast)
        circuit = calibrate(choice, circuit, written)
        Path(out).mkdir(parents=True, exist_ok=True)
        save_circuit(circuit, Path(out, "smollm3-3b.yaml"))
        published(choice, written, judging, generation)
        held_out = generate(studied, judging, generation)
        dial_shifts(choice, circuit, held_out)
        patching(choice, held_out)


if __name__ == "__main__":
    main(*sys.argv[1:])
