"""An SAE's latents and other candidates at its boundary, tried on the SAE's own rows of text.

A description must beat those of random candidates of its own kind. Pushes all meet the same nulls:
random directions in the span of one codec.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._jobs.job import Journal
from babel_lens._jobs.progress import track
from babel_lens._maths.algebra import damped, random_directions, roots, solve, standardising
from babel_lens._maths.kernels import gram, linear
from babel_lens._maths.stats import false_discovery, generator
from babel_lens._model import CHUNK_TOKENS, Runner
from babel_lens.codec.boundary import BoundaryCodec
from babel_lens.data.corpora import Corpus
from babel_lens.data.recipe import Recipe
from babel_lens.data.splits import Splits, spread
from babel_lens.errors import BabelError
from babel_lens.findings import Finding
from babel_lens.lexicon.entries import Entry
from babel_lens.lexicon.evidence import LISTS, mechanical_label, paper_verdict
from babel_lens.naming.battery import Directions
from babel_lens.naming.descriptions import CHUNK, DescriptionTest, Sample
from babel_lens.naming.procedure import NamingText, Span, try_directions
from babel_lens.paper.edit import EDIT_TEXT, EditResult, EditTest, Tried
from babel_lens.sae.splice import SplicedSae

MIN_FIRINGS = 10  # in the text that makes descriptions; a latent with fewer is not a candidate
NEAREST = 3  # latents that are listed for a channel
NEAREST_NULLS = 999

TokenIds = dict[str, list[int]]


@dataclass(frozen=True)
class Candidates:
    values: dict[str, Float[Tensor, "token n"]]  # on both texts
    read: Float[Tensor, "n d_model"]  # picks each one's sites for the battery
    write: Float[Tensor, "n d_model"]  # of one unit of value


@dataclass(frozen=True)
class Tested:
    """A random sample of one dictionary's or codec's directions."""

    channels: list[Tried]
    edits: list[EditResult]  # of the first few named ones

    def summary(self) -> dict[str, float]:
        """How many were tested, named and pushed, and how many of those steer."""
        return {
            "tested": len(self.channels),
            "median_score": median(channel.score for channel in self.channels),
            "named": sum(channel.named for channel in self.channels),
            "paper_named": sum(channel.paper_named for channel in self.channels),
            "pushed": len(self.edits),
            "steer": sum(edit.steers for edit in self.edits),
            "beyond_echo": sum(edit.beyond_echo for edit in self.edits),
        }


class Trial:
    """It keeps the states of a naming text, on which any candidates are described and tested."""

    def __init__(
        self,
        runner: Runner,
        splice: SplicedSae,
        maps: BoundaryCodec,
        corpus: Corpus,
        splits: dict[str, Splits],
        recipe: Recipe,
    ) -> None:
        if splice.inside:
            raise BabelError(f"{splice.site} is inside a block, and channels are at boundaries.")
        self.maps, self.runner, self.lm, self.splice = maps, runner, runner.lm, splice
        self.boundary, self.recipe = splice.boundary, recipe
        self.splits = {
            name: Splits(*map(splice.rows, vars(split).values())) for name, split in splits.items()
        }
        own = recipe.changed("mix", sampled=0, builtin=0)  # only the corpus's own text
        self.texts = NamingText(runner, corpus, self.splits, own, Journal())
        self.states = {name: self._read(name) for name in self.texts.rows}
        self.channels = self.linear(maps.read, maps.write.T)
        centred = self.channels.values["making"] - self.channels.values["making"].mean(0)
        self.whitener = roots(damped(gram(centred, centred) / len(centred), 1e-6))[1].float()
        self.span_test, writes = self.description_test(self.channels, self.whitener)
        self.span = Span(writes, self.whitener.to(maps.read) @ maps.read, maps.mean)

    def _read(self, name: str) -> Float[Tensor, "token d_model"]:
        batches = track(self.texts.batches(name), "reading")
        states = (self.runner.record(batch, stop=self.boundary).states[-1] for batch in batches)
        return torch.cat([state[:, 1:].flatten(0, 1) for state in states])

    @torch.no_grad()
    def values(self, function: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        return {
            name: torch.cat([function(chunk).float().cpu() for chunk in states.split(CHUNK_TOKENS)])
            for name, states in self.states.items()
        }

    def linear(self, read: Tensor, write: Tensor) -> Candidates:
        read, write = read.to(self.lm.device), write.to(self.lm.device)
        return Candidates(self.values(lambda x: linear(self.lm.centre(x), read)), read, write)

    @cached_property
    @torch.no_grad()
    def alive(self) -> Int[Tensor, "latent"]:
        chunks = self.states["making"].split(CHUNK_TOKENS)
        firings = torch.stack([self.splice.latents(x).count_nonzero(0) for x in chunks]).sum(0)
        if not (firings >= MIN_FIRINGS).any():
            raise BabelError(f"No latent of this SAE fires {MIN_FIRINGS} times on this text.")
        return (firings >= MIN_FIRINGS).nonzero()[:, 0].cpu()

    def latents(self, chosen: Tensor) -> Candidates:
        splice, states = self.splice, self.states["making"]
        read = splice.sae.W_enc.detach().T[chosen].to(states)
        write = splice.writes(chosen)[0].to(states) * splice.units(states)[0].median()
        values = self.values(lambda x: splice.latents(x)[:, chosen])
        return Candidates(values, self.lm.centre(read), self.lm.centre(write))

    def description_test(
        self, found: Candidates, mixing: Tensor | None = None
    ) -> tuple[DescriptionTest, Tensor]:
        """The test of the candidates, standardised or mixed; and what one sigma of each writes."""
        centre = found.values["making"].mean(0)
        mixing = standardising(found.values["making"] - centre) if mixing is None else mixing
        values = {name: linear(v - centre, mixing) for name, v in found.values.items()}
        writes = solve(mixing.T, found.write)
        samples = {name: Sample.of(self.texts.cues[name], v) for name, v in values.items()}
        return self.texts.description_test(self.boundary, samples, values["making"], writes), writes

    def draw(self, count: int, sample: int) -> Int[Tensor, "sample"]:
        return torch.randperm(count, generator=generator(self.recipe.seed, "candidates"))[:sample]

    def test_linear(self, ids: list[str], read: Tensor, write: Tensor, sample: int) -> Tested:
        """Some of these directions, against random mixes of them all, as in a lexicon.

        They are not whitened first: what correlated candidates all share must be in the null too.
        """
        every, chosen = self.linear(read, write), self.draw(len(ids), sample)
        rng = generator(self.recipe.seed, "trial")
        null = self.description_test(every)[0].random_scores(self.recipe.naming.gloss_nulls, rng)
        values = {name: columns[:, chosen] for name, columns in every.values.items()}
        found = Candidates(values, every.read[chosen], every.write[chosen])
        return self.run([ids[n] for n in chosen.tolist()], found, null)

    def test_latents(self, sample: int) -> Tested:
        chosen = self.alive[self.draw(len(self.alive), sample)]
        found = self.latents(chosen)
        return self.run([f"latent {n}" for n in chosen.tolist()], found, self.sparse_null(found))

    def sparse_null(self, latents: Candidates) -> Float[Tensor, "draw"]:
        """The scores of untrained latents: random directions, cut off to fire as often as these."""
        rng, scores = generator(self.recipe.seed, "trial"), []
        firings = latents.values["making"].count_nonzero(0)
        is_signed = bool((latents.values["making"] < 0).any())  # as AbsTopK's are
        drawn = torch.randint(len(firings), (self.recipe.naming.gloss_nulls,), generator=rng)
        for counts in track(firings[drawn].split(CHUNK), "untrained latents"):
            axes = self.lm.centre(random_directions(len(counts), self.lm.d_model, rng))
            dense = self.linear(axes, axes)
            sizes = dense.values["making"].abs() if is_signed else dense.values["making"]
            ranked = sizes.sort(0, descending=True).values
            cut = ranked.gather(0, counts.clamp(max=len(ranked) - 1)[None])
            low = -cut if is_signed else None
            beyond = {name: v - v.clamp(low, cut) for name, v in dense.values.items()}
            test, _ = self.description_test(replace(dense, values=beyond))
            scores.append(test.scores(torch.eye(len(counts))))
        return torch.cat(scores)

    def label(self, tokens: Tensor, shares: Tensor, weights: Tensor) -> tuple[str, TokenIds]:
        """One description's mechanical label, and its token ids by list."""
        ids, parts = (dict(zip(LISTS, x.tolist(), strict=True)) for x in (tokens, shares))
        words = {name: self.lm.spell(listed) for name, listed in ids.items()}
        return mechanical_label(words, parts, weights.tolist()), ids

    def run(self, ids: list[str], found: Candidates, null: Float[Tensor, "draw"]) -> Tested:
        (test, writes), recipe, b = self.description_test(found), self.recipe, self.boundary
        tested = Directions.of(self.texts.readout, writes, found.read)
        rng = generator(recipe.seed, "trial battery")
        seen = try_directions(self.texts, b, test, null, tested, self.span, recipe.naming, rng)
        verdicts = false_discovery(seen["p"]) <= recipe.naming.q, paper_verdict(seen["push_stable"])
        columns = zip(*(c.tolist() for c in (seen["score"], seen["p"], *verdicts)), strict=True)
        labels = list(map(self.label, seen["tokens"], seen["shares"], seen["weights"]))
        tried = [Tried(ids[n], b, n, *labels[n], *row) for n, row in enumerate(columns)]
        text = spread(next(iter(self.splits.values())).holdout, EDIT_TEXT[0])[:, : EDIT_TEXT[1]]
        edit = EditTest(lambda _: self.maps, self.runner, text, recipe.seed, writes)
        pushed = [channel for channel in tried if channel.named][: recipe.speak.channels]
        return Tested(tried, [edit.test(c, [], recipe.speak.nulls) for c in track(pushed, "edits")])


