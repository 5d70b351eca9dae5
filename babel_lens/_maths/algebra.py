"""Small linear algebra, in float64 on the CPU: second moments, ridge fits and PCA."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from babel_lens._maths.kernels import gram
from babel_lens._maths.stats import generator


@dataclass(frozen=True)
class Moments:
    """The sum over tokens of [x, 1] [y, 1]^T, from which means and covariances follow."""

    sums: Float[Tensor, "x_and_1 y_and_1"]

    @classmethod
    def empty(cls, x: int, y: int) -> "Moments":
        return cls(torch.zeros(x + 1, y + 1, dtype=torch.float64))

    @classmethod
    def of(cls, x: Float[Tensor, "... x"], y: Float[Tensor, "... y"]) -> "Moments":
        return cls(gram(*(F.pad(rows.flatten(0, -2), (0, 1), value=1) for rows in (x, y))))

    def add(self, x: Float[Tensor, "... x"], y: Float[Tensor, "... y"]) -> None:
        self.sums.add_(Moments.of(x, y).sums)

    @property
    def mean(self) -> Float[Tensor, "y"]:
        return self.sums[-1, :-1] / self.sums[-1, -1]

    @property
    def product(self) -> Float[Tensor, "x y"]:
        """The mean of x y^T, about zero."""
        return self.sums[:-1, :-1] / self.sums[-1, -1]

    @property
    def covariance(self) -> Float[Tensor, "x y"]:
        return self.product - (self.sums[:-1, -1] / self.sums[-1, -1]).outer(self.mean)


def small(matrix: Tensor) -> Tensor:
    """Where small algebra is done: not every device has float64, or the solvers."""
    return matrix.cpu().double()


def solve(matrix: Tensor, other: Tensor, *, left: bool = True) -> Tensor:
    """matrix^-1 other, or else other matrix^-1, on the device of `other`."""
    return (
        torch.linalg.solve(small(matrix), small(other), left=left).to(other.dtype).to(other.device)
    )


def orthonormal(columns: Float[Tensor, "d k"]) -> Float[Tensor, "d k"]:
    return torch.linalg.qr(small(columns)).Q.to(columns.dtype).to(columns.device)


def damped(matrix: Tensor, share: float) -> Tensor:
    """Add a share of the mean eigenvalue to the diagonal."""
    return matrix + share * matrix.diagonal().mean() * torch.eye(len(matrix), dtype=matrix.dtype)


def roots(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.sqrt() @ vectors.T, vectors / values.sqrt() @ vectors.T


def ridge(
    covariance: Float[Tensor, "*fit x x"],
    cross: Float[Tensor, "*fit x y"],
    *,
    share: float = 0,
    penalty: float = 0,
) -> Float[Tensor, "*fit x y"]:
    """Ridge weights. The penalty is a fixed one, or a `share` of the mean eigenvalue."""
    covariance = covariance.double()
    added = penalty + share * covariance.diagonal(0, -2, -1).mean(-1)[..., None, None]
    factor = torch.linalg.cholesky(covariance + added * torch.eye(covariance.shape[-1]))
    return torch.cholesky_solve(cross.double(), factor)


def principal(
    scatter: Float[Tensor, "d d"], within: Float[Tensor, "k d"] | None = None
) -> Float[Tensor, "k d"]:
    """Orthonormal axes, largest share of `scatter` first, in the span of any rows `within`."""
    within = torch.eye(len(scatter), dtype=scatter.dtype) if within is None else within
    axes = torch.linalg.eigh(within @ scatter @ within.T).eigenvectors.T.flip(0) @ within
    return axes * axes.gather(1, axes.abs().argmax(1, keepdim=True)).sign()


def stream_axes(d_model: int, centred: bool) -> Float[Tensor, "d_model axis"]:
    """Orthonormal columns. The all-ones direction is not part of a centred stream."""
    identity = torch.eye(d_model, dtype=torch.float64)
    return torch.linalg.qr(identity - 1 / d_model).Q[:, :-1] if centred else identity


def random_axes(rank: int, d_model: int, *labels: object) -> Float[Tensor, "rank d_model"]:
    return torch.linalg.qr(torch.randn(d_model, rank, generator=generator(*labels))).Q.T


def random_directions(count: int, rank: int, rng: torch.Generator) -> Float[Tensor, "count rank"]:
    return F.normalize(torch.randn(count, rank, generator=rng), dim=1)


def standardising(centred: Float[Tensor, "token rank"]) -> Float[Tensor, "rank rank"]:
    """A mixing that keeps each axis, at unit variance and pointing towards its long tail."""
    sign = torch.where(centred.pow(3).mean(0) < 0, -1, 1)
    return torch.diag(sign / centred.std(0).clamp(min=1e-12))
