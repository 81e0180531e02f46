import copy

import pytest
import torch

from emdash_guard.model import onednn
from emdash_guard.model.onednn import use_onednn
from emdash_guard.model.runner import ModelRunner
from tests.support.tiny_models import tiny_model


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


@torch.inference_mode()
def test_a_long_batch_gets_the_same_logits_and_keeps_its_packed_weights_to_itself():
    plain = tiny_model("llama", intermediate_size=1024)
    fast = copy.deepcopy(plain)
    use_onednn(fast)
    runners = [ModelRunner(plain), ModelRunner(fast)]
    for runner in runners:
        runner.prefill([(5, 6, 7), (8, 9)])
    for token in range(12):
        torch.testing.assert_close(*(r.step([token, 20]) for r in runners), atol=1e-4, rtol=1e-4)
    layer = fast.model.layers[0].mlp.up_proj
    layer.weight.zero_()
    assert not layer(torch.ones(64)).any()
    if isinstance(layer, onednn.OneDnnLinear):  # so its steps do multiply by the copy
        torch.testing.assert_close(*(r.step([3, 4]) for r in runners), atol=1e-4, rtol=1e-4)


def test_a_large_model_is_not_copied():
    with torch.device("meta"):
        large = torch.nn.Linear(2**15, 2**14)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), large)
    use_onednn(model)
    assert not onednn.pack(model, rows=8)
