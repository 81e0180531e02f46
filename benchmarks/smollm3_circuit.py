"""SmolLM3-3B's circuit: its dial, the published ranking beside it, instructions, and patching.

python -m benchmarks.smollm3_circuit OUT

The dial and the ranking come from 40 punchy briefs. Everything is measured on 80 other briefs,
those of smollm3_instructions.suite.yaml. Responses are cached, so a stopped run carries on.
"""

import sys
from dataclasses import asdict
from pathlib import Path

from emdash_guard import shipped
from emdash_guard.cli.model_options import cache_in, narrating
from emdash_guard.files.prompts import read_prompts
from emdash_guard.mining.calibration import with_dial
from emdash_guard.mining.contrast import decisions, positions_in
from emdash_guard.mining.corpus import text_parts
from emdash_guard.mining.damage import DamageMeter
from emdash_guard.mining.habit import HabitReplay
from emdash_guard.mining.options import Asking
from emdash_guard.mining.replay import lowest_replayed
from emdash_guard.mining.scores import best, gaps
from emdash_guard.mining.subject import load_subject
from emdash_guard.mining.transcripts import generate
from emdash_guard.mining.trial import Trial
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.research.patching.alignment import twins_of
from emdash_guard.research.patching.patch import at_end, halfway, layer_effects, patch_layers, shift
from emdash_guard.research.probing.reading import read_dial
from emdash_guard.steering.circuit import CircuitNeuron, load_circuit, save_circuit
from emdash_guard.steering.steering import Steering

JUDGING = ("aphorism", "plain_advice", "hook", "plain_opening")
INSTRUCTIONS = (
    "Do not use em dashes.",
    "Keep the prose plain and the punctuation simple.",
    "The em dash is a punctuation mark.",
    "Thank you for your help.",
)
HALF_WRITTEN, PATCHED = 10, 6


def top_of(subject, entries):
    return lowest_replayed(subject, min(entry.layer for entry in entries))


def calibrate(subject, circuit, written):
    top, cut = top_of(subject, circuit.neurons), len(written) * 3 // 5
    habits = (HabitReplay(subject, part, top) for part in (written[:cut], written[cut:]))
    return with_dial(subject, circuit, *habits)


def published(subject, written, judging, asking):
    sides = decisions(written)
    chosen = map(subject.layout.shape.neuron_at, best(gaps(subject, *sides) * subject.push, 5))
    entries = [CircuitNeuron(**asdict(neuron)) for neuron in chosen]
    print("Decisions:", *map(positions_in, sides), "Five:", *(e.neuron for e in entries))
    text = DamageMeter(subject, top_of(subject, entries))
    text.add(text_parts().final)
    trial = Trial(subject, judging, text, asking)
    outcome, _ = trial.run("published five", Steering.of_entries(entries))
    print(trial.unsteered.model_dump_json(), outcome.model_dump_json(), sep="\n")


def dial_shifts(subject, circuit, written):
    plain = None
    for instruction in INSTRUCTIONS:
        twins = twins_of(subject, written, instruction)[:HALF_WRITTEN]
        plain = plain or read_dial(subject, circuit, [at_end(pair.plain) for pair in twins])
        moved = read_dial(subject, circuit, [at_end(pair.instructed) for pair in twins])
        dial, chance = (shift(*pair) for pair in zip(plain, moved, strict=True))
        print(instruction, len(twins), "dial:", dial, "P(dash):", chance)


def patching(subject, written):
    twins = twins_of(subject, written, INSTRUCTIONS[1])[:PATCHED]
    plain, instructed, patched = patch_layers(subject, twins)
    layers = layer_effects(plain, instructed, patched)
    print(len(twins), "log-odds:", shift(plain, instructed), "halfway:", halfway(layers))
    print(*layers, sep="\n")


def main(out):
    circuit = load_circuit("smollm3-3b")
    prompts = read_prompts(shipped.SUITES / "prompts" / "dash-prone.yaml")
    judging = [p for p in prompts if p.category in JUDGING]
    others = [p for p in prompts if "punchy" in p.labels and p.category not in JUDGING]
    asking = Asking.of(circuit).but(max_tokens=48)
    with narrating():
        subject = load_subject(find_checkpoint(circuit.model), cache=cache_in(None))
        written = generate(subject, others[::2] + others[1::2], asking, range(2))
        circuit = calibrate(subject, circuit, written)
        Path(out).mkdir(parents=True, exist_ok=True)
        save_circuit(circuit, Path(out, "smollm3-3b.yaml"))
        published(subject, written, judging, asking)
        held_out = generate(subject, judging, asking)
        dial_shifts(subject, circuit, held_out)
        patching(subject, held_out)


if __name__ == "__main__":
    main(*sys.argv[1:])
