"""Linear layers that multiply through oneDNN on a CPU.

PyTorch gives float32 products to MKL, which can run at half the speed on AMD's processors. The
weights stay as they are, and no copy outlives a batch, so no edit to them is missed.

The two `torch.ops.mkldnn` operators are private, so pyproject.toml caps torch at the newest version
that tests/model/test_onednn.py has passed on.
"""

import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

# Below this many weights, preparing the call takes longer than the product.
_SMALLEST = 2**16
# A packed copy doubles the weights' memory, so only a small model gets one.
_MOST_PACKED_BYTES = 3 * 2**29
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"

Packed = Mapping[nn.Module, Tensor]
_in_use: ContextVar[Packed | None] = ContextVar("packed_weights", default=None)


class OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not (input.is_cpu and input.dtype == torch.float32 and input.numel()):
            return super().forward(input)
        if not torch.is_grad_enabled():
            # torch.compile's own entry point. It spares two conversions, and has no gradient.
            linear = torch.ops.mkldnn._linear_pointwise
            weight = (_in_use.get() or {}).get(self, self.weight)
            output: Tensor = linear(input.contiguous(), weight, self.bias, "none", [], "")
            return output
        if not _HAS_AVX512:  # Without it, converting the tensors costs more than oneDNN gains.
            return super().forward(input)
        rows = input.reshape(-1, self.in_features).to_mkldnn()
        return super().forward(rows).to_dense().reshape(*input.shape[:-1], self.out_features)


def use_onednn(model: nn.Module) -> None:
    if not torch.backends.mkldnn.is_available() or platform.machine() not in ("x86_64", "AMD64"):
        return
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _SMALLEST:
            module.__class__ = OneDnnLinear


def pack(model: nn.Module, rows: int) -> Packed:
    """Copies of the weights in oneDNN's own layout, which it otherwise makes for every product."""
    layers = [module for module in model.modules() if isinstance(module, OneDnnLinear)]
    if sum(layer.weight.nbytes for layer in layers) > _MOST_PACKED_BYTES:
        return {}
    usable = (x for x in layers if x.weight.is_cpu and x.weight.dtype == torch.float32)
    return {x: torch.ops.mkldnn._reorder_linear_weight(x.weight.detach(), rows) for x in usable}


@contextmanager
def multiplying_by(packed: Packed) -> Iterator[None]:
    token = _in_use.set(packed)
    try:
        yield
    finally:
        _in_use.reset(token)
