"""The compact recipe, from text to codec, with the search for each boundary's rank."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import ClassVar

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._jobs.job import Journal
from babel_lens._jobs.storage import group
from babel_lens._maths.stats import Estimate
from babel_lens._model import Identity, Runner
from babel_lens.codec.boundary import BoundaryCodec, substitute
from babel_lens.codec.codec import Codec
from babel_lens.codec.fisher import Fisher
from babel_lens.codec.provenance import Header, Provenance
from babel_lens.data.recipe import RankSettings, Recipe
from babel_lens.data.splits import Splits, into_blocks, spread, token_hash
from babel_lens.fit.basis import Family, Refiner, gather_moments, solve_basis
from babel_lens.fit.gradients import RoughGradients
from babel_lens.fit.mix import Source, draw_pieces, gather_sources
from babel_lens.fit.planning import following, plan_for
from babel_lens.meter.floors import NoiseMeter
from babel_lens.meter.meter import Meter

GLANCE_BLOCKS = 3
AMPLE = 0.5  # a closed form this far under its bars, at the lowest rank, is not refined
# Refinement runs in stages, each at the rank that it is expected to end at: the shares of steps at
# which a stage begins and ends, and the factor by which KL is at first still expected to fall.
STAGES = [(0, 0.25, 1.7), (0.25, 0.6, 1.14), (0.6, 1, 1.05)]
TRUSTED = 0.6, 1.3  # the range of loads from which a rank can be predicted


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


@dataclass
class Fit(ABC):
    """What any way of fitting starts from: the text, meters on validation text, and their bars."""

    runner: Runner
    splits: dict[str, Splits]
    recipe: Recipe
    journal: Journal
    boundaries: list[int]
    makes: ClassVar[type[Codec]] = Codec

    def __post_init__(self) -> None:
        self.lm = self.runner.lm

    @abstractmethod
    def run(self, provenance: Provenance) -> Codec: ...

    @cached_property
    def sources(self) -> list[Source]:
        return gather_sources(self.lm, self.splits, self.recipe, self.journal)

    @cached_property
    def regimes(self) -> list[NoiseMeter]:
        texts = [split.validation for split in self.splits.values()]
        return [NoiseMeter(self.runner, text, self.recipe.seed, self.boundaries) for text in texts]

    def measure_bars(self) -> dict[int, list[float]]:
        """By boundary and regime, the KL to stay under: a margin below the lower floor's bound."""
        (anchor, *others), settings = self.regimes, self.recipe.floors
        first, last = self.recipe.ranks.first_margin, self.recipe.ranks.last_margin

        def bars(b: int) -> list[float]:
            floors = [Estimate(settings.anchor)]
            if others:
                size = anchor.size(b, settings)
                floors += [noisy.lower_floor(b, size, settings.anchor) for noisy in others]
            margin = first + (last - first) * b / self.lm.n_layers
            return [margin * (floor.low or floor.mean) for floor in floors]

        return self.journal.each("bars", list[float], bars, self.boundaries, "floors")

    def header(
        self, provenance: Provenance, kl: list[list[float]], bars: dict[int, list[float]]
    ) -> Header:
        # All that a fit may learn from or choose on, apart from the model's own samples.
        seen = [source.rows for source in self.sources if source.running]
        seen += [split.validation for split in self.splits.values()]
        bos = int(bool(self.recipe.splits.bos))  # left out, so that the text is found anywhere
        blocks = [into_blocks(rows[:, bos:], self.recipe.splits.block - bos) for rows in seen]
        return Header(
            provenance=provenance,
            identity=Identity.of(self.lm),
            centred=self.lm.centred,
            prepend_bos=bool(bos),
            seen_blocks=[token_hash(row) for rows in blocks for row in rows],
            validation_kl=[dict(zip(self.splits, row, strict=True)) for row in kl],
            validation_bar=[dict(zip(self.splits, row, strict=True)) for row in bars.values()],
            later_stages=self.recipe.model_dump(mode="json", include={"naming", "speak"}),
        )


