"""Pricing an SAE, the codecs and PCA on one meter, the same tokens and the same floors."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from babel_lens._jobs import storage
from babel_lens._jobs.job import Journal, start_job
from babel_lens._jobs.progress import track
from babel_lens._maths.stats import Estimate, derive_seed, whole_number
from babel_lens._model import Hooks, Runner, job_key
from babel_lens.codebook import Codebook, codebook_of
from babel_lens.codec.boundary import reconstruct
from babel_lens.data.corpora import Corpus
from babel_lens.data.pairs import Pairs
from babel_lens.data.recipe import Recipe, RecipeSource
from babel_lens.data.splits import token_hash
from babel_lens.errors import BabelError
from babel_lens.explain.kept import Kept, codec_edits, kept_under, pca_edits, sae_edits
from babel_lens.explain.questions import ask_pairs
from babel_lens.findings import Findings, Result, corrected
from babel_lens.hooks import add, keep, noise
from babel_lens.meter.floors import principal_axes, solve_length, spread_of
from babel_lens.meter.meter import Meter, Price
from babel_lens.reading.reading import substitute_full
from babel_lens.sae.candidates import Tested, Trial, nearest_latents
from babel_lens.sae.results import Comparison, Contender, DarkShare
from babel_lens.sae.splice import Sae, SplicedSae

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens


class Holdout:
    """One regime's rows. Only tokens that the SAE applies to are edited or counted, by anyone."""

    def __init__(self, runner: Runner, splice: SplicedSae, blocks: Tensor) -> None:
        self.rows = splice.rows(blocks[:, : splice.context])
        self.counted, self.meter = splice.applies_to(self.rows), Meter(runner, self.rows)
        with torch.no_grad():
            recording, writes = runner.record_writes(self.rows, stop=splice.boundary)
        self.embedding, self.state = recording.embedding, recording.states[-1]
        if splice.inside:
            self.state = recording.states[-2] + writes[f"blocks.{splice.block}.hook_attn_out"]

    def price(self, hooks: Hooks) -> Estimate:
        return Price.of(self.meter.kl(hooks).per_token, self.counted).estimate


