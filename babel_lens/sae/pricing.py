"""Pricing an SAE, the codecs and PCA on one meter, the same tokens and the same floors."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from babel_lens import storage, workers
from babel_lens.baselines import principal_axes
from babel_lens.corpora import Corpus, token_hash
from babel_lens.errors import BabelError
from babel_lens.extensions.interface import Findings, run
from babel_lens.extensions.latents import NearestLatents
from babel_lens.floors import solve_length, spread_of
from babel_lens.hooks import add, keep, noise
from babel_lens.host import Hooks, Runner
from babel_lens.journal import Journal
from babel_lens.lens import BabelLens
from babel_lens.meter import Meter, Price
from babel_lens.progress import track
from babel_lens.recipe import Recipe, RecipeSource
from babel_lens.sae.results import Comparison, Contender, DarkShare, Kind
from babel_lens.sae.splice import Sae, Splice
from babel_lens.sae.trial import Tested, Trial
from babel_lens.stats import Estimate, derive_seed, generator


class Holdout:
    """One regime's rows. Only tokens that the SAE applies to are edited or counted, by anyone."""

    def __init__(self, runner: Runner, splice: Splice, blocks: Tensor) -> None:
        self.rows = splice.rows(blocks[:, : splice.context])
        self.counted, self.meter = splice.applies_to(self.rows), Meter(runner, self.rows)
        with torch.no_grad():
            trace, writes = runner.record_writes(self.rows, stop=splice.boundary)
        self.embedding, self.state = trace.embedding, trace.states[-1]
        if splice.inside:
            self.state = trace.states[-2] + writes[f"blocks.{splice.block}.hook_attn_out"]

    def price(self, hooks: Hooks) -> Estimate:
        return Price.of(self.meter.kl(hooks).per_token, self.counted).estimate


class Contest:
    def __init__(
        self, lenses: dict[str, BabelLens], sae: Sae, corpus: Corpus, recipe: Recipe, sample: int
    ) -> None:
        self.lenses, self.corpus, self.recipe, self.sample = lenses, corpus, recipe, sample
        self.lens = next(iter(lenses.values()))
        self.runner, self.model = Runner(self.lens.model), self.lens.model
        self.runner.require_stepwise()
        self.splice = Splice(self.runner.host, sae)
        self.boundary, self.splits = self.splice.boundary, self.lens.splits(corpus)
        for lens in lenses.values():
            lens._codec.unseen_holdouts(self.splits)

    def inputs(self) -> str:
        weights = [w.detach().float().cpu().numpy() for w in self.splice.sae.state_dict().values()]
        parts = [
            [storage.sha256(weight.tobytes()) for weight in weights],
            str(self.splice.sae.cfg.to_dict() | {"device": None}),
            [
                (name, lens._lexicon._hash if lens._lexicon else lens._codec.hash)
                for name, lens in self.lenses.items()
            ],
            [token_hash(split.holdout) for split in self.splits.values()],
            self.recipe.record("naming", "speak"),
            self.sample,
        ]
        return storage.digest(parts)

    @cached_property
    def holdouts(self) -> dict[str, Holdout]:
        return {
            name: Holdout(self.runner, self.splice, s.holdout) for name, s in self.splits.items()
        }

    @cached_property
    def trial(self) -> Trial:
        return Trial(self.lens, self.runner, self.splice, self.corpus, self.recipe)

    def floors(self) -> dict[str, float]:
        settings = self.lens._recipe(None, "naming").floors
        first, *others = self.holdouts.values()
        seed = derive_seed(self.recipe.seed, "floor", self.boundary)

        def cost(text: Holdout, length: float) -> Estimate:
            return text.price(
                noise(self.model, self.boundary, length, seed=seed, positions=text.counted)
            )

        def rms(text: Holdout) -> float:
            return spread_of(text.meter.state(self.boundary))

        guess = 0.4 * spread_of(first.meter.state(self.boundary)[:, 1:])
        length, _ = solve_length(partial(cost, first), guess, settings.anchor, settings.tolerance)
        lower = [
            cost(text, length * min(1, rms(text) / rms(first))).mean
            for text in track(others, "floors")
        ]
        return dict(zip(self.holdouts, [settings.anchor, *lower], strict=True))

    def enter(
        self,
        name: str,
        kind: Kind,
        parameters: int,
        play: Callable[[str, Holdout], tuple[float, Hooks]],
    ) -> Contender:
        moves = {regime: play(regime, text) for regime, text in self.holdouts.items()}
        kl = {regime: self.holdouts[regime].price(hooks) for regime, (_, hooks) in moves.items()}
        return Contender(name, kind, parameters, {r: move[0] for r, move in moves.items()}, kl)

    def draw(self, count: int) -> Tensor:
        order = torch.randperm(count, generator=generator(self.recipe.seed, "candidates"))
        return order[: self.sample]

    def tested_linear(self, prefix: str, read: Tensor, write: Tensor) -> Tested | None:
        if not self.sample:
            return None
        every = self.trial.linear([f"{prefix}{n}" for n in range(len(read))], read, write)
        return self.trial.run(every[self.draw(len(read))], self.trial.dense_null(every))

    @torch.no_grad()
    def dictionary(self) -> Contender:
        splice = self.splice

        def play(regime: str, text: Holdout) -> tuple[float, Hooks]:
            active = torch.stack([splice.latents(row).count_nonzero(-1) for row in text.state])
            return float(active.cpu()[text.counted].float().mean()), splice.hooks(None, None, False)

        entry = self.enter("SAE", "SAE", sum(w.numel() for w in splice.sae.parameters()), play)
        if not self.sample:
            return entry
        found = self.trial.latents(self.trial.alive[self.draw(len(self.trial.alive))])
        return replace(entry, tested=self.trial.run(found, self.trial.sparse_null(found)))

    def codec(self, name: str) -> Contender:
        lens, b = self.lenses[name], self.boundary
        codec, paper = lens.codec(b), lens._codec.construction

        def play(regime: str, text: Holdout) -> tuple[float, Hooks]:
            if paper is None:
                return codec.rank, lens.substitute(b, positions=text.counted)
            grain = paper.layout.grains[b].get(regime, "fold")
            return paper.rank(grain), lens.substitute(b, grain=grain, positions=text.counted)

        entry = self.enter(name, "codec", codec.parameters, play)
        return replace(entry, tested=self.tested_linear(f"b{b}.", codec.read, codec.write.T))

    def pca(self, found: dict[str, Tensor], rank: int) -> Contender:
        axes, mean = found["axes"][self.boundary, :rank], found["mean"][self.boundary]

        def play(regime: str, text: Holdout) -> tuple[float, Hooks]:
            return rank, keep(self.model, self.boundary, axes, mean=mean, positions=text.counted)

        entry = self.enter(f"PCA {rank}", "PCA", axes.numel() + len(mean), play)
        is_twin = rank == self.lens.rank(self.boundary)
        return replace(entry, tested=self.tested_linear("PC ", axes, axes) if is_twin else None)

    @torch.no_grad()
    def dark_share(self) -> DarkShare:
        text, codec = next(iter(self.holdouts.values())), self.lens.codec(self.boundary)
        centre = self.runner.host.centre
        state, theirs = centre(text.state), centre(self.splice.error(text.state))
        theirs = theirs - theirs @ codec.read.T @ codec.write.T
        ours = codec.reconstruct(state, centre(text.embedding)) - state
        energy = 1 - theirs[text.counted].square().sum() / ours[text.counted].square().sum()
        hooks = add(self.model, self.boundary, theirs, positions=text.counted)
        return DarkShare(float(energy), text.price(hooks))

    def nearest(self) -> Findings:
        test = NearestLatents(self.splice.sae, self.corpus, _trial=self.trial)
        return run(self.lens, [test], self.boundary, q=self.recipe.naming.q)


