"""Drawing up an account."""

from functools import cache, partial
from pathlib import Path

from babel_lens._jobs.job import Journal, start_job
from babel_lens._jobs.storage import Folder, stored_form
from babel_lens._maths.algebra import random_axes
from babel_lens._maths.stats import Estimate
from babel_lens._model import Boundaries, Runner
from babel_lens._model.checkpoints import job_key
from babel_lens.account.results import Account, Cell, joined, judge
from babel_lens.codebook import Codebook
from babel_lens.codec.provenance import Provenance, same_inputs
from babel_lens.codec.reconstruction import reconstruct
from babel_lens.data.corpora import Corpus, Splits, spread
from babel_lens.errors import BabelError
from babel_lens.fit.planning import following, plan_for
from babel_lens.hooks import keep
from babel_lens.meter.baselines import principal_axes
from babel_lens.meter.floors import Floor, NoiseMeter, NoiseSize
from babel_lens.meter.meter import Meter, rounding_cost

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
        same_precision = (found.rounding is None) == (book.lm.dtype.itemsize >= 4)
        return same_precision and same_inputs(provenance, found.provenance)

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
