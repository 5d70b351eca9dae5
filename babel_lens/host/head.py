"""The final norm and the unembedding, a tile of the vocabulary at a time.

With z the normed last state and U the unembedding, log p = z U + bias - logsumexp, so

    KL(p || p') = logsumexp' - logsumexp - E_p[U] . (z' - z)

and a clean run is summed up by d_model-wide vectors: its logits are never kept.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens.host.model import Host
from babel_lens.host.replica import Norm
from babel_lens.maths.kernels import Affine, linear

TILE = 1024  # tokens and vocabulary entries; a tile of logits then stays in the CPU's cache


@dataclass(frozen=True)
class Forecast:
    """All that a KL needs to know about next-token distributions."""

    normed: Float[Tensor, "... d_model"]
    log_total: Float[Tensor, "..."]
    expected: Float[Tensor, "... d_model"]  # E_p[U]

    def kl_to(self, other: "Forecast") -> Float[Tensor, "..."]:
        """KL(self || other)."""
        shift = (self.expected * (other.normed - self.normed)).sum(-1)
        return other.log_total - self.log_total - shift


class Head:
    def __init__(self, host: Host, dtype: torch.dtype) -> None:
        self.norm = Norm(host, host.model.ln_final)
        rows, bias = host.model.W_U.detach().T, host.model.b_U.detach()
        # Softmax ignores a shift that all logits share; left in, it would eat float32's digits.
        self.rows = (rows - rows.mean(0)).contiguous()
        self.bias = bias - bias.mean()
        tiles = zip(self.rows.split(TILE), self.bias.split(TILE), strict=True)
        self._tiles = [Affine(rows, bias, dtype) for rows, bias in tiles]

    def logits(self, normed: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        return linear(normed, self.rows, self.bias).to(normed.dtype)

    def forecast(self, normed: Float[Tensor, "... d_model"]) -> Forecast:
        return Forecast(normed, *self._sweep(normed, expect=True))

    def log_total(self, normed: Float[Tensor, "... d_model"]) -> Float[Tensor, "..."]:
        return self._sweep(normed, expect=False)[0]

    def kl(self, *, clean: Forecast, edited: Float[Tensor, "... d_model"]) -> Float[Tensor, "..."]:
        """KL(clean || edited) per token, from the edited run's normed last state."""
        return clean.kl_to(Forecast(edited, *self._sweep(edited, expect=False)))

    def sample(self, normed: Float[Tensor, "n d_model"], rng: torch.Generator) -> Int[Tensor, "n"]:
        """One next token per state, drawn from the model's own distribution."""
        draws = []
        for chunk in normed.split(128):
            mass = self.logits(chunk).softmax(-1).cumsum(-1)
            level = torch.rand(len(chunk), 1, generator=rng).to(mass) * mass[:, -1:]
            draws.append(torch.searchsorted(mass, level)[:, 0])
        return torch.cat(draws).clamp(max=len(self.rows) - 1)

    def _sweep(self, normed: Tensor, *, expect: bool) -> tuple[Tensor, Tensor]:
        """A running softmax over the tiles: logsumexp and, if asked for, E_p[U]."""
        totals, means = [], []
        for chunk in normed.flatten(0, -2).split(TILE):
            top = chunk.new_full((len(chunk), 1), -torch.inf)
            mass, mean = torch.zeros_like(top), torch.zeros_like(chunk)
            for tile in self._tiles:
                logits = tile(chunk).to(chunk.dtype)
                new_top = torch.maximum(top, logits.amax(-1, keepdim=True))
                weights, shrink = logits.sub_(new_top).exp_(), (top - new_top).exp()
                top, mass = new_top, mass * shrink + weights.sum(-1, keepdim=True)
                if expect:
                    mean.mul_(shrink).add_(tile.transposed(weights))
            totals.append(top + mass.log())
            means.append(mean / mass)
        return torch.cat(totals).view(normed.shape[:-1]), torch.cat(means).view(normed.shape)
