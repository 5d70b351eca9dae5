"""Descriptions as predictions: made on one text, tested on another. Tensors in, tensors out.

A description is a few token cues with weights. It predicts a channel's value at any token of any
text, and its score is the correlation of that prediction with the true value. Everything here is
linear in the values, so a direction costs a few small products and no pass over the text.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._maths.algebra import random_directions, ridge
from babel_lens._maths.kernels import gram, linear
from babel_lens.lexicon.evidence import LISTS

# A cue is a token in a role: it is this token, the one before, among the last few, or the next.
ROLES = ("on", "after", "near", "next")
LIST_ROLES = (0, 1, 2, 3, 3)  # the role in which each of LISTS is a cue
LIST_LENGTH = 10
NEAR = 24  # tokens
VOCABULARY = 3000
MIN_COUNT = 4
SHRINK = 10  # a cue seen this often keeps half of its mean
RIDGE = 5
CHUNK = 512  # directions at a time

PLANT_SIZES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.4)  # shares of a channel's variance
PLANTS = 10  # per channel and size
RECOVERY = 0.8


def common_tokens(rows: list[Tensor]) -> Int[Tensor, "word"]:
    """Rarer tokens could not be tested: unseen text would hardly hold them."""
    counts = torch.cat([row.flatten() for row in rows]).bincount()
    ranked = counts.argsort(descending=True, stable=True)[:VOCABULARY]
    return ranked[counts[ranked] >= MIN_COUNT].sort().values


class Cues:
    """Which cues are present at each token of a text. Position 0 is left out."""

    def __init__(self, rows: list[Tensor], vocabulary: Int[Tensor, "word"]) -> None:
        self.words = len(vocabulary)
        self.list_length = min(LIST_LENGTH, self.words // 2)
        self.matrix = scipy.sparse.vstack([self._table(r, vocabulary) for r in rows]).tocsr()
        self.tokens = self.matrix.shape[0]
        self.count = torch.from_numpy(np.asarray(self.matrix.sum(0)).ravel())
        together = torch.from_numpy((self.matrix.T @ self.matrix).toarray(order="C"))
        self.gram = together.addr_(self.count, self.count, alpha=-1 / self.tokens)  # centred

    def _table(self, tokens: Tensor, vocabulary: Tensor) -> scipy.sparse.csr_array:
        word = torch.searchsorted(vocabulary, tokens.contiguous()).clamp(max=self.words - 1)
        word = torch.where(vocabulary[word] == tokens, word, -1)
        padded = F.pad(word, (NEAR, 1), value=-1)
        windows = padded.unfold(1, NEAR + 2, 1)[:, 1:].flatten(0, 1)
        role = torch.tensor([2] * (NEAR - 1) + [1, 0, 3])
        row, slot = (windows >= 0).nonzero(as_tuple=True)
        column = role[slot] * self.words + windows[row, slot]
        entries = np.ones(len(row), dtype=np.float32), (row.numpy(), column.numpy())
        shape = len(windows), len(ROLES) * self.words
        return scipy.sparse.csr_array(entries, shape=shape).minimum(1)

    def sums(self, values: Float[Tensor, "token n"], start: int = 0) -> Float[Tensor, "cue n"]:
        """Over the tokens where each cue is present, for a stretch of the text from `start`."""
        return torch.from_numpy(self.matrix[start : start + len(values)].T @ values.numpy())

    def among(self, cues: Int[Tensor, "n cue"]) -> Float[Tensor, "n cue cue"]:
        places = cues[:, :, None] * len(self.gram) + cues[:, None, :]
        return self.gram.flatten().index_select(0, places.flatten()).view_as(places)


@dataclass(frozen=True)
class Signals:
    """All that describing needs of some centred values on a text."""

    cues: Cues
    sums: Float[Tensor, "n cue"]  # of the values, over the tokens where a cue is present
    energy: Float[Tensor, "n"]  # their sum of squares

    def __getitem__(self, chosen: Tensor) -> "Signals":
        return Signals(self.cues, self.sums[chosen], self.energy[chosen])

    def plant(
        self, cues: Int[Tensor, "n cue"], heights: Float[Tensor, "size n"]
    ) -> Iterator["Signals"]:
        """The same values, raised by each of `heights` wherever one of `cues` is present."""
        overlap = F.embedding_bag(cues, self.cues.gram, mode="sum")
        shared, own = (x.gather(1, cues).sum(1) for x in (self.sums, overlap))
        for height in heights:
            energy = self.energy + 2 * height * shared + height**2 * own
            yield Signals(self.cues, self.sums.addcmul(height[:, None], overlap), energy)


@dataclass(frozen=True)
class Sample:
    """Sums of a boundary's centred coordinates over a text. Any direction's signals follow."""

    cues: Cues
    scatter: Float[Tensor, "rank rank"]
    sums: Float[Tensor, "cue rank"]

    @classmethod
    def of(cls, cues: Cues, coordinates: Float[Tensor, "token rank"]) -> "Sample":
        centred = coordinates - coordinates.mean(0)
        return cls(cues, gram(centred, centred).float(), cues.sums(centred))

    def mixed(self, mixing: Float[Tensor, "rank rank"]) -> "Sample":
        return Sample(self.cues, mixing @ self.scatter @ mixing.T, linear(self.sums, mixing))

    def along(self, directions: Float[Tensor, "n rank"]) -> Signals:
        energy = (directions @ self.scatter * directions).sum(1)
        return Signals(self.cues, linear(directions, self.sums), energy)


@dataclass(frozen=True)
class Descriptions:
    cues: Int[Tensor, "n cue"]  # LISTS, one after another
    weights: Float[Tensor, "n cue"]

    def __getitem__(self, chosen: Tensor) -> "Descriptions":
        return Descriptions(self.cues[chosen], self.weights[chosen])

    @property
    def listed_weights(self) -> Float[Tensor, "n list item"]:
        return self.weights.unflatten(1, (len(LISTS), -1))

    def score(self, signals: Signals) -> Float[Tensor, "n"]:
        """The correlation of prediction and value; 0 where no cue occurs."""
        agreement = (self.weights * signals.sums.gather(1, self.cues)).sum(1)
        among = signals.cues.among(self.cues)
        energy = torch.einsum("ni,nij,nj->n", self.weights, among, self.weights)
        return agreement / (energy * signals.energy).clamp(min=1e-12).sqrt()

    def shares(self, signals: Signals) -> Float[Tensor, "n list"]:
        """The share of the values' variance that each list accounts for."""
        parts = self.weights * signals.sums.gather(1, self.cues)
        return parts.unflatten(1, (len(LISTS), -1)).sum(2) / signals.energy[:, None]


