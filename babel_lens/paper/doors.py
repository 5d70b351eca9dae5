"""Doors: the subspaces through which a group of modules writes."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._jobs.progress import track
from babel_lens._maths.algebra import Moments, orthonormal, small
from babel_lens._maths.stats import generator
from babel_lens.fit.gradients import RoughGradients

RATE = 0.004


class WriteMoments:
    """Of several modules' writes, in pools that each weigh the modules in their own way."""

    def __init__(self, pools: Float[Tensor, "pool module"], d_model: int) -> None:
        self.pools, self.pooled = pools, [Moments.empty(d_model, d_model) for _ in pools]
        self.together = Moments.empty(0, pools.shape[1] * d_model)  # only for the means

    def sums(self) -> list[Tensor]:
        return [part.sums for part in (self.together, *self.pooled)]

    def add(self, writes: list[Tensor]) -> None:
        self.together.add(writes[0][..., :0], torch.cat(writes, -1))
        for write, weights in zip(writes, self.pools.T.tolist(), strict=True):
            own = Moments.of(write, write)
            for pool, weight in zip(self.pooled, weights, strict=True):
                pool.sums.add_(own.sums, alpha=weight)

    def means(self) -> Float[Tensor, "module d_model"]:
        return self.together.mean.view(self.pools.shape[1], -1)

    def around_means(self) -> Float[Tensor, "pool d_model d_model"]:
        """The weighted sum of the modules' covariances."""
        squares = torch.stack([pool.product for pool in self.pooled])
        means = (self.pools[:, None] * self.means().T) @ self.means()
        return squares * self.pools.sum(1)[:, None, None] - means


@torch.enable_grad()
def sensitivities(
    rough: RoughGradients, sites: list[str], batches: Sequence[Tensor], seed: int
) -> Float[Tensor, "module"]:
    """How steeply predictions depend on each write: the trace of its Fisher matrix, at mean 1."""
    writes: dict[str, Tensor] = {}

    def note(site: str, write: Tensor) -> Tensor:
        writes[site] = write
        return write

    total = torch.zeros(len(sites), dtype=torch.float64)
    for number, tokens in enumerate(track(batches, "sensitivities")):
        recording = rough.runner.start(tokens)
        last = rough.tail(recording.states[0].clone().requires_grad_(), 0, recording, note)
        score = rough.sampled_log_prob(last, generator(seed, "sensitivity", number))
        slopes = torch.autograd.grad(score, [writes[site] for site in sites])
        sizes = torch.tensor([float(slope.float().square().sum()) for slope in slopes])
        total += sizes / sizes.mean()
    return total / len(batches)


@torch.enable_grad()
def refine_door(
    rough: RoughGradients,
    means: dict[str, Tensor],
    axes: Float[Tensor, "axis d_model"],
    scatter: Float[Tensor, "d_model d_model"],
    batches: Sequence[Tensor],
    ranks: Sequence[int],
) -> Float[Tensor, "axis d_model"]:
    """One step against the KL for each batch, at each of `ranks` in turn. The axes stay ordered."""
    runner, lm = rough.runner, rough.runner.lm
    spread = (axes @ scatter * axes).sum(1).clamp(min=1e-12 * float(scatter.trace())).sqrt()
    # An axis may lean towards later ones, and a strong axis only a little: that is what it costs.
    gain = (spread / spread[:, None]).clamp(max=1).triu(1).float().to(lm.device)
    start, lean = axes.float().to(lm.device), torch.zeros_like(gain, requires_grad=True)
    optimiser = torch.optim.Adam([lean], betas=(0.8, 0.98))
    for step, tokens in enumerate(track(batches, "refining the door")):
        rank, recording = ranks[step % len(ranks)], runner.start(tokens)
        kept = orthonormal((start[:rank] + (lean * gain)[:rank] @ start).T)

        def confine(site: str, write: Tensor, kept: Tensor = kept) -> Tensor:
            if site not in means:
                return write
            return means[site] + (write.to(kept) - means[site]) @ kept @ kept.T

        with torch.no_grad():
            target = rough.target(rough.tail(recording.states[0], 0, recording))
        loss = rough.kl(
            target=target, edited=rough.tail(recording.states[0], 0, recording, confine)
        )
        (lean.grad,) = torch.autograd.grad(loss, lean)
        optimiser.param_groups[0]["lr"] = RATE * min(1, 1.5 * (1 - step / len(batches)))
        optimiser.step()
    return orthonormal(small(start + lean.detach() * gain @ start).T).T
