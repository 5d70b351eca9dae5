"""Three tests of directions: those of tokens, a mean offset, and a channel's nearest latent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._jobs.progress import track
from babel_lens._maths.algebra import small
from babel_lens._maths.stats import block_mean, generator
from babel_lens._model import Hooks, Model, Runner
from babel_lens.codebook import codebook_of
from babel_lens.data.corpora import Corpus
from babel_lens.data.recipe import Recipe, RecipeSource
from babel_lens.errors import BabelError
from babel_lens.extensions.interface import Bench
from babel_lens.extensions.probes import auc, scores
from babel_lens.findings import Finding
from babel_lens.hooks import add
from babel_lens.hooks.positions import AFTER_FIRST
from babel_lens.meter.pushes import Shifts
from babel_lens.paper.instruments.common import random_like, states_after_first
from babel_lens.sae.candidates import Trial, nearest_latents
from babel_lens.sae.splice import Sae, SplicedSae

PROBED = 2000  # tokens per group, at most


def rotated_copy(
    directions: Float[Tensor, "n d_model"], random: Float[Tensor, "n d_model"]
) -> Float[Tensor, "n d_model"]:
    """The same lengths and angles, in a random subspace at right angles to all of `directions`."""
    count = len(directions)
    frame, triangle = torch.linalg.qr(small(torch.cat([directions, random])).T)
    return (frame[:, count:] @ triangle[:count, :count]).T.to(directions)


@dataclass(frozen=True)
class VocabularyAlignment:
    """Does the model treat directions that point at tokens as special?

    It pushes along each token's unembedding, and along rotated copies, after the first position.
    Pushes are `size` times as long as the typical state. The null of each measure is the copies'.

    gain                how far the normed last state moves, over how far the echo alone would
    reachable rank      the entropy rank of those moves
    conditioning        their least singular value over their largest
    label preservation  the share of moves that are most like their own push's echo, of all echoes

    `token_ids` are the tokens, `contexts` the ids of the text to push in, and `copies` the number
    of rotated copies.
    """

    token_ids: Sequence[int]
    contexts: Int[Tensor, "row pos"]
    size: float = 0.1
    copies: int = 99

    def __call__(self, bench: Bench) -> Iterator[Finding]:
        runner = Runner(bench.model)
        lm = runner.lm
        if any(isinstance(token, str) for token in self.token_ids):
            raise BabelError("Give token ids, not text: see model.to_single_token.")
        ids, contexts = lm.tokens(torch.as_tensor(self.token_ids))[0], lm.tokens(self.contexts)
        if not 2 <= len(ids.unique()) == len(ids) < lm.d_model // 2:
            raise BabelError(f"Give from 2 to {lm.d_model // 2 - 1} different token ids.")
        if contexts.shape[1] < 2 or self.copies < 1 or not self.size > 0:
            raise BabelError("Give contexts of two tokens or more, a copy, and a positive size.")
        shifts, states = Shifts(runner, contexts), bench.states(contexts)[:, 1:]
        rows = shifts.readout.rows[ids]
        aligned = lm.centre(shifts.readout.unnormed(rows))
        aligned *= self.size * states.norm(dim=-1).median() / aligned.norm(dim=1).mean()

        def measure(pushes: Tensor) -> Tensor:
            moves, echoes = (
                shifts.odd(site, pushes)[:, -1].mean(1) for site in (bench.boundary, lm.n_layers)
            )
            values = torch.linalg.svdvals(small(moves))
            entropy = torch.special.entr(values / values.sum()).sum()
            kept = (moves @ F.normalize(echoes, dim=1).T).argmax(1).cpu() == torch.arange(len(ids))
            found = (
                moves.norm() / echoes.norm(),
                entropy.exp(),
                values[-1] / values[0],
                kept.float().mean(),
            )
            return torch.tensor(list(map(float, found)))

        draws = torch.randn(self.copies, *rows.shape, generator=generator(bench.seed, "copies"))
        copies = [rotated_copy(aligned, lm.centre(draw.to(rows))) for draw in draws]
        null = torch.stack(list(map(measure, track(copies, "rotated copies"))))
        names = "gain", "reachable rank", "conditioning", "label preservation"
        yield from map(Finding, names, measure(aligned), null.T)


@dataclass(frozen=True)
class MeanOffset:
    """Give one group of text another's mean state. Means come from the first half of each's rows.

    On the second half it finds the cost by context length, against random vectors as long; and a
    fresh probe's AUC for the group at the last boundary, with and without the swap.

    `own` and `other` are the groups' token ids, and `nulls` is the number of random vectors.
    """

    own: Int[Tensor, "row pos"]
    other: Int[Tensor, "row pos"]
    nulls: int = 99

    def __post_init__(self) -> None:
        shapes = [list(getattr(rows, "shape", [])) for rows in (self.own, self.other)]
        if any(len(shape) != 2 or shape[0] < 4 or shape[1] < 2 for shape in shapes):
            raise BabelError(
                "Give each group as token ids: four rows or more, of two tokens or more."
            )

    def hooks(self, model: Model, boundary: int, *, mask: Tensor | None = None) -> Hooks:
        """Hooks that swap the means at `boundary` of `model`, at every position but the first.

        `mask` is the batch's attention mask.
        """
        runner = Runner(model)
        runner.lm.site(boundary)
        ours, theirs = (
            states_after_first(runner, rows.chunk(2)[0], [boundary])[0].mean((0, 1))
            for rows in (self.own, self.other)
        )
        return add(model, boundary, theirs - ours, positions=AFTER_FIRST, mask=mask)

    def __call__(self, bench: Bench) -> Iterator[Finding]:
        runner = Runner(bench.model)
        (fit, test), (other_fit, other_test) = self.own.chunk(2), self.other.chunk(2)
        ours, theirs = (bench.states(rows)[:, 1:].mean((0, 1)) for rows in (fit, other_fit))
        offset, rng = theirs - ours, generator(bench.seed, "offsets")
        vectors = [offset, *random_like(runner.lm, offset, self.nulls, rng)]
        edits = [add(bench.model, bench.boundary, v, positions=AFTER_FIRST) for v in vectors]
        cost, *null = (bench.price(test, hooks).per_token for hooks in track(edits, "offsets"))
        start = 1
        while start < test.shape[1]:
            part = slice(start, min(4 * start, test.shape[1]))
            subject = f"KL at positions {part.start}-{part.stop - 1}"
            value = block_mean(cost[:, part].mean(1))
            yield Finding(subject, value, [float(n[:, part].mean()) for n in null])
            start *= 4

        @torch.no_grad()
        def last(rows: Tensor, hooks: Hooks) -> Float[Tensor, "row pos d_model"]:
            return runner.lm.centre(runner.resume(runner.record(rows), hooks))[:, 1:].cpu()

        others = [last(rows, []) for rows in (other_fit, other_test)]
        conditions: dict[str, Hooks] = {"identity before": []}
        if bench.boundary < runner.lm.n_layers:  # else equal means leave the probe nothing
            conditions["identity after"] = edits[0]
        for subject, hooks in conditions.items():
            x, y, _ = _labelled(last(fit, hooks), others[0])
            new, truth, rows = _labelled(last(test, hooks), others[1])
            yield Finding(subject, auc(scores(x, y, new), truth, rows))


def _labelled(own: Tensor, other: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tokens' states, whether each is of the first group, and the row that it is from."""
    thinned = [s[:, :: -(-s.shape[:2].numel() // PROBED)] for s in (own, other)]
    rows = [row for states in thinned for row in states]
    clusters = np.repeat(np.arange(len(rows)), list(map(len, rows)))
    return torch.cat(rows).double().numpy(), clusters < len(own), clusters


@dataclass(frozen=True)
class NearestLatents:
    """For each channel whose verdict is "no gloss": does its nearest SAE latent name it?

    The nearest latent is the one most correlated with the channel, on the text that describes it.
    The value is how well that latent's description predicts the channel on unseen text. The null
    is the same for random directions in the codec's span, each with its own nearest latent.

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