class Contest:
    """The measurements of one comparison. The first of `books` sets the splits and the floors."""

    def __init__(
        self,
        books: dict[str, Codebook],
        sae: Sae,
        corpus: Corpus,
        recipe: Recipe,
        sample: int,
        pairs: Pairs | None,
    ) -> None:
        self.books, self.corpus, self.recipe, self.pairs = books, corpus, recipe, pairs
        self.first, self.full_name = next(iter(books.values())), f"{next(iter(books))}, full"
        self.runner, self.model = Runner(self.first.model), self.first.model
        self.runner.require_stepwise()
        self.splice = SplicedSae(self.runner.lm, sae)
        self.boundary, self.splits = self.splice.boundary, self.first.splits(corpus)
        self.sample = 0 if self.splice.inside else sample  # channels are tested at boundaries
        if pairs is not None:
            ask_pairs(self.runner.lm, pairs)  # bad pairs are refused before the long work
        for book in books.values():
            book.boundary(self.boundary)
            book.require_unseen(corpus, self.splits)

    def inputs(self, sample: int) -> str:
        """A hash of all that the result depends on."""
        weights = [w.detach().float().cpu().numpy() for w in self.splice.sae.state_dict().values()]
        parts = [
            [storage.sha256(weight.tobytes()) for weight in weights],
            str(self.splice.sae.cfg.to_dict() | {"device": None}),
            [(name, (book.named or book.codec).hash) for name, book in self.books.items()],
            [token_hash(split.holdout) for split in self.splits.values()],
            self.recipe.record("naming", "speak"),
            sample,
        ]
        if self.pairs:
            parts += [list(self.pairs), self.first.tasks and self.first.tasks.hash]
        if (dtype := self.runner.lm.dtype) != torch.float32:  # stored hashes have none for that
            parts.append(str(dtype))
        texts = [(name, split.hashes()) for name, split in self.splits.items()]
        return storage.digest([*parts, texts])

    @cached_property
    def holdouts(self) -> dict[str, Holdout]:
        return {
            name: Holdout(self.runner, self.splice, s.holdout) for name, s in self.splits.items()
        }

    @cached_property
    def trial(self) -> Trial:
        maps = self.first.maps(self.boundary)
        return Trial(self.runner, self.splice, maps, self.corpus, self.splits, self.recipe)

    def floors(self) -> dict[str, float]:
        settings = self.first.recipe().floors
        first, *others = self.holdouts.values()
        seed = derive_seed(self.recipe.seed, "floor", self.boundary)

        def cost(text: Holdout, length: float) -> Estimate:
            hooks = noise(self.model, self.boundary, length, seed=seed, positions=text.counted)
            return text.price(hooks)

        def rms(text: Holdout) -> float:
            return spread_of(text.meter.state(self.boundary))

        guess = 0.4 * spread_of(first.meter.state(self.boundary)[:, 1:])
        length, _ = solve_length(partial(cost, first), guess, settings.anchor, settings.tolerance)
        lower = [
            cost(text, length * min(1, rms(text) / rms(first))).mean
            for text in track(others, "floors")
        ]
        return dict(zip(self.holdouts, [settings.anchor, *lower], strict=True))

    def prices(self, hooks_at: Callable[[Tensor], Hooks]) -> dict[str, Estimate]:
        """By regime, of an edit that is the same on any text but for its positions."""
        return {name: text.price(hooks_at(text.counted)) for name, text in self.holdouts.items()}

    def tested_linear(self, ids: list[str], read: Tensor, write: Tensor) -> Tested | None:
        return self.trial.test_linear(ids, read, write, self.sample) if self.sample else None

    @torch.no_grad()
    def dictionary(self) -> Contender:
        splice, active = self.splice, {}
        for regime, text in self.holdouts.items():
            counts = torch.stack([splice.latents(row).count_nonzero(-1) for row in text.state])
            active[regime] = float(counts.cpu()[text.counted].float().mean())
        kl = self.prices(lambda _: splice.hooks())  # it finds those positions itself
        tested = self.trial.test_latents(self.sample) if self.sample else None
        parameters = sum(weight.numel() for weight in splice.sae.parameters())
        return Contender("SAE", "SAE", parameters, active, kl, tested)

    def codec(self, name: str) -> Contender:
        book, b = self.books[name], self.boundary
        active, kl = dict[str, float](), {}
        for regime, text in self.holdouts.items():
            how = book.codec.any_text(b, regime)
            active[regime] = how.maps.rank
            kl[regime] = text.price(reconstruct(book.lm, b, how, text.counted))
        maps, ids = book.maps(b), [channel.id for channel in book.channels(b, full=False)]
        tested = self.tested_linear(ids, maps.read, maps.write.T)
        return Contender(name, "codec", maps.parameters, active, kl, tested)

    def full_reading(self) -> Contender:
        """The first codec with its task channels and words, whose directions are the model's."""
        first, b = self.first, self.boundary
        kl = self.prices(partial(substitute_full, first, b))
        fisher = first.lm.d_model * (first.lm.d_model + 1) // 2
        size = first.widened(b).parameters + fisher
        return Contender(self.full_name, "codec", size, dict.fromkeys(kl, first.full_rank(b)), kl)

    def pca(self, found: dict[str, Tensor], rank: int) -> Contender:
        b = self.boundary
        axes, mean = found[f"b{b}.axes"][:rank], found[f"b{b}.mean"]
        kl = self.prices(lambda counted: keep(self.model, b, axes, mean=mean, positions=counted))
        ids, is_twin = [f"PC {n}" for n in range(rank)], rank == self.first.rank(b)
        tested = self.tested_linear(ids, axes, axes) if is_twin else None
        size = axes.numel() + len(mean)
        return Contender(f"PCA {rank}", "PCA", size, dict.fromkeys(kl, rank), kl, tested)

    @torch.no_grad()
    def dark_share(self) -> DarkShare | None:
        text, maps = next(iter(self.holdouts.values())), self.first.maps(self.boundary)
        centre = self.runner.lm.centre
        if self.splice.inside or maps.rank >= len(maps.mean) - self.runner.lm.centred:
            return None  # it is elsewhere, or nothing is dark
        state, theirs = centre(text.state), centre(self.splice.error(text.state))
        theirs = theirs - theirs @ maps.read.T @ maps.write.T
        ours = maps.reconstruct(state, centre(text.embedding)) - state
        energy = 1 - theirs[text.counted].square().sum() / ours[text.counted].square().sum()
        hooks = add(self.model, self.boundary, theirs, positions=text.counted)
        return DarkShare(float(energy), text.price(hooks))

    def behaviours(self, pairs: Pairs, axes: dict[str, Tensor]) -> Kept:
        full = codec_edits(self.first, [self.boundary], full=True)
        methods = {self.full_name: full, "SAE": sae_edits(self.splice)}
        methods |= {name: codec_edits(b, [self.boundary], False) for name, b in self.books.items()}
        methods["PCA"] = pca_edits(self.first, axes, full)
        return kept_under(self.first, pairs, methods, together=False)

    def nearest(self) -> Findings:
        entries = list(self.first.lexicon.filter(boundary=self.boundary, named=False))
        found = nearest_latents(self.trial, entries, seed=0)
        results = corrected(Result.of("NearestLatents", self.boundary, one) for one in found)
        return Findings(self.recipe.naming.q, results)

    def hold(self, inputs: str, journal: Journal) -> Comparison:
        lm, b = self.runner.lm, self.boundary
        jobs = [partial(self.dictionary), *(partial(self.codec, name) for name in self.books)]
        jobs += [partial(self.full_reading)] if self.pairs else []
        contenders = journal.steps("contender", Contender, jobs, "the SAE and the codecs")
        job = partial(principal_axes, self.runner, self.splits, [b])
        (axes,) = journal.tensor_steps("axes", [job], "baselines")
        sizes = {round(next(iter(c.active.values()))) for c in contenders} | {self.first.rank(b)}
        jobs = [partial(self.pca, axes, rank) for rank in sorted(sizes) if 0 < rank < lm.d_model]
        contenders += journal.steps("pca", Contender, jobs, "PCA")
        is_named = self.first.is_named(b)
        return Comparison(
            model=lm.name,
            site=self.splice.site,
            boundary=b,
            inputs=inputs,
            versions=storage.versions(),
            tokens={name: int(text.counted.sum()) for name, text in self.holdouts.items()},
            floors=self.floors(),
            contenders=contenders,
            dark=self.dark_share(),
            nearest=self.nearest() if self.sample and is_named else None,
            kept=self.behaviours(self.pairs, axes) if self.pairs else None,
        )


