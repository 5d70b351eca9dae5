"""What a codec must beat at its own rank: principal components, and a random subspace."""

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens.corpora import Splits, spread
from babel_lens.host import Runner
from babel_lens.host.kernels import gram
from babel_lens.progress import track
from babel_lens.stats import generator

PCA_BLOCKS = 24  # per regime


def principal_axes(
    runner: Runner, splits: dict[str, Splits], stop: int | None = None
) -> dict[str, Tensor]:
    """Each boundary's mean and axes up to `stop`, largest first, from the pooled fit splits."""
    host = runner.host
    count = len(host.boundaries) if stop is None else stop + 1
    blocks = torch.cat([spread(split.fit, PCA_BLOCKS) for split in splits.values()])
    total = torch.zeros(count, host.d_model, dtype=torch.float64)
    square = torch.zeros(count, host.d_model, host.d_model, dtype=torch.float64)
    for batch in track(blocks.split(max(1, 1024 // blocks.shape[1])), "principal axes"):
        for boundary, state in enumerate(runner.record(batch, stop=stop).states):
            rows = host.centre(state).flatten(0, 1)
            total[boundary] += rows.sum(0).cpu()
            square[boundary] += gram(rows, rows)
    mean = total / blocks.numel()
    _, axes = torch.linalg.eigh(square / blocks.numel() - mean[:, :, None] * mean[:, None])
    return {"mean": mean.float(), "axes": axes.mT.flip(1).float()}


def random_axes(rank: int, d_model: int, *labels: object) -> Float[Tensor, "rank d_model"]:
    return torch.linalg.qr(torch.randn(d_model, rank, generator=generator(*labels))).Q.T
