"""Telling one checkpoint from another by what it computes or, for older files, by its weights."""

import hashlib
import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic import model_validator
from torch import Tensor

from babel_lens._maths.algebra import small
from babel_lens._maths.kernels import full_precision
from babel_lens._model.model import LanguageModel, Norm, device_of, move_last_bits
from babel_lens._model.runner import Runner
from babel_lens.errors import BabelError

TOKENS = 48
MOST = 0.8  # of the tokens; in half precision the rest may go to other experts
TAIL = 3  # otherwise every token counts, and the worst may be this far above most
FINEST = 5e-5  # of a stage's output; in float32, rounding is taken to be at least this
USUAL, WORST = 1.6, 5  # times the rounding: what half of the stages, and what all, may differ by
SKETCH_ROWS = 16

Sketches = list[list[float]]


@dataclass(frozen=True)
class WeightSketches:
    """A few numbers of each weight matrix, by which older files know their checkpoint."""

    writers: Sketches  # the embedding, and each MLP's output
    readers: Sketches | None  # the embedding again, the head, attention and MLP inputs


@dataclass(frozen=True)
class Identity:
    """What each stage of a model makes of fixed tokens: the embedding, every block, and the head.

    Every stage is given the embeddings, so that rounding does not build up from one to the next.
    """

    vocabulary: int
    precision: float
    outputs: list[list[float]] = field(default_factory=list, repr=False)  # by stage and token
    rounding: list[float] = field(default_factory=list, repr=False)  # how far it moves each stage
    sketches: WeightSketches | None = field(default=None, repr=False)  # all that older files have

    def __post_init__(self) -> None:
        is_whole = len(self.outputs) == len(self.rounding) and len({*map(len, self.outputs)}) == 1
        if not (is_whole or self.sketches):
            raise ValueError("its outputs are incomplete")

    @classmethod
    def of(cls, lm: LanguageModel, vocabulary: int | None = None) -> "Identity":
        """Of `lm`; with another `vocabulary`, on the tokens that a model of that size is given."""
        size = vocabulary or lm.n_vocab

        def measure() -> Identity:
            outputs, disturbed = _stages(lm, size).unbind(1)
            rounding = _typical((outputs - disturbed).nan_to_num(torch.finfo().max)).tolist()
            return cls(size, torch.finfo(lm.dtype).eps, outputs.nan_to_num().tolist(), rounding)

        return Runner(lm.model).once(f"identity at {size}", measure)

    def matches(self, lm: LanguageModel) -> bool:
        """Whether `lm` is this checkpoint, whatever its host, precision or added tokens."""
        precision = max(self.precision, torch.finfo(lm.dtype).eps)
        if self.sketches:
            return sketches_match(lm, self.sketches, self.vocabulary, precision)
        other = Identity.of(lm, self.vocabulary)
        ours, theirs = small(torch.tensor(self.outputs)), small(torch.tensor(other.outputs))
        if ours.shape != theirs.shape:
            return False
        is_half, change = precision > FINEST, (ours - theirs).abs()
        error = _typical(change) if is_half else change.amax(-1) / TAIL
        measured = torch.tensor([self.rounding, other.rounding], dtype=ours.dtype).amax(0)
        rounding = measured.maximum(max(FINEST, precision) * _typical(ours))
        return bool((error - USUAL * rounding).median() <= 0 and (error <= WORST * rounding).all())

    def require(self, lm: LanguageModel, what: str, made_on: str, advice: str) -> None:
        """Refuse `what`, with some `advice`, unless `lm` is the model that it was `made_on`."""
        if not self.matches(lm):
            raise BabelError(
                f"{what} was made on {made_on}, and {lm.name} is another checkpoint: its outputs "
                f"differ, as under other weights, an adapter or a PyTorch hook. {advice}."
            )


class Identified:
    """A base for stored dataclasses with an `identity`. Older files kept it under two keys."""

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        if not isinstance(stored, dict) or "fingerprint" not in stored:
            return stored
        old = stored.get("identity") or {"vocabulary": 0, "precision": 0}
        if not isinstance(old, dict):
            return stored
        sketches = {"writers": stored["fingerprint"], "readers": old.get("sketches")}
        return stored | {"identity": old | {"sketches": sketches}}


def _typical(values: Float[Tensor, "stage token"]) -> Float[Tensor, "stage"]:
    return values.abs().quantile(MOST, dim=-1)


