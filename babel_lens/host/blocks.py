"""The model's own blocks, each called with the arguments that the model gives it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens.host.model import Host
from babel_lens.host.norm import device_of
from babel_lens.maths.kernels import widened


@dataclass(frozen=True)
class Arguments:
    """What a block takes beside the stream: its own mask, rotary table and so on."""

    listed: tuple[Any, ...]
    named: dict[str, Any]


@contextmanager
def standing_in(module: Any, method: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).pop(method, None)  # accelerate puts one there on a split model
    vars(module)[method] = stand_in
    try:
        yield
    finally:
        del vars(module)[method]
        vars(module).update({method: own} if own else {})


def record_arguments(
    host: Host, tokens: Tensor, mask: Tensor, outputs: int
) -> tuple[Float[Tensor, "batch pos d_model"], list[Arguments]]:
    """Boundary 0 and every block's arguments, from a pass in which no block computes.

    `outputs` is the length of the tuple that a block returns, or 0 if it returns the stream alone.
    """
    found = []

    def note(hidden_states: Tensor, *listed: Any, **named: Any) -> Any:
        found.append(Arguments(listed, named))
        return (hidden_states, *[None] * (outputs - 1)) if outputs else hidden_states

    with ExitStack() as stand_ins:
        for block in host.model.blocks:
            stand_ins.enter_context(standing_in(block, "forward", note))
        return host.trunk(tokens, mask, host.n_layers), found


def run_block(host: Host, index: int, state: Tensor, given: Arguments) -> Tensor:
    """The block may be in half precision, or on another device. Its result is in neither."""
    block = host.model.blocks[index]
    output = block(state.to(device_of(block, host), host.dtype), *given.listed, **given.named)
    return widened(output[0] if isinstance(output, tuple) else output).to(host.device)


def branch_block(
    host: Host,
    index: int,
    clean: Float[Tensor, "pos d_model"],
    pushed: Float[Tensor, "push d_model"],
    position: Int[Tensor, "push"],
    given: Arguments,
) -> Float[Tensor, "push d_model"]:
    """Many alternative states of one row at once. Each sees the clean tokens before it, and itself.

    They follow the clean tokens in one long row. Each takes the mask and the position encoding of
    the token that it stands in for.
    """
    width, block = len(clean), host.model.blocks[index]
    source = torch.cat([torch.arange(width).to(position), position])
    column = torch.arange(len(source)).to(source)
    visible = (column < width) & (source < source[:, None]) | (column == column[:, None])

    def picked(values: Tensor, *dims: int) -> Tensor:
        for dim in dims:
            values = values.index_select(dim, source.to(values.device))
        return values

    def masked(scores: Tensor) -> Tensor:
        hidden = False if scores.dtype == torch.bool else torch.finfo(scores.dtype).min
        return picked(scores, -2, -1).where(visible.to(scores.device), hidden)

    def repack(name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(repack(name, part) for part in value)
        if name == "attention_mask" and not host.is_bridge:  # it counts positions by summing this
            return source.diff(prepend=source.new_full([1], -1))[None]
        if name == "attention_mask" and value is None:
            return masked(clean.new_zeros(1, 1, width, width).to(host.dtype))
        if not isinstance(value, Tensor):
            return value
        return (
            masked(value)
            if value.ndim == 4
            else picked(value, -1 if name == "alibi" else min(1, value.ndim - 1))
        )

    arguments = Arguments(
        repack("", given.listed), {k: repack(k, v) for k, v in given.named.items()}
    )
    with ExitStack() as patched:
        for module in block.modules():  # GPT-Neo's attention holds a mask of its own, by column
            for name, window in list(module.named_buffers(recurse=False)):
                if name == "bias" and window.ndim == 4:
                    patched.callback(setattr, module, name, window)
                    setattr(module, name, picked(window, -2, -1))
        if not host.is_bridge:  # it takes no 4-D mask, and works its own out from the columns
            attention = block.attn
            own = masked(attention.apply_causal_mask(clean.new_zeros(1, 1, width, width), 0, None))

            def apply_mask(scores: Tensor, *_: Any) -> Tensor:
                if (alibi := getattr(attention, "alibi", None)) is not None:
                    scores = (
                        scores + picked(alibi, -2, -1) - alibi[:, -len(source) :, : len(source)]
                    )
                return scores + own.to(scores)

            patched.enter_context(standing_in(attention, "apply_causal_mask", apply_mask))
        return run_block(host, index, torch.cat([clean, pushed])[None], arguments)[0, width:]
