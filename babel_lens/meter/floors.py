"""What a codec's price is set against: floors of meaningless noise, and principal components.

At each boundary, the noise has the size at which it costs `anchor` nats on the first regime. The
legacy floor uses that size everywhere. The norm-relative floor scales it by each regime's spread.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from babel_lens._jobs.progress import track
from babel_lens._jobs.storage import by_boundary
from babel_lens._maths.algebra import Moments, principal
from babel_lens._maths.stats import Estimate, block_mean, derive_seed
from babel_lens._model import Runner
from babel_lens.data.recipe import FloorSettings
from babel_lens.data.splits import Splits, spread
from babel_lens.errors import BabelError
from babel_lens.hooks import noise
from babel_lens.meter.meter import Meter

SEARCH_STEPS = 24
SLOPE = 2.3  # the power of its length that the cost of noise usually follows
PCA_BLOCKS = 24  # per regime
PILOT_SHARE = 8  # one block in this many
USUAL_LENGTH = 0.55  # of the noise, over a typical state's offset; models differ by about a third


@dataclass(frozen=True)
class NoiseSize:
    """The `length` of per-token noise that costs the anchor at a boundary, on the first regime."""

    length: float
    kl: Estimate  # what it cost on the anchor regime
    rms: float


@dataclass(frozen=True)
class Floor:
    """What standard noise costs in a cell: as it is (`legacy`), and scaled by the states' `rms`."""

    legacy: Estimate
    relative: Estimate
    rms: float


def nearest_length(
    cost: Callable[[float], Estimate], guess: float, anchor: float, tolerance: float
) -> tuple[float, Estimate]:
    """Secant steps on log-log axes, where the cost is nearly a line."""
    here, slope, previous = math.log(guess), SLOPE, None
    low, high, tried = -math.inf, math.inf, []
    for _ in range(SEARCH_STEPS):
        kl = cost(math.exp(here))
        tried.append((math.exp(here), kl))
        if abs(kl.mean / anchor - 1) <= tolerance:
            break
        miss = math.log(max(kl.mean, 1e-9) / anchor)
        low, high = (low, here) if miss > 0 else (here, high)
        if previous:
            slope = max((miss - previous[1]) / (here - previous[0]), 0.25)
        previous = here, miss
        here -= max(-1.5, min(1.5, miss / slope))
        if not low < here < high:
            here = (low + high) / 2
    return min(tried, key=lambda pair: abs(pair[1].mean - anchor))


def extrapolated(length: float, kl: Estimate, target: float, reach: float = 2) -> float:
    """The length that should cost `target`, or at most `reach` times what this one cost."""
    return length * min(reach, target / max(kl.mean, 1e-9)) ** (1 / SLOPE)


def solve_length(
    cost: Callable[[float], Estimate], guess: float, anchor: float, tolerance: float
) -> tuple[float, Estimate]:
    length, kl = nearest_length(cost, guess, anchor, tolerance)
    if abs(kl.mean / anchor - 1) > tolerance:
        raise BabelError(
            f"No size of noise costs {anchor} nats on this model; the nearest cost "
            f"{kl.mean:.3g}. Lower [floors] anchor in the recipe."
        )
    return length, kl


class NoiseMeter:
    """Prices noise on one regime's blocks."""

    def __init__(
        self, runner: Runner, blocks: Tensor, seed: int, boundaries: Sequence[int]
    ) -> None:
        self.runner, self.lm, self.blocks = runner, runner.lm, blocks
        self.seed, self.boundaries = seed, boundaries

    @cached_property
    def meter(self) -> Meter:
        return Meter(self.runner, self.blocks, boundaries=self.boundaries)

    @cached_property
    def pilot(self) -> "NoiseMeter":
        few = spread(self.blocks, max(1, len(self.blocks) // PILOT_SHARE))
        return NoiseMeter(self.runner, few, self.seed, self.boundaries)

    def cost(self, boundary: int, length: float, draws: int = 1) -> Estimate:
        seeds = [derive_seed(self.seed, "floor", boundary, draw) for draw in range(draws)]
        runs = [self.meter.kl(noise(self.lm.model, boundary, length, seed=s)) for s in seeds]
        return block_mean(torch.stack([run.per_token for run in runs]).mean((0, 2)))

    def rms(self, boundary: int) -> float:
        return spread_of(self.meter.state(boundary))

    def size(self, boundary: int, settings: FloorSettings) -> NoiseSize:
        anchor, states = settings.anchor, self.meter.state(boundary).flatten(0, 1)
        # Medians, since a few huge states set the rms but not how much noise the rest can bear.
        guess = USUAL_LENGTH * float((states - states.median(0).values).norm(dim=1).median())
        guess = guess or self.rms(boundary)
        if len(self.blocks) >= PILOT_SHARE:  # a search on a few blocks shortens that on them all
            near = nearest_length(partial(self.pilot.cost, boundary), guess, anchor, 0.3)
            guess = extrapolated(*near, anchor)
        length, kl = solve_length(partial(self.cost, boundary), guess, anchor, settings.tolerance)
        return NoiseSize(length, kl, self.rms(boundary))

    def floor(self, boundary: int, size: NoiseSize, draws: int) -> Floor:
        rms = self.rms(boundary)
        legacy = self.cost(boundary, size.length, draws)
        return Floor(legacy, self.cost(boundary, size.length * rms / size.rms, draws), rms)

    def lower_floor(self, boundary: int, size: NoiseSize, anchor: float) -> Estimate:
        """Only the stricter of the two, which is all that choosing a rank needs."""
        length = extrapolated(size.length, size.kl, anchor)  # wherever the search happened to stop
        return self.cost(boundary, length * min(1, self.rms(boundary) / size.rms))


def spread_of(states: Tensor) -> float:
    """Root mean square distance from the mean state, position 0 included."""
    return float(states.flatten(0, -2).var(0, correction=0).sum().sqrt())


def principal_axes(
    runner: Runner, splits: dict[str, Splits], boundaries: Collection[int]
) -> dict[str, Tensor]:
    """Such as "b6.mean" and "b6.axes", largest first, from the pooled fit splits."""
    lm = runner.lm
    blocks = torch.cat([spread(split.fit, PCA_BLOCKS) for split in splits.values()])
    moments = {b: Moments.empty(lm.d_model, lm.d_model) for b in boundaries}
    for batch in track(blocks.split(max(1, 1024 // blocks.shape[1])), "principal axes"):
        states = runner.record(batch, stop=max(boundaries), keep=boundaries).states
        for b, sums in moments.items():
            sums.add(*[lm.centre(states[b])] * 2)
    return by_boundary(
        {
            b: {"mean": sums.mean.float(), "axes": principal(sums.covariance).float()}
            for b, sums in moments.items()
        }
    )
