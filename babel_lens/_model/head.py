"""The final norm and the unembedding, a part of the logits at a time, so that none are kept."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._maths.kernels import Affine, affine, linear
from babel_lens._model.model import LanguageModel, Norm, device_of

TILE = 1024  # tokens and vocabulary entries; a tile of logits then stays in the CPU's cache
CHUNK_LOGITS = 2**22
DRAWS = 8  # next tokens sampled at each position, for a Fisher matrix

Normed = Float[Tensor, "... d_model"]


@dataclass(frozen=True)
class Forecast:
    """All that a KL needs to know about clean next-token distributions."""

    normed: Normed
    log_total: Float[Tensor, "..."]
    expected: Normed  # E_p[U]


def chunk_rows(vocabulary: int) -> int:
    return max(1, min(128, CHUNK_LOGITS // vocabulary))


def logit_kl(clean: Float[Tensor, "... vocab"], edited: Float[Tensor, "... vocab"]) -> Tensor:
    log_clean, log_edited = (logits.float().log_softmax(-1) for logits in (clean, edited))
    return torch.where(log_clean.isinf(), 0, log_clean.exp() * (log_clean - log_edited)).sum(-1)


class Head:
    """With z the normed last state and U the unembedding, log p = z U + bias - logsumexp, so

        KL(p || p') = logsumexp' - logsumexp - E_p[U] . (z' - z)

    and a clean run is summed up by d_model-wide vectors. Products run in `dtype`.
    """

    def __init__(
        self, norm: Norm, rows: Tensor, bias: Tensor, dtype: torch.dtype, frugal: bool = True
    ) -> None:
        self.norm, self.rows, self.bias, self.dtype = norm, rows, bias, dtype
        tiles = zip(rows.split(TILE), bias.split(TILE), strict=True)
        self._tiles = [Affine(*tile, dtype, frugal=frugal) for tile in tiles]

    def shortened(self, dtype: torch.dtype, frugal: bool) -> "Head":
        return Head(self.norm, self.rows, self.bias, dtype, frugal)

    def logits(self, normed: Normed) -> Float[Tensor, "... vocab"]:
        if self.dtype != self.rows.dtype:
            return torch.cat([tile(normed) for tile in self._tiles], -1).to(normed.dtype)
        return linear(normed, self.rows, self.bias).to(normed.dtype)

    def logits_of(self, normed: Normed, tokens: Int[Tensor, "... k"]) -> Float[Tensor, "... k"]:
        """Of a few tokens for each state, with no product with the whole vocabulary."""
        return self._bend((normed[..., None, :] * self.rows[tokens]).sum(-1) + self.bias[tokens])

    def forecast(self, normed: Normed) -> Forecast:
        return Forecast(normed, *self._sweep(normed, expect=True))

    def kl(self, *, clean: Forecast, edited: Normed) -> Float[Tensor, "..."]:
        """KL(clean || edited) per token."""
        shift = (clean.expected * (edited - clean.normed)).sum(-1)
        return self._sweep(edited, expect=False)[0] - clean.log_total - shift

    def scored(
        self, clean: Forecast, edited: Normed, tokens: Int[Tensor, "... k"]
    ) -> tuple[Float[Tensor, "... k"], Float[Tensor, "..."]]:
        """The log-probabilities of `tokens`, and the KL, both with gradients, from one sweep."""
        own = self.forecast(edited.detach())
        total = own.log_total + (own.expected * (edited - own.normed)).sum(-1)
        shift = (clean.expected * (edited - clean.normed)).sum(-1)
        return self.logits_of(edited, tokens) - total[..., None], total - clean.log_total - shift

    def by_logits(self, function: Callable[..., Tensor], *normed: Normed) -> Tensor:
        """`function` of each one's full logits, a few tokens at a time."""
        rows, size, found = [z.flatten(0, -2) for z in normed], chunk_rows(len(self.rows)), None
        for start in range(0, max(1, len(rows[0])), size):
            part = function(*(self.logits(z[start : start + size]) for z in rows))
            # A list of small results would lie between the chunks, and pin their memory.
            found = part.new_empty(len(rows[0]), *part.shape[1:]) if found is None else found
            found[start : start + size] = part
        assert found is not None
        return found.unflatten(0, normed[0].shape[:-1])

    def random_slope(self, normed: Float[Tensor, "n d_model"], rng: torch.Generator) -> Normed:
        """A gradient with no mean, whose second moment is the Fisher matrix of the normed state.

        That of a sampled token's log-probability is one, but needs a second pass for E_p[U].
        Sampled logits with opposite signs do not, and several of them give a steadier estimate.
        """

        def draw(logits: Tensor) -> Tensor:
            mass = logits.softmax(-1).cumsum_(-1)
            level = torch.rand(len(mass), DRAWS, generator=rng).to(mass) * mass[:, -1:]
            return torch.searchsorted(mass, level)

        chunks = normed.split(4 * chunk_rows(len(self.rows)))  # short types need many rows
        tokens = torch.cat([draw(self.logits(z)) for z in chunks]).clamp(max=len(self.rows) - 1)
        slopes = self._logit_slope(normed, tokens)
        return (slopes[:, ::2] - slopes[:, 1::2]).sum(1) / DRAWS**0.5

    def log_prob(self, normed: Normed, tokens: Int[Tensor, "..."]) -> Float[Tensor, "..."]:
        logit = self.logits_of(normed, tokens[..., None])[..., 0]
        return logit - self.by_logits(lambda logits: logits.logsumexp(-1), normed)

    def target(self, normed: Normed) -> Normed:
        """What `kl_slope` needs to know of a clean pass."""
        return self.forecast(normed).expected

    def kl_slope(self, target: Normed, edited: Normed) -> Normed:
        """The gradient of KL(clean || edited)."""
        return self.target(edited) - target

    def _bend(self, logits: Tensor) -> Tensor:
        return logits

    def _logit_slope(self, normed: Normed, tokens: Int[Tensor, "... k"]) -> Normed:
        return self.rows[tokens]

    def _sweep(self, normed: Tensor, *, expect: bool) -> tuple[Tensor, Tensor]:
        """A running softmax over the tiles: logsumexp and, if asked for, E_p[U]."""
        totals, means = [], []
        for chunk in normed.flatten(0, -2).split(TILE):
            top = chunk.new_full((len(chunk), 1), -torch.inf)
            mass, mean = torch.zeros_like(top), torch.zeros_like(chunk)
            for tile in self._tiles:
                logits = tile(chunk).to(chunk.dtype)
                new_top = torch.maximum(top, logits.amax(-1, keepdim=True))
                # On AMD's processors, PyTorch's exp2 takes a third of the time that its exp does.
                weights = logits.sub_(new_top).mul_(1 / math.log(2)).exp2_()
                shrink = (top - new_top).exp()
                top, mass = new_top, mass * shrink + weights.sum(-1, keepdim=True)
                if expect:
                    mean.mul_(shrink).add_(tile.back(weights))
            totals.append(top + mass.log())
            means.append(mean / mass)
        return torch.cat(totals).view(normed.shape[:-1]), torch.cat(means).view(normed.shape)


class CappedHead(Head):
    """Logits are cap x tanh(z U / cap), as in Gemma-2. No vector sums them up, so each is made."""

    def __init__(self, norm: Norm, rows: Tensor, bias: Tensor, cap: float) -> None:
        self.norm, self.rows, self.bias, self.cap = norm, rows, bias, cap

    def shortened(self, dtype: torch.dtype, frugal: bool) -> Head:
        return self

    def logits(self, normed: Normed) -> Float[Tensor, "... vocab"]:
        return self._bend(affine(normed, self.rows, self.bias))

    def forecast(self, normed: Normed) -> Forecast:
        return Forecast(normed, *normed.new_empty(2, 0))

    def kl(self, *, clean: Forecast, edited: Normed) -> Float[Tensor, "..."]:
        return self.by_logits(logit_kl, clean.normed, edited)

    def scored(self, clean: Forecast, edited: Normed, tokens: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.logits(edited)
        chosen = logits.log_softmax(-1).gather(-1, tokens)
        return chosen, logit_kl(self.logits(clean.normed), logits)

    def _logit_slope(self, normed: Normed, tokens: Int[Tensor, "... k"]) -> Normed:
        return self._slope(self.logits_of(normed, tokens))[..., None] * self.rows[tokens]

    def target(self, normed: Normed) -> Normed:
        return normed

    def kl_slope(self, target: Normed, edited: Normed) -> Normed:
        def slope(clean: Tensor, new: Tensor) -> Tensor:
            return (new.softmax(-1) - clean.softmax(-1)) * self._slope(new) @ self.rows

        return self.by_logits(slope, target, edited)

    def _bend(self, logits: Tensor) -> Tensor:
        return self.cap * torch.tanh(logits / self.cap)

    def _slope(self, bent: Tensor) -> Tensor:
        return 1 - (bent / self.cap).square()


def head_of(lm: LanguageModel, last: Tensor, logits: Tensor) -> Head:
    """From the model's own modules. Any scale is read off the `logits` that it made of `last`."""
    model, device = lm.model, device_of(lm.model.unembed, lm)
    norm = Norm.of(lm, model.ln_final, device)
    rows, bias = (w.detach().float().to(lm.device) for w in (model.W_U.T, model.b_U))
    if (cap := getattr(model.cfg, "output_logits_soft_cap", None) or 0) > 0:
        return CappedHead(norm, rows, bias, cap)
    plain = model.unembed(model.ln_final(last.to(device, lm.dtype))).to(logits)
    scale = (
        1 if torch.equal(plain, logits) else float((logits * plain).sum() / plain.square().sum())
    )
    # Softmax ignores a shift that all logits share; left in, it would eat float32's digits.
    rows = torch.sub(rows, rows.mean(0), out=rows.new_empty(rows.shape)).mul_(scale)
    return Head(norm, rows, (bias - bias.mean()) * scale, rows.dtype)
