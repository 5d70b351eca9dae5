"""A model's norms, measured from their own modules."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from babel_lens.host.model import Host
from babel_lens.maths.kernels import widened


@dataclass(frozen=True)
class Norm:
    """A LayerNorm or RMSNorm in one fused call, and in float32 at least."""

    centred: bool
    eps: float
    gain: Float[Tensor, "d_model"]
    bias: Float[Tensor, "d_model"]

    @classmethod
    @torch.no_grad()
    def of(cls, host: Host, module: Any, device: torch.device) -> "Norm":
        """Gains may be stored as 1 + w, or folded away, so two known vectors are sent through."""
        signs = 1 - 2 * (torch.arange(host.d_model, device=device) % 2)
        x = (signs * torch.tensor([[[128], [-128]]], device=device)).to(host.dtype)
        up, down = widened(module(x))[0].to(host.device)
        gain = (up - down) / 2 * signs.to(up)
        return cls(host.centred, host.model.cfg.eps, gain, (up + down) / 2)

    def __call__(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        x = x.to(self.gain.dtype)
        if self.centred:
            return F.layer_norm(x, x.shape[-1:], self.gain, self.bias, self.eps)
        return F.rms_norm(x, [x.shape[-1]], self.gain, self.eps)


def device_of(module: Any, host: Host) -> torch.device:
    """Where a part of a split model is. One that is offloaded moves its own inputs."""
    return next((w.device for w in module.parameters() if not w.is_meta), host.device)
