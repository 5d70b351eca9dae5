"""Drawing up an account."""

from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from babel_lens import storage, workers
from babel_lens.account import Account, Cell, GrainCell, PaperAccount, judge
from babel_lens.baselines import principal_axes, random_axes
from babel_lens.codec import Codec, Provenance
from babel_lens.construction import GRAINS, Construction
from babel_lens.corpora import Corpus, splits_of, spread, token_hash
from babel_lens.edits import substitute, substitute_grain
from babel_lens.errors import BabelError
from babel_lens.floors import Floor, measure_floors
from babel_lens.hooks import keep
from babel_lens.host import Runner
from babel_lens.journal import Journal
from babel_lens.meter import Meter
from babel_lens.recipe import Recipe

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

    @cached_property
    def few(self) -> Meter:
        return Meter(self.runner, spread(self.blocks, LADDER_BLOCKS))

    def cell(self, b: int, floor: Floor, pca: dict[str, Tensor]) -> Cell:
        host, paper = self.host, self.codec.construction
        if paper:
            grain = paper.grain_of(b, self.regime)
            rank, hooks = paper.rank(grain), substitute_grain(host, b, paper, grain)
        else:
            part = self.codec.boundaries[b].to(host.device)
            rank, hooks = part.rank, substitute(host, b, part)
        kl, gate = self.whole.kl(hooks), self.first.identity_gate(b)
        baselines = [
            (self.whole, pca["axes"][b, :rank]),
            # In a paper account it stands beside the ladder, on the same blocks.
            (
                self.few if paper else self.whole,
                random_axes(rank, host.d_model, self.seed, "baseline", b),
            ),
        ]
        principal, random = (
            meter.kl(keep(host.model, b, axes, mean=pca["mean"][b])).estimate
            for meter, axes in baselines
        )
        verdict, first = judge(kl.mean, floor, gate), float(kl.per_token[0].mean())
        return Cell(
            self.regime, b, rank, kl.estimate, floor, verdict, gate, principal, random, first
        )

    def grains(self, paper: Construction, b: int, floor: Floor) -> GrainCell:
        def price(meter: Meter, grain: str) -> float:
            return meter.kl(substitute_grain(self.host, b, paper, grain)).mean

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
        codec, doors, rest = paper.codec(b, grain), paper.rank("doors"), paper.after("doors")
        turned = random_axes(codec.rank, codec.rank, self.seed, "rotation", b) @ codec.read
        drawn = random_axes(codec.rank - doors, len(rest), self.seed, "fold", b) @ rest
        others = [
            replace(codec, read=axes, write=axes.T).to(self.host.device)
            for axes in (turned, torch.cat([codec.read[:doors], drawn]))
        ]
        return [self.few.kl(substitute(self.host, b, other)).mean for other in others]


def draw_up(runner: Runner, codec: Codec, corpus: Corpus, out: Path | None) -> Account:
    """Price every cell, under the splits and floors of the codec's own recipe."""
    host, paper = runner.host, codec.construction
    recipe = Recipe.load(codec.header.provenance.recipe)
    splits = splits_of(corpus, host, recipe.splits)
    provenance = Provenance.of(host, recipe, corpus.name, splits)
    holdouts = codec.unseen_holdouts(splits)
    if paper:
        for regime in holdouts:
            paper.grain_of(0, regime)  # refuses a regime that it lacks, before any work
    path = out / f"account-{corpus.name}.json" if out else None
    if path and path.exists():
        finished = Account.load(path)
        provenance.require_same(finished.provenance, path)
        if finished.codec_hash != codec.hash:
            raise BabelError(f"{path} is about another codec. Choose a new folder.")
        return finished

    hashes = [token_hash(blocks) for blocks in holdouts.values()]
    floor_steps = Journal(
        out, "floors", (codec.header.fingerprint, hashes, recipe.floors, recipe.seed)
    )
    floors = measure_floors(runner, holdouts, recipe.floors, recipe.seed, floor_steps)
    steps = Journal(out, "account", (codec.hash, provenance.splits))
    (pca,) = steps.tensor_steps("pca", [partial(principal_axes, runner, splits)], "baselines")
    cells, grains = [], []
    for number, (regime, blocks) in enumerate(holdouts.items()):
        pricer = Pricer(runner, codec, regime, blocks, recipe.seed)
        own = list(enumerate(floors.regimes[regime]))
        jobs = [partial(pricer.cell, b, floor, pca) for b, floor in own]
        cells += steps.steps(f"cell-{number}", Cell, jobs, f"account, {regime}")
        if paper:
            ladders = [partial(pricer.grains, paper, b, floor) for b, floor in own]
            grains += steps.steps(f"grains-{number}", GrainCell, ladders, f"grains, {regime}")
    account = Account(
        provenance=provenance,
        codec_hash=codec.hash,
        d_model=host.d_model,
        parameters=codec.parameters,
        holdout_shape={name: (len(b), b.shape[1]) for name, b in holdouts.items()},
        noise=floors.sizes,
        cells=cells,
    )
    if paper:
        few = min(LADDER_BLOCKS, recipe.splits.holdout)
        account = PaperAccount(**vars(account), grains=grains, ladder_blocks=few)
    if path:
        kind = "paper account" if paper else "account"
        workers.once(partial(storage.publish, path, kind, account), steps.close, floor_steps.close)
    return account
