"""One-token pushes, read at their own position.

Such a push cannot change earlier positions, so hundreds of them share one clean pass and cost one
token each.
"""

from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens.host import CHUNK_TOKENS, Hooks, Runner, Tap

REHEARSAL_TOKENS = 12


@dataclass(frozen=True)
class Pushes:
    """Add `amount` x `direction` at a boundary or, for the paper's snap, scale the direction's
    share of every block's attention write by 1 + `amount`."""

    direction: Float[Tensor, "push d_model"]  # unit length
    position: Int[Tensor, "context push"]
    amount: Float[Tensor, "context push"]
    snap: bool = False

    def change(self, write: Tensor | None = None) -> Float[Tensor, "context push d_model"]:
        share = 1 if write is None else (write * self.direction).sum(-1)
        return (self.amount * share)[..., None] * self.direction

    def __getitem__(self, part: slice) -> "Pushes":
        return Pushes(self.direction[part], self.position[:, part], self.amount[:, part], self.snap)


class Bank:
    """Contexts to push in, with their clean pass."""

    def __init__(self, runner: Runner, contexts: Int[Tensor, "context pos"]) -> None:
        self.runner, self.host = runner, runner.host
        self.trace = runner.record(contexts)
        self._memory = cache(self._remember)

    def _remember(self, index: int) -> tuple[Tensor, Tensor]:
        assert self.runner.replica
        return self.runner.replica[index].memory(self.trace.states[index])

    def clean(self, boundary: int, position: Int[Tensor, "context push"]) -> Tensor:
        rows = torch.arange(len(position), device=position.device)[:, None]
        return self.trace.states[boundary][rows, position]

    def batches(self, count: int) -> list[slice]:
        size = max(1, CHUNK_TOKENS // len(self.trace.tokens))
        return [slice(start, start + size) for start in range(0, count, size)]

    def run(self, boundary: int, pushes: Pushes) -> list[Float[Tensor, "context push d_model"]]:
        """The pushed token's state at this boundary and at each later one."""
        return (self.run_packed if self.can_pack else self.run_plain)(boundary, pushes)

    @cached_property
    def can_pack(self) -> bool:
        """Whether a packed push ends where the model's own pass does."""
        if self.runner.replica is None:
            return False
        small = Bank(self.runner, self.trace.tokens[:1, :REHEARSAL_TOKENS])
        state = small.trace.states[0][0, -1:]
        position = torch.full((1, 1), small.trace.tokens.shape[1] - 1, device=state.device)
        push = Pushes(state.flip(1) / state.norm(), position, state.norm().view(1, 1))
        plain = small.run_plain(0, push)[-1]
        return self.runner.agrees("Packing pushes", lambda: small.run_packed(0, push)[-1], plain)

    @torch.no_grad()
    def run_packed(self, boundary: int, pushes: Pushes) -> list[Tensor]:
        blocks = self.runner.replica
        assert blocks
        first = 0 if pushes.snap else boundary
        states = [self.clean(first, pushes.position) + (0 if pushes.snap else pushes.change())]
        edit = (lambda write: write + pushes.change(write)) if pushes.snap else None
        for index in range(first, len(blocks)):
            states.append(
                blocks[index].branch(states[-1], pushes.position, self._memory(index), edit)
            )
        return states[boundary - first :]

    @torch.no_grad()
    def run_plain(self, boundary: int, pushes: Pushes) -> list[Tensor]:
        """The same, from a whole pass of the model itself for every push."""
        host, trace = self.host, self.trace
        rows = torch.arange(len(trace.tokens), device=host.device)

        def apply(push: Pushes, activation: Tensor, hook: Any) -> Tensor:
            at, activation = (rows, push.position[:, 0]), activation.clone()
            activation[at] += push.change(activation[at][:, None] if push.snap else None)[:, 0]
            return activation

        sites = [f"blocks.{index}.hook_attn_out" for index in range(host.n_layers)]
        results = []
        for number in range(len(pushes.direction)):
            push, taps = pushes[number : number + 1], {b: Tap() for b in host.boundaries[boundary:]}
            edited = sites if push.snap else [host.site(boundary)]
            hooks: Hooks = [(site, partial(apply, push)) for site in edited]
            with host.model.hooks(fwd_hooks=hooks + [(host.site(b), t) for b, t in taps.items()]):
                host.model(trace.tokens, return_type=None)
            seen = [tap.value for tap in taps.values() if tap.value is not None]
            results.append(torch.stack([state[rows, push.position[:, 0]] for state in seen]))
        return list(torch.stack(results, 2))
