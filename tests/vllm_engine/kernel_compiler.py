"""Compiles the guard's kernel to machine code for NVIDIA GPUs, on a machine with none.

python -m tests.vllm_engine.kernel_compiler 90      # an H100

Triton's own launch works out the argument types, through a driver that only names the target. It
prints each architecture that got machine code.
"""

import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from vllm_emdash import guard_rows
from vllm_emdash.guard_rows import guard_step

from emdash_guard.steering.guard.runner import Guard
from emdash_guard.steering.vocabulary import read_vocabulary
from tests.support.tiny_models import VOCAB_SIZE, tiny_tokenizer


class Compiling:
    """Takes the kernel's place, and compiles each launch without running it."""

    def __getitem__(self, grid):
        def launch(*arguments, **settings):
            kernel = guard_step.warmup(*arguments, grid=grid, **settings)
            assert kernel.asm["cubin"].startswith(b"\x7fELF")
            print(f"sm_{kernel.metadata.target.arch}")

        return launch


def compile_for(architecture, guard):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: architecture,  # Triton keeps a compiler for each device
        get_current_stream=lambda _: None,
    )
    triton.runtime.driver.set_active(driver)
    with (
        patch.object(guard_rows, "guard_step", Compiling()),
        patch.object(guard_rows.GuardRows, "_require_effect"),
    ):
        rows, logits = guard_rows.GuardRows(guard, 4), torch.zeros(2, VOCAB_SIZE)
        wide, narrow = torch.zeros(2, dtype=torch.int64), torch.zeros(2, dtype=torch.int32)
        rows.apply(logits, wide, wide, wide)  # as at start-up
        rows.apply(logits, narrow, narrow, wide)  # as the sampler calls it


if __name__ == "__main__":
    tiny_guard = Guard(read_vocabulary(tiny_tokenizer("qwen3")), VOCAB_SIZE, "cpu")
    for name in sys.argv[1:]:
        compile_for(int(name), tiny_guard)
