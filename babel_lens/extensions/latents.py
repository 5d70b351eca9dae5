"""For a channel with no gloss: does its nearest SAE latent name it?"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from babel_lens._maths.algebra import random_directions
from babel_lens._maths.kernels import gram, linear
from babel_lens._maths.stats import generator
from babel_lens._model import CHUNK_TOKENS, Runner
from babel_lens.codebook import codebook_of
from babel_lens.data.corpora import Corpus
from babel_lens.data.recipe import Recipe, RecipeSource
from babel_lens.errors import BabelError
from babel_lens.extensions.interface import Bench, Finding
from babel_lens.lexicon.entries import Entry
from babel_lens.sae.candidates import Trial
from babel_lens.sae.splice import Sae, SplicedSae

SHOWN = 3
NULLS = 999


@dataclass(frozen=True)
class NearestLatents:
    """The nearest latent is the one most correlated with the channel, on the gloss-making text.

    The value is how well that latent's gloss predicts the channel on unseen text. The null is the
    same for random directions in the codec's span, each with its own nearest latent.

    `sae` is as in `compare`. The text comes from `corpus`, on the budget of `recipe`.
    """

    sae: Sae
    corpus: Corpus
    recipe: RecipeSource = "quick"

    def __call__(self, bench: Bench) -> Iterator[Finding]:
        book = codebook_of(bench.lens)
        splice, maps = SplicedSae(book.lm, self.sae), book.maps(bench.boundary)
        if splice.boundary != bench.boundary:
            raise BabelError(f"This SAE is at boundary {splice.boundary}. Run the test only there.")
        entries = list(book.lexicon.filter(boundary=bench.boundary, named=False))
        splits, recipe = book.splits(self.corpus), Recipe.load(self.recipe)
        trial = Trial(Runner(book.model), splice, maps, self.corpus, splits, recipe)
        return nearest_latents(trial, entries, bench.seed)


def nearest_latents(trial: Trial, entries: list[Entry], seed: int) -> Iterator[Finding]:
    span = trial.span[0]
    own = F.normalize(trial.whitener.inverse()[[entry.index for entry in entries]], dim=1)
    random = random_directions(NULLS, len(span.effects), generator(seed, "nearest"))
    directions = torch.cat([own, span.orient(random)])
    nearest = (directions @ correlations(trial)).topk(min(SHOWN, len(trial.alive)))

    used, places = nearest.indices[:, 0].unique(return_inverse=True)
    test, _ = trial.gloss_test(trial.latents(trial.alive[used]))
    each = torch.eye(len(used))
    glosses = test.glosses(each)
    scores = glosses[places].score(span.unseen.along(directions))
    shares = glosses.shares(test.making.along(each))
    labels = trial.labels(trial.texts.tokens_of(glosses), shares, glosses.listed_weights)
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
    for states, rows in zip(
        trial.states["making"].split(CHUNK_TOKENS), white.split(CHUNK_TOKENS), strict=True
    ):
        latents = trial.splice.latents(states).float().cpu()[:, trial.alive]
        cross = cross + gram(rows, latents)
        total, energy = total + latents.sum(0), energy + latents.square().sum(0)
    spread = (len(white) * energy - total.square()).clamp(min=1e-12).sqrt()
    return (cross / spread).float()
