"""Telling one checkpoint from another, whether its weights are raw or processed."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens.host.model import Host
from babel_lens.host.norm import Norm
from babel_lens.maths.algebra import small
from babel_lens.maths.kernels import full_precision, widened

SKETCH_ROWS = 16
Sketches = list[list[float]]


@dataclass(frozen=True)
class Identity:
    """What a fingerprint lacks: attention, and a sketch of the embedding that ignores its end."""

    vocabulary: int
    precision: float  # of the weights that were sketched
    sketches: Sketches


def _direction(host: Host, number: int = 1) -> Float[Tensor, "d_model"]:
    """With no mean, so that centring the weights changes nothing."""
    direction = (number * torch.arange(host.d_model, dtype=torch.float64).square()).sin()
    return direction - direction.mean()


def _rows(host: Host, weight: Tensor, count: int) -> list[float]:
    rows = torch.linspace(0, count - 1, SKETCH_ROWS).long()
    return (small(weight.detach()[rows]) @ _direction(host)).tolist()


def fingerprint(host: Host) -> Sketches:
    """A few rows of the embedding, and of each MLP's output weights."""
    writers = [getattr(getattr(b, "mlp", None), "W_out", None) for b in host.model.blocks]
    weights = [w for w in (host.model.W_E, *writers) if w is not None and w.ndim == 2]
    return [_rows(host, weight, len(weight)) for weight in weights]


@torch.no_grad()
@full_precision()
def _attention(host: Host, block: Any) -> Sketches:
    """Each head's QK and OV circuit, between fixed directions. The norm's gain is folded in."""
    weights = [getattr(getattr(block, "attn", None), f"W_{k}", None) for k in "QKVO"]
    if any(weight is None or weight.ndim != 3 for weight in weights):
        return []
    query, key, value, out = (widened(weight) for weight in weights)  # type: ignore[arg-type]
    one, other = (torch.stack([_direction(host, n) for n in ns]).to(out) for ns in ((1, 2), (3, 4)))
    # OLMo-2's first norm comes after attention, and is never folded into it.
    is_normed = hasattr(block, "ln1") and not host.family.startswith(("olmo2", "olmo3"))
    gain = Norm.of(host, block.ln1, out.device).gain.to(out) if is_normed else 1
    q, k, v = (
        ((x * gain) @ w).repeat_interleave(len(out) // len(w), 0)
        for x, w in [(one, query), (other, key), (one, value)]
    )
    return [circuit.flatten().tolist() for circuit in (q @ k.mT, v @ (out @ other.T))]


def identify(host: Host, vocabulary: int | None = None) -> Identity:
    """Added tokens go at the end of the vocabulary, or into its unused last rows."""
    vocabulary = vocabulary or host.n_vocab
    sketches = [_rows(host, host.model.W_E, min(host.n_vocab, 9 * vocabulary // 10))]
    with host.bare():
        sketches += [sketch for block in host.model.blocks for sketch in _attention(host, block)]
    return Identity(vocabulary, torch.finfo(host.dtype).eps, sketches)


def matches(host: Host, stored: Sketches, identity: Identity | None) -> bool:
    """With no identity, as in a codec from before they were kept, the fingerprint must do."""
    rounding = max(torch.finfo(host.dtype).eps, identity.precision if identity else 0)
    if identity is None:
        return _alike(fingerprint(host), stored, max(1e-4, 2 * rounding))
    return _alike(fingerprint(host)[1:], stored[1:], max(1e-4, 2 * rounding)) and _alike(
        identify(host, identity.vocabulary).sketches, identity.sketches, max(2e-4, 4 * rounding)
    )


def _alike(ours: Sketches, theirs: Sketches, tolerance: float) -> bool:
    return list(map(len, ours)) == list(map(len, theirs)) and all(
        math.dist(a, b) <= tolerance * math.hypot(*b) for a, b in zip(ours, theirs, strict=True)
    )


def job_key(host: Host) -> object:
    """What of the model a job's result depends on."""
    return fingerprint(host), identify(host)
