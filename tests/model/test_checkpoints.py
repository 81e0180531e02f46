"""Finding, identifying and loading a model's files."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import normalizers

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.generate import ResponseGenerator
from emdash_guard.backends.select import open_backend
from emdash_guard.errors import BackendError, InputError
from emdash_guard.model import digests
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.model.loading import check_round_trip, load_model
from tests.support.asking import ask, responses
from tests.support.loopback import LoopbackServer, dead_url
from tests.support.tiny_models import save_tiny_model, tiny_model, tiny_tokenizer


@pytest.fixture
def folder(tmp_path):
    return save_tiny_model("llama", tmp_path / "model")


def backend_for(path, **settings):
    return open_backend(BackendSettings(str(path), device="cpu", **settings))


def python(code, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def drop_one_tensor(path):
    save_file(dict(list(load_file(path).items())[1:]), path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


def test_identity_follows_content_and_the_fingerprint_only_weights(folder, tmp_path):
    def marks(path, **settings):
        backend = backend_for(path, **settings)
        return backend.identity(), backend.describe()["fingerprint"]

    identity, fingerprint = marks(folder)
    assert marks(shutil.copytree(folder, tmp_path / "copy")) == (identity, fingerprint)
    narrower = marks(folder, dtype="bf16")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    retemplated = marks(folder)
    retrained = marks(save_tiny_model("llama", folder, seed=1))
    assert len({identity, narrower[0], retemplated[0], retrained[0]}) == 4
    assert fingerprint == narrower[1] == retemplated[1] != retrained[1]


def test_a_remembered_digest_sees_a_change_that_keeps_size_and_date(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "user_cache_path", lambda _: tmp_path)
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)
    path = tmp_path / "weights"
    path.write_bytes(b"a" * 2**24)
    before, stat = digests.file_digest(path), path.stat()
    assert [note.read_text() for note in (tmp_path / "digests").iterdir()] == [before]
    path.write_bytes(b"b" * 2**24)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert digests.file_digest(path) != before


def test_weights_that_change_during_a_run_are_an_error(folder):
    backend = backend_for(folder)
    backend.identity()
    save_tiny_model("llama", folder, seed=1)
    with pytest.raises(BackendError, match="changed during this run"):
        responses(backend, [ask()])


def test_a_cached_run_never_imports_torch(folder, tmp_path):
    [first] = ResponseGenerator(backend_for(folder), tmp_path).respond([ask(max_tokens=4)])
    result = python(f"""
