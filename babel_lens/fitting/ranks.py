"""Choosing a rank, on validation text."""

from collections.abc import Callable
from functools import cache, partial

from jaxtyping import Float
from torch import Tensor

from babel_lens.floors import NoiseProbe
from babel_lens.host import Runner
from babel_lens.journal import Journal
from babel_lens.meter import Meter
from babel_lens.progress import track
from babel_lens.recipe import Recipe
from babel_lens.stats import Estimate


def measure_bars(
    runner: Runner, meters: list[Meter], recipe: Recipe, journal: Journal
) -> list[list[float]]:
    """Per boundary and regime, the KL to stay under: a margin below the lower floor's interval."""
    anchor, *others = (NoiseProbe(runner, meter, recipe.seed) for meter in meters)
    sizes = anchor.sizes(recipe.floors, journal) if others else []
    bars = []
    for b in track(runner.host.boundaries, "validation floors"):
        floors = [Estimate(recipe.floors.anchor)] + [
            journal.step(f"floor-{number}-{b}", Estimate, partial(probe.lower_floor, b, sizes[b]))
            for number, probe in enumerate(others, 1)
        ]
        bars.append([recipe.ranks.margin * (floor.low or floor.mean) for floor in floors])
    return bars


def predict_rank(cost: Float[Tensor, "axis"], rank: int, load: float, step: int) -> int:
    """Where `load`, KL over bar at `rank`, would reach 1 if KL follows the unread axes' cost."""
    unread = cost.flip(0).cumsum(0).flip(0)
    allowed = unread[min(rank, len(cost) - 1)] / max(load, 1e-6)
    wanted = int((unread > allowed).sum())
    return min(len(cost), max(step, -(-wanted // step) * step))


def smallest_rank(load: Callable[[int], float], cost: Tensor, start: int, step: int) -> int:
    """A rank whose load is at most 1, where one step less is over it."""
    load = cache(load)
    fails, passes, rank = 0, None, start
    while passes is None or passes - fails > step:
        if load(rank) <= 1 or rank == len(cost):  # reading every axis is the identity
            passes = rank
        else:
            fails = rank
        ceiling = len(cost) if passes is None else (passes - 1) // step * step
        rank = min(ceiling, max(fails + step, predict_rank(cost, rank, load(rank), step)))
    return passes
