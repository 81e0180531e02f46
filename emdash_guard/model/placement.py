"""Which device and number type a model gets, decided without importing torch."""

import os
import re
import runpy
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from emdash_guard.errors import InputError, did_you_mean

_DTYPES = ("auto", "float32", "bfloat16", "float16")
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_DEVICE = re.compile(r"auto|(cpu|cuda|mps|xpu)(:\d+)?")


@dataclass(frozen=True)
class Placement:
    device: str
    dtype: str

    @property
    def kind(self) -> str:
        """The device without its number."""
        return self.device.partition(":")[0]


def place(device: str = "auto", dtype: str = "auto") -> Placement:
    """Settle "auto": bfloat16 on the GPUs if there are any, else float32 on the CPU."""
    device, dtype = device.strip().casefold(), dtype.strip().casefold()
    dtype = _DTYPE_ALIASES.get(dtype, dtype)
    if not _DEVICE.fullmatch(device):
        hint = did_you_mean(device, ["auto", "cpu", "cuda", "cuda:0", "mps", "xpu"])
        raise InputError(f"Unknown device '{device}'. {hint}")
    if dtype not in _DTYPES:
        raise InputError(f"Unknown dtype '{dtype}'. {did_you_mean(dtype, _DTYPES)}")
    if device == "auto":
        device = "cuda" if _gpu_is_visible() and _torch_is_built_for_gpus() else "cpu"
    if dtype == "auto":
        dtype = "float32" if device.startswith("cpu") else "bfloat16"
    return Placement(device, dtype)


def _gpu_is_visible() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if os.name == "nt":
        return shutil.which("nvidia-smi") is not None
    # NVIDIA, AMD, and NVIDIA under WSL.
    signs = ("dev/nvidia[0-9]*", "dev/kfd", "usr/lib/wsl/lib/libcuda.so*")
    return any(any(Path("/").glob(sign)) for sign in signs)


def _torch_is_built_for_gpus() -> bool:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return bool(build.get("cuda") or build.get("hip"))
