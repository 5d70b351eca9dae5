"""Describing and testing directions on a text: channels, principal axes and latents alike."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._jobs.job import Journal
from babel_lens._maths.algebra import Moments, random_directions
from babel_lens._maths.kernels import linear
from babel_lens._maths.stats import generator, p_value
from babel_lens._model import CHUNK_TOKENS, Runner
from babel_lens.codec.boundary import BoundaryCodec
from babel_lens.data.corpora import Corpus, Repetition
from babel_lens.data.recipe import NamingSettings, Recipe
from babel_lens.data.splits import Splits, apart_from, spread
from babel_lens.errors import BabelError
from babel_lens.fit.mix import Source, gather_sources
from babel_lens.lexicon.evidence import LISTS
from babel_lens.meter.pushes import PushContexts, Pushes, Readout
from babel_lens.naming.battery import Battery, Directions
from babel_lens.naming.descriptions import (
    Cues,
    Descriptions,
    DescriptionTest,
    Sample,
    common_tokens,
)

EFFECT_SITES = 3  # per context
SKEW_ROWS = 16_384
MIN_WORDS = 20


def divide(sources: list[Source], tokens: int, seed: int) -> dict[str, list[Tensor]]:
    """The first two thirds of each source make descriptions, and the last third tests them.

    Two sources may hold the same text, so a test row with a passage of the other part is dropped.
    """
    texts: dict[str, list[Tensor]] = {"making": [], "unseen": []}
    for name, budget in [("making", tokens), ("unseen", tokens * 2 // 3)]:
        left = budget
        for source in reversed(sources):  # the first regime makes up what the others lack
            rows = source.rows
            if not source.running:
                rows = rows[torch.randperm(len(rows), generator=generator(seed))]
            cut = 2 * len(rows) // 3
            wanted = left if source is sources[0] else int(budget * source.share)
            count = max(1, wanted // rows.shape[1])
            if name == "making":
                part = spread(rows[:cut], count)
            else:
                part = apart_from(texts["making"], spread(rows[cut:], count))
            texts[name] += [part] if len(part) else []
            left -= part.numel()
    return texts


class NamingText:
    """A text in two parts: one for "making" descriptions, and an "unseen" one to test them."""

    def __init__(
        self,
        runner: Runner,
        corpus: Corpus,
        splits: dict[str, Splits],
        recipe: Recipe,
        journal: Journal,
    ) -> None:
        self.runner, self.readout, self.seed = runner, Readout(runner), recipe.seed
        random = [isinstance(regime, Repetition) for regime in corpus.regimes.values()]
        sources = gather_sources(runner.lm, splits, recipe, journal)
        sources = [s for s in sources if s.regime is None or not random[s.regime]]
        self.rows = divide(sources, recipe.naming.tokens, recipe.seed)
        self.vocabulary = common_tokens(self.rows["making"])
        if len(self.vocabulary) < MIN_WORDS or not self.rows["unseen"]:
            raise BabelError("This text is too short or too repetitive to name anything. Use more.")
        width = recipe.splits.block // 4  # it holds two periods of the repetition regime
        rows = [spread(split.fit, recipe.naming.sites)[:, :width] for split in splits.values()]
        self.contexts = [PushContexts(runner, tokens) for tokens in rows]

    def batches(self, name: str) -> list[Tensor]:
        text = self.rows[name]
        return [b for rows in text for b in rows.split(max(1, CHUNK_TOKENS // rows.shape[1]))]

    @cached_property
    def cues(self) -> dict[str, Cues]:
        return {name: Cues(rows, self.vocabulary) for name, rows in self.rows.items()}

    def survey(
        self, name: str, maps: dict[int, BoundaryCodec], journal: Journal, keep: int = 0
    ) -> tuple[dict[int, Sample], dict[int, Float[Tensor, "token rank"]]]:
        """Each boundary's sample of a part, and its coordinates at `keep` of the part's tokens.

        They are gathered a batch at a time, in memory of a fixed size, without position 0.
        """
        batches, cues = self.batches(name), self.cues[name]
        starts = [0, *accumulate(batch[:, 1:].numel() for batch in batches)]
        kept = spread(torch.arange(cues.tokens), keep)
        moments, sums, rows, totals = {}, {}, {}, dict[str, Tensor]()
        for b, part in maps.items():
            moments[b] = Moments.empty(part.rank, part.rank)
            sums[b] = torch.zeros(len(cues.count), part.rank, dtype=torch.float64)
            rows[b] = torch.zeros(len(kept), part.rank)
            totals |= {f"moments {b}": moments[b].sums, f"sums {b}": sums[b], f"rows {b}": rows[b]}

        def add(number: int) -> None:
            states = self.runner.record(batches[number], stop=max(maps), keep=maps).states
            here = (starts[number] <= kept) & (kept < starts[number + 1])
            for b, part in maps.items():
                offsets = self.runner.lm.centre(states[b][:, 1:]).flatten(0, 1) - part.mean
                values = linear(offsets, part.read).cpu()
                moments[b].add(values, values)
                sums[b].add_(cues.sums(values, starts[number]))
                rows[b][here] = values[kept[here] - starts[number]]

        journal.add_up(name, totals, len(batches), add, "reading")
        samples = {}
        for b in maps:
            scatter = moments[b].covariance * cues.tokens
            centred = sums[b] - cues.count.outer(moments[b].mean.float())
            samples[b] = Sample(cues, scatter.float(), centred.float())
        return samples, rows

    def tokens_of(self, descriptions: Descriptions) -> Int[Tensor, "n list item"]:
        words = descriptions.cues % len(self.vocabulary)
        return self.vocabulary[words].unflatten(1, (len(LISTS), -1))

    def description_test(
        self,
        boundary: int,
        samples: dict[str, Sample],
        values: Float[Tensor, "token n"],
        writes: Float[Tensor, "n d_model"],
    ) -> DescriptionTest:
        """For channels with these `values` on the making text, one sigma of which is `writes`."""
        effects, some = self.effects(boundary, writes), spread(values, SKEW_ROWS)
        return DescriptionTest(samples["making"], samples["unseen"], effects, some)

    def effects(self, boundary: int, writes: Float[Tensor, "n d_model"]) -> Float[Tensor, "n word"]:
        """What each write does to the common tokens' logits, at ordinary sites."""
        contexts, lengths = self.contexts[0], writes.norm(dim=1)
        count, width = contexts.recording.tokens.shape
        rng, total = generator(self.seed, "effects"), torch.zeros_like(writes)
        positions = torch.randint(1, width, (EFFECT_SITES, count, 1), generator=rng)
        # Half of the sites are pushed down, so that what does not depend on the sign cancels.
        signs = (-1) ** torch.arange(positions.numel()).view_as(positions)
        for position, sign in zip(*(x.to(lengths.device) for x in (positions, signs)), strict=True):
            amount = sign * lengths
            pushes = Pushes(writes / lengths[:, None], position.expand_as(amount), amount)
            clean = self.readout.norm(contexts.clean(contexts.lm.n_layers, position))
            for part in contexts.batches(len(writes)):
                change = self.readout.norm(contexts.run(boundary, pushes[part])[-1]) - clean
                total[part] += (sign[..., None] * change).mean(0)
        return linear(total / EFFECT_SITES, self.readout.rows[self.vocabulary]).cpu()


