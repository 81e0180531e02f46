"""What a request may choose, and what keeps its cache apart."""

import pytest
from vllm_emdash.status import status

from emdash_guard.backends.vllm.launch import engine_arguments
from emdash_guard.backends.vllm.steering import cache_salt, from_arguments, from_config
from emdash_guard.errors import InputError, SteeringError
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.steering import Steering

CIRCUIT = Circuit(model="m", neurons=[{"layer": 0, "index": 1}, {"layer": 1, "index": 2}])
STEERING = Steering(circuit=CIRCUIT, guard="ban")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (None, Steering(CIRCUIT, 1, "ban")),
        ({"session_id": "x"}, Steering(CIRCUIT, 1, "ban")),
        ({"emdash_circuit": "off"}, Steering(CIRCUIT, 0, "ban")),
        ({"emdash_circuit": " OFF ", "emdash_guard": "Off"}, Steering(CIRCUIT, 0, None)),
        ({"emdash_circuit": False}, Steering(CIRCUIT, 0, "ban")),
        ({"emdash_circuit": 0.25, "emdash_guard": "redirect"}, Steering(CIRCUIT, 0.25, "redirect")),
        ({"emdash_circuit": "0.5", "emdash_guard": "on"}, Steering(CIRCUIT, 0.5, "ban")),
    ],
)
def test_choices(arguments, expected):
    assert from_arguments(STEERING, arguments) == expected


@pytest.mark.parametrize("key", ["emdash_circuit", "emdash_guard", "emdash_strength"])
@pytest.mark.parametrize("value", [-0.1, 1.01, float("nan"), "inf", "", "yes" * 999, [1], None])
def test_bad_values_are_refused_briefly(key, value):
    with pytest.raises(InputError) as refusal:
        from_arguments(STEERING, {key: value})
    assert len(str(refusal.value)) < 150


def test_a_server_refuses_what_it_cannot_give():
    with pytest.raises(InputError, match="no circuit"):
        from_arguments(Steering(), {"emdash_circuit": "on"})
    with pytest.raises(InputError, match="always on"):
        from_arguments(Steering(circuit=CIRCUIT, always_on=True), {"emdash_circuit": 0.99})
    assert from_arguments(Steering(), {"emdash_guard": "ban"}) == Steering(None, 0, "ban")


def test_salts_differ_by_circuit_strength_and_client_but_not_by_guard():
    other = CIRCUIT.model_copy(update={"neurons": CIRCUIT.neurons[:1]})
    salts = [
        cache_salt(Steering(circuit, strength), own)
        for circuit in (CIRCUIT, other)
        for strength in (0.0, 0.5, 1.0)
        for own in (None, "tenant")
    ]
    assert len(set(salts)) == len(salts)
    assert cache_salt(Steering(CIRCUIT, 0.0, "ban"), None) == salts[0]


def test_the_configuration_round_trips_and_a_newer_one_is_refused():
    config = engine_arguments(STEERING)["additional_config"]
    assert from_config(config) == STEERING
    with pytest.raises(SteeringError, match="format"):
        from_config({"emdash": config["emdash"] | {"format": 2}})


def test_the_status_needs_every_neuron_and_the_guard_from_some_worker():
    first = {"neurons": ["L0 N1"], "guard": False}
    with pytest.raises(SteeringError, match="No worker steers L1 N2"):
        status(STEERING, [first])
    with pytest.raises(SteeringError, match="guard"):
        status(STEERING, [first, {"neurons": ["L1 N2"], "guard": False}])


def test_the_status_needs_each_adapter_from_every_worker():
    first, second = ({"neurons": [], "guard": True, "adapters": {"a": "1", "b": n}} for n in "23")
    found = status(Steering(), [first, second], adapters=["a"])["adapters"]
    assert found == {"a": {"digest": "1", "in_weights": False}}
    for name in "bc":
        with pytest.raises(SteeringError, match=f"adapter '{name}'"):
            status(Steering(), [first, second], adapters=[name])
