"""The divergence verdict on the demo model, for its circuit and for the harmful one before it."""

from pathlib import Path

from emdash_guard.harm.divergence import Budget, DamageMeter
from emdash_guard.harm.trial import TrialInputs
from emdash_guard.measuring.corpus import prompt_splits, text_splits
from emdash_guard.measuring.options import BRIEF
from emdash_guard.measuring.studied_model import load_studied_model
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.steering.circuit import load_circuit

FIRST_RELEASE = Path(__file__).parents[1] / "released" / "circuit-demo.yaml"


def test_the_shipped_circuit_is_within_the_budget_and_the_first_releases_is_not():
    inputs = TrialInputs.of(prompt_splits(), text_splits(), BRIEF)
    meter = DamageMeter(load_studied_model(find_checkpoint("demo"), dtype="float32"), bits=[6])
    meter.add(inputs.passages, inputs.passage_tokens)
    budget = Budget.of(None, meter.rounded())
    new, old = (
        budget.judge(meter.damage(load_circuit(circuit).edit), meter.rounded())
        for circuit in ("demo", FIRST_RELEASE)
    )
    assert (new.status, new.less_than_bits) == ("pass", 6)
    assert (old.status, old.worst_kind) == ("fail", "typeset")
