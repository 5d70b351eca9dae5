"""Run a model block by block, so that a clean pass can be resumed from any boundary."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from babel_lens._maths.kernels import full_precision, rough_dtype
from babel_lens._model.blocks import (
    Arguments,
    ReferencePass,
    Snapshot,
    agrees,
    record_arguments,
    run_block,
)
from babel_lens._model.call import announce
from babel_lens._model.fused import Block, WriteEdit, replicate
from babel_lens._model.head import Head, head_of
from babel_lens._model.model import (
    EMBED_SITE,
    Hooks,
    LanguageModel,
    Model,
    device_of,
    is_hooked,
    require_finite,
    write_sites,
)
from babel_lens._model.watching import Tap
from babel_lens.errors import BabelError

T = TypeVar("T")

CHUNK_TOKENS = 1024  # small enough that the allocator reuses a block's temporaries

_KNOWN: WeakKeyDictionary[Model, tuple[Snapshot, dict[str, Any]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Recording:
    """A clean pass in the model's own coordinates, on its first device and in float32."""

    tokens: Int[Tensor, "batch pos"]
    mask: Bool[Tensor, "batch pos"]
    embedding: Float[Tensor, "batch pos d_model"]
    arguments: list[Arguments]  # one per block
    states: list[Float[Tensor, "batch pos d_model"]]  # one per boundary; empty if not kept


