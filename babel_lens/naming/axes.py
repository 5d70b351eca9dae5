"""Readable axes. Any invertible mixing of a codec's coordinates reconstructs the same state, so we
take the one whose coordinates are most independent, and so most often near zero."""

import warnings

import numpy as np
import torch
from jaxtyping import Float
from scipy.optimize import linear_sum_assignment
from sklearn.decomposition import FastICA
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from babel_lens.maths.algebra import damped, roots
from babel_lens.maths.kernels import gram, linear

ICA_STEPS = 40
SAME_AXIS = 0.9  # correlation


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
    ica = FastICA(whiten=False, fun=_skew, max_iter=ICA_STEPS, random_state=seed)
    with warnings.catch_warnings():
        # Axes that are nearly Gaussian never settle. The second seed reports how many do.
        warnings.simplefilter("ignore", ConvergenceWarning)
        # In float32, their tiny skewness makes FastICA's orthogonalisation overflow.
        rotation = torch.from_numpy(ica.fit(rows.double().numpy()).components_).float()
    skew = linear(white, rotation).pow(3).mean(0)
    rotation = (rotation * torch.where(skew < 0, -1, 1)[:, None])[
        skew.abs().argsort(descending=True, stable=True)
    ]
    return rotation @ whitener / scale


def _skew(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """FastICA's contrast and its mean slope. A feature is present or absent, so it has one tail."""
    return values**2, 2 * values.mean(-1)


def axes_in_common(mixing: Float[Tensor, "rank rank"], other: Float[Tensor, "rank rank"]) -> int:
    """How many axes of one mixing have a partner in the other."""
    correlation = torch.linalg.solve(mixing.double(), other.double(), left=False).abs().numpy()
    pairs = linear_sum_assignment(correlation, maximize=True)
    return int((correlation[pairs] >= SAME_AXIS).sum())
