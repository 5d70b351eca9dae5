"""What a model in half precision loses to its own rounding."""

from typing import Any

import torch
from torch import Tensor

from babel_lens.errors import BabelError
from babel_lens.host import Host, Runner
from babel_lens.host.head import logit_kl
from babel_lens.maths.kernels import widened
from babel_lens.maths.stats import generator

ANCHOR = 0.1871  # nats; the usual floor, as in recipes/compact.toml
TOKENS = 128


@torch.no_grad()
def rounding_cost(runner: Runner, tokens: Tensor, mask: Tensor) -> float | None:
    """The KL, on the longest row, between two passes that differ only in how they round.

    One has its logits taken in float32. The other has the model's own, and starts from a state
    whose last bits are moved, so that every later step rounds anew, as it does under any edit.
    """
    host, head, longest = runner.host, runner.known_head, int(mask.sum(1).argmax())
    if host.dtype.itemsize >= 4:
        return None
    row = tokens[longest][mask[longest]][None, :TOKENS]
    with host.bare():
        if head:
            clean = head.logits(head.norm(host.trunk(row, torch.ones_like(row), host.n_layers)))
        else:
            clean = host.model(row)
        rounded = host.model.run_with_hooks(row, fwd_hooks=[(host.site(0), _move_last_bits)])
    chunks = zip(clean[0].split(16), rounded[0].to(clean.device).split(16), strict=True)
    return float(torch.cat([logit_kl(*chunk) for chunk in chunks]).mean())


def _move_last_bits(state: Tensor, hook: Any) -> Tensor:
    shift = torch.rand(state.shape, generator=generator("rounding")).to(state.device) - 0.5
    return (widened(state) * (1 + torch.finfo(state.dtype).eps * shift)).to(state.dtype)


def require_clear_of_rounding(host: Host, rounding: float | None, anchor: float) -> None:
    if rounding is not None and rounding > anchor:
        raise BabelError(
            f"In {host.dtype}, the rounding of {host.name} alone costs {rounding:.2g} nats, which "
            f"swamps a floor of {anchor}. Load it in float32 to measure."
        )
