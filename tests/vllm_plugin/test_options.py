"""Options that no CPU engine can be started with. Their names are checked on the real engine."""

from dataclasses import replace
from functools import reduce
from types import SimpleNamespace

import pytest
from vllm_emdash.config import checked_steering

from emdash_guard.backends.vllm.launch import engine_arguments
from emdash_guard.errors import SteeringError
from emdash_guard.markers.marker import custom_marker
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.steering import Steering

STEERING = Steering(circuit=Circuit(model="m", neurons=[{"layer": 0, "index": 1}]))


class Section(SimpleNamespace):
    def __getattr__(self, _name):
        return 0


def config(steering, path, value):
    arguments = engine_arguments(steering)
    sections = ("model", "parallel", "load", "cache", "kernel", "scheduler")
    whole = Section(**arguments, **{f"{name}_config": Section(**arguments) for name in sections})
    *parents, name = path.split(".")
    setattr(reduce(getattr, parents, whole), name, value)
    return whole


@pytest.mark.parametrize(
    ("path", "message", "needs_circuit"),
    [
        ("parallel_config.enable_batch_sharded_sampling", "batch-sharded", False),
        ("parallel_config.enable_elastic_ep", "elastic", False),
        ("parallel_config.use_ubatching", "micro-batching", True),
        ("parallel_config.prefill_context_parallel_size", "context parallelism", True),
        ("model_config.enable_sleep_mode", "sleep", True),
        ("kernel_config.monokernel", "--monokernel", True),
        ("weight_transfer_config", "weight transfer", True),
        ("kv_transfer_config", "KV connector", True),
    ],
)
def test_conflicts(path, message, needs_circuit):
    with pytest.raises(SteeringError, match=message):
        checked_steering(config(STEERING, path, 2))
    if needs_circuit:
        assert checked_steering(config(Steering(), path, 2)) == Steering()


@pytest.mark.parametrize("steering", [STEERING, Steering(guard="ban")])
def test_a_command_without_a_scheduler_must_be_printed_again(steering):
    with pytest.raises(SteeringError, match=r"lacks --scheduler-cls .*serve --print` again"):
        checked_steering(config(steering, "scheduler_config.scheduler_cls", None))


def test_another_scheduler_is_refused_only_with_the_dial_or_words():
    own = ("scheduler_config.scheduler_cls", "mine.Scheduler")
    assert checked_steering(config(STEERING, *own)) == STEERING
    for needs_ours in ({"dial": "on"}, {"words": (custom_marker("w", words=["delve"]),)}):
        with pytest.raises(SteeringError, match="lacks --scheduler-cls"):
            checked_steering(config(replace(STEERING, **needs_ours), *own))


def test_the_rust_front_end():
    with pytest.raises(SteeringError, match="Rust"):
        checked_steering(config(STEERING, "lora_config", None), rust_front_end=True)


@pytest.mark.parametrize("path", ["kv_transfer_config", "kernel_config.monokernel"])
def test_options_that_would_mix_up_or_bypass_adapters(path):
    whole = config(Steering(), path, 2)
    whole.lora_config = 1
    with pytest.raises(SteeringError, match="adapters"):
        checked_steering(whole)
