"""Mean offsets: how much of what sets two groups of text apart is one constant vector?"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._jobs.progress import track
from babel_lens._maths.stats import block_mean, generator
from babel_lens._model import Hooks, Model, Runner
from babel_lens.errors import BabelError
from babel_lens.extensions.interface import Bench, Finding
from babel_lens.extensions.probes import auc, scores
from babel_lens.hooks import add
from babel_lens.hooks.positions import AFTER_FIRST
from babel_lens.paper.instruments.common import random_like, states_after_first

PROBED = 2000  # tokens per group, at most


@dataclass(frozen=True)
class MeanOffset:
    """Give one group of text another's mean state. Means come from the first half of each's rows.

    On the second half it finds the cost by context length, against random vectors as long; and a
    fresh probe's AUC for the group at the last boundary, with and without the swap.

    `own` and `other` are the groups' token ids, and `nulls` is the number of random vectors.
    """

    own: Int[Tensor, "row pos"]
    other: Int[Tensor, "row pos"]
    nulls: int = 99

    def __post_init__(self) -> None:
        shapes = [list(getattr(rows, "shape", [])) for rows in (self.own, self.other)]
        if any(len(shape) != 2 or shape[0] < 4 or shape[1] < 2 for shape in shapes):
            raise BabelError(
                "Give each group as token ids: four rows or more, of two tokens or more."
            )

    def hooks(self, model: Model, boundary: int, *, mask: Tensor | None = None) -> Hooks:
        """Hooks that swap the means at `boundary` of `model`, at every position but the first.

        `mask` is the batch's attention mask.
        """
        runner = Runner(model)
        runner.lm.site(boundary)
        ours, theirs = (
            states_after_first(runner, rows.chunk(2)[0], [boundary])[0].mean((0, 1))
            for rows in (self.own, self.other)
        )
        return add(model, boundary, theirs - ours, positions=AFTER_FIRST, mask=mask)

    def __call__(self, bench: Bench) -> Iterator[Finding]:
        runner = Runner(bench.model)
        (fit, test), (other_fit, other_test) = self.own.chunk(2), self.other.chunk(2)
        ours, theirs = (bench.states(rows)[:, 1:].mean((0, 1)) for rows in (fit, other_fit))
        offset, rng = theirs - ours, generator(bench.seed, "offsets")
        vectors = [offset, *random_like(runner.lm, offset, self.nulls, rng)]
        edits = [add(bench.model, bench.boundary, v, positions=AFTER_FIRST) for v in vectors]
        cost, *null = (bench.price(test, hooks).per_token for hooks in track(edits, "offsets"))
        start = 1
        while start < test.shape[1]:
            part = slice(start, min(4 * start, test.shape[1]))
            subject = f"KL at positions {part.start}-{part.stop - 1}"
            yield Finding(
                subject, block_mean(cost[:, part].mean(1)), [float(n[:, part].mean()) for n in null]
            )
            start *= 4

        @torch.no_grad()
        def last(rows: Tensor, hooks: Hooks) -> Float[Tensor, "row pos d_model"]:
            return runner.lm.centre(runner.resume(runner.record(rows), hooks))[:, 1:].cpu()

        others = [last(rows, []) for rows in (other_fit, other_test)]
        conditions: dict[str, Hooks] = {"identity before": []}
        if bench.boundary < runner.lm.n_layers:  # else equal means leave the probe nothing
            conditions["identity after"] = edits[0]
        for subject, hooks in conditions.items():
            x, y, _ = _labelled(last(fit, hooks), others[0])
            new, truth, rows = _labelled(last(test, hooks), others[1])
            yield Finding(subject, auc(scores(x, y, new), truth, rows))


def _labelled(own: Tensor, other: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tokens' states, whether each is of the first group, and the row that it is from."""
    thinned = [s[:, :: -(-s.shape[:2].numel() // PROBED)] for s in (own, other)]
    rows = [row for states in thinned for row in states]
    clusters = np.repeat(np.arange(len(rows)), list(map(len, rows)))
    return torch.cat(rows).double().numpy(), clusters < len(own), clusters
