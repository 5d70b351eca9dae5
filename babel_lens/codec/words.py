"""Words: a sparse reading of a vector on the directions that raise single tokens' logits."""

from dataclasses import dataclass
from functools import cached_property

import scipy.stats
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from babel_lens._maths.algebra import damped, small
from babel_lens._maths.kernels import affine, linear
from babel_lens._model import Runner
from babel_lens.codec.boundary import BoundaryCodec

WORDS = 32  # per token
DAMPING = 0.1
LEVEL = 0.05
SHORTLIST = 128  # one pass over the vocabulary finds these, and the words are picked among them
SPANNED = 1e-3  # a word with less of its squared length outside the others' would get a huge weight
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
    lm, head = runner.lm, runner.head
    rows = head.rows[: len(lm.model.tokenizer or head.rows)]  # the rest is padding
    return runner.once("token directions", lambda: F.normalize(lm.centre(rows * head.norm.gain)))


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
        self.count = word_count(d_model - rank)
        # A randomly rotated direction's squared cosine with any vector has a beta law, and the
        # tail of that, times the vocabulary, bounds the best one's chance. Centring takes one axis.
        cosine = scipy.stats.beta.isf(LEVEL / len(directions), 0.5, d_model / 2 - 1)
        self.bar = float(cosine * (d_model - 1) / self.into.square().sum())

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

    def write(self, words: Words) -> Float[Tensor, "... d_model"]:
        ids, weights = words.ids.to(self.dark.device), words.weights.to(self.dark)
        return affine((weights[..., None, :] @ self.directions[ids])[..., 0, :], self.dark)

    def _pursue(self, target: Float[Tensor, "n d_model"], strict: bool) -> tuple[Tensor, ...]:
        with torch.no_grad():
            vector = target.detach()
            scores = linear(linear(vector, self.back), self.directions)
            listed = scores.abs_().topk(min(SHORTLIST, len(self.directions))).indices
            picks, mix, basis = _select(
                linear(self.directions[listed], self.into), vector, self.count
            )
            taken = basis @ vector[..., None]
            left = vector[:, None] - (taken * basis).cumsum(1) + taken * basis  # before each pick
            # A rotated word's fit grows with the length of what is left, taken back to the stream.
            beats = taken[..., 0].square() > self.bar * linear(left, self.back).square().sum(-1)
            shown = beats.cumprod(1).bool()
        taken = target[:, None] @ basis.mT
        weights = (taken * shown[:, None] if strict else taken) @ mix
        return listed.gather(1, picks), weights[:, 0], shown


def _select(
    atoms: Float[Tensor, "n atom d"], target: Float[Tensor, "n d"], count: int
) -> tuple[Int[Tensor, "n pick"], Float[Tensor, "n pick pick"], Float[Tensor, "n pick d"]]:
    """Pick atoms one by one, each the best for what the others leave.

    Returns the picks, the mixes of them that are orthonormal, and those mixes as vectors.
    """
    n, each = len(target), torch.arange(len(target), device=target.device)
    gram, fits = atoms @ atoms.mT, (target[:, None] @ atoms.mT)[:, 0]
    lengths = gram.diagonal(0, 1, 2)  # squared, of the part that no pick spans
    least = SPANNED * lengths
    picks, mix = target.new_zeros(n, count, dtype=torch.long), target.new_zeros(n, count, count)
    overlaps = target.new_zeros(n, count, atoms.shape[1])  # of the basis with every atom
    for k in range(count):
        gain, pick = (fits.square() / lengths).where(lengths > least, 0).max(1)
        scale = lengths[each, pick].rsqrt().where(gain > 0, 0)[:, None]
        shared = overlaps[each, :, pick][:, None]
        new = (gram[each, pick] - (shared @ overlaps)[:, 0]) * scale
        picks[:, k], overlaps[:, k], mix[:, k] = pick, new, -(shared @ mix)[:, 0] * scale
        mix[:, k, k] = scale[:, 0]
        fits, lengths = fits - new * fits[each, pick, None] * scale, lengths - new.square()
    return picks, mix, mix @ atoms[each[:, None], picks]


class FullCodec:
    """One boundary's full reading: channels and task channels, then words for what they leave."""

    def __init__(self, maps: BoundaryCodec, directions: Tensor, fisher: Tensor) -> None:
        self.maps, self.fisher, self.words = maps, fisher, WordReader(directions, fisher, maps)
        self.mean, self.read, self.write = maps.mean, maps.read, maps.write

    @cached_property
    def whole_words(self) -> WordReader:
        """The same words, read from a whole vector and not only from its dark part."""
        return WordReader(self.words.directions, self.fisher)

    def reconstruct(
        self, state: Float[Tensor, "... d_model"], embedding: Float[Tensor, "... d_model"]
    ) -> Float[Tensor, "... d_model"]:
        rebuilt = self.maps.reconstruct(state, embedding)
        return rebuilt + self.words.write(self.words.read(state - rebuilt))