class CompactFit(Fit):
    def run(self, provenance: Provenance) -> Codec:
        unknown = dict.fromkeys(self.boundaries)
        with following(plan_for(["fit"], self.runner, self.recipe, self.splits, unknown)):
            self.measure()
            found = self.journal.each_tensors(
                "boundary", self.fit_boundary, self.boundaries, "ranks"
            )
        header = self.header(provenance, [one["kl"].tolist() for one in found.values()], self.bars)
        fisher = Fisher.of(self.lm, {b: m.product for b, m in self.moments.fisher.items()})
        maps = {b: BoundaryCodec.unpack(group(one, "maps")) for b, one in found.items()}
        return Codec(header, maps, fisher=fisher)

    def measure(self) -> None:
        """The passes that all boundaries, and all workers, share."""
        recipe, self.rough = self.recipe, RoughGradients(self.runner)
        self.ranks = RankSearch.of(self.lm.d_model, recipe.ranks)
        pieces = draw_pieces(self.sources, recipe.basis.tokens, recipe.seed, "basis")
        self.moments = gather_moments(
            self.rough, pieces, self.boundaries, recipe.seed, self.journal
        )
        self.bars, self.meters = self.measure_bars(), [regime.meter for regime in self.regimes]

    @cached_property
    def refiner(self) -> Refiner:
        refine = self.recipe.refine
        pieces = draw_pieces(self.sources, refine.steps * refine.tokens, self.recipe.seed, "refine")
        return Refiner(self.rough, pieces, refine)

    @cached_property
    def glances(self) -> list[Meter]:
        """A few validation blocks: enough to steer refinement by."""
        return [
            Meter(self.runner, spread(s.validation, GLANCE_BLOCKS), boundaries=self.boundaries)
            for s in self.splits.values()
        ]

    def fit_boundary(self, boundary: int) -> dict[str, Tensor]:
        family = solve_basis(self.moments, boundary, self.recipe.basis, self.lm)
        cost, depth = family.cost, (boundary + 1) / len(self.lm.boundaries)
        rank = self.ranks.predict(cost, int(len(cost) * depth / 3), 1)  # a first guess
        is_refined = self.recipe.refine.steps and (
            rank > self.ranks.lowest
            or max(self.loads(self.glances, boundary, family.maps(rank))) > AMPLE
        )
        if is_refined:
            rank = self.refine(boundary, family, rank)

        bars, regimes, maps_of = self.bars[boundary], range(len(self.meters)), cache(family.maps)

        @cache
        def kl(regime: int, rank: int) -> float:
            return self.meters[regime].kl(substitute(self.lm, boundary, maps_of(rank))).mean

        def load(regime: int, rank: int) -> float:
            return kl(regime, rank) / bars[regime]

        # A few tokens say where to start, and which regime is likely to decide.
        rough = self.loads([noisy.pilot.meter for noisy in self.regimes], boundary, maps_of(rank))
        rank = rank if is_refined else self.ranks.predict(cost, rank, max(rough))
        loads = [partial(load, n) for n in sorted(regimes, key=lambda n: -rough[n])]
        rank = self.ranks.smallest_for_all(loads, cost, rank)
        packed = self.standardised(boundary, maps_of(rank)).pack()
        maps = {f"maps.{name}": tensor for name, tensor in packed.items()}
        return maps | {"kl": torch.tensor([kl(regime, rank) for regime in regimes])}

    def standardised(self, boundary: int, maps: BoundaryCodec) -> BoundaryCodec:
        """So that its coordinates are z-scores even before it is named."""
        states = torch.cat([meter.state(boundary)[:, 1:].flatten(0, 1) for meter in self.meters])
        values = maps.encode(states)
        sigma = values.std(0)
        return maps.rotate((1 / sigma.clamp(min=1e-3 * sigma.median())).diag(), values.mean(0))

    def loads(self, meters: list[Meter], boundary: int, maps: BoundaryCodec) -> list[float]:
        """Each regime's KL over its bar. `meters` has one for each."""
        hooks, bars = substitute(self.lm, boundary, maps), self.bars[boundary]
        return [meter.kl(hooks).mean / bar for meter, bar in zip(meters, bars, strict=True)]

    def refine(self, boundary: int, family: Family, rank: int) -> int:
        """Train the family, and return the rank that it is expected to need."""
        total, emphasis = self.recipe.refine.steps, torch.ones(len(self.meters))
        adam = torch.optim.Adam(family.corrections, betas=(0.8, 0.98))
        self.refiner.advance(boundary)
        for begin, end, fall in STAGES:
            steps = range(round(begin * total), round(end * total))
            loads = torch.tensor(self.loads(self.glances, boundary, family.maps(rank)))
            loads = loads.clamp(min=1e-6)
            # Lean on the regimes that are furthest over their bars.
            emphasis = (emphasis * (loads / loads[0]) ** 1.5).clamp(0.6, 8)
            # That closes most of their gap to the first regime, so the gap counts only by and by.
            gap = (loads.max() / loads[0]) ** (steps.start / total / STAGES[-1][0])
            load = loads[0] * gap
            # A load far from 1 says little about the rank: training removes most of it.
            rank = self.ranks.predict(family.cost, rank, float((load / fall).clamp(*TRUSTED)))
            if begin == 0:
                family.scale_for(rank)
            self.refiner.run(family, adam, steps, rank, emphasis.tolist())
        return rank
