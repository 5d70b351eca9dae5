"""Gradients through the model. They may be rough, so they use a short type where that is faster."""

from functools import partial, reduce

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens.host import Runner, Trace
from babel_lens.host.head import Head
from babel_lens.host.replica import WriteEdit, replicate
from babel_lens.maths.kernels import draft_dtype


class Draft:
    def __init__(self, runner: Runner) -> None:
        runner.require_stepwise()
        self.runner, host = runner, runner.host
        self._blocks, self._head = runner.replica, runner.head
        if (dtype := draft_dtype(host.device)) != torch.float32:
            self._shorten(dtype)

    def _shorten(self, dtype: torch.dtype) -> None:
        """Take each short-typed part whose results stay near the exact ones."""
        runner, host = self.runner, self.runner.host
        trace = runner.record(runner.rehearsal_tokens)
        last, name = trace.states[-1], str(dtype).removeprefix("torch.")
        if runner.replica and (blocks := replicate(host, dtype)):
            run = partial(reduce, lambda state, block: block(state), blocks, trace.states[0])
            if runner.agrees(f"Running blocks in {name}", run, last, rough=True):
                self._blocks = blocks
        if runner.head:
            head, normed = Head(host, dtype), runner.head.norm(last)
            exact = runner.head.forecast(normed).expected
            what = f"Running the head in {name}"
            if runner.agrees(what, lambda: head.forecast(normed).expected, exact, rough=True):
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
        """A scalar with the gradient of the summed log-probability of sampled next tokens."""
        if self._head is None:
            log_probs = self.runner.own_logits(last).flatten(0, 1).log_softmax(-1)
            drawn = torch.multinomial(log_probs.detach().exp().cpu(), 1, generator=rng)
            return log_probs.gather(1, drawn.to(last.device)).sum()
        normed = self._head.norm(last).flatten(0, 1)
        with torch.no_grad():
            drawn = self._head.rows[self._head.sample(normed, rng)]
            slope = drawn - self._head.forecast(normed).expected
        return (normed * slope).sum()

    @torch.no_grad()
    def target(self, last: Float[Tensor, "batch pos d_model"]) -> Tensor:
        """What `kl` needs to know of a clean pass."""
        return self._head.forecast(self._head.norm(last)).expected if self._head else last

    def kl(self, *, target: Tensor, edited: Float[Tensor, "batch pos d_model"]) -> Tensor:
        """A scalar with the gradient of the summed KL(clean || edited)."""
        if self._head is None:
            clean = self.runner.own_logits(target).detach().softmax(-1)
            return -(clean * self.runner.own_logits(edited).log_softmax(-1)).sum()
        return (self._head.norm(edited) * (self.target(edited) - target)).sum()
