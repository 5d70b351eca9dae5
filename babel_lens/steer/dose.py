"""Doses: how far to push, so that the push costs a given KL."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import torch
from jaxtyping import Int
from torch import Tensor

from babel_lens._maths.stats import Estimate
from babel_lens._model import Hooks, LanguageModel, Prompts
from babel_lens.data.texts import PASSAGES, windows
from babel_lens.errors import BabelError
from babel_lens.hooks.core import edit
from babel_lens.hooks.positions import AFTER_FIRST, Place, Positions
from babel_lens.meter.floors import extrapolated, nearest_length
from babel_lens.meter.meter import Meter

NATS = 0.5  # the default dose
RAMP, WIDTH = 24, 40  # tokens
USUAL_FALL, MOST_FALL = 1.5, 2.5  # the first size over the last
TOLERANCE = 0.04

Pushes = Mapping[int, Tensor]  # a vector for each of some boundaries


@dataclass(frozen=True)
class Dose:
    """The `size` of a push. It starts `fall` times as large, and falls over `RAMP` positions.

    Pushed tokens add up in what later ones attend to. One size for all would cost about twice as
    much on a long text as on a short one.
    """

    size: float
    fall: float = 1

    def hooks(
        self,
        lm: LanguageModel,
        pushes: Pushes,
        positions: Positions = None,
        mask: Tensor | None = None,
    ) -> Hooks:
        def at(boundary: int, vector: Tensor) -> Hooks:
            def change(state: Tensor, place: Place) -> Tensor:
                sizes = self.size * (1 + (self.fall - 1) * (1 - place.index / RAMP).clamp(min=0))
                return sizes.to(vector)[..., None] * vector

            return edit(lm, boundary, change, AFTER_FIRST if positions is None else positions, mask)

        return [hook for boundary, vector in pushes.items() for hook in at(boundary, vector)]


def checked_nats(nats: float) -> float:
    if isinstance(nats, bool) or not isinstance(nats, Real) or not 0 <= nats < math.inf:
        raise BabelError(f"nats is a KL, so give one finite number from 0 up, not {nats!r}.")
    return float(nats)


def neutral_rows(lm: LanguageModel) -> Int[Tensor, "row pos"]:
    """Those that begin in mid-sentence have no BOS."""
    rows = [next(windows(lm, text))[text[0].isspace() :] for text in PASSAGES]
    return torch.stack([row[: min(WIDTH, *map(len, rows))] for row in rows])


def find_dose(
    lm: LanguageModel, pushes: Pushes, nats: float, text: Prompts | None, guess: float
) -> Dose:
    """The dose that costs `nats` per token. On the user's `text`, one size is made to fit it."""
    if nats == 0:
        return Dose(0)
    meter = Meter(lm.model, neutral_rows(lm) if text is None else text, boundaries=list(pushes))
    fall, tolerance = 1.0, TOLERANCE
    if text is None:  # other text differs from ours by more than this
        (guess, fall), tolerance = _sketch(meter, lm, pushes, nats, guess), 2 * TOLERANCE

    def cost(size: float) -> Estimate:
        return meter.kl(Dose(size, fall).hooks(lm, pushes)).estimate

    size, reached = nearest_length(cost, guess, nats, tolerance)
    if abs(reached.mean / nats - 1) > tolerance:
        raise BabelError(
            f"No size of this push costs {nats:g} nats; the nearest cost {reached.mean:.3g}. "
            "Ask for a dose nearer to that."
        )
    return Dose(extrapolated(size, reached, nats), fall)


def _sketch(
    meter: Meter, lm: LanguageModel, pushes: Pushes, nats: float, guess: float
) -> tuple[float, float]:
    """From one pass: a rough size, and the fall at which early and late tokens cost alike."""
    size = guess / USUAL_FALL
    trial = meter.kl(Dose(size, USUAL_FALL).hooks(lm, pushes))
    early, late = trial.per_token[:, : RAMP // 2].mean(), trial.per_token[:, RAMP:].mean()
    fall = float((USUAL_FALL * (late / early) ** 0.65).nan_to_num(1).clamp(1, MOST_FALL))
    return extrapolated(size, trial.estimate, nats, reach=10) * (USUAL_FALL / fall) ** 0.25, fall
