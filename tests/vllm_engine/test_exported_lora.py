"""Stock vLLM, started as `export` says, gives the logprobs of the hooked model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from emdash_guard.steering.edit import Edit
from tests.support.checkpoints import dequantised, save_mxfp4
from tests.support.loras import FIXED, TinyBase, random_lora

# A dense model, and each way in which experts are written.
FAMILIES = ("llama", "mixtral", "qwen3_moe", "granitemoe", "mxfp4")
TOKENS = list(range(40, 48))
TOLERANCE = 1e-3


def exported(family, folder):
    """The command that serves a circuit on top of a fix, and then that fix alone."""
    if family == "mxfp4":
        base = TinyBase(dequantised(save_mxfp4(folder / "base")), folder)
    else:
        base = TinyBase.save(family, folder)
    fix = random_lora(base.model, FIXED, rank=16, layers=[1], size=0.05)
    fix.completed(base.model).save(folder / "fix", str(folder / "base"))
    command, edit = base.export("both", "lora", fix, base.circuit())
    edits = [Edit(), edit, Edit(lora=fix)]
    return [*command, f"fix={folder / 'fix'}"], [base.logprobs(TOKENS, e)[-1] for e in edits]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """One process runs every engine, since importing vLLM takes longer than starting one."""
    cases = {family: exported(family, tmp_path_factory.mktemp(family)) for family in FAMILIES}
    file = tmp_path_factory.mktemp("stock") / "jobs.json"
    file.write_text(json.dumps([{"command": c, "tokens": TOKENS} for c, _ in cases.values()]))
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("stock_engine.py"), file],
        env=os.environ | {"VLLM_PLUGINS": "vllm_on_cpu"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    found = json.loads(file.read_text())
    return {family: (found[at], cases[family][1]) for at, family in enumerate(FAMILIES)}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_request_gets_its_own_edit_and_no_other(served, family):
    found, hooked = served[family]
    errors = [
        [max(abs(logprob - row[token].item()) for token, logprob in top) for row in hooked]
        for top in found
    ]
    for request, own in enumerate(errors):
        assert own.pop(request) < TOLERANCE, errors
        assert min(own) > 5 * TOLERANCE, errors
