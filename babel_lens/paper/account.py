"""The account of a paper codec, which also prices each of its grains."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch

from babel_lens._display import plots, tables
from babel_lens._maths.algebra import random_axes
from babel_lens.account import Account, Cell, FloorKind, Pricing
from babel_lens.codec.boundary import reconstruct, substitute
from babel_lens.codec.codec import Codec
from babel_lens.codec.provenance import Provenance
from babel_lens.data.splits import Splits, spread
from babel_lens.meter.floors import Floor, NoiseMeter
from babel_lens.meter.meter import Meter
from babel_lens.paper.codec import GRAINS, PaperCodec, construction_of

LADDER_BLOCKS = 2
PLAINLY_OVER = 1.5  # times the floor
PAPER_CORRIDOR_SHARE = 14 / 35
BETAS = 0, 0.25, 0.5, 0.75, 1
SCALES = 0.9, 0.8


@dataclass(frozen=True)
class GrainCell:
    """What a paper codec adds to a cell. The ladder and the controls use a few holdout blocks."""

    grain: str
    ladder: dict[str, float]  # KL at each grain
    open_kl: float  # at doors+token; on the whole holdout unless it is plainly over the floor
    corridor: int
    fold: int
    rotated: float | None  # the chosen grain, after a random change of basis inside its span
    random: float | None  # the same, with random axes in place of the corridor and the fold


@dataclass(frozen=True)
class PaperAccount(Account):
    """The account of a paper codec, with what each of its `grains` costs. Plot "grains" too."""

    _kind, _by_cell = "paper account", ("cells", "grains")

    grains: list[GrainCell]  # in the order of `cells`
    ladder_blocks: int

    def opened(self, floor: FloorKind = "relative") -> int:
        """The stricter count: cells under their `floor` on the doors and the token term alone."""
        pairs = zip(self.cells, self.grains, strict=True)
        return sum(found.open_kl <= cell.floor_of(floor) for cell, found in pairs)

    def within_allowance(self, corridor_share: float = 1) -> int:
        """Cells whose fold, and `corridor_share` of the corridor, take a twelfth of the width at
        most.

        That is the paper's 64 unnamed dimensions. It charges 14 of the corridor's 35.
        """
        charged = [round(corridor_share * g.corridor) + g.fold for g in self.grains]
        return sum(count <= self.d_model / 12 for count in charged)

    def summary(self) -> dict[str, object]:
        return super().summary() | {
            "opened": self.opened(),
            "within_allowance": self.within_allowance(),
            "within_papers_allowance": self.within_allowance(PAPER_CORRIDOR_SHARE),
            "passed_by_beta": {beta: self.passed_between(beta) for beta in BETAS},
            "passed_by_scale": {scale: self.passed_between(1, scale) for scale in SCALES},
        }

    def _blocks(self, kind: str, held_out: int) -> int:
        return min(self.ladder_blocks, held_out) if kind == "grains" else held_out

    def _plots(self, regime: str) -> dict[str, Callable[[], plots.Figure]]:
        return super()._plots(regime) | {"grains": lambda: self._plot_grains(regime)}

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each cell, with its grain."""
        return super().to_frame().join(tables.frame(self.grains))

    def _plot_grains(self, regime: str) -> plots.Figure:
        pairs = [(c, g) for c, g in zip(self.cells, self.grains, strict=True) if c.regime == regime]
        steps = list(dict.fromkeys(grain for _, found in pairs for grain in found.ladder))
        rows = [[(found.ladder.get(step), cell) for cell, found in pairs] for step in steps]
        return plots.heatmap(
            f"KL in nats at each grain, on {regime}",
            ("boundary", [str(cell.boundary) for cell, _ in pairs]),
            ("grain", steps),
            "KL / floor",
            [[kl and kl / cell.floor.relative.mean for kl, cell in row] for row in rows],
            text=[["" if kl is None else f"{kl:.2f}" for kl, _ in row] for row in rows],
            limits=(0, 2),
            judged=True,
            row_height=30,
        )

    def passed_between(self, beta: float, scale: float = 1) -> int:
        """Cells under `scale` x legacy x (relative / legacy)^`beta`, a floor between the two."""
        floors = [(cell.floor_of("legacy"), cell.floor_of("relative")) for cell in self.cells]
        return sum(
            cell.gate.passed and cell.kl.mean <= scale * legacy * (relative / legacy) ** beta
            for cell, (legacy, relative) in zip(self.cells, floors, strict=True)
        )

    def _view(self) -> tables.View:
        pairs, figures = list(zip(self.cells, self.grains, strict=True)), self.summary()
        ladder = [
            {"regime": c.regime, "b": c.boundary, "chosen": g.grain}
            | {step.replace("+", " + ").replace("-", " "): kl for step, kl in g.ladder.items()}
            for c, g in pairs
        ]
        bases = [
            {"regime": c.regime, "b": c.boundary, "KL": g.ladder[g.grain]}
            | {"rotated": g.rotated, "random": g.random}
            for c, g in pairs
            if g.rotated is not None
        ]
        notes = [
            f"{figures['opened']} cells pass on the doors and the token term alone.",
            f"{figures['within_allowance']} keep corridor and fold within {self.d_model // 12} "
            f"dimensions; {figures['within_papers_allowance']} if, as in the paper, only two "
            "fifths of the corridor count.",
            f"Passing from the legacy floor (0) to the relative (1): {figures['passed_by_beta']}.",
            f"Passing a share of the relative floor: {figures['passed_by_scale']}.",
        ]
        more = [
            tables.View(f"KL at each grain, on {self.ladder_blocks} blocks", ladder),
            tables.View("A change of basis, and random axes after the doors", bases),
        ]
        return tables.View("", [], notes=notes, more=[super()._view(), *more])


