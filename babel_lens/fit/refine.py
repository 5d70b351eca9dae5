"""Gradient steps against the KL itself, which the closed form only approximates."""

from dataclasses import dataclass

import torch
from torch import Tensor

from babel_lens._jobs.progress import track
from babel_lens._model import Recording
from babel_lens.data.recipe import RefineSettings
from babel_lens.fit.basis import Family
from babel_lens.fit.gradients import RoughGradients
from babel_lens.fit.mix import Piece


@dataclass
class Example:
    recording: Recording
    regime: int | None
    target: Tensor
    state: Tensor  # at the pool's current boundary


class Pool:
    """The text that refinement sees. It is run clean once, then moved up a boundary at a time."""

    def __init__(self, rough: RoughGradients, pieces: list[Piece]) -> None:
        self.rough, self.boundary, self.examples = rough, 0, []
        for piece in track(pieces, "clean targets"):
            recording = rough.runner.start(piece.tokens)
            with torch.no_grad():
                target = rough.target(rough.tail(recording.states[0], 0, recording))
            self.examples.append(Example(recording, piece.regime, target, recording.states[0]))

    @torch.no_grad()
    def advance(self, boundary: int) -> None:
        for index in range(self.boundary, boundary):
            for example in self.examples:
                example.state = self.rough.runner.block(index, example.state, example.recording)
        self.boundary = boundary


class Refiner:
    """Adam on one family's corrections. Each example is seen once."""

    def __init__(self, family: Family, pool: Pool, settings: RefineSettings) -> None:
        self.family, self.pool, self.settings = family, pool, settings
        self.optimiser = torch.optim.Adam(family.corrections, betas=(0.8, 0.98))

    def run(self, steps: range, rank: int, emphasis: list[float]) -> None:
        """`emphasis` weighs each of the corpus's regimes; other text has weight 1."""
        total, examples = self.settings.steps, self.pool.examples
        for step in steps:
            batch = examples[step * len(examples) // total : (step + 1) * len(examples) // total]
            if batch:
                self.optimiser.param_groups[0]["lr"] = self.settings.rate * min(
                    1, 1.5 * (1 - step / total)
                )
                self.optimiser.zero_grad()
                self._accumulate(batch, rank, emphasis)
                self.optimiser.step()

    @torch.enable_grad()
    def _accumulate(self, batch: list[Example], rank: int, emphasis: list[float]) -> None:
        rough, centre = self.pool.rough, self.pool.rough.runner.lm.centre
        states = torch.cat([centre(example.state).flatten(0, 1) for example in batch])
        embeddings = torch.cat(
            [centre(example.recording.embedding).flatten(0, 1) for example in batch]
        )
        errors = self.family.errors(rank, states, embeddings)
        slopes = []
        sizes = [example.recording.tokens.numel() for example in batch]
        for example, error in zip(batch, errors.detach().split(sizes), strict=True):
            edited = (example.state + error.view_as(example.state)).requires_grad_()
            last = rough.tail(edited, self.pool.boundary, example.recording)
            (slope,) = torch.autograd.grad(rough.kl(target=example.target, edited=last), edited)
            slopes.append(
                slope.flatten(0, 1) * (1 if example.regime is None else emphasis[example.regime])
            )
        errors.backward(torch.cat(slopes))
