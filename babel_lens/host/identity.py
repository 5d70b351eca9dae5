"""Telling one checkpoint from another, whether its weights are raw or processed."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from babel_lens.host.model import Host
from babel_lens.host.norm import Norm, device_of
from babel_lens.maths.algebra import small
from babel_lens.maths.kernels import full_precision, widened

SKETCH_ROWS = 16
Sketches = list[list[float]]


@dataclass(frozen=True)
class Identity:
    """What a fingerprint lacks: attention, MLP inputs, the head, and room for added tokens."""

    vocabulary: int
    precision: float  # of the weights that were sketched
    sketches: Sketches


def _direction(host: Host, number: int = 1) -> Float[Tensor, "d_model"]:
    """With no mean, so that centring the weights changes nothing."""
    direction = (number * torch.arange(host.d_model, dtype=torch.float64).square()).sin()
    return direction - direction.mean()


def _rows(host: Host, weight: Tensor, count: int, gain: Tensor | int = 1) -> Tensor:
    rows = torch.linspace(0, count - 1, SKETCH_ROWS, dtype=torch.float32).long()
    return small(weight.detach()[rows]) @ (_direction(host) * gain)


def _gain(host: Host, norm: Any) -> Float[Tensor, "d_model"]:
    """Processing folds it into the weights that follow the norm, so sketches do too."""
    if norm is None:
        return torch.ones(host.d_model)
    return small(Norm.of(host, norm, device_of(norm, host)).gain)


def _norm_before(host: Host, block: Any, *names: str) -> Any:
    """OLMo-2's norms come after attention and the MLP, and are never folded into them."""
    if host.family.startswith(("olmo2", "olmo3")):
        return None
    return next((getattr(block, name) for name in names if hasattr(block, name)), None)


def _weight(block: Any, part: str, name: str) -> Tensor | None:
    """None where a layout has no such matrix, as with experts or latent attention."""
    try:
        return getattr(getattr(block, part), name)
    except (AttributeError, NotImplementedError, ValueError):
        return None


def fingerprint(host: Host) -> Sketches:
    """A few rows of the embedding, and of each MLP's output weights."""
    writers = [_weight(block, "mlp", "W_out") for block in host.model.blocks]
    weights = [w for w in (host.model.W_E, *writers) if w is not None and w.ndim == 2]
    return [_rows(host, weight, len(weight)).tolist() for weight in weights]


@torch.no_grad()
@full_precision()
def _attention(host: Host, block: Any) -> Sketches:
    """Each head's QK and OV circuit, between fixed directions. The norm's gain is folded in."""
    weights = [_weight(block, "attn", f"W_{k}") for k in "QKVO"]
    if any(weight is None or weight.ndim != 3 for weight in weights):
        return []
    query, key, value, out = (widened(weight) for weight in weights)  # type: ignore[arg-type]
    one, other = (torch.stack([_direction(host, n) for n in ns]).to(out) for ns in ((1, 2), (3, 4)))
    gain = _gain(host, _norm_before(host, block, "ln1")).to(out)
    q, k, v = (
        ((x * gain) @ w).repeat_interleave(len(out) // len(w), 0)
        for x, w in [(one, query), (other, key), (one, value)]
    )
    return [circuit.flatten().tolist() for circuit in (q @ k.mT, v @ (out @ other.T))]


def _mlp_inputs(host: Host, block: Any) -> Sketches:
    """A block with one norm gives its output to the MLP too."""
    weights = [_weight(block, "mlp", name) for name in ("W_in", "W_gate")]
    gain = _gain(host, _norm_before(host, block, "ln2", "ln1"))
    dense = [w.T for w in weights if w is not None and w.ndim == 2]
    return [_rows(host, weight, len(weight), gain).tolist() for weight in dense]


def _head(host: Host, tokens: int) -> list[float]:
    """Processing may shift and scale the logits, so the sketch is standardised."""
    gain = _gain(host, getattr(host.model, "ln_final", None))
    logits = _rows(host, host.model.W_U.T, tokens, gain)
    return F.normalize(logits - logits.mean(), dim=0).tolist()


def identify(host: Host, vocabulary: int | None = None) -> Identity:
    """Added tokens go at the end of the vocabulary, or into its unused last rows."""
    vocabulary = vocabulary or host.n_vocab
    tokens = min(host.n_vocab, 9 * vocabulary // 10)
    with host.bare():
        sketches = [_rows(host, host.model.W_E, tokens).tolist(), _head(host, tokens)]
        for block in host.model.blocks:
            sketches += _attention(host, block) + _mlp_inputs(host, block)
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