def describe(signals: Signals, effects: Float[Tensor, "n word"]) -> Descriptions:
    """Triggers are the cues with the highest mean value. `effects` are a push's, on logits."""
    cues, length = signals.cues, signals.cues.list_length
    strength = (signals.sums / (cues.count + SHRINK)).unflatten(1, (len(ROLES), -1))
    triggers = strength[:, :3].topk(length).indices
    moved = torch.stack([effects.topk(length, largest=top).indices for top in (True, False)], 1)
    roles = torch.tensor(LIST_ROLES)
    chosen = (torch.cat([triggers, moved], 1) + roles[:, None] * cues.words).flatten(1)
    weights = ridge(cues.among(chosen), signals.sums.gather(1, chosen)[..., None], penalty=RIDGE)
    return Descriptions(chosen, weights[..., 0].float())


@dataclass(frozen=True)
class DescriptionTest:
    """The whole procedure at one boundary. Channels, nulls and plants all go through it."""

    making: Sample
    unseen: Sample
    effects: Float[Tensor, "rank word"]  # of one sigma of each channel on the logits
    values: Float[Tensor, "token rank"]  # at enough tokens of the making text to show a skew

    def orient(self, directions: Float[Tensor, "n rank"]) -> Float[Tensor, "n rank"]:
        """Channels point towards their long tail, so nulls must be given that help too."""
        skews = [linear(part, self.values).pow(3).sum(1) for part in directions.split(CHUNK)]
        return directions * torch.where(torch.cat(skews) < 0, -1, 1)[:, None]

    def descriptions(self, directions: Float[Tensor, "n rank"]) -> Descriptions:
        return describe(self.making.along(directions), directions @ self.effects)

    def scores(self, directions: Float[Tensor, "n rank"]) -> Float[Tensor, "n"]:
        parts = directions.split(CHUNK)
        return torch.cat([self.descriptions(part).score(self.unseen.along(part)) for part in parts])

    def random_scores(self, count: int, rng: torch.Generator) -> Float[Tensor, "count"]:
        return self.scores(self.orient(random_directions(count, len(self.effects), rng)))

    def planted_scores(
        self, rng: torch.Generator, least: float = -1
    ) -> Float[Tensor, "rank size plant"]:
        """Scores once ten random trigger tokens have been planted in each channel's own values.

        Where too many have scored under `least`, that size and smaller ones are given up, at -1.
        """
        rank, cues = len(self.effects), self.making.cues
        making, unseen = (sample.along(torch.eye(rank)) for sample in (self.making, self.unseen))
        scores = torch.full((rank, len(PLANT_SIZES), PLANTS), -1.0)
        sizes = torch.tensor(PLANT_SIZES)[:, None]
        for plant in range(PLANTS):
            triggers = torch.rand(rank, cues.words, generator=rng).topk(cues.list_length).indices
            spread = cues.among(triggers).sum((1, 2))
            heights = (sizes / (1 - sizes) * making.energy / spread).sqrt()
            planted = zip(*(s.plant(triggers, heights) for s in (making, unseen)), strict=True)
            misses = (scores[..., :plant] < least).sum(-1).flip(1).cummax(1).values.flip(1)
            hopeful = PLANTS - misses >= RECOVERY * PLANTS
            for number, (made, tested) in enumerate(planted):
                some = hopeful[:, number]
                descriptions = describe(made[some], self.effects[some])
                scores[some, number, plant] = descriptions.score(tested[some])
        return scores


def detectable(planted_p: Float[Tensor, "n size plant"], cutoff: float) -> Float[Tensor, "n"]:
    """The smallest size from which on plants are recovered 80% of the time; infinite if none."""
    found = (planted_p <= cutoff).double().mean(-1) >= RECOVERY
    reliable = found.flip(1).cumprod(1).flip(1).bool()
    return torch.where(reliable, torch.tensor(PLANT_SIZES), torch.inf).amin(1)
