"""Drawing up an account."""

from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from babel_lens.account.results import Account, Cell, GrainCell, PaperAccount, judge
from babel_lens.bound.codec import BoundCodec
from babel_lens.codec.boundary import Reconstruction
from babel_lens.codec.codec import Codec, PaperCodec
from babel_lens.codec.construction import GRAINS, Construction
from babel_lens.codec.provenance import Provenance, same_inputs
from babel_lens.errors import BabelError
from babel_lens.hooks import keep
from babel_lens.hooks.reconstruction import reconstruct, substitute
from babel_lens.host import Runner
from babel_lens.host.identity import job_key
from babel_lens.inputs.corpora import Corpus, spread
from babel_lens.jobs.job import result_job
from babel_lens.jobs.journal import Journal
from babel_lens.jobs.storage import Folder
from babel_lens.maths.algebra import random_axes
from babel_lens.measure.baselines import principal_axes
from babel_lens.measure.floors import Floor, measure_floors
from babel_lens.measure.meter import Meter, Price

LADDER_BLOCKS = 2
PLAINLY_OVER = 1.5  # times the floor


class Pricer:
    """Prices one regime's cells."""

    def __init__(
        self, runner: Runner, codec: Codec, regime: str, blocks: Tensor, seed: int
    ) -> None:
        self.runner, self.host, self.codec = runner, runner.host, codec
        self.regime, self.blocks, self.seed = regime, blocks, seed

    @cached_property
    def whole(self) -> Meter:
        return Meter(self.runner, self.blocks)

    @cached_property
    def first(self) -> Meter:
        return Meter(self.runner, self.blocks[:1])

    @property
    def few(self) -> Meter:
        """What the random baseline is priced on."""
        return self.whole

    def price(self, meter: Meter, b: int, how: Reconstruction) -> Price:
        return meter.kl(reconstruct(self.host, b, how))

    def cell(self, b: int, floor: Floor, pca: dict[str, Tensor]) -> Cell:
        host, how = self.host, self.codec.reconstruction(b, self.regime, None)
        kl, gate, rank = self.price(self.whole, b, how), self.first.identity_gate(b), how.maps.rank
        baselines = [
            (self.whole, pca["axes"][b, :rank]),
            (self.few, random_axes(rank, host.d_model, self.seed, "baseline", b)),
        ]
        principal, random = (
            meter.kl(keep(host.model, b, axes, mean=pca["mean"][b])).estimate
            for meter, axes in baselines
        )
        verdict, first = judge(kl.mean, floor, gate), float(kl.per_token[0].mean())
        return Cell(
            self.regime, b, rank, kl.estimate, floor, verdict, gate, principal, random, first
        )


class PaperPricer(Pricer):
    """Also prices the ladder of grains. That and the random baseline take only a few blocks."""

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
            open_kl = price(self.whole, "doors+token")
        checked = b in (self.host.n_layers // 2, self.host.n_layers)
        controls = checked and GRAINS[chosen].guess == "token"
        rotated, random = self.other_bases(paper, b, chosen) if controls else (None, None)
        corridor, fold = ends["corridor"] - ends["doors"], paper.rank(chosen) - ends["corridor"]
        return GrainCell(chosen, ladder, open_kl, corridor, fold, rotated, random)

    def other_bases(self, paper: Construction, b: int, grain: str) -> list[float]:
        maps, doors, rest = paper.maps(b, grain), paper.rank("doors"), paper.after("doors")
        turned = random_axes(maps.rank, maps.rank, self.seed, "rotation", b) @ maps.read
        drawn = random_axes(maps.rank - doors, len(rest), self.seed, "fold", b) @ rest
        others = [
            replace(maps, read=axes, write=axes.T)
            for axes in (turned, torch.cat([maps.read[:doors], drawn]))
        ]
        return [self.few.kl(substitute(self.host, b, other)).mean for other in others]


def draw_up(bound: BoundCodec, corpus: Corpus, out: Folder | None) -> Account:
    """Price every cell, under the splits and floors of the codec's own recipe."""
    runner, codec, recipe = Runner(bound.model), bound.codec, bound.recipe()
    splits, is_paper = bound.splits(corpus), isinstance(codec, PaperCodec)
    provenance = Provenance.of(bound.host, recipe, corpus.name, splits)
    holdouts = codec.unseen_holdouts(splits)
    for regime in holdouts:
        bound.reconstruction(0, regime)  # refuses a regime that it lacks, before any work

    def compute(journal: Journal) -> Account:
        sizes, floors = measure_floors(runner, holdouts, recipe.floors, recipe.seed, journal)
        (pca,) = journal.tensor_steps("pca", [partial(principal_axes, runner, splits)], "baselines")
        cells, grains = [], []
        for number, (regime, blocks) in enumerate(holdouts.items()):
            pricer = (PaperPricer if is_paper else Pricer)(
                runner, codec, regime, blocks, recipe.seed
            )
            own = list(enumerate(floors[regime]))
            jobs = [partial(pricer.cell, b, floor, pca) for b, floor in own]
            cells += journal.steps(f"cell-{number}", Cell, jobs, f"account, {regime}")
            if isinstance(pricer, PaperPricer):
                ladders = [partial(pricer.grains, b, floor) for b, floor in own]
                grains += journal.steps(f"grains-{number}", GrainCell, ladders, f"grains, {regime}")
        account = Account(
            provenance=provenance,
            codec_hash=codec.hash,
            d_model=bound.host.d_model,
            parameters=codec.parameters,
            holdout_shape={name: (len(b), b.shape[1]) for name, b in holdouts.items()},
            noise=sizes,
            cells=cells,
            rounding=Meter(runner, next(iter(holdouts.values()))[:1]).rounding,
        )
        few = min(LADDER_BLOCKS, recipe.splits.holdout)
        return (
            PaperAccount(**vars(account), grains=grains, ladder_blocks=few) if grains else account
        )

    def is_same(found: Account, path: Path) -> bool:
        if found.codec_hash != codec.hash:
            raise BabelError(f"{path} is about another codec. Choose a new folder.")
        same_precision = (found.rounding is None) == (bound.host.dtype.itemsize >= 4)
        return same_precision and same_inputs(provenance, found.provenance)

    inputs = codec.hash, job_key(bound.host), provenance
    return result_job("account", corpus.name, inputs, compute, Account, is_same).run(out)
