"""Drawing up an account."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from babel_lens._jobs.job import Journal, result_job
from babel_lens._jobs.storage import Folder
from babel_lens._maths.algebra import random_axes
from babel_lens._maths.stats import Estimate
from babel_lens._model import Boundaries, Runner
from babel_lens._model.checkpoints import job_key
from babel_lens.account.results import Account, Cell, GrainCell, PaperAccount, joined, judge
from babel_lens.codebook import Codebook
from babel_lens.codec.boundary import Reconstruction
from babel_lens.codec.codec import Codec, PaperCodec
from babel_lens.codec.provenance import Provenance, same_inputs
from babel_lens.codec.reconstruction import reconstruct, substitute
from babel_lens.data.corpora import Corpus, Splits, spread
from babel_lens.errors import BabelError
from babel_lens.fit.planning import following, plan_for
from babel_lens.hooks import keep
from babel_lens.meter.baselines import principal_axes
from babel_lens.meter.floors import Floor, NoiseMeter, NoiseSize
from babel_lens.meter.meter import Gate, Meter, Price, rounding_cost
from babel_lens.paper.construction import GRAINS, Construction

Gates = Callable[[int], Gate]  # by boundary: the hooks are the same on any text

LADDER_BLOCKS = 2
BASELINE_SHARE = 4  # baselines are far from the codec, so one block in this many prices them
GATE_TOKENS = 32
PLAINLY_OVER = 1.5  # times the floor


def baseline_blocks(holdout: int) -> int:
    return min(holdout, max(2, holdout // BASELINE_SHARE))


class Pricer:
    """Prices one regime's cells."""

    def __init__(self, noisy: NoiseMeter, codec: Codec, regime: str) -> None:
        self.noisy, self.codec, self.regime = noisy, codec, regime
        self.runner, self.lm, self.blocks = noisy.runner, noisy.lm, noisy.blocks

    @cached_property
    def baselines(self) -> Meter:
        blocks = spread(self.blocks, baseline_blocks(len(self.blocks)))
        return Meter(self.runner, blocks, boundaries=self.noisy.boundaries)

    def price(self, meter: Meter, b: int, how: Reconstruction) -> Price:
        return meter.kl(reconstruct(self.lm, b, how))

    def cell(self, b: int, floor: Floor, pca: dict[str, Tensor], gates: Gates) -> Cell:
        lm, how = self.lm, self.codec.reconstruction(b, self.regime, None)
        kl, gate = self.price(self.noisy.meter, b, how), gates(b)
        rank = how.maps.rank
        drawn = random_axes(rank, lm.d_model, self.noisy.seed, "baseline", b)
        principal, random = (
            self.baselines.kl(keep(lm.model, b, axes, mean=pca[f"b{b}.mean"])).estimate
            for axes in (pca[f"b{b}.axes"][:rank], drawn)
        )
        verdict, first = judge(kl.mean, floor, gate), float(kl.per_token[0].mean())
        return Cell(
            self.regime, b, rank, kl.estimate, floor, verdict, gate, principal, random, first
        )