def nearest_latents(trial: Trial, entries: list[Entry], seed: int) -> Iterator[Finding]:
    span = trial.span_test
    own = F.normalize(trial.whitener.inverse()[[entry.index for entry in entries]], dim=1)
    random = random_directions(NEAREST_NULLS, len(span.effects), generator(seed, "nearest"))
    directions = torch.cat([own, span.orient(random)])
    nearest = (directions @ correlations(trial)).topk(min(NEAREST, len(trial.alive)))

    used, places = nearest.indices[:, 0].unique(return_inverse=True)
    test, _ = trial.description_test(trial.latents(trial.alive[used]))
    each = torch.eye(len(used))
    descriptions = test.descriptions(each)
    scores = descriptions[places].score(span.unseen.along(directions))
    shares = descriptions.shares(test.making.along(each))
    tokens = trial.texts.tokens_of(descriptions)
    labels = list(map(trial.label, tokens, shares, descriptions.listed_weights))
    for n, entry in enumerate(entries):
        found = zip(trial.alive[nearest.indices[n]].tolist(), nearest.values[n], strict=True)
        notes = {
            "nearest latents": ", ".join(f"{index} (r {r:.2f})" for index, r in found),
            "the first's gloss": labels[places[n]][0],
        }
        yield Finding(entry.id, scores[n], scores[len(entries) :], notes)


@torch.no_grad()
def correlations(trial: Trial) -> Float[Tensor, "rank latent"]:
    """Of the whitened channels with every live latent, a chunk of the text at a time."""
    values = trial.channels.values["making"]
    white = linear(values - values.mean(0), trial.whitener)
    cross, total, energy = (torch.zeros((), dtype=torch.float64),) * 3
    chunks = trial.states["making"].split(CHUNK_TOKENS)
    for states, rows in zip(chunks, white.split(CHUNK_TOKENS), strict=True):
        latents = trial.splice.latents(states).float().cpu()[:, trial.alive]
        cross = cross + gram(rows, latents)
        total, energy = total + latents.sum(0), energy + latents.square().sum(0)
    spread = (len(white) * energy - total.square()).clamp(min=1e-12).sqrt()
    return (cross / spread).float()
