"""The account: each cell's price beside its floors and baselines."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from babel_lens._display import plots, tables
from babel_lens._jobs import storage
from babel_lens._maths.stats import Estimate
from babel_lens.codec.provenance import Provenance
from babel_lens.errors import BabelError
from babel_lens.meter.floors import Floor, NoiseSize
from babel_lens.meter.meter import Gate

FloorKind = Literal["relative", "legacy"]
Verdict = Literal["pass", "fail", "no verdict"]

PAPER_CORRIDOR_SHARE = 14 / 35
BETAS = 0, 0.25, 0.5, 0.75, 1
SCALES = 0.9, 0.8


@dataclass(frozen=True)
class Cell:
    """One boundary in one regime. Every KL is in nats, on the holdout."""

    regime: str
    boundary: int
    rank: int
    kl: Estimate
    floor: Floor
    verdict: dict[FloorKind, Verdict]
    gate: Gate
    pca: Estimate
    random: Estimate
    first_block_kl: float  # for `verify` to replay

    def floor_of(self, kind: FloorKind) -> float:
        """Its floor in nats, of the `kind` "relative" or "legacy"."""
        return getattr(self.floor, _known(kind)).mean


@dataclass(frozen=True)
class Account(tables.Shown, storage.Stored):
    """What substituting a codec's reconstruction costs, in each of its `cells`. Print or plot it.

    A cell is one boundary in one regime, or kind of text. `noise` has each boundary's standard
    size of noise, and `provenance` what the figures were made from.
    """

    _kind = "account"

    provenance: Provenance
    codec_hash: str
    d_model: int
    parameters: int
    holdout_shape: dict[str, tuple[int, int]]
    noise: list[NoiseSize]
    cells: list[Cell]
    rounding: float | None = field(default=None, kw_only=True)  # nats; in half precision only
    baseline_blocks: int | None = field(default=None, kw_only=True)  # None: the whole holdout

    @property
    def boundaries(self) -> list[int]:
        """Those that it prices."""
        return sorted({cell.boundary for cell in self.cells})

    @property
    def mean_rank(self) -> float:
        """The numbers read per token, averaged over the cells."""
        return sum(cell.rank for cell in self.cells) / len(self.cells)

    def passed(self, floor: FloorKind = "relative") -> int:
        """How many cells cost no more than their `floor`, "relative" or "legacy"."""
        return sum(cell.verdict[_known(floor)] == "pass" for cell in self.cells)

    def unexplained_nats(self, floor: FloorKind = "relative") -> float:
        """The sum over cells of the KL above their `floor`, "relative" or "legacy"."""
        return sum(max(0, cell.kl.mean - cell.floor_of(floor)) for cell in self.cells)

    def summary(self) -> dict[str, object]:
        figures: dict[str, object] = {"cells": len(self.cells), "mean_rank": self.mean_rank}
        for kind in KINDS:
            figures[f"passed_{kind}"] = self.passed(kind)
            figures[f"unexplained_nats_{kind}"] = self.unexplained_nats(kind)
        return figures

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each cell: one regime at one boundary."""
        return tables.frame(self.cells)

    def plot(self, kind: str = "cells", *, regime: str | None = None) -> plots.Figure:
        """A figure of the `kind` "cells", "ranks" or, for a paper codec, "grains".

        The last two show one `regime`, by default the first.
        """
        regime = next(iter(self.holdout_shape)) if regime is None else regime
        if regime not in self.holdout_shape:
            raise BabelError(f"There is no regime {regime!r}, only {list(self.holdout_shape)}.")
        shown = self.holdout_shape if kind == "cells" else {regime: self.holdout_shape[regime]}
        tokens = sum(self._blocks(kind, blocks) * length for blocks, length in shown.values())
        return plots.sourced(
            plots.choose(kind, self._plots(regime)),
            f"Codec {self.codec_hash[:8]} of {self.provenance.model}, on {tokens:,} held-out "
            f"tokens of the {self.provenance.corpus} corpus",
        )

    def _blocks(self, kind: str, held_out: int) -> int:
        return held_out

    def _plots(self, regime: str) -> dict[str, Callable[[], plots.Figure]]:
        return {"cells": self._plot_cells, "ranks": lambda: self._plot_ranks(regime)}

    def _plot_cells(self) -> plots.Figure:
        grid = [[c for c in self.cells if c.regime == regime] for regime in self.holdout_shape]

        def describe(cell: Cell) -> list[str]:
            return [
                f"{cell.regime}, boundary {cell.boundary}, rank {cell.rank}",
                f"KL {cell.kl}",
                f"floor {cell.floor.relative}",
                f"legacy floor {cell.floor.legacy}",
                f"PCA {cell.pca.mean:.3f}, random {cell.random.mean:.3f}",
            ]

        digits = len(grid[0]) <= 16  # more would not fit their cells
        return plots.heatmap(
            f"KL in nats: {self.passed()} of {len(self.cells)} cells are under their floor (green)",
            ("boundary", [str(cell.boundary) for cell in grid[0]]),
            ("regime", list(self.holdout_shape)),
            "KL / floor",
            [[cell.kl.mean / cell.floor.relative.mean for cell in row] for row in grid],
            text=[[f"{cell.kl.mean:.3f}" for cell in row] for row in grid] if digits else None,
            hover=[list(map(describe, row)) for row in grid],
            limits=(0, 2),
            judged=True,
        )

    def _plot_ranks(self, regime: str) -> plots.Figure:
        cells = [cell for cell in self.cells if cell.regime == regime]
        series = {
            "codec": [(cell.rank, cell.kl) for cell in cells],
            "floor": [(cell.rank, cell.floor.relative) for cell in cells],
            "PCA": [(cell.rank, cell.pca) for cell in cells],
            "random": [(cell.rank, cell.random) for cell in cells],
        }
        title = f"KL against rank on {regime}: one point for each boundary"
        return plots.lines(title, "rank", "KL in nats", series, log_y=True, joined=False)

    def __rich__(self) -> tables.Group:
        columns = ["regime", "b", "rank", "KL [95%]", "floor", "legacy", "verdict", "PCA", "random"]
        rows = [
            [
                cell.regime,
                cell.boundary,
                cell.rank,
                cell.kl,
                cell.floor.relative.mean,
                cell.floor.legacy.mean,
                "/".join(dict.fromkeys(cell.verdict[kind] for kind in KINDS)),
                cell.pca.mean,
                cell.random.mean,
            ]
            for cell in self.cells
        ]
        blocks = f", on {self.baseline_blocks} blocks" if self.baseline_blocks else ""
        notes = [
            f"{self.passed(kind)} of {len(self.cells)} rows pass {name}, "
            f"and {self.unexplained_nats(kind):.3f} nats in all lie above it."
            for kind, name in zip(KINDS, ["their floor", "the legacy floor"], strict=True)
        ]
        notes += [
            f"The codec uses {self.mean_rank:.0f} of {self.d_model} coordinates per token on "
            f"average, the token's identity, and {self.parameters:,} parameters.\n",
            "regime  a kind of text; b is the boundary, and rank the number of channels there",
            "KL      what replacing the stream by its reconstruction costs, in nats per token",
            "floor   what noise costs that is scaled to this text; legacy is the same, not scaled",
            f"PCA     what as many principal directions cost, and then random ones{blocks}",
        ]
        if self.rounding is not None:
            notes.append(
                f"The model is in half precision, whose rounding alone costs {self.rounding:.2g}."
            )
        title = f"{self.provenance.model} on the {self.provenance.corpus} corpus"
        return tables.stack(tables.table(title, columns, rows), ("\n".join(notes)))


