"""Run a model block by block, so that a clean pass can be resumed from any boundary."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from babel_lens.errors import BabelError
from babel_lens.host.blocks import Arguments, record_arguments, run_block
from babel_lens.host.call import announce
from babel_lens.host.head import Head, head_of
from babel_lens.host.model import (
    EMBED_SITE,
    Hooks,
    Host,
    Model,
    is_hooked,
    require_finite,
    write_sites,
)
from babel_lens.host.norm import device_of
from babel_lens.host.rehearsal import Rehearsal, agrees, known_about
from babel_lens.host.replica import Block, WriteEdit, replicate
from babel_lens.host.watching import Tap
from babel_lens.maths.kernels import full_precision, widened

T = TypeVar("T")

CHUNK_TOKENS = 1024  # small enough that the allocator reuses a block's temporaries


@dataclass(frozen=True)
class Trace:
    """A clean pass in the model's own coordinates, on its first device and in float32 at least."""

    tokens: Int[Tensor, "batch pos"]
    mask: Bool[Tensor, "batch pos"]
    embedding: Float[Tensor, "batch pos d_model"]
    arguments: list[Arguments]  # one per block
    states: list[Float[Tensor, "batch pos d_model"]]  # one per boundary; empty if not kept


class Runner:
    """The fast paths of one model. Each is checked against it first, and shared by its runners."""

    def __init__(self, model: Model) -> None:
        self.host = Host(model)
        self.host.require_plain_stream()
        self.host.require_no_dropout()
        self.points: dict[str, Any] = model.hook_dict
        self._known = known_about(self.host)

    @property
    def attached(self) -> list[str]:
        """The sites that have hooks on them."""
        return [name for name, point in self.points.items() if is_hooked(point)]

    def require_stepwise(self) -> None:
        if self.attached:
            raise BabelError(
                "Hooks are attached to the model. Call model.reset_hooks() first, with "
                "including_permanent=True if you added any permanent ones."
            )
        if not self.can_step(1):
            raise BabelError(f"The blocks of {self.host.name} cannot be run one at a time.")

    def start(self, tokens: Tensor, mask: Tensor | None = None) -> Trace:
        """A trace that has got as far as boundary 0."""
        tokens, mask = self.host.batch(tokens, mask)
        if not self.can_step(tokens.shape[1]):
            raise BabelError(f"The blocks of {self.host.name} cannot be run one at a time.")
        return self._start(tokens, mask)

    @torch.no_grad()
    def _start(self, tokens: Tensor, mask: Tensor) -> Trace:
        outputs, tap = self.rehearsal.outputs, Tap()
        with self.host.model.hooks(fwd_hooks=[(EMBED_SITE, tap)]):
            state, arguments = record_arguments(self.host, tokens, mask, outputs)
        assert tap.value is not None
        return Trace(tokens, mask, widened(tap.value), arguments, [state])

    def record(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        stop: int | None = None,
        keep: Collection[int] | None = None,
    ) -> Trace:
        """A pass as far as `stop`. Between its two ends, it holds only the states to `keep`."""
        trace, stop = self.start(tokens, mask), self.host.n_layers if stop is None else stop
        state = trace.states[0]
        for b in range(stop + 1):
            if b:
                with torch.no_grad():
                    state = self.block(b - 1, state, trace)
                is_kept = keep is None or b in keep or b == stop
                trace.states.append(state if is_kept else state.new_empty(0))
            require_finite(state[trace.mask], f"at {self.host.site(b)}")
        return trace

    @torch.enable_grad()
    def differentiable(self, trace: Trace, stop: int | None = None) -> dict[int, Tensor]:
        """By boundary, the states from the trace's last one up to `stop`, as one graph."""
        first = len(trace.states) - 1
        states = {first: trace.states[first].clone().requires_grad_()}
        for index in range(first, self.host.n_layers if stop is None else stop):
            states[index + 1] = self.block(index, states[index], trace)
        return states

    def block(self, index: int, state: Tensor, trace: Trace) -> Tensor:
        if self.replica is None:
            return self._own_block(index, state, trace)
        rows = max(1, CHUNK_TOKENS // state.shape[1])
        chunks = zip(state.split(rows), trace.mask.split(rows), strict=True)
        return torch.cat([self.replica[index](*chunk) for chunk in chunks])

    def _own_block(self, index: int, state: Tensor, trace: Trace) -> Tensor:
        return run_block(self.host, index, state, trace.arguments[index])

    def edited_block(self, index: int, state: Tensor, trace: Trace, edit: WriteEdit) -> Tensor:
        """A block whose attention and MLP writes pass through `edit`, the whole batch at once."""
        if self.replica is not None:
            return self.replica[index](state, trace.mask, edit)

        def apply(site: str, write: Tensor, hook: Any) -> Tensor:
            return edit(site, widened(write).to(self.host.device)).to(write)

        with self.host.model.hooks(fwd_hooks=[(s, partial(apply, s)) for s in write_sites(index)]):
            return self._own_block(index, state, trace)

    def record_writes(
        self, tokens: Tensor, stop: int | None = None
    ) -> tuple[Trace, dict[str, Float[Tensor, "batch pos d_model"]]]:
        """A clean pass, and what each attention and MLP wrote in it."""
        trace, writes = self.start(tokens), dict[str, Tensor]()
        with torch.no_grad():
            for index in range(self.host.n_layers if stop is None else stop):
                state = self.edited_block(index, trace.states[-1], trace, writes.setdefault)
                require_finite(state, f"at {self.host.site(index + 1)}")
                trace.states.append(state)
        return trace, writes

    def can_resume(self, hooks: Hooks) -> bool:
        return all(
            name.startswith("blocks.") or (name == EMBED_SITE and isinstance(function, Tap))
            for name, function in hooks
        )

    def resume(self, trace: Trace, hooks: Hooks) -> Float[Tensor, "batch pos d_model"]:
        """The last state under `hooks`. Each sees the whole batch once, as in the model's pass."""
        hooked = [int(name.split(".")[1]) for name, _ in hooks if name != EMBED_SITE]
        kept = [b for b, state in enumerate(trace.states) if len(state)]
        first = max(b for b in kept if b <= min(hooked, default=self.host.n_layers))
        with announce(trace.mask):
            self._fire(hooks, EMBED_SITE, trace.embedding, self.host.model.embed)
            state = trace.states[first]
            for index, block in list(enumerate(self.host.model.blocks))[first:]:
                before, after = (f"blocks.{index}.hook_resid_{end}" for end in ("pre", "post"))
                edges = self.points[before], self.points[after]
                inner = [
                    (name, function)
                    for name, function in hooks
                    if name.startswith(f"blocks.{index}.") and self.points[name] not in edges
                ]
                state = self._fire(hooks, before, state, block)
                if inner:
                    with self.host.model.hooks(fwd_hooks=inner):
                        state = self._own_block(index, state.clone(), trace)
                elif state is trace.states[index] and index + 1 in kept:
                    state = trace.states[index + 1]
                else:
                    state = self.block(index, state, trace)
                state = self._fire(hooks, after, state, block)
        return state

    def _fire(self, hooks: Hooks, site: str, state: Tensor, module: Any) -> Tensor:
        host, point = self.host, self.points[site]
        for function in (function for name, function in hooks if self.points[name] is point):
            if isinstance(function, Tap):
                function(state, hook=point)
                continue
            # A copy, since a user's hook may write in place.
            shown = state.to(device_of(module, host), host.dtype, copy=True)
            result = function(shown, hook=point)
            state = widened(shown if result is None else result).to(host.device)
        return state

    def once(self, name: str, find: Callable[[], T]) -> T:
        """What `find` learns of the bare model, which is kept until the model changes."""
        if name not in self._known:
            with self.host.bare(), full_precision(), torch.no_grad():
                self._known[name] = find()
        return self._known[name]

    @property
    def rehearsal(self) -> Rehearsal:
        return self.once("rehearsal", lambda: Rehearsal.of(self.host))

    def can_step(self, width: int) -> bool:
        """Rows longer than a window get a rehearsal that is longer too."""
        what, window = "Running one block at a time", self.host.window or width
        if not self.once(
            "steps", lambda: self._blocks_agree(what, self._own_block, self.rehearsal)
        ):
            return False
        return width <= window or self.once(
            "long steps",
            lambda: self._blocks_agree(what, self._own_block, Rehearsal.of(self.host, window + 8)),
        )

    def _blocks_agree(
        self, what: str, step: Callable[[int, Tensor, Trace], Tensor], rehearsal: Rehearsal
    ) -> bool:
        def run() -> Tensor:
            start = partial(self._start, rehearsal.tokens, rehearsal.mask)
            trace, last = start(), self.host.n_layers - 1
            state = trace.states[0]
            for index in range(last):
                state = step(index, state, trace)
            # New arguments, in case blocks hand on more than the stream, such as shared keys.
            state = step(last, state, start())
            return state[rehearsal.mask]

        return agrees(self.host, what, run, rehearsal.last[rehearsal.mask])

    @cached_property
    def replica(self) -> list[Block] | None:
        def find() -> list[Block] | None:
            blocks = replicate(self.host, self.host.dtype)
            is_right = blocks and self._blocks_agree(
                "The fused copy", lambda i, x, trace: blocks[i](x, trace.mask), self.rehearsal
            )
            return blocks if is_right else None

        return self.once("replica", find)

    @property
    def known_head(self) -> Head | None:
        """None if the model makes its logits in some way that `Head` does not."""

        def find() -> Head | None:
            host, own = self.host, self.rehearsal
            logits = widened(host.model(own.tokens, attention_mask=own.mask.long())).to(host.device)
            head, logits = head_of(host, own.last, logits), logits[own.mask]

            def centred(logits: Tensor) -> Tensor:
                return logits - logits.mean(-1, keepdim=True)

            ours, size = centred(head.logits(head.norm(own.last[own.mask]))), logits.norm(dim=-1)
            return (
                head if agrees(host, "The head", lambda: ours, centred(logits), size=size) else None
            )

        return self.once("head", find)

    @property
    def head(self) -> Head:
        if self.known_head is None:
            raise BabelError(
                f"{self.host.name} does more to its last state than a norm, an unembedding, "
                "a scale and a soft cap. Only the meter and the hooks work on it."
            )
        return self.known_head