def _stages(lm: LanguageModel, vocabulary: int) -> Float[Tensor, "stage 2 token"]:
    """One number of each output, as it is and with the last bits of the input moved."""
    # Added tokens go at the end of the vocabulary, or into its unused last rows.
    known = max(1, min(lm.n_vocab, 9 * vocabulary // 10))
    tokens = (torch.arange(1, min(TOKENS, lm.n_ctx) + 1) * 7919 % known).to(lm.device)
    states: list[Tensor] = []

    def note(is_first: bool, state: Tensor, hook: Any) -> Tensor:
        if is_first:
            state = torch.cat([state[:1], move_last_bits(state[1:])])
        states.append(state)
        return states[0].to(state.device, copy=True)

    ends = [f"blocks.{index}.hook_resid_post" for index in range(lm.n_layers)]
    hooks = [(site, partial(note, not n)) for n, site in enumerate([lm.site(0), *ends])]
    with lm.model.hooks(fwd_hooks=hooks):
        logits = lm.model(tokens.expand(2, -1))
    logits = small(logits[..., tokens.to(logits.device)])
    first, *later = (small(lm.centre(state)) for state in states)
    # Processing shifts all logits alike, as it does a state.
    outputs = [first, *(state - first for state in later), logits - logits.mean(-1, keepdim=True)]
    return torch.stack([(output * _directions(output)).sum(-1) for output in outputs])


def _directions(output: Float[Tensor, "2 token width"]) -> Float[Tensor, "token width"]:
    """One for each token. Stored identities depend on them, so no random generator makes them."""
    return torch.arange(output[0].numel(), dtype=output.dtype).square().sin().view_as(output[0])


@torch.no_grad()
@full_precision()
def job_key(lm: LanguageModel) -> str:
    """What of the model a job's steps depend on. It is exact, so that it can be part of a name."""
    digest = hashlib.sha256()
    for weight in lm.model.parameters():
        if not weight.is_meta:
            digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy())
    if lm.foreign_code():  # outputs round differently on each machine, so only two digits count
        with lm.bare():
            logits = lm.model(torch.arange(min(8, lm.n_ctx), device=lm.device)[None])[0, -1].float()
        digest.update(" ".join(f"{x:.2g}" for x in logits[:4] - logits.mean()).encode())
    return digest.hexdigest()[:16]


@torch.no_grad()
@full_precision()
def sketches_match(
    lm: LanguageModel, stored: WeightSketches, vocabulary: int, precision: float
) -> bool:
    """Whether its weights are raw or processed."""
    blocks, tolerance = lm.model.blocks, max(1e-4, 2 * precision)
    weights = [lm.model.W_E, *(_weight(block, "mlp", "W_out") for block in blocks)]
    writers = [_rows(lm, w, len(w)).tolist() for w in weights if w is not None and w.ndim == 2]
    if stored.readers is None:
        return _alike(writers, stored.writers, tolerance)
    tokens = min(lm.n_vocab, 9 * vocabulary // 10)  # unlike the first, these allow added tokens
    with lm.bare():
        readers = [_rows(lm, lm.model.W_E, tokens).tolist(), _head(lm, tokens)]
        for block in blocks:
            readers += _attention(lm, block) + _mlp_inputs(lm, block)
    return _alike(writers[1:], stored.writers[1:], tolerance) and _alike(
        readers, stored.readers, 2 * tolerance
    )


def _direction(lm: LanguageModel, number: int = 1) -> Float[Tensor, "d_model"]:
    """With no mean, so that centring the weights changes nothing."""
    direction = (number * torch.arange(lm.d_model, dtype=torch.float64).square()).sin()
    return direction - direction.mean()


def _rows(lm: LanguageModel, weight: Tensor, count: int, gain: Tensor | int = 1) -> Tensor:
    rows = torch.linspace(0, count - 1, SKETCH_ROWS, dtype=torch.float32).long()
    return small(weight.detach()[rows]) @ (_direction(lm) * gain)


def _gain(lm: LanguageModel, norm: Any) -> Float[Tensor, "d_model"]:
    """Processing folds it into the weights that follow the norm, so sketches do too."""
    if norm is None:
        return torch.ones(lm.d_model)
    return small(Norm.of(lm, norm, device_of(norm, lm)).gain)


def _norm_before(lm: LanguageModel, block: Any, *names: str) -> Any:
    """OLMo-2's norms come after attention and the MLP, and are never folded into them."""
    if lm.family.startswith(("olmo2", "olmo3")):
        return None
    return next((getattr(block, name) for name in names if hasattr(block, name)), None)


def _weight(block: Any, part: str, name: str) -> Tensor | None:
    """None where a layout has no such matrix, as with experts or latent attention."""
    try:
        return getattr(getattr(block, part), name)
    except (AttributeError, NotImplementedError, ValueError):
        return None


def _attention(lm: LanguageModel, block: Any) -> Sketches:
    """Each head's QK and OV circuit, between fixed directions. The norm's gain is folded in."""
    weights = [_weight(block, "attn", f"W_{k}") for k in "QKVO"]
    if any(weight is None or weight.ndim != 3 for weight in weights):
        return []
    query, key, value, out = (weight.float() for weight in weights)  # type: ignore[union-attr]
    one, other = (torch.stack([_direction(lm, n) for n in ns]).to(out) for ns in ((1, 2), (3, 4)))
    gain = _gain(lm, _norm_before(lm, block, "ln1")).to(out)
    q, k, v = (
        ((x * gain) @ w).repeat_interleave(len(out) // len(w), 0)
        for x, w in [(one, query), (other, key), (one, value)]
    )
    return [circuit.flatten().tolist() for circuit in (q @ k.mT, v @ (out @ other.T))]


def _mlp_inputs(lm: LanguageModel, block: Any) -> Sketches:
    """A block with one norm gives its output to the MLP too."""
    weights = [_weight(block, "mlp", name) for name in ("W_in", "W_gate")]
    gain = _gain(lm, _norm_before(lm, block, "ln2", "ln1"))
    dense = [w.T for w in weights if w is not None and w.ndim == 2]
    return [_rows(lm, weight, len(weight), gain).tolist() for weight in dense]


def _head(lm: LanguageModel, tokens: int) -> list[float]:
    """Processing may shift and scale the logits, so the sketch is standardised."""
    gain = _gain(lm, getattr(lm.model, "ln_final", None))
    logits = _rows(lm, lm.model.W_U.T, tokens, gain)
    return F.normalize(logits - logits.mean(), dim=0).tolist()


def _alike(ours: Sketches, theirs: Sketches, tolerance: float) -> bool:
    return list(map(len, ours)) == list(map(len, theirs)) and all(
        math.dist(a, b) <= tolerance * math.hypot(*b) for a, b in zip(ours, theirs, strict=True)
    )
