"""Doses: how far to push, so that the push costs a given KL."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from babel_lens.errors import BabelError
from babel_lens.hooks.core import edit
from babel_lens.hooks.positions import AFTER_FIRST, Place, Positions
from babel_lens.host import Hooks, Host, Prompts
from babel_lens.inputs.neutral import ARTICLES, PASSAGES
from babel_lens.inputs.texts import padded, windows
from babel_lens.maths.stats import Estimate
from babel_lens.measure.floors import nearest_length
from babel_lens.measure.meter import Meter

NATS = 0.5  # the default dose
EARLY, LONG = 32, 128  # tokens
LATE_GUESS = 0.62  # of the early size
TOLERANCE = 0.04

Pushes = Mapping[int, Tensor]  # a vector for each of some boundaries


@dataclass(frozen=True)
class Dose:
    """The size of a push at the first `EARLY` positions, and its size after them.

    Pushed tokens add up in what later ones attend to. One size for all would cost about twice as
    much on a long text as on a short one.
    """

    early: float
    late: float

    def hooks(
        self, host: Host, pushes: Pushes, positions: Positions = None, mask: Tensor | None = None
    ) -> Hooks:
        def at(boundary: int, vector: Tensor) -> Hooks:
            def change(state: Tensor, place: Place) -> Tensor:
                sizes = torch.where(place.index < EARLY, self.early, self.late)
                return sizes.to(vector)[..., None] * vector

            return edit(
                host, boundary, change, AFTER_FIRST if positions is None else positions, mask
            )

        return [hook for boundary, vector in pushes.items() for hook in at(boundary, vector)]


def checked_nats(nats: float) -> float:
    if isinstance(nats, bool) or not isinstance(nats, Real) or not 0 <= nats < math.inf:
        raise BabelError(f"nats is a KL, so give one finite number from 0 up, not {nats!r}.")
    return float(nats)


def short_meter(host: Host) -> Meter:
    """Half of its rows begin in mid-sentence, as blocks of a corpus do."""
    starts = [next(windows(host, text, EARLY)) for text in PASSAGES]
    middles = [part for text in ARTICLES for part in host.encode(text).split(EARLY)[1:4]]
    tokens, mask = padded([row[: host.n_ctx] for row in starts + middles])
    return Meter(host.model, tokens, mask=mask)


def find_dose(host: Host, pushes: Pushes, nats: float, text: Prompts | None, guess: float) -> Dose:
    """The dose that costs `nats` per token. On the user's `text`, one size is made to fit it."""
    if nats == 0:
        return Dose(0, 0)
    meter = short_meter(host) if text is None else Meter(host.model, text)
    early = _solve(lambda size: meter.kl(Dose(size, size).hooks(host, pushes)).mean, guess, nats)
    if text is not None:
        return Dose(early, early)
    rows = [next(windows(host, article, LONG)) for article in ARTICLES]
    if (width := min(map(len, rows))) <= EARLY:
        return Dose(early, early)
    longer = Meter(host.model, torch.stack([row[:width] for row in rows]))

    def later(size: float) -> float:
        return float(longer.kl(Dose(early, size).hooks(host, pushes)).per_token[:, EARLY:].mean())

    return Dose(early, _solve(later, LATE_GUESS * early, nats))


def _solve(cost: Callable[[float], float], guess: float, nats: float) -> float:
    size, reached = nearest_length(lambda size: Estimate(cost(size)), guess, nats, TOLERANCE)
    if abs(reached.mean / nats - 1) > TOLERANCE:
        raise BabelError(
            f"No size of this push costs {nats:g} nats; the nearest cost {reached.mean:.3g}. "
            "Ask for a dose nearer to that."
        )
    return size
