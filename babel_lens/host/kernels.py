"""The matrix product that the fast paths share."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

# PyTorch sends float32 products to MKL, which on AMD processors runs at under half oneDNN's rate.
ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return linear(grad, ctx.weight.T), None, None


def linear(
    x: Float[Tensor, "... d_in"],
    weight: Float[Tensor, "d_out d_in"],
    bias: Float[Tensor, "d_out"] | None = None,
) -> Float[Tensor, "... d_out"]:
    """`F.linear`, in the weight's precision."""
    x = x.to(weight.dtype)
    if ONEDNN and x.is_cpu and x.dtype == torch.float32 and x.numel() and not weight.requires_grad:
        return _FrozenLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def gram(left: Float[Tensor, "n a"], right: Float[Tensor, "n b"]) -> Float[Tensor, "a b"]:
    """left^T right, returned on the CPU in float64 so that it can be summed safely."""
    return linear(left.T, right.T).cpu().double()


def draft_dtype(device: torch.device) -> torch.dtype:
    """For passes that only yield gradients: bfloat16 where hardware makes it fast."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported()
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32
