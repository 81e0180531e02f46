"""GPUs that exist only in name, so that any machine can catch a tensor on the wrong device.

Inside `with PretendGpus():`, tensors can be made on or moved to "cuda:N". They stay in the CPU's
memory and compute as usual. The device is remembered for each storage, so views share it. A call
that CUDA would refuse raises `WrongDevice`.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

CPU = torch.device("cpu")
_MOVES = ("to", "cpu", "cuda", "type_as")
# These read only the shape of their other arguments, or are made to cross devices.
_CROSSING = (
    *("copy_", "expand_as", "view_as", "reshape_as"),
    *("__deepcopy__", "_has_compatible_shallow_copy_type"),
)


class WrongDevice(AssertionError):
    pass


class PretendGpus(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self._devices = WeakIdKeyDictionary()
        self.used = set()
        """The GPUs that something was computed on."""

    def __torch_function__(self, function, _types, arguments=(), named=None):
        name, named = getattr(function, "__name__", ""), dict(named or {})
        if name == "__get__":
            return self._attribute(function, arguments[0])
        if name in _MOVES:
            return self._move(name, arguments[0], arguments[1:], named)
        if name in ("__set__", "_parse_to", "backward"):
            return function(*arguments, **named)
        if name == "grad":
            return self._gradients(function, arguments, named)
        inputs = _tensors((arguments, named))
        if named.get("device") is not None:
            device = _named(named["device"])
            named["device"] = CPU if device.type == "cuda" else device
            if name in ("as_tensor", "asarray") and isinstance(arguments[0], Tensor):
                arguments = (self._move("to", arguments[0], (device,), {}), *arguments[1:])
        else:
            device = self._device_of_call(name, arguments, inputs)
        if device.type == "cuda" and named.get("generator") is not None:
            raise WrongDevice(f"{name} was given the CPU's generator for a tensor on {device}")
        result = function(*arguments, **named)
        if device.type == "cuda":
            self.used.add(device.index)
            old = {id(tensor.untyped_storage()) for tensor in inputs}
            for tensor in _tensors(result):
                if id(tensor.untyped_storage()) not in old:
                    self._put(tensor, device)
        return result

    def _device(self, tensor):
        return self._devices.get(tensor.untyped_storage()) or tensor.device

    def _put(self, tensor, device):
        self._devices[tensor.untyped_storage()] = device
        return tensor

    def _attribute(self, getter, tensor):
        name, device = getter.__self__.__name__, self._device(tensor)
        if name in ("device", "is_cpu", "is_cuda"):
            return device if name == "device" else name == f"is_{device.type}"
        value = getter(tensor)
        return self._put(value, device) if name == "grad" and value is not None else value

    def _move(self, name, tensor, arguments, named):
        device, dtype = {"cpu": CPU, "cuda": _named(0)}.get(name, self._device(tensor)), None
        for value in (*arguments, named.get("device"), named.get("dtype")):
            if isinstance(value, Tensor):
                device, dtype = self._device(value), value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif value is not None and not isinstance(value, bool):
                device = _named(value)
        if device.type == "meta":
            return tensor.to(device, dtype)
        copy = named.get("copy", False) or device != self._device(tensor)
        return self._put(tensor.to(dtype or tensor.dtype, copy=copy), device)

    def _gradients(self, function, arguments, named):
        return tuple(
            gradient if gradient is None else self._put(gradient.clone(), self._device(tensor))
            for gradient, tensor in zip(
                function(*arguments, **named), _tensors(arguments[1]), strict=True
            )
        )

    def _device_of_call(self, name, arguments, inputs):
        if not inputs:
            return CPU
        first = self._device(inputs[0])
        if name in ("numpy", "__array__") and first != CPU:
            raise WrongDevice(f"a tensor on {first} cannot become a NumPy array")
        if name in _CROSSING or name.startswith("new_"):
            return first
        if name in ("__getitem__", "__setitem__"):
            # An index may be on the CPU. A value may be anywhere, if it goes into a plain slice.

            indices = [part for part in _tensors(arguments[1]) if part.ndim]
            parts = arguments[1] if isinstance(arguments[1], tuple) else [arguments[1]]
            is_gather = indices or any(isinstance(part, list | range) for part in parts)
            inputs = [inputs[0], *(part for part in indices if self._device(part) != CPU)]
            inputs += _tensors(arguments[2:]) if is_gather else []
        # A single number on the CPU mixes with anything.
        devices = {self._device(t) for t in inputs if t.ndim or self._device(t) != CPU}
        if len(devices) > 1:
            raise WrongDevice(f"{name} got tensors on {' and '.join(sorted(map(str, devices)))}")
        return devices.pop() if devices else first


def _named(device):
    if isinstance(device, int):
        return torch.device("cuda", device)
    device = torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def _tensors(values):
    if isinstance(values, Tensor):
        return [values]
    values = values.values() if isinstance(values, dict) else values
    if isinstance(values, list | tuple | type({}.values())):
        return [tensor for value in values for tensor in _tensors(value)]
    return []
