"""Finding a model's files from its name, and their digests. Nothing here imports torch."""

import difflib
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from emdash_guard import shipped
from emdash_guard.errors import BackendError, InputError
from emdash_guard.files import suffix_of
from emdash_guard.model import progress
from emdash_guard.model.digests import digest, file_digest
from emdash_guard.records.formats import RECORD_SUFFIXES, shards
from emdash_guard.records.responses import RESPONSES_FILE, RUN_FILE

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


_NO_PICKLES = "Only safetensors weights are loaded, as a pickled checkpoint can run code."
_ADAPTER_CONFIG = "adapter_config.json"
SETTINGS = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_QUANT_METHOD = re.compile(rb'"quant_method"\s*:\s*"([\w-]+)"')
# transformers computes with these through code that it downloads.
_HUB_KERNEL_METHODS = ("mxfp4", "fp8", "mxfp8", "nvfp4", "fbgemm_fp8", "eetq", "metal")


@dataclass(frozen=True)
class Checkpoint:
    """The folders of a model and of the PEFT adapter on top of it, if any."""

    name: str
    base: Path
    adapter: Path | None = None
    trust_remote_code: bool = False
    """Whether the user lets code from the model's folder, or from the hub, run."""

    @property
    def tokenizer(self) -> Path:
        """The tokenizer's folder. An adapter that has its own tokenizer was trained with it."""
        if self.adapter and (self.adapter / "tokenizer_config.json").is_file():
            return self.adapter
        return self.base

    @property
    def names(self) -> tuple[str, ...]:
        """What a circuit file may call this model."""
        return self.name, str(self.adapter or self.base)

    @property
    def lasting_name(self) -> str:
        """A name that finds this model from any working directory."""
        is_shipped = self.name.strip().casefold() == "demo"
        place = "demo" if is_shipped else locate(self.name)
        return place if isinstance(place, str) else str(place.resolve())

    @property
    def lasting_base(self) -> tuple[str, str | None]:
        """What a new adapter must call the base: its full path, or its hub id and its commit."""
        place = locate((self.without_adapter() if self.adapter else self).name)
        return (place, self.base.name) if isinstance(place, str) else (str(place.resolve()), None)

    def without_adapter(self) -> "Checkpoint":
        """The adapter's base, under the name that the adapter gives it."""
        assert self.adapter
        name = _adapter_config(self.adapter / _ADAPTER_CONFIG)["base_model_name_or_path"]
        return Checkpoint(name, self.base, None, self.trust_remote_code)

    @property
    def quantisation(self) -> str | None:
        """The method that config.json names, if any."""
        found = _QUANT_METHOD.search((self.base / "config.json").read_bytes())
        return found[1].decode().casefold() if found else None

    @property
    def needs_hub_kernels(self) -> bool:
        return self.quantisation in _HUB_KERNEL_METHODS

    def runs_packed(self) -> bool:
        """Whether transformers keeps quantised weights packed, with kernels from the hub."""
        return self.needs_hub_kernels and self.trust_remote_code and _kernels_are_installed()

    def fingerprint(self) -> str:
        """A digest of the weights alone: the same wherever the files are copied."""
        return digest(self._digests(["*.safetensors"]))

    def content_digest(self) -> str:
        """A digest of the weights, tokenizer, chat template, configuration and code."""
        files = self._digests(["*.safetensors", "*.py", *SETTINGS])
        config = _adapter_config(self.adapter / _ADAPTER_CONFIG) if self.adapter else {}
        # Earlier releases merged these into shared weights, and cached the wrong responses.
        is_on_head = re.search("lm_head|embed|wte", str(config.get("target_modules")))
        return digest(
            [files, "unshared"] if is_on_head or config.get("layer_replication") else files
        )

    def _digests(self, patterns: list[str]) -> list[dict[str, str]]:
        try:
            return [
                {
                    path.name: file_digest(path)
                    for pattern in patterns
                    for path in folder.glob(pattern)
                    if path.is_file() and not path.name.startswith("consolidated")
                }
                for folder in (self.base, self.adapter)
                if folder
            ]
        except OSError as error:
            raise BackendError(f"Cannot read the files of {self.name}: {error}") from error


def find_checkpoint(name: str, *, trust_remote_code: bool = False) -> Checkpoint:
    """The files that `name` stands for, downloaded if they are on the hub."""
    folder = _folder(name, trust_remote_code)
    if not (folder / _ADAPTER_CONFIG).is_file():
        return Checkpoint(name, _model_folder(name, folder), None, trust_remote_code)
    if not (folder / "adapter_model.safetensors").is_file():
        raise InputError(f"The adapter {name} has no adapter_model.safetensors. {_NO_PICKLES}")
    config = _adapter_config(folder / _ADAPTER_CONFIG)
    base_name = config["base_model_name_or_path"]
    try:
        base = _folder(base_name, trust_remote_code, config.get("revision"))
    except InputError as error:
        raise InputError(f"Cannot find the base of the adapter {name}. {error}") from error
    return Checkpoint(name, _model_folder(base_name, base), folder, trust_remote_code)


