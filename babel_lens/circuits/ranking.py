"""Which nodes matter: their effects by integrated gradients, and then an order by learned gates."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import cycle

import scipy.stats
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._jobs.progress import track
from babel_lens._maths.stats import LEVEL, Estimate, generator
from babel_lens.circuits.runs import UNITS, Grid, Runs, by_unit

POINTS = (1 / 8, 3 / 8, 5 / 8, 7 / 8)  # on the line from the baseline to the prompt
NEAR = POINTS[-1]  # its gradient best foretells a patch of the prompt

# The gates' settings, chosen on the tuning part of benchmarks/suite.toml.
ROUNDS = 30
SIZES = (3, 150)  # of the circuits that are tried
RATE, MOMENTUM = 0.2, 0.7
FAINT = 1e-4  # a smaller gradient than this moves a node more slowly
WIDTH = 0.4  # of the sigmoid, in the logarithm of a rank
LARGEST, KEPT_WITHIN = 12, 40  # so many of the largest effects stay in so many first places
FLOOR = 500  # nodes ranked after this start level with it, so that any can still rise


class Mean:
    """The mean over pairs of some numbers, in memory that does not grow with the pairs."""

    def __init__(self, batches: Iterable[Float[Tensor, "pair ..."]] = ()) -> None:
        self.count, self._sums = 0, torch.zeros((), dtype=torch.float64)
        for values in batches:
            self.add(values)

    def add(self, values: Float[Tensor, "pair ..."]) -> None:
        values = values.cpu().double()
        self.count += len(values)
        self._sums = self._sums + torch.stack([values.sum(0), values.square().sum(0)], -1)

    @property
    def value(self) -> Tensor:
        return self._sums[..., 0] / self.count

    def estimate(self, *index: int) -> Estimate:
        """With Student's interval, which needs no pair to be kept."""
        n, (total, squares) = self.count, self._sums[index].tolist()
        if n == 1:
            return Estimate(total)
        reach = _student(n) * (max(0, squares - total**2 / n) / (n - 1) / n) ** 0.5
        return Estimate(total / n, total / n - reach, total / n + reach)


@cache
def _student(count: int) -> float:
    return float(scipy.stats.t.isf(LEVEL / 2, count - 1))


def _effects_at(runs: Runs, where: float) -> Grid:
    """For each pair, each node's change times the score's gradient at a point of the line."""
    _, slopes = runs.run_at(where, UNITS, keep_graph=False)
    products = [by_unit(slope * runs.change(key)).sum(-1) for key, slope in slopes.items()]
    by_token = torch.cat(products, -1).unflatten(-1, runs.shape[1:])
    members = F.one_hot(runs.slots, runs.shape[0]) * runs.mask[..., None]  # of each position
    return torch.einsum("btp,bt...->bp...", members.to(by_token), by_token)


def effects(runs: Runs) -> tuple[Grid, Grid]:
    """For each pair: the mean along the line, which ranks nodes, and the effect near the prompt."""
    along = torch.stack([_effects_at(runs, where) for where in POINTS])
    return along.mean(0), along[-1]


@torch.no_grad()
def learn_order(pool: Sequence[Runs], order: Int[Tensor, "node"], rounds: int) -> Tensor:
    """The same nodes, ordered so that the first k alone give the prompts' own scores, for any k.

    Effects miss nodes that work only together. So each row runs with its own top k, and the
    gradient passes through a sigmoid around the k-th merit.
    """
    if len(order) < 2:
        return order
    ranks = torch.arange(1.0, len(order) + 1)
    merits = -ranks.clamp(max=FLOOR).log() - ranks.log() / 1000
    optimiser = torch.optim.Adam([merits], betas=(MOMENTUM, 0.95), eps=FAINT)
    gap = torch.cat([runs.gaps for runs in pool]).mean()
    low, high = SIZES
    for step, runs in zip(track(range(rounds), "Learning gates"), cycle(pool)):
        rng, rows = generator("gates", step), len(runs.rows)
        spread = (torch.randperm(rows, generator=rng) + torch.rand(rows, generator=rng)) / rows
        sizes = (low * (high / low) ** spread).long().clamp(max=len(order) - 1)
        ranked = merits.sort(descending=True).values
        above = merits - (ranked[sizes - 1] + ranked[sizes])[:, None] / 2
        with torch.enable_grad():
            on = (above > 0).float().requires_grad_()
            gates = torch.zeros(rows, runs.shape.numel()).index_copy(1, order, on)
            miss = (runs.scores_with(gates.view(rows, *runs.shape)) - runs.scores) / gap
            (slope,) = torch.autograd.grad(miss.sum(), on)
        # The loss's own gradient would answer a slight overshoot by dropping a vital node.
        without = miss.cpu()[:, None] - on * slope
        worth = without.abs() - (without + slope).abs()
        weights = (above / WIDTH).sigmoid() * (-above / WIDTH).sigmoid()
        # A node gets in only by pushing another out, so it must beat those at the threshold.
        rivals = (worth * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
        merits.grad = ((rivals - worth) * weights).mean(0)
        optimiser.param_groups[0]["lr"] = RATE * (1.6 - 1.5 * step / rounds)
        optimiser.step()
        # Hiding the nodes that work against the answer would flatter a circuit.
        merits[:LARGEST].clamp_(min=merits.topk(min(KEPT_WITHIN, len(order))).values[-1])
    return order[merits.argsort(descending=True, stable=True)]
