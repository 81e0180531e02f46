"""What a request may choose, and what keeps its cache apart."""

import pytest
from vllm_emdash.status import status

from emdash_guard.backends.vllm.launch import engine_arguments
from emdash_guard.backends.vllm.steering import Choice, ServedSteering, read_steering
from emdash_guard.errors import InputError, SteeringError
from emdash_guard.steering.circuit import Circuit

CIRCUIT = Circuit(model="m", neurons=[{"layer": 0, "index": 1}, {"layer": 1, "index": 2}])
STEERING = ServedSteering(circuit=CIRCUIT, guard="ban")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (None, Choice(1, "ban")),
        ({"session_id": "x"}, Choice(1, "ban")),
        ({"emdash_circuit": "off"}, Choice(0, "ban")),
        ({"emdash_circuit": " OFF ", "emdash_guard": "Off"}, Choice(0, None)),
        ({"emdash_circuit": False}, Choice(0, "ban")),
        ({"emdash_circuit": 0.25, "emdash_guard": "redirect"}, Choice(0.25, "redirect")),
        ({"emdash_circuit": "0.5", "emdash_guard": "on"}, Choice(0.5, "ban")),
    ],
)
def test_choices(arguments, expected):
    assert STEERING.choice(arguments) == expected


@pytest.mark.parametrize("key", ["emdash_circuit", "emdash_guard", "emdash_strength"])
@pytest.mark.parametrize("value", [-0.1, 1.01, float("nan"), "inf", "", "yes" * 999, [1], None])
def test_bad_values_are_refused_briefly(key, value):
    with pytest.raises(InputError) as refusal:
        STEERING.choice({key: value})
    assert len(str(refusal.value)) < 150


def test_a_server_refuses_what_it_cannot_give():
    with pytest.raises(InputError, match="no circuit"):
        ServedSteering().choice({"emdash_circuit": "on"})
    with pytest.raises(InputError, match="always on"):
        ServedSteering(circuit=CIRCUIT, always_on=True).choice({"emdash_circuit": 0.99})
    assert ServedSteering().choice({"emdash_guard": "ban"}) == Choice(0, "ban")


def test_salts_differ_by_circuit_strength_and_client_but_not_by_guard():
    other = ServedSteering(circuit=CIRCUIT.model_copy(update={"neurons": CIRCUIT.neurons[:1]}))
    salts = [
        steering.cache_salt(Choice(strength, None), own)
        for steering in (STEERING, other)
        for strength in (0.0, 0.5, 1.0)
        for own in (None, "tenant")
    ]
    assert len(set(salts)) == len(salts)
    assert STEERING.cache_salt(Choice(0.0, "ban"), None) == salts[0]


def test_the_configuration_round_trips_and_a_newer_one_is_refused():
    config = engine_arguments(STEERING)["additional_config"]
    assert read_steering(config) == STEERING
    with pytest.raises(SteeringError, match="format"):
        read_steering({"emdash": config["emdash"] | {"format": 2}})


def test_the_status_needs_every_neuron_and_the_guard_from_some_worker():
    first = {"neurons": ["L0 N1"], "guard": False}
    with pytest.raises(SteeringError, match="No worker steers L1 N2"):
        status(STEERING, [first])
    with pytest.raises(SteeringError, match="guard"):
        status(STEERING, [first, {"neurons": ["L1 N2"], "guard": False}])
