"""Transplants: how much of the gap between two contexts does moving a state close?"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._maths.algebra import random_axes
from babel_lens._maths.stats import Estimate, block_mean, derive_seed, ratio_of_sums
from babel_lens._model import Hooks, Runner
from babel_lens.codec.boundary import BoundaryCodec
from babel_lens.errors import BabelError
from babel_lens.hooks import add, noise
from babel_lens.meter.pushes import Readout

NOTHING = 1e-5  # nats; rounding alone gives a gap of nearly this


@dataclass(frozen=True)
class Closure:
    """1 - KL(patched || source) / KL(target || source): 0 if nothing moved, 1 if everything did."""

    paper: Estimate  # the mean of that ratio over positions; unstable where the two nearly agree
    pooled: Estimate  # the ratio of the summed KLs
    left: float  # KL(patched || source), in nats

    def __str__(self) -> str:
        return str(self.pooled)


@dataclass(frozen=True)
class TransplantCell:
    """The closure of a codec's transplant at one boundary in one regime, beside its controls'."""

    regime: str
    boundary: int
    rank: int
    pairs: int
    codec: Closure
    noise: Closure  # as long as the transplant, at each token
    unrelated: Closure  # the transplant, from a third context
    pca: Closure
    random: Closure


class Transplants:
    """Each block is a target, and the one before it is its source."""

    def __init__(self, runner: Runner, blocks: Tensor) -> None:
        if len(blocks) < 3:
            raise BabelError(
                "Transplants need three blocks: a source, a target and an unrelated one."
            )
        self.runner, self.lm, self.head = runner, runner.lm, Readout(runner).head
        self.recording = runner.record(blocks)
        target = self.head.forecast(self.head.norm(self.recording.states[-1]))
        self.source = target.normed.roll(1, 0)
        self.gap = self.head.kl(clean=target, edited=self.source).cpu().double()
        if self.gap.mean() < NOTHING:
            raise BabelError("The model predicts alike on these rows, so there is no gap to close.")

    def state(self, boundary: int) -> Tensor:
        return self.lm.centre(self.recording.states[boundary])

    def reconstruction(self, boundary: int, maps: BoundaryCodec) -> Tensor:
        return maps.reconstruct(self.state(boundary), self.lm.centre(self.recording.embedding))

    @torch.no_grad()
    def closure(self, hooks: Hooks) -> Closure:
        patched = self.head.forecast(self.head.norm(self.runner.resume(self.recording, hooks)))
        left = self.head.kl(clean=patched, edited=self.source).cpu().double()
        return Closure(
            paper=block_mean((1 - left / self.gap.clamp(min=1e-9)).mean(1)),
            pooled=ratio_of_sums((self.gap - left).sum(1), self.gap.sum(1)),
            left=float(left.mean()),
        )

    def move(
        self, boundary: int, payload: Float[Tensor, "block pos d_model"], back: int = 1
    ) -> Closure:
        """Swap each target's payload for that of the block `back` places before it."""
        return self.shift(boundary, payload.roll(back, 0) - payload)

    def shift(self, boundary: int, change: Float[Tensor, "block pos d_model"]) -> Closure:
        return self.closure(add(self.lm.model, boundary, change))

    def cell(
        self, regime: str, boundary: int, maps: BoundaryCodec, pca: Tensor, seed: int
    ) -> TransplantCell:
        state, readable = self.state(boundary), self.reconstruction(boundary, maps)
        lengths = (readable.roll(1, 0) - readable).norm(dim=-1)
        as_long = noise(self.lm.model, boundary, lengths, seed=derive_seed(seed, "transplant"))
        principal = pca[: maps.rank].to(state)
        drawn = random_axes(maps.rank, self.lm.d_model, seed, "baseline", boundary).to(state)
        return TransplantCell(
            regime,
            boundary,
            maps.rank,
            pairs=len(state),
            codec=self.move(boundary, readable),
            noise=self.closure(as_long),
            unrelated=self.move(boundary, readable, back=1 + len(state) // 2),
            pca=self.move(boundary, state @ principal.T @ principal),
            random=self.move(boundary, state @ drawn.T @ drawn),
        )
