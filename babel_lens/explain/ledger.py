"""One boundary's items and their effects."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Integral

import torch
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens.errors import BabelError
from babel_lens.explain.parts import Kind, Name, Parts
from babel_lens.explain.paths import State
from babel_lens.maths.kernels import linear


@dataclass(frozen=True, slots=True)
class Item:
    """One part of the state, at one token and boundary, and what it does to the answer's score.

    `change` is how much more of it the prompt has than the baseline: in standard deviations for a
    channel. `id` is a channel's or a latent's. A `doubtful` label has not passed the gloss test.
    """

    kind: Kind
    label: str
    boundary: int
    position: int
    effect: float
    change: float
    id: str | None
    doubtful: bool


class Ledger:
    """What the parts leave of the change is dark, so the effects add up to slope . change."""

    def __init__(self, boundary: int, parts: Parts, change: State, slope: State) -> None:
        rest = change - parts.change
        dark = Parts([Name("dark", "not read")] * len(rest), rest.any(1).to(rest).diag(), rest)
        self.boundary, self.change, self.parts = boundary, change, parts + dark
        self.readable = len(parts.names)
        self.effects = (self.parts.amounts * linear(slope, self.parts.directions)).cpu()

    @cached_property
    def _order(self) -> Int[Tensor, "item 2"]:
        """The position and the part of each item, strongest first."""
        places = self.parts.amounts.cpu().nonzero()
        return places[self.effects[*places.T].abs().argsort(descending=True, stable=True)]

    def top(self, count: int | None) -> Int[Tensor, "item 2"]:
        """The strongest that are not dark, or all of them."""
        if count is not None and (not isinstance(count, Integral) or count < 0):
            raise BabelError(f"top must be a whole number from 0, or None for all, not {count!r}.")
        return self._order[self._order[:, 1] < self.readable][:count]

    def items(self, places: Int[Tensor, "item 2"] | None = None) -> list[Item]:
        places = self._order if places is None else places
        numbers = (
            values[*places.T].tolist() for values in (self.effects, self.parts.amounts.cpu())
        )
        return [
            Item(kind, label, self.boundary, position, effect, amount, id, doubtful)
            for (position, part), effect, amount in zip(places.tolist(), *numbers, strict=True)
            for kind, label, id, doubtful in [self.parts.names[part]]
        ]

    def vector(self, places: Int[Tensor, "item 2"]) -> Float[Tensor, "pos d_model"]:
        """The change that these items make up."""
        amounts = torch.zeros_like(self.parts.amounts)
        amounts[*places.T] = self.parts.amounts[*places.T]
        return linear(amounts, self.parts.directions.T)

    def total(self, kind: Kind) -> float:
        return float(self.effects[:, [name.kind == kind for name in self.parts.names]].sum())
