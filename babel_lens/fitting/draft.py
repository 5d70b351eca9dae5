"""Gradients through the model. They may be rough, so they use a short type where that is faster."""

from functools import partial, reduce

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens.host import Runner, Trace
from babel_lens.host.rehearsal import agrees
from babel_lens.host.replica import WriteEdit, replicate
from babel_lens.maths.kernels import draft_dtype


class Draft:
    def __init__(self, runner: Runner) -> None:
        runner.require_stepwise()
        self.runner, self._blocks, self._head = runner, runner.replica, runner.head
        if (dtype := draft_dtype(runner.host.device)) != torch.float32:
            self._shorten(dtype)

    def _shorten(self, dtype: torch.dtype) -> None:
        """Take each short-typed part whose results stay near the exact ones."""
        runner, host = self.runner, self.runner.host
        trace = runner.record(runner.rehearsal.tokens)
        last, name = trace.states[-1], str(dtype).removeprefix("torch.")
        if runner.replica and (blocks := replicate(host, dtype)):
            run = partial(reduce, lambda state, block: block(state), blocks, trace.states[0])
            if agrees(host, f"Running blocks in {name}", run, last, rough=True):
                self._blocks = blocks
        head, normed = runner.head.shortened(dtype, host.is_large), runner.head.norm(last)
        run = partial(head.target, normed)
        if agrees(host, f"Running the head in {name}", run, runner.head.target(normed), rough=True):
            self._head = head

    def tail(
        self, state: Tensor, boundary: int, trace: Trace, edit: WriteEdit | None = None
    ) -> Tensor:
        """The last state, from the one at a boundary."""
        for index in range(boundary, self.runner.host.n_layers):
            if self._blocks:
                state = self._blocks[index](state, None, edit)
            elif edit:
                state = self.runner.edited_block(index, state, trace, edit)
            else:
                state = self.runner.block(index, state, trace)
        return state

    def sampled_log_prob(
        self, last: Float[Tensor, "batch pos d_model"], rng: torch.Generator
    ) -> Tensor:
        """A scalar whose gradient varies as that of sampled next tokens' log-probability does."""
        normed = self._head.norm(last).flatten(0, 1)
        with torch.no_grad():
            slope = self._head.random_slope(normed, rng)
        return (normed * slope).sum()

    @torch.no_grad()
    def target(self, last: Float[Tensor, "batch pos d_model"]) -> Tensor:
        """What `kl` needs to know of a clean pass."""
        return self._head.target(self._head.norm(last))

    def kl(self, *, target: Tensor, edited: Float[Tensor, "batch pos d_model"]) -> Tensor:
        """A scalar with the gradient of the summed KL(clean || edited)."""
        normed = self._head.norm(edited)
        with torch.no_grad():
            slope = self._head.kl_slope(target, normed)
        return (normed * slope).sum()
