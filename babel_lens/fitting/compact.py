"""The compact recipe, from text to codec."""

from functools import cache, cached_property, partial
from itertools import pairwise

import torch
from torch import Tensor

from babel_lens.codec.boundary import BoundaryCodec
from babel_lens.codec.codec import Codec, CompactCodec
from babel_lens.codec.fisher import Fisher
from babel_lens.codec.provenance import Header, Provenance
from babel_lens.fitting.basis import Family, solve_basis
from babel_lens.fitting.draft import Draft
from babel_lens.fitting.mix import draw_pieces, gather_sources, text_seen
from babel_lens.fitting.moments import gather_moments
from babel_lens.fitting.ranks import RankSearch, measure_bars
from babel_lens.fitting.refine import Pool, Refiner
from babel_lens.hooks.reconstruction import substitute
from babel_lens.host import Runner
from babel_lens.inputs.corpora import Splits, spread
from babel_lens.inputs.recipe import Recipe
from babel_lens.jobs.journal import Journal
from babel_lens.jobs.storage import group
from babel_lens.measure.floors import NoiseMeter
from babel_lens.measure.meter import Meter

GLANCE_BLOCKS = 3
AMPLE = 0.5  # a closed form this far under its bars, at the lowest rank, is not refined
# Refinement runs in stages, each at the rank that it is expected to end at: the share of steps
# done before each stage, and the factor by which KL is then still expected to fall.
STAGES = [(0.0, 1.7), (0.25, 1.14), (0.6, 1.05)]
TRUSTED = 0.6, 1.3  # the range of loads from which a rank can be predicted


class CompactFit:
    def __init__(
        self,
        runner: Runner,
        splits: dict[str, Splits],
        recipe: Recipe,
        journal: Journal,
        boundaries: list[int],
    ) -> None:
        self.runner, self.host, self.boundaries = runner, runner.host, boundaries
        self.splits, self.recipe, self.journal = splits, recipe, journal
        self.draft = Draft(runner)
        self.ranks = RankSearch.of(self.host.d_model, recipe.ranks)
        self.sources = gather_sources(self.host, splits, recipe, journal)
        pieces = draw_pieces(self.sources, recipe.basis.tokens, recipe.seed, "basis")
        self.moments = gather_moments(self.draft, pieces, boundaries, recipe.seed, journal)
        self.regimes = [
            NoiseMeter(runner, split.validation, recipe.seed, boundaries)
            for split in splits.values()
        ]
        self.bars = measure_bars(self.regimes, recipe, journal)
        self.meters = [regime.meter for regime in self.regimes]

    @cached_property
    def pool(self) -> Pool:
        refine = self.recipe.refine
        tokens = refine.steps * refine.tokens
        return Pool(self.draft, draw_pieces(self.sources, tokens, self.recipe.seed, "refine"))

    @cached_property
    def glances(self) -> list[Meter]:
        """A few validation blocks: enough to steer refinement by."""
        return [
            Meter(self.runner, spread(s.validation, GLANCE_BLOCKS), boundaries=self.boundaries)
            for s in self.splits.values()
        ]

    def run(self, provenance: Provenance) -> Codec:
        steps = self.journal.each_tensors("boundary", self.fit_boundary, self.boundaries, "ranks")
        kl, bars = [step["kl"].tolist() for step in steps.values()], list(self.bars.values())
        seen = text_seen(self.sources, self.splits)
        header = Header.of(self.host, self.recipe, provenance, seen, kl, bars)
        fisher = Fisher.of(self.host, {b: m.product for b, m in self.moments.fisher.items()})
        maps = {b: BoundaryCodec.unpack(group(step, "maps")) for b, step in steps.items()}
        return CompactCodec(header, maps, fisher=fisher)

    def fit_boundary(self, boundary: int) -> dict[str, Tensor]:
        basis = solve_basis(self.moments, boundary, self.recipe.basis, self.host.centred)
        family = Family(basis, len(basis.cost) // 4, self.host.device)
        depth = (boundary + 1) / len(self.host.boundaries)
        rank = self.ranks.predict(basis.cost, int(len(basis.cost) * depth / 3), 1)  # a first guess
        is_refined = self.recipe.refine.steps and (
            rank > self.ranks.lowest or max(self.glance(boundary, family, rank)) > AMPLE
        )
        if is_refined:
            family, rank = self.refine(boundary, family, rank)

        bars, regimes, maps_of = self.bars[boundary], range(len(self.meters)), cache(family.maps)

        @cache
        def kl(regime: int, rank: int) -> float:
            return self.meters[regime].kl(substitute(self.host, boundary, maps_of(rank))).mean

        def load(regime: int, rank: int) -> float:
            return kl(regime, rank) / bars[regime]

        # A few tokens say where to start, and which regime is likely to decide.
        hooks = substitute(self.host, boundary, maps_of(rank))
        rough = [
            n.pilot.meter.kl(hooks).mean / bar for n, bar in zip(self.regimes, bars, strict=True)
        ]
        rank = rank if is_refined else self.ranks.predict(basis.cost, rank, max(rough))
        loads = [partial(load, n) for n in sorted(regimes, key=lambda n: -rough[n])]
        rank = self.ranks.smallest_for_all(loads, basis.cost, rank)
        packed = self.standardised(boundary, maps_of(rank)).pack()
        maps = {f"maps.{name}": tensor for name, tensor in packed.items()}
        return maps | {"kl": torch.tensor([kl(regime, rank) for regime in regimes])}

    def standardised(self, boundary: int, maps: BoundaryCodec) -> BoundaryCodec:
        """So that its coordinates are z-scores even before it is named."""
        states = torch.cat([meter.state(boundary)[:, 1:].flatten(0, 1) for meter in self.meters])
        values = maps.encode(states)
        sigma = values.std(0)
        return maps.rotate((1 / sigma.clamp(min=1e-3 * sigma.median())).diag(), values.mean(0))

    def glance(self, boundary: int, family: Family, rank: int) -> list[float]:
        """Roughly, each regime's KL over its bar."""
        hooks = substitute(self.host, boundary, family.maps(rank))
        return [
            m.kl(hooks).mean / bar for m, bar in zip(self.glances, self.bars[boundary], strict=True)
        ]

    def refine(self, boundary: int, family: Family, rank: int) -> tuple[Family, int]:
        settings, basis = self.recipe.refine, family.basis
        emphasis, refiner = torch.ones(len(self.meters)), None
        starts = [round(share * settings.steps) for share, _ in STAGES]
        for (start, end), (_, fall) in zip(
            pairwise([*starts, settings.steps]), STAGES, strict=True
        ):
            loads = torch.tensor(self.glance(boundary, family, rank)).clamp(min=1e-6)
            # Lean on the regimes that are furthest over their bars.
            emphasis = (emphasis * (loads / loads[0]) ** 1.5).clamp(0.6, 8)
            # That closes most of their gap to the first regime, so the gap counts only by and by.
            gap = (loads.max() / loads[0]) ** (start / settings.steps / STAGES[-1][0])
            load = loads[0] * gap
            # A load far from 1 says little about the rank: training removes most of it.
            rank = self.ranks.predict(basis.cost, rank, float((load / fall).clamp(*TRUSTED)))
            if refiner is None:
                self.pool.advance(boundary)
                family = Family(basis, rank, self.host.device)
                refiner = Refiner(family, self.pool, settings)
            refiner.run(range(start, end), rank, emphasis.tolist())
        return family, rank
