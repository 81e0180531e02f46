"""What `--model` names: a short name, a hub id, a folder, or a file of recorded responses."""

import difflib
import re
from pathlib import Path

from emdash_guard import shipped
from emdash_guard.errors import InputError
from emdash_guard.files.records import RECORD_SUFFIXES, shards
from emdash_guard.files.responses import RESPONSES_FILE, RUN_FILE
from emdash_guard.files.text_file import suffix_of

SHORT_NAMES = {
    "gpt-oss-20b": "openai/gpt-oss-20b",
    "gpt-oss-120b": "openai/gpt-oss-120b",
    "qwen3-8b": "Qwen/Qwen3-8B",
    "qwen3-8b-instruct": "Qwen/Qwen3-8B",
    "qwen3-8b-base": "Qwen/Qwen3-8B-Base",
    "r1-0528-qwen3-8b": "deepseek-ai/DeepSeek-R1-0528-Qwen3-8B",
    "deepseek-7b-chat": "deepseek-ai/deepseek-llm-7b-chat",
    "phi-4": "microsoft/phi-4",
    "llama-3.1-8b": "meta-llama/Llama-3.1-8B",
    "llama-3.1-8b-instruct": "meta-llama/Llama-3.1-8B-Instruct",
    "llama3-8b-base": "meta-llama/Meta-Llama-3-8B",
    "llama3-8b-instruct": "meta-llama/Meta-Llama-3-8B-Instruct",
    "gemma-2-9b-it": "google/gemma-2-9b-it",
    "gemma3-27b-base": "google/gemma-3-27b-pt",
    "gemma3-27b-it": "google/gemma-3-27b-it",
    "mistral-7b-v0.1": "mistralai/Mistral-7B-v0.1",
    "mistral-7b-instruct": "mistralai/Mistral-7B-Instruct-v0.3",
    "mistral-7b-sft-beta": "HuggingFaceH4/mistral-7b-sft-beta",
    "zephyr-7b-beta": "HuggingFaceH4/zephyr-7b-beta",
    "tulu-3-8b-sft": "allenai/Llama-3.1-Tulu-3-8B-SFT",
    "tulu-3-8b-dpo": "allenai/Llama-3.1-Tulu-3-8B-DPO",
    "gpt2": "openai-community/gpt2",
}
_MODEL_FILES = ("config.json", "adapter_config.json", "params.json")
_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin", ".pt", ".pth")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def locate(name: str) -> Path | str:
    """The folder or file that a name stands for, or else its hub id.

    Short names come first, so that a folder that happens to be called `demo` changes nothing;
    `./demo` names the folder.
    """
    name = name.strip()
    if not name:
        raise InputError("No model was named.")
    if name.casefold() == "demo":
        return shipped.FIXTURES / "demo" / "adapter"
    path = Path(name).expanduser()
    if hub_id := SHORT_NAMES.get(name.casefold()):
        if (path / "config.json").is_file():
            raise InputError(
                f"'{name}' is both a folder here and short for {hub_id}. "
                f"Write './{name}' or '{hub_id}'."
            )
        return hub_id
    if path.exists():
        return path
    if suffix_of(path) in RECORD_SUFFIXES:
        raise InputError(f"There is no file of recorded responses at '{name}'.")
    if _HUB_ID.fullmatch(name):
        return name
    raise InputError(_unknown(name))


def recording(name: str) -> Path | None:
    """The file of responses, folder of them or run that a name stands for, or None for a model."""
    path = locate(name)
    if isinstance(path, str) or any((path / file).is_file() for file in _MODEL_FILES):
        return None
    if path.suffix.casefold() in _WEIGHT_SUFFIXES and path.is_file():
        raise InputError(
            f"'{name}' is a file of weights. Name the folder that holds config.json and "
            "safetensors files, or serve the model and give its endpoint."
        )
    is_run = any((path / file).is_file() for file in (RESPONSES_FILE, RUN_FILE))
    return path if is_run or path.is_file() or _holds_only_records(path) else None


def _holds_only_records(folder: Path) -> bool:
    """A folder of checkpoints, or a model that lacks its config, has JSON files too."""
    names = (*_MODEL_FILES, "tokenizer.json", "tokenizer_config.json")
    has_model = any(p.name in names or p.suffix in _WEIGHT_SUFFIXES for p in folder.rglob("*"))
    return not has_model and bool(shards(folder))


def _unknown(name: str) -> str:
    close = difflib.get_close_matches(name.casefold(), ["demo", *SHORT_NAMES], n=1)
    hint = f" Did you mean '{close[0]}'?" if close else ""
    return (
        f"Unknown model '{name}': it is not a folder, a file, a short name "
        f"or a hub id such as 'openai/gpt-oss-20b'.{hint}"
    )
