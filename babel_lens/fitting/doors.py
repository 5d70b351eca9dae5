"""Doors: the subspaces through which a group of modules writes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens.fitting.draft import Draft
from babel_lens.host.kernels import gram
from babel_lens.progress import track
from babel_lens.stats import generator

RATE = 0.004


def principal(
    scatter: Float[Tensor, "d_model d_model"], within: Float[Tensor, "k d_model"]
) -> Float[Tensor, "k d_model"]:
    """The orthonormal rows of `within`, turned so that the largest share of `scatter` is first."""
    axes = torch.linalg.eigh(within @ scatter @ within.T).eigenvectors.T.flip(0) @ within
    return axes * axes.gather(1, axes.abs().argmax(1, keepdim=True)).sign()


@dataclass
class WriteMoments:
    """Sums over tokens, in float64, of several modules' writes."""

    count: Float[Tensor, ""]
    totals: Float[Tensor, "module d_model"]
    scatter: Float[Tensor, "pool d_model d_model"]

    @classmethod
    def empty(cls, pools: Float[Tensor, "pool module"], d: int) -> "WriteMoments":
        shapes = [(), (pools.shape[1], d), (len(pools), d, d)]
        return cls(*(torch.zeros(shape, dtype=torch.float64) for shape in shapes))

    def add(self, pools: Float[Tensor, "pool module"], writes: Sequence[Tensor]) -> None:
        """Each pool weighs the modules in its own way."""
        for module, write in enumerate(writes):
            rows = write.flatten(0, -2)
            square = gram(rows, rows)
            self.totals[module] += rows.sum(0).cpu()
            for scatter, weight in zip(self.scatter, pools[:, module].tolist(), strict=True):
                scatter.add_(square, alpha=weight)
        self.count += writes[0].shape[:-1].numel()

    def around_means(self, pools: Tensor) -> Float[Tensor, "pool d_model d_model"]:
        return self.scatter - (pools[:, None] * self.totals.T) @ self.totals / self.count


@torch.enable_grad()
def sensitivities(
    draft: Draft, sites: list[str], batches: Sequence[Tensor], seed: int
) -> Float[Tensor, "module"]:
    """How steeply predictions depend on each write: the trace of its Fisher matrix, at mean 1."""
    writes: dict[str, Tensor] = {}

    def note(site: str, write: Tensor) -> Tensor:
        writes[site] = write
        return write

    total = torch.zeros(len(sites), dtype=torch.float64)
    for number, tokens in enumerate(track(batches, "sensitivities")):
        trace = draft.runner.start(tokens)
        last = draft.tail(trace.states[0].clone().requires_grad_(), 0, trace, note)
        score = draft.sampled_log_prob(last, generator(seed, "sensitivity", number))
        slopes = torch.autograd.grad(score, [writes[site] for site in sites])
        sizes = torch.tensor([float(slope.float().square().sum()) for slope in slopes])
        total += sizes / sizes.mean()
    return total / len(batches)


@torch.enable_grad()
def refine_door(
    draft: Draft,
    means: dict[str, Tensor],
    axes: Float[Tensor, "axis d_model"],
    scatter: Float[Tensor, "d_model d_model"],
    batches: Sequence[Tensor],
    ranks: Sequence[int],
) -> Float[Tensor, "axis d_model"]:
    """One step against the KL for each batch, at each of `ranks` in turn. The axes stay ordered."""
    runner, host = draft.runner, draft.runner.host
    spread = (axes @ scatter * axes).sum(1).clamp(min=1e-12 * float(scatter.trace())).sqrt()
    # An axis may lean towards later ones, and a strong axis only a little: that is what it costs.
    gain = (spread / spread[:, None]).clamp(max=1).triu(1).float().to(host.device)
    start, lean = axes.float().to(host.device), torch.zeros_like(gain, requires_grad=True)
    optimiser = torch.optim.Adam([lean], betas=(0.8, 0.98))
    for step, tokens in enumerate(track(batches, "refining the door")):
        rank, trace = ranks[step % len(ranks)], runner.start(tokens)
        kept = torch.linalg.qr((start[:rank] + (lean * gain)[:rank] @ start).T).Q

        def confine(site: str, write: Tensor, kept: Tensor = kept) -> Tensor:
            if site not in means:
                return write
            return means[site] + (write.to(kept) - means[site]) @ kept @ kept.T

        with torch.no_grad():
            target = draft.target(draft.tail(trace.states[0], 0, trace))
        loss = draft.kl(target=target, edited=draft.tail(trace.states[0], 0, trace, confine))
        (lean.grad,) = torch.autograd.grad(loss, lean)
        optimiser.param_groups[0]["lr"] = RATE * min(1, 1.5 * (1 - step / len(batches)))
        optimiser.step()
    return torch.linalg.qr((start + lean.detach() * gain @ start).T.cpu().double()).Q.T