def compare(
    lenses: BabelLens | Mapping[str, BabelLens],
    sae: Sae,
    corpus: Corpus,
    recipe: RecipeSource = "quick",
    *,
    sample: int = 200,
    out: storage.Folder | None = None,
) -> Comparison:
    """Set an SAE beside one lens, or several by name, and beside PCA.

    Up to `sample` directions of each also take the gloss test, the battery and the edit test, on
    the budgets of the recipe's [naming] and [speak]. With `out`, it is saved and can resume.
    """
    named = dict(lenses) if isinstance(lenses, Mapping) else {"codec": lenses}
    models = {id(lens.model) if isinstance(lens, BabelLens) else None for lens in named.values()}
    if len(models) != 1 or None in models or not isinstance(sample, int) or sample < 0:
        raise BabelError("Give a BabelLens, or several of one model by name, and a sample from 0.")
    contest = Contest(named, sae, corpus, Recipe.load(recipe), sample)
    splice, lens, inputs = contest.splice, contest.lens, contest.inputs()
    contest.sample = 0 if splice.inside else sample  # channels are tested at boundaries
    path = None if out is None else Path(out) / f"compare-{corpus.name}.json"
    if path and path.exists():
        if (finished := Comparison.load(path)).inputs != inputs:
            raise BabelError(f"{path} was made from other inputs. Choose a new folder.")
        return finished

    journal = Journal(out, "compare", inputs)
    jobs = [partial(contest.dictionary), *(partial(contest.codec, name) for name in named)]
    contenders = journal.steps("contender", Contender, jobs, "the SAE and the codecs")
    job = partial(principal_axes, contest.runner, contest.splits, splice.boundary)
    (axes,) = journal.tensor_steps("axes", [job], "baselines")
    sizes = {round(next(iter(c.active.values()))) for c in contenders}
    sizes.add(lens.rank(splice.boundary))
    ranks = sorted(rank for rank in sizes if 0 < rank < contest.runner.host.d_model)
    contenders += journal.steps(
        "pca", Contender, [partial(contest.pca, axes, r) for r in ranks], "PCA"
    )
    result = Comparison(
        model=contest.runner.host.name,
        site=splice.site,
        boundary=splice.boundary,
        inputs=inputs,
        versions=storage.versions(),
        tokens={name: int(text.counted.sum()) for name, text in contest.holdouts.items()},
        floors=contest.floors(),
        contenders=contenders,
        dark=None if splice.inside else contest.dark_share(),
        nearest=contest.nearest() if contest.sample and lens._lexicon else None,
    )
    if path:
        workers.once(partial(storage.publish, path, "comparison", result), journal.close)
    return result