def local_checkpoints(names: Sequence[str]) -> Iterator[Checkpoint]:
    """Every checkpoint on this machine that one of these names may stand for. None is downloaded.

    An adapter comes with each base that it names, and with each model among `names`.
    """
    for name in names:
        for folder in _local_folders(name):
            if not (folder / _ADAPTER_CONFIG).is_file():
                yield Checkpoint(name, folder)
                continue
            named = _adapter_config(folder / _ADAPTER_CONFIG)["base_model_name_or_path"]
            for base in (named, *names):
                yield from (Checkpoint(name, found, folder) for found in _local_folders(base))


def _local_folders(name: str) -> list[Path]:
    """For a hub id, each revision in the hub's cache."""
    from huggingface_hub import constants

    try:
        place = locate(name)
    except InputError:
        return []
    if isinstance(place, Path):
        return [place] if place.is_dir() else []
    return sorted(
        Path(constants.HF_HUB_CACHE).glob(f"models--{place.replace('/', '--')}/snapshots/*")
    )


@contextmanager
def without_downloads() -> Iterator[None]:
    """Inside it, only the models that are already on this machine are found."""
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def _kernels_are_installed() -> bool:
    return bool(find_spec("kernels") and find_spec("triton"))


def _adapter_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    if not isinstance(config, dict) or not isinstance(config.get("base_model_name_or_path"), str):
        raise InputError(f"{path} does not name its model in 'base_model_name_or_path'.")
    return config


def _model_folder(name: str, folder: Path) -> Path:
    if not (folder / "config.json").is_file():
        raise InputError(f"{name} is not a model: it has no config.json or {_ADAPTER_CONFIG}.")
    if not any(folder.glob("*.safetensors")):
        raise InputError(f"{name} has no .safetensors file. {_NO_PICKLES}")
    return folder


def _folder(name: str, with_code: bool, revision: str | None = None) -> Path:
    place = locate(name)
    if isinstance(place, str):
        return _download(place, with_code, revision)
    if not place.is_dir():
        raise InputError(f"{place} is not a model's folder.")
    return place


def _download(hub_id: str, with_code: bool, revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        with _reporting_download(hub_id) as bar_class:
            folder = snapshot_download(
                hub_id,
                revision=_commit(hub_id, revision),
                allow_patterns=["*.safetensors", *SETTINGS, *(["*.py"] if with_code else [])],
                # Subfolders and Mistral's "consolidated" files hold the same weights again.
                ignore_patterns=["*/*", "consolidated*"],
                tqdm_class=bar_class,
            )
    except errors.GatedRepoError as error:
        raise InputError(
            f"{hub_id} is gated. Accept its terms on the hub, then set HF_TOKEN."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"Unknown model '{hub_id}': there is no such folder here and no such model on the "
            "hub. If it is private, set HF_TOKEN."
        ) from error
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise BackendError(
            f"'{hub_id}' is not a folder here, and cannot be fetched from the hub: {cause}"
        ) from error
    return Path(folder)


def _commit(hub_id: str, revision: str | None) -> str | None:
    """The commit that the files come from. A mirror's record of the model may name another."""
    from huggingface_hub import file_exists, hf_hub_download

    with suppress(Exception):  # the download itself then uses its cache, or says what is wrong
        for name in ("config.json", _ADAPTER_CONFIG):
            if file_exists(hub_id, name, revision=revision):
                return Path(hf_hub_download(hub_id, name, revision=revision)).parent.name
    return revision


@contextmanager
def _reporting_download(hub_id: str) -> Iterator[Any]:
    """A class of progress bar that draws nothing, and reports the bytes as status lines."""
    from tqdm import tqdm

    bars: list[Any] = []

    class SilentBar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("name", None)
            super().__init__(*args, **kwargs | {"file": io.StringIO(), "disable": False})
            bars.append(self)

        def display(self, *_: Any, **__: Any) -> None:
            # The hub may count the bytes twice: as they are received, and as they are written.
            counts = [bar for bar in bars if bar.unit == "B"]
            if total := min((bar.total or 0 for bar in counts), default=0):
                done = min(total, max(bar.n for bar in counts))
                progress.update(f"Downloading {hub_id}: {progress.sizes(done, total)}")

    try:
        yield SilentBar
    finally:
        for bar in bars:
            bar.close()
