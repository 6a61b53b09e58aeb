"""Stand-ins for quantized linear layers: the sizes and the operations, without the libraries."""

from __future__ import annotations

import math
import re

import torch
from torch import Tensor, nn
from torch.nn import functional

from .autocast import AUTOCAST_TYPE

FORMATS = ("fp8", "int8", "nf4")
FORMAT_ALIASES = {"float8": "fp8", "qfloat8": "fp8", "qint8": "int8", "4bit": "nf4", "none": None}
#: bitsandbytes keeps a scale in fp32 for so many weights.
_NF4_GROUP = 64


def format_like(quantization_config: object) -> str | None:
    """The format with as many bits as a diffusers `quantization_config` gives a weight."""
    config = quantization_config if isinstance(quantization_config, dict) else {}
    words = [key for key in ("load_in_4bit", "load_in_8bit") if config.get(key)]
    words += [str(config.get(key)) for key in ("quant_type", "weights_dtype", "weights", "bits")]
    bits = set(re.findall(r"(?i)(?:int|float|fp|nf|_in_|\b)([48])(?![0-9])", " ".join(words)))
    return "nf4" if "4" in bits else "int8" if bits else None  # Activations may have 8 beside 4.


def stand_ins(model: nn.Module, blocks: list[nn.Module], name: str | None) -> dict[int, nn.Module]:
    """Stand-ins by layer id: for quantized layers, and in format `name` for frozen block layers."""
    in_blocks = {
        id(layer)
        for block in blocks
        for path, layer in block.named_modules()
        # Layerwise casting leaves out the projections inside adaptive norms.
        if name != "fp8" or "norm" not in path
    }
    found: dict[int, nn.Module] = {}
    for layer in model.modules():
        if not isinstance(layer, nn.Linear):
            continue
        weight = layer.weight
        is_plain = type(weight) is nn.Parameter and not weight.requires_grad
        chosen = _format_of(weight) or (name if is_plain and id(layer) in in_blocks else None)
        if chosen is not None:
            found[id(layer)] = _QuantizedLinear(layer, chosen)
    return found


def _format_of(weight: Tensor) -> str | None:
    """The format of a quantized weight whose layer cannot run on the meta device, or None."""
    if hasattr(weight, "quant_state"):
        return "nf4"
    if hasattr(weight, "SCB"):
        return "int8"
    return "fp8" if weight.is_floating_point() and weight.itemsize == 1 else None


def _frozen(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


class _QuantizedLinear(nn.Module):
    """As diffusers' layerwise casting in fp8, torchao's weight-only int8 or bitsandbytes' NF4."""

    def __init__(self, layer: nn.Linear, name: str) -> None:
        super().__init__()
        self._format, self._shape = name, (layer.out_features, layer.in_features)
        count = math.prod(self._shape)
        if name == "nf4":
            self.packed = _frozen(math.ceil(count / 2), 1, dtype=torch.uint8)
            self.scales = _frozen(math.ceil(count / _NF4_GROUP), 1, dtype=torch.float32)
        elif name == "int8":
            self.packed = _frozen(*self._shape, dtype=torch.int8)
            self.scales = _frozen(layer.out_features, dtype=torch.float32)
        else:
            self.packed = _frozen(*self._shape, dtype=torch.float8_e4m3fn)
        self.bias = layer.bias

    @property
    def weight(self) -> Tensor:
        """DoRA unpacks the weight for its norm, and LoKr looks at its shape."""
        return self._unpack(torch.get_autocast_dtype(AUTOCAST_TYPE))

    def forward(self, x: Tensor) -> Tensor:
        is_cast = torch.is_autocast_enabled(AUTOCAST_TYPE)
        dtype = torch.get_autocast_dtype(AUTOCAST_TYPE) if is_cast else x.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        if self._format == "int8":
            rows = functional.linear(x.flatten(0, -2), self._unpack(dtype)) * self.scales.to(dtype)
            result = rows.view(*x.shape[:-1], -1)
            return result if bias is None else result.add_(bias)
        # The unpacked weight is not saved: backward unpacks it again.
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved: (saved.shape, saved.stride()),
            lambda layout: self._unpack(dtype).as_strided(*layout),
        ):
            return functional.linear(x, self._unpack(dtype), bias)

    def _unpack(self, dtype: torch.dtype) -> Tensor:
        if self._format != "nf4":
            return self.packed.to(dtype)
        # bitsandbytes unpacks inside its product. If another operation read a small weight, the
        # tape would copy it.
        return torch.ones(self._shape, dtype=dtype, device=self.packed.device)