KINDS: tuple[FloorKind, FloorKind] = ("relative", "legacy")


def _known(kind: FloorKind) -> FloorKind:
    if kind not in KINDS:
        raise BabelError(f"There is no floor {kind!r}. Choose 'relative' or 'legacy'.")
    return kind


def judge(kl: float, floor: Floor, gate: Gate) -> dict[FloorKind, Verdict]:
    if not gate.passed:
        return dict.fromkeys(KINDS, "no verdict")
    return {kind: "pass" if kl <= getattr(floor, kind).mean else "fail" for kind in KINDS}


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
    """The account of a paper codec, with what each of its `grains` costs."""

    _kind = "paper account"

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

    def __rich__(self) -> tables.Group:
        pairs, figures = list(zip(self.cells, self.grains, strict=True)), self.summary()
        steps = list(dict.fromkeys(grain for found in self.grains for grain in found.ladder))
        ladder = [
            [c.regime, c.boundary, g.grain, *(g.ladder.get(step, "") for step in steps)]
            for c, g in pairs
        ]
        bases = [
            [c.regime, c.boundary, g.ladder[g.grain], g.rotated, g.random]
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
        names = [step.replace("+", " +").replace("-", " ") for step in steps]
        return tables.stack(
            super().__rich__(),
            tables.table(
                f"KL at each grain, on {self.ladder_blocks} blocks",
                ["regime", "b", "chosen", *names],
                ladder,
            ),
            tables.table(
                "A change of basis, and random axes after the doors",
                ["regime", "b", "KL", "rotated", "random"],
                bases,
            ),
            ("\n".join(notes)),
        )


def joined(accounts: list[Account], only: Container[int] | None = None) -> Account:
    """One account of the same codec and text, with the boundaries of them all or `only` some."""
    noise = {b: size for a in accounts for b, size in zip(a.boundaries, a.noise, strict=True)}
    kept = [b for b in sorted(noise) if only is None or b in only]
    keys = [(regime, b) for regime in accounts[0].holdout_shape for b in kept]

    def merged(name: str) -> list[Any]:
        pairs = [zip(a.cells, getattr(a, name), strict=True) for a in accounts]
        found = {(cell.regime, cell.boundary): value for some in pairs for cell, value in some}
        return [found[key] for key in keys]

    whole = replace(accounts[-1], noise=[noise[b] for b in kept], cells=merged("cells"))
    return replace(whole, grains=merged("grains")) if isinstance(whole, PaperAccount) else whole
