"""The matrix products that the fast paths share."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

# PyTorch sends float32 products to MKL, which on AMD processors runs at under half oneDNN's rate.
ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")

Product = Callable[[Tensor], Tensor]


class _Frozen(torch.autograd.Function):
    """A product that autograd cannot see into, with the one that carries its gradient back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, product: Product, back: Product) -> Tensor:
        ctx.back = back
        return product(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return ctx.back(grad), None, None


def linear(
    x: Float[Tensor, "... d_in"],
    weight: Float[Tensor, "d_out d_in"],
    bias: Float[Tensor, "d_out"] | None = None,
) -> Float[Tensor, "... d_out"]:
    """`F.linear`, in the weight's precision."""
    x = x.to(weight.dtype)
    plain = x.is_cpu and x.dtype == torch.float32 and not weight.requires_grad
    if ONEDNN and plain and x.numel() and weight.numel():
        return _Frozen.apply(
            x.contiguous(),
            lambda x: torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], ""),
            partial(linear, weight=weight.T),
        )
    return F.linear(x, weight, bias)


def gram(left: Float[Tensor, "n a"], right: Float[Tensor, "n b"]) -> Float[Tensor, "a b"]:
    """left^T right, returned on the CPU in float64 so that it can be summed safely."""
    return linear(left.T, right.T).cpu().double()


class Affine:
    """A layer with fixed weights, whose products run in `dtype`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.dtype, stored = dtype, weight.dtype if dtype == torch.int8 else dtype
        self.weight = weight.detach().to(stored)
        self.bias = None if bias is None else bias.detach().flatten().to(stored)
        self._rounded = _Int8(self.weight, self.bias) if dtype == torch.int8 else None

    def __call__(self, x: Tensor) -> Tensor:
        if self._rounded:
            return _Frozen.apply(x, self._rounded, lambda grad: self.transposed(grad))
        return linear(x, self.weight, self.bias)

    @cached_property
    def transposed(self) -> "Affine":
        return Affine(self.weight.T, None, self.dtype)


class _Int8:
    """A product of whole numbers, good to about 1%. Each row of either side has its own scale."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        # An input that the weights all but ignore is often huge, and would use up the range.
        self.importance = weight.square().mean(0).sqrt().clamp(min=1e-20)
        self.weight, scale = _round((weight / self.importance).contiguous())
        self.scale, self.bias = scale.T, scale.new_zeros(()) if bias is None else bias

    def __call__(self, x: Tensor) -> Tensor:
        whole, scale = _round(x.flatten(0, -2) * self.importance)
        product = torch._int_mm(whole, self.weight.T).float().mul_(scale)
        return torch.addcmul(self.bias, product, self.scale, out=product).view(*x.shape[:-1], -1)


def _round(rows: Tensor) -> tuple[Tensor, Tensor]:
    scale = torch.maximum(rows.amax(1), -rows.amin(1)).clamp(min=1e-30)[:, None] / 127
    return rows.mul_(1 / scale).round_().to(torch.int8), scale


def draft_dtype(device: torch.device) -> torch.dtype:
    """For passes that only yield gradients: the roughest type that hardware makes fast."""
    if device.type == "cuda" and torch.cuda.is_bf16_supported():
        return torch.bfloat16
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return torch.int8 if device.type == "cpu" and torch.cpu._is_vnni_supported() else torch.float32
