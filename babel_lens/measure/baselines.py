"""What a codec must beat at its own rank: principal components, and a random subspace."""

import torch
from torch import Tensor

from babel_lens.host import Runner
from babel_lens.inputs.corpora import Splits, spread
from babel_lens.jobs.progress import track
from babel_lens.maths.algebra import Moments, principal

PCA_BLOCKS = 24  # per regime


def principal_axes(
    runner: Runner, splits: dict[str, Splits], stop: int | None = None
) -> dict[str, Tensor]:
    """Each boundary's mean and axes up to `stop`, largest first, from the pooled fit splits."""
    host = runner.host
    count = len(host.boundaries) if stop is None else stop + 1
    blocks = torch.cat([spread(split.fit, PCA_BLOCKS) for split in splits.values()])
    moments = [Moments.empty(host.d_model, host.d_model) for _ in range(count)]
    for batch in track(blocks.split(max(1, 1024 // blocks.shape[1])), "principal axes"):
        for sums, state in zip(moments, runner.record(batch, stop=stop).states, strict=True):
            sums.add(*[host.centre(state)] * 2)
    return {
        "mean": torch.stack([sums.mean.float() for sums in moments]),
        "axes": torch.stack([principal(sums.covariance).float() for sums in moments]),
    }
