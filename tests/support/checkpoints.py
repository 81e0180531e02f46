"""Tiny checkpoints in the forms that real ones come in."""

import json

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.tiny_models import save_tiny_model, tiny_model


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def stored_tensors(folder):
    shards = folder.glob("model*.safetensors")
    return {name: tensor.clone() for path in shards for name, tensor in load_file(path).items()}


def save_mxfp4(folder):
    """A gpt-oss whose experts are packed, as its makers ship it."""
    save_tiny_model("gpt_oss", folder)
    tensors, generator = stored_tensors(folder), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), generator=generator).byte()
        tensors[f"{name}_scales"] = torch.randint(121, 124, groups, generator=generator).byte()
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return folder


def pack_experts(folder):
    """Round a saved gpt-oss's experts to MXFP4, so that a trained model keeps its habits."""
    tensors, levels = stored_tensors(folder), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        blocks = tensors.pop(name).transpose(1, 2).unflatten(2, (-1, 32))
        powers = (blocks.abs().amax(-1) / levels[-1]).log2().ceil()
        scaled = blocks / 2 ** powers[..., None]
        codes = (scaled.abs()[..., None] - levels).abs().argmin(-1) + 8 * (scaled < 0)
        tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte().contiguous()
        tensors[f"{name}_scales"] = (powers + 127).byte().contiguous()
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})


def dequantised(folder):
    """The model that `save_mxfp4`'s files stand for."""
    stored, model = stored_tensors(folder), tiny_model("gpt_oss")
    for name in [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]:
        parts = stored.pop(f"{name}_blocks"), stored.pop(f"{name}_scales")
        stored[name] = convert_moe_packed_tensors(*parts, dtype=torch.float32).cpu()
    model.load_state_dict(stored)
    return model


def save_adapter(base, folder, **settings):
    """A random LoRA. Returns the adapted model, in float32."""
    torch.manual_seed(0)
    config = LoraConfig(r=2, init_lora_weights=False, **settings)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    adapted = get_peft_model(model, config).eval()
    for name, parameter in adapted.named_parameters():
        if "modules_to_save" in name:
            parameter.data.mul_(1.5)
    adapted.save_pretrained(folder)
    return adapted
