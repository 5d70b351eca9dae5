"""Many constant pushes on the same short text, batched."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens.host import CHUNK_TOKENS, Runner
from babel_lens.measure.readout import Readout


class Shifts:
    """Adds each vector at every position but the first, and averages over those positions."""

    def __init__(self, runner: Runner, tokens: Int[Tensor, "row pos"]) -> None:
        self.runner, self.readout, self.rows = runner, Readout(runner), len(tokens)
        self.copies = max(1, CHUNK_TOKENS // tokens.numel())
        self.trace = runner.record(tokens.repeat(self.copies, 1))

    @torch.no_grad()
    def run(
        self, boundary: int, vectors: Float[Tensor, "n d_model"]
    ) -> Float[Tensor, "n site row d_model"]:
        """The sites are this boundary, each later one, and last the normed final state."""
        results = []
        for chunk in vectors.split(self.copies):
            padded = torch.nn.functional.pad(chunk, (0, 0, 0, self.copies - len(chunk)))
            state = self.trace.states[boundary].clone()
            state[:, 1:] += padded.repeat_interleave(self.rows, 0)[:, None].to(state)
            states = [state]
            for index in range(boundary, self.runner.host.n_layers):
                states.append(self.runner.block(index, states[-1], self.trace))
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
