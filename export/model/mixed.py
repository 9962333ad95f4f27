"""Mixed precision for training: compute in bfloat16 or multiply in int8, and keep the weights in float32."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from specdec.export.model import int8_products
from specdec.export.model.eager import TorchOps
from specdec.export.model.transformer import Linear, Norm, Table


class MixedOps(TorchOps):
    """Used in place of torch's autocast, which converts frozen weights for every batch and leaves states in float32."""

    def __init__(self, device: torch.device) -> None:
        self.dtype = torch.bfloat16 if _bf16_is_quicker(device) else torch.float32
        self._frozen: dict[Tensor, Tensor] = {}
        in_int8 = device.type == "cpu" and self.dtype == torch.float32 and int8_products.is_available()
        self._int8_linear = int8_products.Int8Linear() if in_int8 else None

    def note_update(self) -> None:
        """Call this whenever the trained weights have changed."""
        if self._int8_linear is not None:
            self._int8_linear.forget_trained_weights()

    def cast(self, weight: Tensor) -> Tensor:
        if weight.requires_grad:
            return weight.to(self.dtype)
        if weight not in self._frozen:
            self._frozen[weight] = weight.to(self.dtype)
        return self._frozen[weight]

    def lookup(self, table: Table, indices: Tensor) -> Tensor:
        return super().lookup(table, indices).to(self.dtype)

    def linear(self, layer: Linear, x: Tensor) -> Tensor:
        bias = None if layer.bias is None else self.cast(layer.bias)
        if self._int8_linear is None:
            return functional.linear(x, self.cast(layer.weight), bias)
        product = self._int8_linear(x, layer.weight)
        return product if bias is None else product + bias

    def norm(self, layer: Norm, x: Tensor) -> Tensor:
        weight = self.cast(layer.weight)
        if layer.bias is not None:
            return functional.layer_norm(x, weight.shape, weight, self.cast(layer.bias), layer.epsilon)
        unit: Tensor = _UnitScale.apply(x, layer.epsilon)
        return unit * weight


class _UnitScale(torch.autograd.Function):
    """An RMS norm without a weight. On a CPU torch has no kernel for it, and autograd would take many more passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, epsilon: float) -> Tensor:
        length: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = (length.float().square() / x.shape[-1] + epsilon).rsqrt().to(x.dtype)
        unit = x * scale
        ctx.save_for_backward(unit, scale)
        return unit

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        unit, scale = ctx.saved_tensors
        along = (gradient * unit).mean(dim=-1, keepdim=True)
        return torch.addcmul(gradient, unit, along, value=-1).mul_(scale), None


def _bf16_is_quicker(device: torch.device) -> bool:
    """Emulated bfloat16 is slower than float32. Intel CPUs need AMX: with AVX-512 a product takes twice as long."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    if "Intel" in features.get("cpu_name", ""):
        return bool(features.get("amx_bf16"))
    return bool(features.get("avx512_bf16"))