class PaperPricing(Pricing):
    """Also prices the ladder of grains. That takes only a few blocks."""

    def run(self, splits: dict[str, Splits], boundaries: list[int], about: Provenance) -> Account:
        self.paper, self.grains = construction_of(self.codec), list[GrainCell]()
        account = super().run(splits, boundaries, about)
        few = min(LADDER_BLOCKS, self.recipe.splits.holdout)
        return PaperAccount(**vars(account), grains=self.grains, ladder_blocks=few)

    def cells(
        self, number: int, regime: str, noisy: NoiseMeter, floors: dict[int, Floor]
    ) -> list[Cell]:
        cells, paper, lm = super().cells(number, regime, noisy, floors), self.paper, self.lm
        few = cache(lambda: Meter(self.runner, spread(noisy.blocks, LADDER_BLOCKS)))

        def grains(b: int) -> GrainCell:
            def price(meter: Meter, grain: str) -> float:
                return meter.kl(reconstruct(lm, b, paper.reconstruction(b, grain))).mean

            chosen, ends = paper.grain_of(b, regime), paper.layout.ends
            has_rungs = regime == list(paper.layout.grains[b])[-1]
            ladder = {
                g: price(few(), g) for g in paper.grains_at(b) if has_rungs or "rung" not in g
            }
            open_kl = ladder["doors+token"]
            if open_kl <= PLAINLY_OVER * max(floors[b].legacy.mean, floors[b].relative.mean):
                open_kl = price(noisy.meter, "doors+token")
            checked = b in (lm.n_layers // 2, lm.n_layers) and GRAINS[chosen].guess == "token"
            rotated, random = self.other_bases(few(), b, chosen) if checked else (None, None)
            corridor, fold = ends["corridor"] - ends["doors"], paper.rank(chosen) - ends["corridor"]
            return GrainCell(chosen, ladder, open_kl, corridor, fold, rotated, random)

        found = self.journal.each(f"grains-{number}", GrainCell, grains, [*floors], "grains")
        self.grains += found.values()
        return cells

    def other_bases(self, meter: Meter, b: int, grain: str) -> list[float]:
        paper, seed = self.paper, self.recipe.seed
        maps, doors, rest = paper.maps(b, grain), paper.rank("doors"), paper.after("doors")
        turned = random_axes(maps.rank, maps.rank, seed, "rotation", b) @ maps.read
        drawn = random_axes(maps.rank - doors, len(rest), seed, "fold", b) @ rest
        others = [
            replace(maps, read=axes, write=axes.T)
            for axes in (turned, torch.cat([maps.read[:doors], drawn]))
        ]
        return [meter.kl(substitute(self.lm, b, other)).mean for other in others]


def pricing_of(codec: Codec) -> type[Pricing]:
    return PaperPricing if isinstance(codec, PaperCodec) else Pricing
