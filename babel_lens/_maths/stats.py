"""Counts, seeds, intervals and p-values: arrays in, numbers out."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import scipy.stats
import torch
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from torch import Tensor

from babel_lens.errors import BabelError

RESAMPLES = 2000
LEVEL = 0.05  # of a single test


@dataclass(frozen=True)
class Estimate:
    """A value, `mean`, and its 95% interval from `low` to `high`.

    One block of text gives no spread, so there both ends are None.
    """

    mean: float
    low: float | None = None
    high: float | None = None

    def to_dict(self) -> dict[str, float | None]:
        """The three numbers, by name."""
        return {"mean": self.mean, "low": self.low, "high": self.high}

    def __str__(self) -> str:
        spread = "" if self.low is None else f" [{self.low:.3f}, {self.high:.3f}]"
        return f"{self.mean:.3f}{spread}"


def whole_number(
    value: object, name: str, *, least: int | None = 0, most: int | None = None
) -> int:
    """The argument `name` as a plain int. NumPy's integers are integers, and True is not."""
    number = value.item() if isinstance(value, Tensor | np.generic) and not value.ndim else value
    low, high = -np.inf if least is None else least, np.inf if most is None else most
    if isinstance(number, int) and not isinstance(number, bool) and low <= number <= high:
        return number
    span = ("" if least is None else f" from {least}") + ("" if most is None else f" to {most}")
    raise BabelError(f"{name} must be a whole number{span}, not {value!r:.40}.")


def derive_seed(*labels: object) -> int:
    """A seed that depends on the labels alone, in every process.

    Stored results depend on it, so labels are strings and whole numbers, and none is ever renamed.
    """
    plain = tuple(label.item() if isinstance(label, np.generic) else label for label in labels)
    return int.from_bytes(hashlib.sha256(repr(plain).encode()).digest()[:4])


def generator(*labels: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*labels))


@contextmanager
def seeded(*labels: object) -> Iterator[None]:
    """For code that takes no generator. The caller's own random state comes back afterwards."""
    with torch.random.fork_rng():
        torch.manual_seed(derive_seed(*labels))
        yield


def bootstrap(statistic: Callable[..., ArrayLike], *blocks: ArrayLike) -> Estimate:
    """`statistic(*blocks, axis=...)`, with a percentile interval from resampling whole blocks."""
    data = [np.asarray(c.cpu() if isinstance(c, Tensor) else c, dtype=np.float64) for c in blocks]
    value = float(np.asarray(statistic(*data, axis=-1)))
    if len(data[0]) < 2:
        return Estimate(value)
    low, high = scipy.stats.bootstrap(
        data, statistic, paired=True, n_resamples=RESAMPLES, method="percentile", rng=0
    ).confidence_interval
    return Estimate(value, float(low), float(high))


def ratio_of_sums(totals: ArrayLike, counts: ArrayLike) -> Estimate:
    return bootstrap(lambda top, bottom, axis: top.sum(axis) / bottom.sum(axis), totals, counts)


def block_mean(values: ArrayLike) -> Estimate:
    return bootstrap(np.mean, values)


def p_value(observed: Float[Tensor, "*tests"], null: Float[Tensor, "#*tests draw"]) -> Tensor:
    """(1 + exceedances) / (draws + 1). Ties count against the observation."""
    if not null.shape[-1] or null.isnan().any() or observed.isnan().any():
        raise BabelError("A test has no nulls, or no size. Give nulls, and pushes that are not 0.")
    ranked, draws = null.cpu().double().sort().values, null.shape[-1]
    if null.ndim > 1:
        ranked = ranked.expand(*observed.shape, -1)
    below = torch.searchsorted(ranked.contiguous(), observed.cpu().double()[..., None].contiguous())
    return (1 + draws - below[..., 0]).double() / (draws + 1)


def false_discovery(p: Float[Tensor, "n"]) -> Float[Tensor, "n"]:
    return torch.from_numpy(scipy.stats.false_discovery_control(p.numpy(), method="bh"))


def holm(p: Float[Tensor, "n"], level: float) -> Bool[Tensor, "n"]:
    ordered, order = p.sort()
    survives = (ordered * torch.arange(len(p), 0, -1) <= level).cumprod(0).bool()
    return survives[order.argsort()]