def compare(
    lenses: "BabelLens | Mapping[str, BabelLens]",
    sae: Sae,
    corpus: Corpus,
    recipe: RecipeSource = "quick",
    *,
    sample: int = 200,
    pairs: Pairs | None = None,
    out: storage.Folder | None = None,
) -> Comparison:
    """Set an SAE beside `lenses`, one BabelLens or several by name, and beside PCA.

    `sae` is an SAE-Lens SAE, its folder, or "release:id". All are priced on the holdouts of
    `corpus`. Up to `sample` directions of each also take the tests of naming and the edit
    test, on the budgets of `recipe`. With `pairs`, the first lens's full reading is entered too,
    and what each keeps of those behaviours is measured. With a folder `out`, it is saved and can
    resume.
    """
    given = lenses if isinstance(lenses, Mapping) else {"codec": lenses}
    books = {name: codebook_of(lens) for name, lens in given.items()}
    models = {id(book.model) for book in books.values()}
    if len(models) != 1:
        raise BabelError("Give a BabelLens, or several of one model by name.")
    sample = whole_number(sample, "sample")
    for book in books.values():
        book.codec.require_may_store(book.lm, out)
    contest = Contest(books, sae, corpus, Recipe.load(recipe), sample, pairs)
    key = contest.inputs(sample)

    def is_same(found: Comparison, path: Path) -> bool:
        if found.inputs != key and path.stem == f"compare-{corpus.name}":
            raise BabelError(f"{path} was made from other inputs. Choose a new folder.")
        return found.inputs == key

    with start_job("compare", (key, job_key(contest.runner.lm)), out) as job:
        name, found = job.find(corpus.name, Comparison, is_same)
        comparison = found or contest.hold(key, job.journal)
        job.finish({name: storage.stored_form(comparison)}, is_new=not found)
    return comparison
