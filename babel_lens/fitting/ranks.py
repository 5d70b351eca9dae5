"""Choosing a rank, on validation text."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from jaxtyping import Float
from torch import Tensor

from babel_lens.host import Runner
from babel_lens.inputs.recipe import RankSettings, Recipe
from babel_lens.jobs.journal import Journal
from babel_lens.maths.stats import Estimate
from babel_lens.measure.floors import NoiseMeter
from babel_lens.measure.meter import Meter


def measure_bars(
    runner: Runner, meters: list[Meter], recipe: Recipe, journal: Journal
) -> list[list[float]]:
    """Per boundary and regime, the KL to stay under: a margin below the lower floor's interval."""
    anchor, *others = (NoiseMeter(runner, meter, recipe.seed) for meter in meters)
    sizes = anchor.sizes(recipe.floors, journal) if others else []
    regimes = [[Estimate(recipe.floors.anchor)] * len(runner.host.boundaries)]
    for number, noisy in enumerate(others, 1):
        jobs = [partial(noisy.lower_floor, b, size) for b, size in enumerate(sizes)]
        regimes.append(journal.steps(f"floor-{number}", Estimate, jobs, "validation floors"))
    first, last, bars = recipe.ranks.first_margin, recipe.ranks.last_margin, []
    for b, floors in enumerate(zip(*regimes, strict=True)):
        margin = first + (last - first) * b / runner.host.n_layers
        bars.append([margin * (floor.low or floor.mean) for floor in floors])
    return bars


@dataclass(frozen=True)
class RankSearch:
    """The ranks to choose from. A rank's load is its KL over the bar."""

    lowest: int
    step: int

    @classmethod
    def of(cls, width: int, settings: RankSettings) -> "RankSearch":
        steps = max(1, math.ceil(settings.least * width / settings.step))
        return cls(steps * settings.step, settings.step)

    def predict(self, cost: Float[Tensor, "axis"], rank: int, load: float) -> int:
        """Where the load would reach 1, if KL follows the cost of the unread axes."""
        unread = cost.flip(0).cumsum(0).flip(0)
        allowed = unread[min(rank, len(cost) - 1)] / max(load, 1e-6)
        steps = math.ceil(int((unread > allowed).sum()) / self.step)
        return min(len(cost), max(self.lowest, steps * self.step))

    def smallest(self, load: Callable[[int], float], cost: Tensor, start: int) -> int:
        """A rank whose load is at most 1, where the one below is over it."""
        load, step = cache(load), self.step
        fails, passes, rank = self.lowest - step, None, start
        while passes is None or passes - fails > step:
            if load(rank) <= 1 or rank == len(cost):  # reading every axis is the identity
                passes = rank
            else:
                fails = rank
            ceiling = len(cost) if passes is None else (passes - 1) // step * step
            rank = min(ceiling, max(fails + step, self.predict(cost, rank, load(rank))))
        return passes
