"""Choosing a rank, on validation text."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from jaxtyping import Float
from torch import Tensor

from babel_lens.inputs.recipe import RankSettings, Recipe
from babel_lens.jobs.journal import Journal
from babel_lens.maths.stats import Estimate
from babel_lens.measure.floors import NoiseMeter


def measure_bars(
    regimes: list[NoiseMeter], recipe: Recipe, journal: Journal
) -> dict[int, list[float]]:
    """Per boundary and regime, the KL to stay under: a margin below the lower floor's interval."""
    anchor, *others = regimes
    first, last = recipe.ranks.first_margin, recipe.ranks.last_margin

    def bars(b: int) -> list[float]:
        floors = [Estimate(recipe.floors.anchor)]
        if others:
            size = anchor.size(b, recipe.floors)
            floors += [noisy.lower_floor(b, size, recipe.floors.anchor) for noisy in others]
        margin = first + (last - first) * b / anchor.host.n_layers
        return [margin * (floor.low or floor.mean) for floor in floors]

    return journal.each("bars", list[float], bars, anchor.boundaries, "floors")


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

    def smallest_for_all(
        self, loads: Sequence[Callable[[int], float]], cost: Tensor, start: int
    ) -> int:
        """Search on the first load alone. The others are only asked at the rank that it gives."""
        rank = self.smallest(loads[0], cost, start)
        while rank < len(cost) and (over := next((f for f in loads if f(rank) > 1), None)):
            rank = self.smallest(over, cost, rank)
        return rank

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
