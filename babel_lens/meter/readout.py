"""How directions and constant pushes are scored on the vocabulary."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._maths.kernels import linear
from babel_lens._model import CHUNK_TOKENS, Runner
from babel_lens._model.head import chunk_rows

TOKEN_SET = 40


class Readout:
    """A contrast is one set's mean logit minus another's. It is linear in the normed last state,
    so scoring it needs one vector and no logits. Under a soft cap, it is taken before the cap."""

    def __init__(self, runner: Runner) -> None:
        runner.require_stepwise()
        self.lm, self.head = runner.lm, runner.head
        self.rows, self.norm = self.head.rows, self.head.norm

    def unnormed(self, change: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        """A change in the stream as the unembedding sees it, but for the norm's scale."""
        change = self.lm.centre(change)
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


class Shifts:
    """Adds each vector at every position but the first, and averages over those positions."""

    def __init__(self, runner: Runner, tokens: Int[Tensor, "row pos"]) -> None:
        self.runner, self.readout, self.rows = runner, Readout(runner), len(tokens)
        self.copies = max(1, CHUNK_TOKENS // tokens.numel())
        self.recording = runner.record(tokens.repeat(self.copies, 1))

    @torch.no_grad()
    def run(
        self, boundary: int, vectors: Float[Tensor, "n d_model"]
    ) -> Float[Tensor, "n site row d_model"]:
        """The sites are this boundary, each later one, and last the normed final state."""
        results = []
        for chunk in vectors.split(self.copies):
            padded = torch.nn.functional.pad(chunk, (0, 0, 0, self.copies - len(chunk)))
            state = self.recording.states[boundary].clone()
            state[:, 1:] += padded.repeat_interleave(self.rows, 0)[:, None].to(state)
            states = [state]
            for index in range(boundary, self.runner.lm.n_layers):
                states.append(self.runner.block(index, states[-1], self.recording))
            states.append(self.readout.norm(states[-1]))
            means = torch.stack(
                [s[:, 1:].mean(1).unflatten(0, (self.copies, -1)) for s in states], 1
            )
            results.append(means[: len(chunk)])
        return torch.cat(results)

    def odd(
        self, boundary: int, vectors: Float[Tensor, "n d_model"]
    ) -> Float[Tensor, "n site row d_model"]:
        """Half of (pushed up minus pushed down)."""
        up, down = self.run(boundary, torch.cat([vectors, -vectors])).chunk(2)
        return (up - down) / 2
