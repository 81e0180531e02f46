"""An engine that could not steer does not start."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from vllm import LLM
from vllm.distributed import cleanup_dist_env_and_memory

from emdash_guard.backends.vllm.launch import engine_arguments
from emdash_guard.errors import SteeringError
from emdash_guard.steering.steering import Steering
from tests.vllm_engine.engines import SMALL, Ask, assert_matches, engine, prompt
from tests.vllm_plugin.subjects import make_subject


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    return make_subject("qwen3", tmp_path_factory.mktemp("qwen3"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"load_format": "auto"}, "--load-format emdash"),
        ({"logits_processors": None}, "--logits-processors"),
        ({"additional_config": {}}, "nothing would be steered"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative"),
    ],
)
def test_options_that_would_break_steering(subject, options, message):
    with pytest.raises(Exception, match=message), engine(subject, **options):
        pass


def test_the_first_releases_command_must_be_printed_again():
    """It names no scheduler."""
    released = Path(__file__).parents[1] / "released"
    words = shlex.split((released / "serve-command.txt").read_text())
    given = {
        flag[2:].replace("-", "_"): value
        for flag, value in zip(words[3::2], words[4::2], strict=True)
    }
    del given["middleware"]
    given["logits_processors"] = [given["logits_processors"]]
    given["additional_config"] = json.loads(given["additional_config"])
    try:
        with pytest.raises(SteeringError, match=r"lacks --scheduler-cls .*serve --print` again"):
            LLM(str(released / "serve-model"), **SMALL | given)
    finally:
        cleanup_dist_env_and_memory()


def test_a_scheduler_of_the_users_own_still_steers(subject):
    with engine(subject, scheduler_cls="vllm.v1.core.sched.async_scheduler.AsyncScheduler") as llm:
        assert_matches(subject, llm, [Ask(prompt(9, 0), strength, tokens=2) for strength in (1, 0)])


def test_a_circuit_for_other_weights(subject):
    circuit = subject.circuit.model_copy(update={"fingerprint": "0" * 64})
    with pytest.raises(SteeringError, match="other weights"), engine(subject, circuit=circuit):
        pass


def test_an_edit_that_met_no_tensor(tmp_path):
    subject = make_subject("qwen3", tmp_path, clamp=0.0)
    tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    del tensors["model.layers.1.mlp.down_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(SteeringError, match=r"L1 N\d+ was not"), engine(subject, always_on=True):
        pass


def run_python(code, **environment):
    command = [sys.executable, "-c", f"from vllm import LLM, SamplingParams\n{code}"]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=900
    )


def test_a_plugin_that_was_filtered_out(subject):
    arguments = engine_arguments(Steering(circuit=subject.circuit))
    code = f"LLM({str(subject.folder)!r}, enforce_eager=True, **{arguments!r})"
    result = run_python(code, VLLM_PLUGINS="vllm_on_cpu")
    assert result.returncode
    assert "Load format `emdash` is not supported" in result.stderr


def test_being_installed_changes_nothing(subject):
    code = f"""
import sys
from vllm.v1.engine.input_processor import InputProcessor
stock = InputProcessor.process_inputs
llm = LLM({str(subject.folder)!r}, enforce_eager=True, max_model_len=64, max_num_seqs=2)
llm.generate("rain", SamplingParams(max_tokens=1, extra_args={{"emdash_circuit": "nonsense"}}))
assert InputProcessor.process_inputs is stock
print(sorted(name for name in sys.modules if name.startswith("vllm_emdash.")))
"""
    result = run_python(code)
    assert result.returncode == 0, result.stderr
    assert "['vllm_emdash.loader', 'vllm_emdash.plugin']" in result.stdout
