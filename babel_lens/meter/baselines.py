"""What a codec must beat at its own rank: principal components, and a random subspace."""

from collections.abc import Collection

import torch
from torch import Tensor

from babel_lens._jobs.progress import track
from babel_lens._jobs.storage import by_boundary
from babel_lens._maths.algebra import Moments, principal
from babel_lens._model import Runner
from babel_lens.data.corpora import Splits, spread

PCA_BLOCKS = 24  # per regime


def principal_axes(
    runner: Runner, splits: dict[str, Splits], boundaries: Collection[int]
) -> dict[str, Tensor]:
    """Such as "b6.mean" and "b6.axes", largest first, from the pooled fit splits."""
    lm = runner.lm
    blocks = torch.cat([spread(split.fit, PCA_BLOCKS) for split in splits.values()])
    moments = {b: Moments.empty(lm.d_model, lm.d_model) for b in boundaries}
    for batch in track(blocks.split(max(1, 1024 // blocks.shape[1])), "principal axes"):
        states = runner.record(batch, stop=max(boundaries), keep=boundaries).states
        for b, sums in moments.items():
            sums.add(*[lm.centre(states[b])] * 2)
    return by_boundary(
        {
            b: {"mean": sums.mean.float(), "axes": principal(sums.covariance).float()}
            for b, sums in moments.items()
        }
    )