class Runner:
    """The fast paths of a model as it is now. Each is checked against it first.

    Runners share them until the model's outputs change. That is checked when a runner is made, so
    make one for each call of the user's, and keep none between calls.
    """

    def __init__(self, model: Model) -> None:
        self.lm = LanguageModel(model)
        self.lm.require_plain_stream()
        self.lm.require_no_dropout()
        self.points: dict[str, Any] = model.hook_dict
        now, model = Snapshot.of(self.lm), self.lm.model
        if model not in _KNOWN or not _KNOWN[model][0].matches(now):
            _KNOWN[model] = now, {}
        self._known = _KNOWN[model][1]

    def renewed(self) -> "Runner":
        """Itself if the model is as it was, and otherwise a new one."""
        new = Runner(self.lm.model)
        return self if new._known is self._known else new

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
            raise BabelError(f"The blocks of {self.lm.name} cannot be run one at a time.")

    def start(self, tokens: Tensor, mask: Tensor | None = None) -> Recording:
        """A recording that has got as far as boundary 0."""
        tokens, mask = self.lm.batch(tokens, mask)
        if not self.can_step(tokens.shape[1]):
            raise BabelError(f"The blocks of {self.lm.name} cannot be run one at a time.")
        return self._start(tokens, mask)

    @torch.no_grad()
    def _start(self, tokens: Tensor, mask: Tensor) -> Recording:
        outputs, tap = self.reference_pass.outputs, Tap()
        with self.lm.model.hooks(fwd_hooks=[(EMBED_SITE, tap)]):
            state, arguments = record_arguments(self.lm, tokens, mask, outputs)
        assert tap.value is not None
        return Recording(tokens, mask, tap.value.float(), arguments, [state])

    def record(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        stop: int | None = None,
        keep: Collection[int] | None = None,
    ) -> Recording:
        """A pass as far as `stop`. Between its two ends, it holds only the states to `keep`."""
        recording, stop = self.start(tokens, mask), self.lm.n_layers if stop is None else stop
        state = recording.states[0]
        for b in range(stop + 1):
            if b:
                with torch.no_grad():
                    state = self.block(b - 1, state, recording)
                is_kept = keep is None or b in keep or b == stop
                recording.states.append(state if is_kept else state.new_empty(0))
            require_finite(state[recording.mask], f"at {self.lm.site(b)}")
        return recording

    @torch.enable_grad()
    def differentiable(self, recording: Recording, stop: int | None = None) -> dict[int, Tensor]:
        """By boundary, the states from the recording's last one up to `stop`, as one graph."""
        first = len(recording.states) - 1
        states = {first: recording.states[first].clone().requires_grad_()}
        for index in range(first, self.lm.n_layers if stop is None else stop):
            states[index + 1] = self.block(index, states[index], recording)
        return states

    def block(self, index: int, state: Tensor, recording: Recording) -> Tensor:
        if self.replica is None:
            return self._own_block(index, state, recording)
        rows = max(1, CHUNK_TOKENS // state.shape[1])
        chunks = zip(state.split(rows), recording.mask.split(rows), strict=True)
        return torch.cat([self.replica[index](*chunk) for chunk in chunks])

    def _own_block(self, index: int, state: Tensor, recording: Recording) -> Tensor:
        return run_block(self.lm, index, state, recording.arguments[index])

    def edited_block(
        self, index: int, state: Tensor, recording: Recording, edit: WriteEdit
    ) -> Tensor:
        """A block whose attention and MLP writes pass through `edit`, the whole batch at once."""
        if self.replica is not None:
            return self.replica[index](state, recording.mask, edit)

        def apply(site: str, write: Tensor, hook: Any) -> Tensor:
            return edit(site, write.float().to(self.lm.device)).to(write)

        with self.lm.model.hooks(fwd_hooks=[(s, partial(apply, s)) for s in write_sites(index)]):
            return self._own_block(index, state, recording)

    def record_writes(
        self, tokens: Tensor, stop: int | None = None
    ) -> tuple[Recording, dict[str, Float[Tensor, "batch pos d_model"]]]:
        """A clean pass, and what each attention and MLP wrote in it."""
        recording, writes = self.start(tokens), dict[str, Tensor]()
        with torch.no_grad():
            for index in range(self.lm.n_layers if stop is None else stop):
                state = self.edited_block(index, recording.states[-1], recording, writes.setdefault)
                require_finite(state, f"at {self.lm.site(index + 1)}")
                recording.states.append(state)
        return recording, writes

    def can_resume(self, hooks: Hooks) -> bool:
        return all(
            name.startswith("blocks.") or (name == EMBED_SITE and isinstance(function, Tap))
            for name, function in hooks
        )

    def resume(self, recording: Recording, hooks: Hooks) -> Float[Tensor, "batch pos d_model"]:
        """The last state under `hooks`. Each sees the whole batch once, as in the model's pass."""
        hooked = [int(name.split(".")[1]) for name, _ in hooks if name != EMBED_SITE]
        kept = [b for b, state in enumerate(recording.states) if len(state)]
        first = max(b for b in kept if b <= min(hooked, default=self.lm.n_layers))
        with announce(recording.mask):
            self.fire(hooks, EMBED_SITE, recording.embedding, self.lm.model.embed)
            state = recording.states[first]
            for index, block in list(enumerate(self.lm.model.blocks))[first:]:
                before, after = (f"blocks.{index}.hook_resid_{end}" for end in ("pre", "post"))
                edges = self.points[before], self.points[after]
                inner = [
                    (name, function)
                    for name, function in hooks
                    if name.startswith(f"blocks.{index}.") and self.points[name] not in edges
                ]
                state = self.fire(hooks, before, state, block)
                if inner:
                    with self.lm.model.hooks(fwd_hooks=inner):
                        state = self._own_block(index, state.clone(), recording)
                elif state is recording.states[index] and index + 1 in kept:
                    state = recording.states[index + 1]
                else:
                    state = self.block(index, state, recording)
                state = self.fire(hooks, after, state, block)
        return state

    def fire(self, hooks: Hooks, site: str, state: Tensor, module: Any) -> Tensor:
        lm, point = self.lm, self.points[site]
        for function in (function for name, function in hooks if self.points[name] is point):
            if isinstance(function, Tap):
                function(state, hook=point)
                continue
            # A copy, since a user's hook may write in place.
            shown = state.to(device_of(module, lm), lm.dtype, copy=True)
            result = function(shown, hook=point)
            state = (shown if result is None else result).float().to(lm.device)
        return state

    def once(self, name: str, find: Callable[[], T]) -> T:
        """What `find` learns of the bare model, which is kept until the model changes."""
        if name not in self._known:
            with self.lm.bare(), full_precision(), torch.no_grad():
                self._known[name] = find()
        return self._known[name]

    @property
    def reference_pass(self) -> ReferencePass:
        return self.once("reference pass", lambda: ReferencePass.of(self.lm))

    def can_step(self, width: int) -> bool:
        """Rows longer than a window get a reference pass that is longer too."""
        what, window = "Running one block at a time", self.lm.window or width
        if not self.once(
            "steps", lambda: self._blocks_agree(what, self._own_block, self.reference_pass)
        ):
            return False
        return width <= window or self.once(
            "long steps",
            lambda: self._blocks_agree(
                what, self._own_block, ReferencePass.of(self.lm, window + 8)
            ),
        )

    def _blocks_agree(
        self,
        what: str,
        step: Callable[[int, Tensor, Recording], Tensor],
        reference_pass: ReferencePass,
    ) -> bool:
        def run() -> Tensor:
            start = partial(self._start, reference_pass.tokens, reference_pass.mask)
            recording, last = start(), self.lm.n_layers - 1
            state = recording.states[0]
            for index in range(last):
                state = step(index, state, recording)
            # New arguments, in case blocks hand on more than the stream, such as shared keys.
            state = step(last, state, start())
            return state[reference_pass.mask]

        return agrees(self.lm, what, run, reference_pass.last[reference_pass.mask])

    @cached_property
    def replica(self) -> list[Block] | None:
        def find() -> list[Block] | None:
            blocks = replicate(self.lm, torch.float32)
            is_right = blocks and self._blocks_agree(
                "The fused copy",
                lambda i, x, recording: blocks[i](x, recording.mask),
                self.reference_pass,
            )
            return blocks if is_right else None

        return self.once("replica", find)

    @property
    def rough_replica(self) -> list[Block] | None:
        """For passes that only yield gradients: in a shorter type, where that is fast and near."""
        lm, dtype = self.lm, rough_dtype(self.lm.device)

        def find() -> list[Block] | None:
            recording, blocks = self.record(self.reference_pass.tokens), replicate(lm, dtype) or []
            run = partial(reduce, lambda state, block: block(state), blocks, recording.states[0])
            is_near = agrees(lm, f"The copy in {dtype}", run, recording.states[-1], rough=True)
            return blocks if is_near else self.replica

        is_shorter = self.replica and dtype != torch.float32
        return self.once("rough replica", find) if is_shorter else self.replica

    @property
    def known_head(self) -> Head | None:
        """None if the model makes its logits in some way that `Head` does not."""

        def find() -> Head | None:
            lm, own = self.lm, self.reference_pass
            logits = lm.model(own.tokens, attention_mask=own.mask.long()).float().to(lm.device)
            head, logits = head_of(lm, own.last, logits), logits[own.mask]

            def centred(logits: Tensor) -> Tensor:
                return logits - logits.mean(-1, keepdim=True)

            ours, size = centred(head.logits(head.norm(own.last[own.mask]))), logits.norm(dim=-1)
            return (
                head if agrees(lm, "The head", lambda: ours, centred(logits), size=size) else None
            )

        return self.once("head", find)

    @property
    def head(self) -> Head:
        if self.known_head is None:
            raise BabelError(
                f"{self.lm.name} does more to its last state than a norm, an unembedding, "
                "a scale and a soft cap. Only the meter and the hooks work on it."
            )
        return self.known_head
