"""Run a model block by block, so that a clean pass can be resumed from any boundary."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from babel_lens.errors import BabelError
from babel_lens.host.head import Head
from babel_lens.host.model import EMBED_SITE, Host, Model, require_finite, write_sites
from babel_lens.host.replica import Block, WriteEdit, replicate

Hooks: TypeAlias = list[tuple[str, Callable[..., Any]]]  # (hook name, function) pairs

CHUNK_TOKENS = 1024  # small enough that the allocator reuses a block's temporaries
REHEARSAL_TOLERANCE = 1e-3
ROUGH_TOLERANCE = 0.15  # at the median token, for passes that only yield gradients


class Tap:
    """A hook that only looks. Blocks before it need not be run again for its sake."""

    def __init__(self) -> None:
        self.value: Tensor | None = None

    def __call__(self, activation: Tensor, hook: Any) -> None:
        self.value = activation

    def take(self) -> Tensor | None:
        """What this pass left here. It is handed out once, so it cannot go stale."""
        value, self.value = self.value, None
        return value


@dataclass(frozen=True)
class Trace:
    """A clean pass, in the model's own coordinates."""

    tokens: Int[Tensor, "batch pos"]
    mask: Bool[Tensor, "batch pos"]
    embedding: Float[Tensor, "batch pos d_model"]
    block_arguments: tuple[tuple[Any, ...], dict[str, Any]]  # what a block takes beside the stream
    states: list[Float[Tensor, "batch pos d_model"]]  # one per boundary


