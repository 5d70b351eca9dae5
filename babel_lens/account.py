"""The account: each cell's price beside its floors and baselines."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar, Literal

from babel_lens._display import plots, tables
from babel_lens._jobs import storage
from babel_lens._jobs.job import Journal, start_job
from babel_lens._jobs.storage import Folder, stored_form
from babel_lens._maths.algebra import random_axes
from babel_lens._maths.stats import Estimate
from babel_lens._model import Boundaries, LanguageModel, Runner, job_key
from babel_lens.codebook import Codebook
from babel_lens.codec.boundary import reconstruct
from babel_lens.codec.provenance import Provenance, same_inputs
from babel_lens.data.corpora import Corpus
from babel_lens.data.splits import Splits, spread
from babel_lens.errors import BabelError
from babel_lens.fit.planning import following, plan_for
from babel_lens.hooks import keep
from babel_lens.meter.floors import Floor, NoiseMeter, NoiseSize, principal_axes
from babel_lens.meter.meter import Gate, Meter, rounding_cost

FloorKind = Literal["relative", "legacy"]
Verdict = Literal["pass", "fail", "no verdict"]

KINDS: tuple[FloorKind, FloorKind] = ("relative", "legacy")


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
    _by_cell: ClassVar[tuple[str, ...]] = ("cells",)  # the fields with an item for each cell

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
        """A figure of the `kind` "cells", or "ranks" for one `regime`, by default the first."""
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

    def _view(self) -> tables.View:
        rows = [
            {"regime": c.regime, "b": c.boundary, "rank": c.rank, "KL [95%]": c.kl}
            | {"floor": c.floor_of("relative"), "legacy": c.floor_of("legacy")}
            | {"verdict": "/".join(dict.fromkeys(c.verdict[kind] for kind in KINDS))}
            | {"PCA": c.pca.mean, "random": c.random.mean}
            for c in self.cells
        ]
        blocks = f", on {self.baseline_blocks} blocks" if self.baseline_blocks else ""
        notes = [
            f"{self.passed(kind)} of {len(self.cells)} rows pass {name}, "
            f"and {self.unexplained_nats(kind):.3f} nats in all lie above it."
            for kind, name in zip(KINDS, ["their floor", "the legacy floor"], strict=True)
        ]
        notes += [
            f"The codec uses {self.mean_rank:.0f} of {self.d_model} coordinates per token on "
            f"average, the token's identity, and {self.parameters:,} parameters.",
            "",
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
        return tables.View(title, rows, notes=notes)


def _known(kind: FloorKind) -> FloorKind:
    if kind not in KINDS:
        raise BabelError(f"There is no floor {kind!r}. Choose 'relative' or 'legacy'.")
    return kind


def judge(kl: float, floor: Floor, gate: Gate) -> dict[FloorKind, Verdict]:
    if not gate.passed:
        return dict.fromkeys(KINDS, "no verdict")
    return {kind: "pass" if kl <= getattr(floor, kind).mean else "fail" for kind in KINDS}


def joined(accounts: list[Account], only: Container[int] | None = None) -> Account:
    """One account of the same codec and text, with the boundaries of them all or `only` some."""
    noise = {b: size for a in accounts for b, size in zip(a.boundaries, a.noise, strict=True)}
    kept = [b for b in sorted(noise) if only is None or b in only]
    keys = [(regime, b) for regime in accounts[0].holdout_shape for b in kept]

    def merged(name: str) -> list[Any]:
        pairs = [zip(a.cells, getattr(a, name), strict=True) for a in accounts]
        found = {(cell.regime, cell.boundary): value for some in pairs for cell, value in some}
        return [found[key] for key in keys]

    lists: dict[str, Any] = {name: merged(name) for name in accounts[-1]._by_cell}  # noqa: SLF001
    return replace(accounts[-1], noise=[noise[b] for b in kept], **lists)


BASELINE_SHARE = 4  # baselines are far from the codec, so one block in this many prices them
GATE_TOKENS = 32


class Pricing:
    """One regime at a time, so that only its clean pass is held. The first sets the noise."""

    def __init__(self, book: Codebook, runner: Runner, journal: Journal) -> None:
        self.codec, self.recipe, self.lm = book.codec, book.recipe(), book.lm
        self.runner, self.journal = runner, journal
        held_out = self.recipe.splits.holdout
        self.baseline_blocks = min(held_out, max(2, held_out // BASELINE_SHARE))

    def run(self, splits: dict[str, Splits], boundaries: list[int], about: Provenance) -> Account:
        runner, journal, settings = self.runner, self.journal, self.recipe.floors
        first, anchor = next(iter(splits.values())).holdout[:1], Estimate(settings.anchor)
        axes = partial(principal_axes, runner, splits, boundaries)
        (self.pca,) = journal.tensor_steps("pca", [axes], "baselines")
        # By boundary: the hooks are the same on any text.
        self.gates = cache(Meter(runner, first[:, :GATE_TOKENS]).identity_gate)
        cells = []
        for number, (regime, split) in enumerate(splits.items()):
            noisy = NoiseMeter(runner, split.holdout, self.recipe.seed, boundaries)
            if number == 0:
                search = partial(noisy.size, settings=settings)
                sizes = journal.each("size", NoiseSize, search, boundaries, "noise")
                floors = [Floor(anchor, anchor, size.rms) for size in sizes.values()]
            else:
                draws = [partial(noisy.floor, *pair, settings.draws) for pair in sizes.items()]
                floors = journal.steps(f"floor-{number}", Floor, draws, "noise")
            cells += self.cells(number, regime, noisy, dict(zip(boundaries, floors, strict=True)))
        return Account(
            provenance=about,
            codec_hash=self.codec.hash,
            d_model=self.lm.d_model,
            parameters=self.codec.parameters,
            holdout_shape={k: (len(s.holdout), s.holdout.shape[1]) for k, s in splits.items()},
            noise=list(sizes.values()),
            cells=cells,
            rounding=rounding_cost(runner, *self.lm.batch(first)),
            baseline_blocks=self.baseline_blocks,
        )

    def cells(
        self, number: int, regime: str, noisy: NoiseMeter, floors: dict[int, Floor]
    ) -> list[Cell]:
        lm, few = self.lm, spread(noisy.blocks, self.baseline_blocks)
        baselines = cache(lambda: Meter(self.runner, few, boundaries=noisy.boundaries))

        def cell(b: int) -> Cell:
            how, gate = self.codec.reconstruction(b, regime), self.gates(b)
            kl, rank = noisy.meter.kl(reconstruct(lm, b, how)), how.maps.rank
            drawn = random_axes(rank, lm.d_model, noisy.seed, "baseline", b)
            pca, random = (
                baselines().kl(keep(lm.model, b, axes, mean=self.pca[f"b{b}.mean"])).estimate
                for axes in (self.pca[f"b{b}.axes"][:rank], drawn)
            )
            verdict, first = judge(kl.mean, floors[b], gate), float(kl.per_token[0].mean())
            return Cell(regime, b, rank, kl.estimate, floors[b], verdict, gate, pca, random, first)

        return [*self.journal.each(f"cell-{number}", Cell, cell, [*floors], "prices").values()]


def has_precision_of(lm: LanguageModel, account: Account) -> bool:
    """One with no recorded dtype counts as float32, unless its `rounding` shows that it was not."""
    is_half = account.rounding is not None
    return account.provenance.has_precision_of(lm) and is_half == (lm.dtype.itemsize < 4)


def draw_up(
    book: Codebook,
    corpus: Corpus,
    out: Folder | None,
    boundaries: Boundaries = None,
    pricing: type[Pricing] = Pricing,
) -> Account:
    """Price cells under the codec's own recipe. A stored account gains those that it lacks."""
    codec, splits, wanted = book.codec, book.splits(corpus), sorted(book.choose(boundaries))
    codec.require_may_store(book.lm, out)
    provenance = Provenance.of(book.lm, book.recipe(), corpus.name, splits)
    for regime in codec.unseen_holdouts(splits):
        book.reconstruction(wanted[0], regime)  # refuses a regime that it lacks, before any work

    def is_same(found: Account, path: Path) -> bool:
        if found.codec_hash != codec.hash:
            raise BabelError(f"{path} is about another codec. Choose a new folder.")
        return has_precision_of(book.lm, found) and same_inputs(provenance, found.provenance)

    with start_job("account", (codec.hash, job_key(book.lm), provenance, wanted), out) as job:
        name, stored = job.find(corpus.name, Account, is_same)
        parts = [stored] if stored else []
        if lacking := [b for b in wanted if not stored or b not in stored.boundaries]:
            runner, ranks = Runner(book.model), {b: book.maps(b).rank for b in lacking}
            with following(plan_for(["account"], runner, book.recipe(), splits, ranks)):
                work = pricing(book, runner, job.journal.about(lacking))
                parts.append(work.run(splits, lacking, provenance))
        job.finish({name: stored_form(joined(parts))}, is_new=bool(lacking))
    return joined(parts, wanted)