@dataclass(frozen=True)
class Span:
    """Coordinates of unit variance. Random mixes of them are the battery's nulls."""

    write: Float[Tensor, "rank d_model"]
    read: Float[Tensor, "rank d_model"]
    mean: Float[Tensor, "d_model"]


def try_directions(
    texts: NamingText,
    boundary: int,
    test: DescriptionTest,
    null: Float[Tensor, "draw"],
    tested: Directions,
    span: Span,
    settings: NamingSettings,
    rng: torch.Generator,
) -> dict[str, Tensor]:
    """Each direction's description, its p against the scores `null`, and its battery by regime.

    The tensors have the names and the shapes that a lexicon stores.
    """
    each, outcomes = torch.eye(len(test.effects)), []
    descriptions, score = test.descriptions(each), test.scores(each)
    for regime in texts.contexts:  # each has its own nulls, so that they are separate tests
        mix = random_directions(settings.push_nulls, len(span.write), rng).to(span.write)
        nulls = Directions.of(texts.readout, mix @ span.write, mix @ span.read)
        battery = Battery(texts.readout, regime, boundary, span.mean, snap=settings.push == "snap")
        outcomes.append(battery.run(tested, nulls))
    return {
        "tokens": texts.tokens_of(descriptions).int(),
        "weights": descriptions.listed_weights,
        "shares": descriptions.shares(test.making.along(each)),
        "score": score,
        "p": p_value(score, null),
    } | {
        f"push_{name}": torch.stack([getattr(one, name).cpu() for one in outcomes], 1)
        for name in ("value", "p", "stable", "echo", "computed_p")
    }