class Runner:
    """The fast paths for one model. Each is checked against the model before it is used."""

    def __init__(self, model: Model) -> None:
        self.host = Host(model)
        self.host.require_exact()
        self.points: dict[str, Any] = model.hook_dict

    @property
    def has_attached_hooks(self) -> bool:
        return any(point.fwd_hooks for point in self.points.values())

    def require_stepwise(self) -> None:
        if self.has_attached_hooks:
            raise BabelError("Hooks are attached to the model. Call model.reset_hooks() first.")
        if not self.stepwise:
            raise BabelError(f"The blocks of {self.host.name} cannot be run one at a time.")

    def start(self, tokens: Tensor, mask: Tensor | None = None) -> Trace:
        """A trace that has got as far as boundary 0."""
        model, tap, calls = self.host.model, Tap(), []
        tokens = self.host.tokens(tokens)
        mask = self.host.mask(mask, tokens)
        handle = model.blocks[0].register_forward_pre_hook(
            lambda _, args, kwargs: calls.append((args[1:], kwargs)), with_kwargs=True
        )
        try:
            with torch.no_grad(), model.hooks(fwd_hooks=[(EMBED_SITE, tap)]):
                state = self.host.trunk(tokens, mask, stop=0)
        finally:
            handle.remove()
        arguments = calls[0] if calls else ((), {"attention_mask": mask.long()})
        assert tap.value is not None
        return Trace(tokens, mask, tap.value, arguments, [state])

    def record(self, tokens: Tensor, mask: Tensor | None = None, stop: int | None = None) -> Trace:
        trace = self.start(tokens, mask)
        with torch.no_grad():
            for index in range(self.host.n_layers if stop is None else stop):
                trace.states.append(self.block(index, trace.states[-1], trace))
        for boundary, state in enumerate(trace.states):
            require_finite(state[trace.mask], f"at {self.host.site(boundary)}")
        return trace

    def own_logits(self, state: Float[Tensor, "batch pos d_model"]) -> Tensor:
        """The model's own head, hook points included."""
        model = self.host.model
        logits = model.unembed(model.ln_final(state))
        cap = getattr(model.cfg, "output_logits_soft_cap", None)
        return cap * torch.tanh(logits / cap) if cap and cap > 0 else logits

    def block(self, index: int, state: Tensor, trace: Trace) -> Tensor:
        if self.replica is None:
            return self._own_block(index, state, trace)
        rows = max(1, CHUNK_TOKENS // state.shape[1])
        chunks = zip(state.split(rows), trace.mask.split(rows), strict=True)
        return torch.cat([self.replica[index](*chunk) for chunk in chunks])

    def edited_block(self, index: int, state: Tensor, trace: Trace, edit: WriteEdit) -> Tensor:
        """A block whose attention and MLP writes pass through `edit`, the whole batch at once."""
        if self.replica is not None:
            return self.replica[index](state, trace.mask, edit)
        hooks = [(s, lambda write, hook, s=s: edit(s, write)) for s in write_sites(index)]
        with self.host.model.hooks(fwd_hooks=hooks):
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

    def _own_block(self, index: int, state: Tensor, trace: Trace) -> Tensor:
        args, kwargs = trace.block_arguments
        output = self.host.model.blocks[index](state, *args, **kwargs)
        return output[0] if isinstance(output, tuple) else output

    def resolve(self, hooks: Iterable[tuple[Any, Callable[..., Any]]]) -> Hooks:
        """Check names, and spell out name filters."""
        resolved: Hooks = []
        for entry in hooks:
            if not (isinstance(entry, tuple | list) and len(entry) == 2 and callable(entry[1])):
                raise BabelError("Hooks must be a list of (hook name, function) pairs.")
            name, function = entry
            wanted = name if callable(name) else lambda other, name=name: other == name
            found = {point: key for key, point in self.points.items() if wanted(key)}
            if not found:
                raise BabelError(
                    f"The hook {name!r} can never fire: no hook point matches. See model.hook_dict."
                )
            resolved += [(key, function) for key in found.values()]
        return resolved

    def can_resume(self, hooks: Hooks) -> bool:
        return all(
            name.startswith("blocks.") or (name == EMBED_SITE and isinstance(function, Tap))
            for name, function in hooks
        )

    def resume(self, trace: Trace, hooks: Hooks) -> Float[Tensor, "batch pos d_model"]:
        """The last state under `hooks`. Each hook sees the whole batch, once."""

        def fire(site: str, state: Tensor) -> Tensor:
            point = self.points[site]
            for name, function in hooks:
                if self.points[name] is point:
                    if not isinstance(function, Tap):
                        state = state.clone()  # a user's hook may write in place
                    result = function(state, hook=point)
                    state = state if result is None else result
            return state

        fire(EMBED_SITE, trace.embedding)
        state = trace.states[0]
        for index in range(self.host.n_layers):
            before, after = (f"blocks.{index}.hook_resid_{end}" for end in ("pre", "post"))
            edges = self.points[before], self.points[after]
            inner = [
                (name, function)
                for name, function in hooks
                if name.startswith(f"blocks.{index}.") and self.points[name] not in edges
            ]
            state = fire(before, state)
            edited = state is not trace.states[index]
            if inner:
                with self.host.model.hooks(fwd_hooks=inner):
                    state = self._own_block(index, state.clone(), trace)
            else:
                state = self.block(index, state, trace) if edited else trace.states[index + 1]
            state = fire(after, state)
        return state

    @cached_property
    def _rehearsal(self) -> tuple[Trace, Tensor, Tensor]:
        """A short left-padded batch, with the model's own last state and log-probabilities."""
        host = self.host
        shape = (2, min(24, host.n_ctx))
        tokens = torch.randint(host.n_vocab, shape, generator=torch.Generator().manual_seed(0))
        mask = torch.ones(shape, dtype=torch.bool)
        mask[1, :2] = False
        trace, tap = self.start(tokens, mask), Tap()
        with torch.no_grad(), host.model.hooks(fwd_hooks=[(host.site(host.n_layers), tap)]):
            logits = host.model(trace.tokens, attention_mask=trace.mask.long())
        assert tap.value is not None
        require_finite(logits[trace.mask], "in the clean model")
        return trace, tap.value, logits.log_softmax(-1)

    @property
    def rehearsal_tokens(self) -> Tensor:
        return self._rehearsal[0].tokens

    def _agrees(self, what: str, compute: Callable[[], Tensor], expected: Tensor) -> bool:
        mask = self._rehearsal[0].mask
        return self.agrees(what, lambda: compute()[mask], expected[mask])

    def agrees(
        self, what: str, compute: Callable[[], Tensor], expected: Tensor, rough: bool = False
    ) -> bool:
        """Whether a fast path gives what the plain one did. If not, the user is told."""
        try:
            with torch.no_grad():
                error = (compute() - expected).norm(dim=-1) / expected.norm(dim=-1)
            if error.median() <= ROUGH_TOLERANCE if rough else error.max() <= REHEARSAL_TOLERANCE:
                return True
        except (AttributeError, KeyError, TypeError, RuntimeError):
            pass  # an architecture that this path does not know
        warnings.warn(f"{what} does not match {self.host.name}, so it is not used.", stacklevel=2)
        return False

    def _blocks_agree(self, what: str, step: Callable[[int, Tensor, Trace], Tensor]) -> bool:
        trace, last, _ = self._rehearsal

        def run() -> Tensor:
            state = trace.states[0]
            for index in range(self.host.n_layers):
                state = step(index, state, trace)
            return state

        return self._agrees(what, run, last)

    @cached_property
    def stepwise(self) -> bool:
        return self._blocks_agree("Running one block at a time", self._own_block)

    @cached_property
    def replica(self) -> list[Block] | None:
        blocks = replicate(self.host, self.host.dtype)
        if blocks and self._blocks_agree("The fused copy", lambda i, x, t: blocks[i](x, t.mask)):
            return blocks
        return None

    @cached_property
    def head(self) -> Head | None:
        """None where logits are not affine in the normed state, as under a soft cap."""
        _, last, log_probs = self._rehearsal
        if (getattr(self.host.model.cfg, "output_logits_soft_cap", None) or 0) > 0:
            return None
        head = Head(self.host, self.host.dtype)
        exact = self._agrees(
            "The tiled head", lambda: head.logits(head.norm(last)).log_softmax(-1), log_probs
        )
        return head if exact else None

    @cached_property
    def has_own_head(self) -> bool:
        _, last, log_probs = self._rehearsal
        return self._agrees("The head", lambda: self.own_logits(last).log_softmax(-1), log_probs)
