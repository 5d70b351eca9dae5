"""Token sets and their contrast: how directions and edits are scored on the vocabulary."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens.host import Runner
from babel_lens.host.head import chunk_rows
from babel_lens.maths.kernels import linear

TOKEN_SET = 40


class Readout:
    """A contrast is one set's mean logit minus another's. It is linear in the normed last state,
    so scoring it needs one vector and no logits. Under a soft cap, it is taken before the cap."""

    def __init__(self, runner: Runner) -> None:
        runner.require_stepwise()
        self.host, self.head = runner.host, runner.head
        self.rows, self.norm = self.head.rows, self.head.norm

    def unnormed(self, change: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        """A change in the stream as the unembedding sees it, but for the norm's scale."""
        change = self.host.centre(change)
        return change * self.norm.gain

    def extremes(
        self, normed: Float[Tensor, "n d_model"], count: int, among: Tensor | None = None
    ) -> tuple[Int[Tensor, "n count"], Int[Tensor, "n count"]]:
        """The tokens whose logits rise most, and fall most."""
        rows = self.rows if among is None else self.rows[among]
        count = min(count, len(rows) // 2)
        scores = (linear(chunk, rows) for chunk in normed.split(chunk_rows(len(rows))))
        ends = [[s.topk(count).indices, s.topk(count, largest=False).indices] for s in scores]
        top, bottom = (torch.cat(end) for end in zip(*ends, strict=True))
        return (top, bottom) if among is None else (among[top], among[bottom])

    def contrast(self, top: Tensor, bottom: Tensor) -> Float[Tensor, "... d_model"]:
        return self.rows[top].mean(-2) - self.rows[bottom].mean(-2)

    def own_contrast(self, directions: Float[Tensor, "n d_model"]) -> Float[Tensor, "n d_model"]:
        """Of the tokens that each direction points at most and least."""
        return self.contrast(*self.extremes(self.unnormed(directions), TOKEN_SET))
