"""Telling one checkpoint from another by what it computes."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from pydantic import model_validator
from torch import Tensor

from babel_lens._maths.algebra import small
from babel_lens._model.checkpoints import WeightSketches, sketches_match
from babel_lens._model.model import LanguageModel, move_last_bits
from babel_lens._model.runner import Runner
from babel_lens.errors import BabelError

TOKENS = 48
MOST = 0.8  # of the tokens; in half precision the rest may go to other experts
TAIL = 3  # otherwise every token counts, and the worst may be this far above most
FINEST = 5e-5  # of a stage's output; in float32, rounding is taken to be at least this
USUAL, WORST = 1.6, 5  # times the rounding: what half of the stages, and what all, may differ by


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
