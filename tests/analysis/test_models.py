import subprocess
import sys

from tests.support.tiny_models import save_tiny_model

WITHOUT_TORCH = """
import sys
from emdash_guard.cli.app import app
app(standalone_mode=False)
assert not {"torch", "transformers"} & set(sys.modules)
"""


def test_a_base_model_runs_raw_and_a_second_run_is_cached(tmp_path, data):
    base = save_tiny_model("llama", tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    chat = save_tiny_model("llama", tmp_path / "chat", seed=1)
    command = ["compare", base, chat, "--samples=2", "--max-tokens=4", f"--cache={tmp_path}/cache"]
    command += ["--device=cpu", "--where=lang=en"]

    found = [
        [c["role"], c["pairing"], *((c[s]["name"], c[s]["setting"]["format"]) for s in "ab")]
        for c in data(*command)["contrasts"]
        if c["a"]["responses"] == c["b"]["responses"] == 20
    ]
    assert found == [
        ["step", "field", ("base", "raw"), ("chat", "chat")],
        ["raw_control", "prompt", ("base", "raw"), ("chat", "raw")],
        ["format_control", "field", ("chat", "raw"), ("chat", "chat")],
    ]
    again = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *command], capture_output=True)
    assert again.returncode == 0, again.stderr
    assert b"raw-completion control" in again.stdout

    prompts = tmp_path / "prompts.txt"
    prompts.write_text("One thing\nAnother\nOne thing\n")
    own = data(*command[:-1], f"--prompts={prompts}")["contrasts"]
    assert [(c["pairing"], c["b"]["responses"]) for c in own] == [("prompt", 4)] * 3
