"""Words: a sparse reading of a vector on the directions that raise single tokens' logits."""

from dataclasses import dataclass
from functools import cached_property

import scipy.stats
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from babel_lens.codec.boundary import BoundaryCodec
from babel_lens.host import Runner
from babel_lens.maths.algebra import damped, small
from babel_lens.maths.kernels import affine, linear

WORDS = 32  # per token
DAMPING = 0.1
LEVEL = 0.05
SHORTLIST = 128  # one pass over the vocabulary finds these, and the words are picked among them
CHUNK = 128  # vectors at a time


@dataclass(frozen=True)
class Words:
    """Token ids, in the order picked, and the weight of each one's direction.

    Some of a large vocabulary fit any vector a little. Those that fit better than that are `shown`.
    """

    ids: Int[Tensor, "... word"]
    weights: Float[Tensor, "... word"]
    shown: Bool[Tensor, "... word"]


def token_directions(runner: Runner) -> Float[Tensor, "vocab d_model"]:
    """Unit rows, the same for raw and processed weights."""
    host, head = runner.host, runner.head
    rows = head.rows[: len(host.model.tokenizer or head.rows)]  # the rest is padding
    return runner.once("token directions", lambda: F.normalize(host.centre(rows * head.norm.gain)))


def whitener_of(fisher: Float[Tensor, "d_model d_model"]) -> Float[Tensor, "d_model d_model"]:
    """A map after which a push's squared length is in proportion to its KL."""
    return torch.linalg.cholesky(damped(small(fisher), DAMPING), upper=True).float()


def word_count(dark_dimensions: int) -> int:
    """Where little is dark, a few words of any vocabulary would span it."""
    return min(WORDS, dark_dimensions // 3)


class WordReader:
    """Orthogonal matching pursuit under the Fisher metric, in the part that `maps` leave dark."""

    def __init__(
        self,
        directions: Float[Tensor, "vocab d_model"],
        fisher: Float[Tensor, "d_model d_model"],
        maps: BoundaryCodec | None = None,
    ) -> None:
        d_model, rank = directions.shape[1], maps.rank if maps else 0
        self.directions, self.dark = directions, torch.eye(d_model, device=directions.device)
        if maps:
            self.dark -= linear(maps.write, maps.read.T)
        self.into = linear(whitener_of(fisher).to(self.dark), self.dark.T)
        self.back = self.into.T.contiguous()
        self.room = d_model - rank - 1  # one dimension may be lost to centring
        self.count = word_count(d_model - rank)

    @cached_property
    def bars(self) -> list[float]:
        """The squared cosine that a randomly rotated vocabulary's best word seldom reaches.

        A rotated direction's has a beta law. Adding up its tail over the vocabulary bounds the
        chance that any reaches the bar by LEVEL. Each pick leaves one dimension fewer.
        """
        others = [(self.room - picked - 1) / 2 for picked in range(self.count)]
        return scipy.stats.beta.isf(LEVEL / len(self.directions), 0.5, others).tolist()

    def read(self, vectors: Float[Tensor, "... d_model"], *, strict: bool = False) -> Words:
        """If `strict`, only words that are shown get a weight. Gradients pass through weights."""
        rows = vectors.reshape(-1, vectors.shape[-1])
        copies = torch.arange(len(rows), device=rows.device)
        if len(rows) > CHUNK and rows.is_cpu and not torch.is_grad_enabled():
            rows, copies = rows.unique(dim=0, return_inverse=True)  # prompts often start alike
        targets = affine(rows, self.into)
        parts = zip(*(self._pursue(chunk, strict) for chunk in targets.split(CHUNK)), strict=True)
        return Words(
            *(torch.cat(part)[copies].view(*vectors.shape[:-1], self.count) for part in parts)
        )

    def vectors(self, ids: Int[Tensor, "..."]) -> Float[Tensor, "... d_model"]:
        """What one unit of each word writes. It moves no channel."""
        return linear(self.directions[ids], self.dark)

    def write(self, words: Words) -> Float[Tensor, "... d_model"]:
        ids, weights = words.ids.to(self.dark.device), words.weights.to(self.dark)
        return affine((weights[..., None, :] @ self.directions[ids])[..., 0, :], self.dark)

    def _pursue(self, target: Float[Tensor, "n d_model"], strict: bool) -> tuple[Tensor, ...]:
        """Pick words one by one, each for what the others leave; then fit their weights jointly."""
        n, each = len(target), torch.arange(len(target), device=target.device)
        ids, shown = (target.new_zeros(n, self.count, dtype=t) for t in (torch.long, torch.bool))
        basis = target.new_zeros(n, self.count, target.shape[1])
        mix = target.new_zeros(n, self.count, self.count)  # of the words, in each basis vector
        with torch.no_grad():
            left = target.detach().clone()
            scores = linear(linear(left, self.back), self.directions)
            listed = scores.abs_().topk(min(SHORTLIST, len(self.directions))).indices
            candidates, free = self.directions[listed], torch.ones_like(listed, dtype=torch.bool)
            for k, bar in enumerate(self.bars):
                scores = (linear(left, self.back)[:, None] @ candidates.mT)[:, 0]
                pick = scores.abs().where(free, -1).argmax(1)
                ids[:, k], free[each, pick] = listed[each, pick], False
                word = linear(candidates[each, pick], self.into)
                shared = word[:, None] @ basis.mT
                new = word - (shared @ basis)[:, 0]
                taken = (left * F.normalize(new)).sum(1)
                # A word that earlier ones already span would get a huge weight, so it gets none.
                used = new.norm(dim=1) > 0.01 * word.norm(dim=1)
                shown[:, k] = used & (taken.square() > bar * left.square().sum(1))
                if strict and not (used := shown[:, k]).any():
                    break
                basis[:, k] = F.normalize(new) * used[:, None]
                mix[:, k] = -(shared @ mix)[:, 0]
                mix[:, k, k] = 1
                mix[:, k] *= (used / new.norm(dim=1).clamp(min=1e-12))[:, None]
                left -= taken[:, None] * basis[:, k]
        return ids, (target[:, None] @ basis.mT @ mix)[:, 0], shown


class FullCodec:
    """One boundary's full reading: channels and task channels, then words for what they leave."""

    def __init__(self, maps: BoundaryCodec, words: WordReader) -> None:
        self.maps, self.words = maps, words
        self.mean, self.read, self.write = maps.mean, maps.read, maps.write

    def reconstruct(
        self, state: Float[Tensor, "... d_model"], embedding: Float[Tensor, "... d_model"]
    ) -> Float[Tensor, "... d_model"]:
        rebuilt = self.maps.reconstruct(state, embedding)
        return rebuilt + self.words.write(self.words.read(state - rebuilt))
