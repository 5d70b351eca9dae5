"""Checking a fast path against the model's own pass, once for each model and set of weights."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from babel_lens.host.model import Host, Model, require_finite

WIDTH = 24
TOLERANCE = 1e-3
ROUGH_TOLERANCE = 0.15  # at the median token, for passes that only yield gradients

_KNOWN: WeakKeyDictionary[Model, tuple[object, dict[str, Any]]] = WeakKeyDictionary()


def known_about(host: Host) -> dict[str, Any]:
    """Where a model's checked fast paths are kept. It is emptied when the model changes."""
    weights = [_checksum(weight) for weight in host.model.parameters() if not weight.is_meta]
    state = weights, _torch_hooks(host.model)
    if _KNOWN.get(host.model, (None,))[0] != state:
        _KNOWN[host.model] = state, {}
    return _KNOWN[host.model][1]


def _torch_hooks(model: Model) -> list[int]:
    """Other libraries steer with PyTorch's own hooks. Those count as part of the model."""
    modules = [vars(module) for module in model.modules() if "fwd_hooks" not in vars(module)]
    return [key for own in modules for key in (*own["_forward_pre_hooks"], *own["_forward_hooks"])]


def _checksum(weight: Tensor) -> tuple[object, ...]:
    """Of the bits themselves: PyTorch keeps no record of an edit through `.data`."""
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[weight.element_size()]
    rows = torch.atleast_2d(weight.detach()).view(bits).sum(-1, dtype=bits).flatten()
    total = (rows * torch.arange(1, len(rows) + 1, device=rows.device)).sum()
    return weight.device, weight.data_ptr(), int(total)


@dataclass(frozen=True)
class Rehearsal:
    """The model's own pass over random tokens, with padding before, among and after them."""

    tokens: Int[Tensor, "2 pos"]
    mask: Bool[Tensor, "2 pos"]
    last: Float[Tensor, "2 pos d_model"]
    outputs: int  # the length of the tuple that a block returns, or 0

    @classmethod
    def of(cls, host: Host, width: int = WIDTH) -> "Rehearsal":
        shape, seen = (2, min(width, host.n_ctx)), []
        tokens = torch.randint(host.n_vocab, shape, generator=torch.Generator().manual_seed(0))
        mask, middle = torch.ones(shape, dtype=torch.bool), shape[1] // 2
        mask[1, :2] = mask[1, middle : middle + 3] = mask[1, -1] = False
        tokens, mask = tokens.to(host.device), mask.to(host.device)
        with host.model.blocks[0].register_forward_hook(lambda _, __, output: seen.append(output)):
            last = host.trunk(tokens, mask, host.n_layers)
        require_finite(last[mask], "in the clean model")
        return cls(tokens, mask, last, len(seen[0]) if isinstance(seen[0], tuple) else 0)


def agrees(
    host: Host,
    what: str,
    compute: Callable[[], Tensor],
    expected: Tensor,
    *,
    rough: bool = False,
    cost: str = "up to twice",
    size: Tensor | None = None,
) -> bool:
    """Whether a fast path gives what the model did. If not, the user is told what that costs.

    In half precision, errors within the rounding of values of that `size` are allowed.
    """
    length = expected.norm(dim=-1)
    rounding = 8 * torch.finfo(host.dtype).eps * (length if size is None else size)
    try:
        with torch.no_grad():
            error = (compute() - expected).norm(dim=-1)
        if (
            (error / length).median() <= ROUGH_TOLERANCE
            if rough
            else (error <= TOLERANCE * length + rounding).all()
        ):
            return True
    except (AttributeError, IndexError, KeyError, TypeError, RuntimeError, ValueError):
        pass  # an architecture that this path does not know
    message = f"{what} does not match {host.name}, so it is not used. That takes {cost} as long."
    warnings.warn(message, stacklevel=2)
    return False
