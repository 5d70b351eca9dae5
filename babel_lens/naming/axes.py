"""Readable axes. Any invertible mixing of a codec's coordinates reconstructs the same state, so we
take the one whose coordinates are most independent, and so most often near zero."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from babel_lens._maths.algebra import damped, orthonormal, roots, standardising
from babel_lens._maths.kernels import gram, linear, rough_dtype
from babel_lens._maths.stats import derive_seed, generator

# With momentum, 24 steps do about as well as 40 without. More of it gives axes that read worse.
MOMENTA = [0.0] * 3 + [0.4] * 18 + [0.0] * 3
ICA_ROWS = 2048  # at a time
SAME_AXIS = 0.9  # correlation


class Axes(NamedTuple):
    """Channels are `mixing` @ (coordinates - `centre`)."""

    mixing: Float[Tensor, "channel rank"]
    centre: Float[Tensor, "rank"]
    recovered: Tensor  # how many of them a second seed finds too


def readable_axes(coordinates: Float[Tensor, "token rank"], seed: int) -> Axes:
    centre, seeds = coordinates.mean(0), [derive_seed(seed, "axes", run) for run in range(2)]
    mixing, other = (readable_mixing(coordinates - centre, one) for one in seeds)
    return Axes(mixing, centre, torch.tensor(axes_in_common(mixing, other)))


def scaled_axes(coordinates: Float[Tensor, "token rank"]) -> Axes:
    """The coordinates' own directions, at unit variance."""
    centre = coordinates.mean(0)
    return Axes(standardising(coordinates - centre), centre, torch.tensor(len(centre)))


def readable_mixing(centred: Float[Tensor, "token rank"], seed: int) -> Float[Tensor, "rank rank"]:
    """A mixing that gives uncorrelated coordinates of unit variance.

    Each axis points towards its long tail, and the most skewed comes first.
    """
    scale = centred.std(0).clamp(min=1e-12)
    standard = centred / scale
    whitener = roots(damped(gram(standard, standard) / len(standard), 1e-6))[1].float()
    white = linear(standard, whitener)
    # Cut down to the usual length, a few outlying tokens cannot claim an axis of their own.
    rows = white.renorm(2, 0, len(scale) ** 0.5)
    rows = rows - rows.mean(0)
    rotation = _most_skewed(rows, generator(seed))
    skew = linear(white, rotation).pow(3).mean(0)
    rotation = (rotation * torch.where(skew < 0, -1, 1)[:, None])[
        skew.abs().argsort(descending=True, stable=True)
    ]
    return rotation @ whitener / scale


def _most_skewed(rows: Float[Tensor, "token rank"], rng: torch.Generator) -> Tensor:
    """FastICA (Hyvarinen 1999) on skewness: a feature is present or absent, so it has one tail.

    Axes that are nearly Gaussian never settle. A second seed reports how many do.
    """
    # The rounding of bfloat16 is far below the noise of the sample.
    dtype = torch.bfloat16 if rough_dtype(rows.device) == torch.bfloat16 else rows.dtype
    parts = [(part, part.T.contiguous()) for part in rows.to(dtype).split(ICA_ROWS)]
    rotation = before = orthonormal(torch.randn(rows.shape[1], rows.shape[1], generator=rng))
    for momentum in MOMENTA:
        ahead, pull = rotation + momentum * (rotation - before), torch.zeros_like(rotation)
        for part, columns in parts:
            pull += linear(linear(ahead, part).square_(), columns)
        left, _, right = torch.linalg.svd(pull)
        before, rotation = rotation, left @ right
    return rotation


def axes_in_common(mixing: Float[Tensor, "rank rank"], other: Float[Tensor, "rank rank"]) -> int:
    """How many axes of one mixing have a partner in the other."""
    correlation = torch.linalg.solve(mixing.double(), other.double(), left=False).abs().numpy()
    pairs = linear_sum_assignment(correlation, maximize=True)
    return int((correlation[pairs] >= SAME_AXIS).sum())
