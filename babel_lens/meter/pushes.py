"""What a push does: at one token, or at every position, and how that is scored on the vocabulary.

A one-token push cannot change earlier positions, so hundreds of them share one clean pass and cost
one token each.
"""

from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._maths.kernels import linear
from babel_lens._model import CHUNK_TOKENS, Hooks, Runner, Tap, write_sites
from babel_lens._model.blocks import Arguments, agrees, branch_block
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


class PushContexts:
    """Contexts to push in, with their clean pass."""

    def __init__(self, runner: Runner, contexts: Int[Tensor, "context pos"]) -> None:
        self.runner, self.lm = runner, runner.lm
        self.recording = runner.record(contexts)
        self._memory = cache(self._remember)

    def _remember(self, index: int) -> tuple[Tensor, Tensor]:
        assert self.runner.replica
        return self.runner.replica[index].memory(self.recording.states[index])

    def clean(self, boundary: int, position: Int[Tensor, "context push"]) -> Tensor:
        rows = torch.arange(len(position), device=position.device)[:, None]
        return self.recording.states[boundary][rows, position]

    def batches(self, count: int) -> list[slice]:
        """The model's own blocks run a context again with its pushes, so they take many at once."""
        contexts, width = self.recording.tokens.shape
        size = max(1, CHUNK_TOKENS // contexts) if self.runner.replica else max(256, 3 * width)
        return [slice(start, start + size) for start in range(0, count, size)]

    def run(self, boundary: int, pushes: Pushes) -> list[Float[Tensor, "context push d_model"]]:
        """The pushed token's state at this boundary and at each later one."""
        return (self.run_packed if self.can_pack else self.run_plain)(boundary, pushes)

    @cached_property
    def can_pack(self) -> bool:
        """Whether packed pushes end where the model's own pass does, early and late in a row."""
        width = self.recording.tokens.shape[1]

        def check() -> bool:
            one = PushContexts(self.runner, self.recording.tokens[:1])
            state = one.recording.states[0][0, -1].flip(0).expand(2, -1)
            position, length = (
                torch.tensor([[width - 1, width // 3]]).to(state.device),
                state.norm(dim=1),
            )
            pushes = Pushes(state / length[:, None], position, length[None])
            plain, packed = one.run_plain(0, pushes)[-1], lambda: one.run_packed(0, pushes)[-1]
            return agrees(self.lm, "Packing pushes", packed, plain, cost=f"naming {width} times")

        return self.runner.once(f"packing at {width}", check)

    @torch.no_grad()
    def run_packed(self, boundary: int, pushes: Pushes) -> list[Tensor]:
        first = 0 if pushes.snap else boundary
        states = [self.clean(first, pushes.position) + (0 if pushes.snap else pushes.change())]
        for index in range(first, self.lm.n_layers):
            branch = self._branch_copy if self.runner.replica else self._branch_own
            states.append(branch(index, states[-1], pushes))
        return states[boundary - first :]

    def _branch_copy(self, index: int, pushed: Tensor, pushes: Pushes) -> Tensor:
        assert self.runner.replica
        edit = (lambda write: write + pushes.change(write)) if pushes.snap else None
        return self.runner.replica[index].branch(pushed, pushes.position, self._memory(index), edit)

    def _branch_own(self, index: int, pushed: Tensor, pushes: Pushes) -> Tensor:
        width, rows = self.recording.tokens.shape[1], list[Tensor]()

        def snap(write: Tensor, hook: Any) -> Tensor:
            change = pushes.change(write[:, width:].to(pushed))[len(rows)]
            return write + F.pad(change, (0, 0, width, 0)).to(write)

        with self.lm.model.hooks(fwd_hooks=[(write_sites(index)[0], snap)] * pushes.snap):
            for row in zip(self.recording.states[index], pushed, pushes.position, strict=True):
                rows.append(branch_block(self.lm, index, *row, self._arguments[index]))
        return torch.stack(rows)

    @cached_property
    def _arguments(self) -> list[Arguments]:
        """Contexts have no padding, so one row's serve them all."""
        return self.runner.start(self.recording.tokens[:1]).arguments

    @torch.no_grad()
    def run_plain(self, boundary: int, pushes: Pushes) -> list[Tensor]:
        """The same, from a whole pass of the model itself for every push."""
        lm, recording = self.lm, self.recording
        rows = torch.arange(len(recording.tokens), device=lm.device)

        def apply(push: Pushes, activation: Tensor, hook: Any) -> Tensor:
            at, state = (rows, push.position[:, 0]), activation.float().to(lm.device, copy=True)
            state[at] += push.change(state[at][:, None] if push.snap else None)[:, 0]
            return state.to(activation)

        sites = [f"blocks.{index}.hook_attn_out" for index in range(lm.n_layers)]
        results = []
        for number in range(len(pushes.direction)):
            push, taps = pushes[number : number + 1], {b: Tap() for b in lm.boundaries[boundary:]}
            edited = sites if push.snap else [lm.site(boundary)]
            hooks: Hooks = [(site, partial(apply, push)) for site in edited]
            with lm.model.hooks(fwd_hooks=hooks + [(lm.site(b), t) for b, t in taps.items()]):
                lm.trunk(recording.tokens, recording.mask, lm.n_layers)
            seen = [
                tap.value.float().to(lm.device) for tap in taps.values() if tap.value is not None
            ]
            results.append(torch.stack([state[rows, push.position[:, 0]] for state in seen]))
        return list(torch.stack(results, 2))
