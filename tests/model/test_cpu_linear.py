import copy

import pytest
import torch

from emdash_guard.model.cpu_linear import use_onednn


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(256,), (0, 256), (3, 256), (2, 5, 256)])
def test_values_and_gradients_are_those_of_a_plain_layer(shape, bias):
    torch.manual_seed(0)
    plain = torch.nn.Linear(256, 300, bias)
    fast = copy.deepcopy(plain)
    use_onednn(fast)
    inputs = torch.randn(*shape, 2)[..., 0].requires_grad_()
    found = []
    for layer in (plain, fast):
        outputs = layer(inputs)
        wanted = [inputs, *layer.parameters()]
        with torch.inference_mode():
            inferred = layer(inputs)
        found.append([outputs, inferred, *torch.autograd.grad(outputs.square().sum(), wanted)])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("gradients", [True, False])
def test_a_later_edit_or_another_dtype_is_followed(gradients):
    layer = torch.nn.Linear(256, 256, bias=False)
    use_onednn(layer)
    with torch.set_grad_enabled(gradients):
        assert layer(torch.ones(256)).any()
        layer.weight.data.zero_()
        assert not layer(torch.ones(256)).any()
        assert layer.double()(torch.ones(256).double()).dtype == torch.float64