import pathlib, sys
from emdash_guard.backends.select import BackendSettings, open_backend
from emdash_guard.backends.generate import ResponseGenerator
from tests.support.asking import ask
open_backend(BackendSettings({str(folder)!r})).identity()
backend = open_backend(BackendSettings({str(folder)!r}, device="cpu"))
generator = ResponseGenerator(backend, pathlib.Path({str(tmp_path)!r}))
[response] = generator.respond([ask(max_tokens=4)])
backend.describe(), backend.close()
print(ascii(response.answer), {{"torch", "transformers"}} & set(sys.modules))
""")
    assert result.stdout == f"{first.answer!a} set()\n", result.stderr


def test_an_adapter_is_merged_and_must_fit(folder, tmp_path):
    config = LoraConfig(r=2, target_modules=["down_proj"], init_lora_weights=False)
    adapted, adapter = get_peft_model(tiny_model("llama"), config), tmp_path / "adapter"
    adapted.peft_config["default"].base_model_name_or_path = str(folder)
    adapted.save_pretrained(adapter)
    loaded, tokens = load_model(str(adapter), device="cpu"), torch.tensor([[1, 2, 3]])
    torch.testing.assert_close(loaded.model(tokens).logits, adapted(tokens).logits)
    assert not any("lora" in name for name in loaded.model.state_dict())
    assert loaded.fingerprint != find_checkpoint(str(folder)).fingerprint()
    drop_one_tensor(adapter / "adapter_model.safetensors")
    with pytest.raises(BackendError, match="missing adapter keys"):
        load_model(str(adapter), device="cpu")


def test_damaged_incomplete_and_pickled_weights_are_refused(folder):
    weights = folder / "model.safetensors"
    drop_one_tensor(weights)
    with pytest.raises(BackendError, match="lacks 1 of its weights"):
        load_model(str(folder))
    weights.write_bytes(b"half a download")
    with pytest.raises(BackendError, match="Cannot load"):
        load_model(str(folder))
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="Only safetensors"):
        load_model(str(folder))


def test_a_models_own_code_is_not_run_unasked(folder):
    (folder / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "a.B"}}')
    (folder / "a.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    with pytest.raises(BackendError, match="trust_remote_code"):
        load_model(str(folder))
    assert not (folder / "ran").exists()


def test_a_tokenizer_that_loses_the_mark_is_refused():
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("—", "")
    with pytest.raises(BackendError, match="marks cannot be counted"):
        check_round_trip(tokenizer, "m")


def test_an_unknown_model_and_an_unreachable_hub(tmp_path):
    code = "from emdash_guard.model.checkpoint import *; find_checkpoint('nobody/nothing')"
    with LoopbackServer() as hub:
        unknown = python(code, HF_ENDPOINT=hub.url, HF_HOME=str(tmp_path))
    unreachable = python(code, HF_ENDPOINT=dead_url(), HF_HOME=str(tmp_path))
    for result in (unknown, unreachable):
        assert result.stderr.splitlines()[-1].startswith("emdash_guard.errors.")
        assert "'nobody/nothing'" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("shared_store", [False, True])
def test_a_file_in_the_hubs_cache_is_not_hashed_again(tmp_path, shared_store):
    """The names are not the content's hash here, which shows that nothing was read."""
    repository, sha256, other_hash = tmp_path / "models--a--b", "1" * 64, "2" * 64
    blob, link = repository / "blobs" / sha256, repository / "snapshots/main/model.safetensors"
    stored = tmp_path / "blobs" / "22" / other_hash if shared_store else blob
    for path in (blob, link, stored):
        path.parent.mkdir(parents=True, exist_ok=True)
    stored.write_bytes(b"weights")
    if shared_store:
        blob.symlink_to(f"../../blobs/22/{other_hash}")
    link.symlink_to(f"../../blobs/{sha256}")
    assert digests.file_digest(link) == sha256
    if shared_store:
        assert digests.file_digest(stored) == hashlib.sha256(b"weights").hexdigest()


@pytest.mark.parametrize("commit_on_record", ["c" * 40, "d" * 40], ids=["hub", "stale mirror"])
def test_a_download_is_reported_and_then_opens_offline(folder, tmp_path, commit_on_record):
    commit, files = "c" * 40, {path.name: path.read_bytes() for path in folder.iterdir()}
    tree = [{"type": "file", "path": n, "size": len(b), "oid": commit} for n, b in files.items()]
    siblings = [{"rfilename": name} for name in files]
    model = {"id": "a/b", "sha": commit_on_record, "siblings": siblings}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            listing = json.dumps(tree if "/tree/" in self.path else model).encode()
            content = files.get(self.path.rpartition("/")[2], listing)
            self.send_response(404 if "d" * 40 in self.path else 200)
            self.send_header("Content-Length", len(content))
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("X-Repo-Commit", commit)
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_HEAD = do_GET

    code = """
from emdash_guard.model import checkpoint, progress
with progress.listen(print, every=0):
    print(checkpoint.find_checkpoint("a/b").fingerprint())
"""
    with LoopbackServer() as hub:
        hub.RequestHandlerClass = Hub
        result = python(code, HF_ENDPOINT=hub.url, HF_HOME=str(tmp_path / "hub"))
    assert "Downloading a/b: 0.5 of 0.5 MB" in result.stdout, result.stderr
    assert result.stdout.split()[-1] == find_checkpoint(str(folder)).fingerprint()
    offline = python(code, HF_ENDPOINT=dead_url(), HF_HOME=str(tmp_path / "hub"))
    assert offline.stdout.split()[-1:] == result.stdout.split()[-1:], offline.stderr