class PaperPricer(Pricer):
    """Also prices the ladder of grains. That takes only a few blocks."""

    @cached_property
    def few(self) -> Meter:
        return Meter(self.runner, spread(self.blocks, LADDER_BLOCKS))

    def grains(self, b: int, floor: Floor) -> GrainCell:
        paper = self.codec.paper()

        def price(meter: Meter, grain: str) -> float:
            return self.price(meter, b, paper.reconstruction(b, grain)).mean

        chosen, ends = paper.grain_of(b, self.regime), paper.layout.ends
        has_rungs = self.regime == list(paper.layout.grains[b])[-1]
        ladder = {g: price(self.few, g) for g in paper.grains_at(b) if has_rungs or "rung" not in g}
        open_kl = ladder["doors+token"]
        if open_kl <= PLAINLY_OVER * max(floor.legacy.mean, floor.relative.mean):
            open_kl = price(self.noisy.meter, "doors+token")
        checked = b in (self.lm.n_layers // 2, self.lm.n_layers)
        controls = checked and GRAINS[chosen].guess == "token"
        rotated, random = self.other_bases(paper, b, chosen) if controls else (None, None)
        corridor, fold = ends["corridor"] - ends["doors"], paper.rank(chosen) - ends["corridor"]
        return GrainCell(chosen, ladder, open_kl, corridor, fold, rotated, random)

    def other_bases(self, paper: Construction, b: int, grain: str) -> list[float]:
        maps, doors, rest = paper.maps(b, grain), paper.rank("doors"), paper.after("doors")
        turned = random_axes(maps.rank, maps.rank, self.noisy.seed, "rotation", b) @ maps.read
        drawn = random_axes(maps.rank - doors, len(rest), self.noisy.seed, "fold", b) @ rest
        others = [
            replace(maps, read=axes, write=axes.T)
            for axes in (turned, torch.cat([maps.read[:doors], drawn]))
        ]
        return [self.few.kl(substitute(self.lm, b, other)).mean for other in others]


def price_cells(
    book: Codebook,
    runner: Runner,
    splits: dict[str, Splits],
    provenance: Provenance,
    boundaries: list[int],
    journal: Journal,
) -> Account:
    """One regime at a time, so that only its clean pass is held. The first sets the noise."""
    codec, recipe = book.codec, book.recipe()
    holdouts, anchor = [split.holdout for split in splits.values()], Estimate(recipe.floors.anchor)
    axes = partial(principal_axes, runner, splits, boundaries)
    (pca,) = journal.tensor_steps("pca", [axes], "baselines")
    gates = cache(Meter(runner, holdouts[0][:1, :GATE_TOKENS]).identity_gate)
    cells, grains = [], []
    for number, (regime, blocks) in enumerate(zip(splits, holdouts, strict=True)):
        noisy = NoiseMeter(runner, blocks, recipe.seed, boundaries)
        pricer = (PaperPricer if isinstance(codec, PaperCodec) else Pricer)(noisy, codec, regime)
        if number == 0:
            search = partial(noisy.size, settings=recipe.floors)
            sizes = journal.each("size", NoiseSize, search, boundaries, "noise")
            floors = [Floor(anchor, anchor, size.rms) for size in sizes.values()]
        else:
            draws = [partial(noisy.floor, *pair, recipe.floors.draws) for pair in sizes.items()]
            floors = journal.steps(f"floor-{number}", Floor, draws, "noise")
        jobs = [
            partial(pricer.cell, *one, pca, gates) for one in zip(boundaries, floors, strict=True)
        ]
        cells += journal.steps(f"cell-{number}", Cell, jobs, "prices")
        if isinstance(pricer, PaperPricer):
            ladders = [partial(pricer.grains, *one) for one in zip(boundaries, floors, strict=True)]
            grains += journal.steps(f"grains-{number}", GrainCell, ladders, "grains")
    account = Account(
        provenance=provenance,
        codec_hash=codec.hash,
        d_model=book.lm.d_model,
        parameters=codec.parameters,
        holdout_shape={name: (len(s.holdout), s.holdout.shape[1]) for name, s in splits.items()},
        noise=list(sizes.values()),
        cells=cells,
        rounding=rounding_cost(runner, *runner.lm.batch(holdouts[0][:1])),
        baseline_blocks=baseline_blocks(recipe.splits.holdout),
    )
    few = min(LADDER_BLOCKS, recipe.splits.holdout)
    return PaperAccount(**vars(account), grains=grains, ladder_blocks=few) if grains else account


def draw_up(
    book: Codebook, corpus: Corpus, out: Folder | None, boundaries: Boundaries = None
) -> Account:
    """Price cells under the codec's own recipe. A stored account gains those that it lacks."""
    codec, splits, wanted = book.codec, book.splits(corpus), sorted(book.choose(boundaries))
    provenance = Provenance.of(book.lm, book.recipe(), corpus.name, splits)
    for regime in codec.unseen_holdouts(splits):
        book.reconstruction(wanted[0], regime)  # refuses a regime that it lacks, before any work

    def compute(journal: Journal) -> Account:
        earlier = None if out is None else job.finished(Path(out))
        lacking = [b for b in wanted if not earlier or b not in earlier.boundaries]
        runner, ranks = Runner(book.model), {b: book.maps(b).rank for b in lacking}
        with following(plan_for(["account"], runner, book.recipe(), splits, ranks)):
            priced = price_cells(book, runner, splits, provenance, lacking, journal)
        return joined([earlier, priced]) if earlier else priced

    def is_same(found: Account, path: Path) -> bool:
        if found.codec_hash != codec.hash:
            raise BabelError(f"{path} is about another codec. Choose a new folder.")
        same_precision = (found.rounding is None) == (book.lm.dtype.itemsize >= 4)
        return same_precision and same_inputs(provenance, found.provenance)

    def finished(folder: Path) -> Account | None:
        found = job.finished(folder)
        return found if found and set(wanted) <= set(found.boundaries) else None

    inputs = codec.hash, job_key(book.lm), provenance, wanted
    job = result_job("account", corpus.name, inputs, compute, Account, is_same)
    return joined([replace(job, finished=finished).run(out)], wanted)
