"""Linear layers that multiply through oneDNN on a CPU.

PyTorch gives float32 products to MKL, which can run at half the speed on AMD's processors. The
weights stay as they are, so nothing is copied and no edit to them is missed.
"""

import platform

import torch
from torch import Tensor, nn

# Below this many weights, preparing the call takes longer than the product.
_SMALLEST = 2**16


class OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not (input.is_cpu and input.dtype == torch.float32 and input.numel()):
            return super().forward(input)
        if not torch.is_grad_enabled():
            # torch.compile's own entry point. It spares two conversions, and has no gradient.
            linear = torch.ops.mkldnn._linear_pointwise
            output: Tensor = linear(input.contiguous(), self.weight, self.bias, "none", [], "")
            return output
        rows = input.reshape(-1, self.in_features).to_mkldnn()
        return super().forward(rows).to_dense().reshape(*input.shape[:-1], self.out_features)


def use_onednn(model: nn.Module) -> None:
    if not torch.backends.mkldnn.is_available() or platform.machine() not in ("x86_64", "AMD64"):
        return
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _SMALLEST:
            module.__class__ = OneDnnLinear
