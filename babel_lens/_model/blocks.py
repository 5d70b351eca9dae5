"""The model's own blocks, one at a time, and checking a fast path against its own pass."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from babel_lens._maths.kernels import full_precision
from babel_lens._model.model import LanguageModel, device_of, require_finite
from babel_lens.errors import warn

WIDTH = 24
TOLERANCE = 1e-3
ROUGH_TOLERANCE = 0.15  # at the median token, for passes that only yield gradients


@dataclass(frozen=True)
class Arguments:
    """What a block takes beside the stream: its own mask, rotary table and so on."""

    listed: tuple[Any, ...]
    named: dict[str, Any]


@contextmanager
def standing_in(module: Any, **stand_ins: Any) -> Iterator[None]:
    own = {name: value for name, value in vars(module).items() if name in stand_ins}
    vars(module).update(stand_ins)
    try:
        yield
    finally:
        for name in stand_ins:
            del vars(module)[name]
        vars(module).update(own)


def record_arguments(
    lm: LanguageModel, tokens: Tensor, mask: Tensor, outputs: int
) -> tuple[Float[Tensor, "batch pos d_model"], list[Arguments]]:
    """Boundary 0 and every block's arguments, from a pass in which no block computes.

    `outputs` is the length of the tuple that a block returns, or 0 if it returns the stream alone.
    """
    found = []

    def note(hidden_states: Tensor, *listed: Any, **named: Any) -> Any:
        found.append(Arguments(listed, named))
        return (hidden_states, *[None] * (outputs - 1)) if outputs else hidden_states

    with ExitStack() as stand_ins:
        for block in lm.model.blocks:
            # PyTorch's own hooks on a block would edit what passes through it.
            unhooked: Any = {f"_forward_{kind}": OrderedDict() for kind in ("hooks", "pre_hooks")}
            stand_ins.enter_context(standing_in(block, forward=note, **unhooked))
        return lm.trunk(tokens, mask, lm.n_layers), found


def run_block(lm: LanguageModel, index: int, state: Tensor, given: Arguments) -> Tensor:
    """The block may be in any precision, on any device. Its result is in float32, on the first."""
    block = lm.model.blocks[index]
    output = block(state.to(device_of(block, lm), lm.dtype), *given.listed, **given.named)
    return (output[0] if isinstance(output, tuple) else output).float().to(lm.device)


def branch_block(
    lm: LanguageModel,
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
    width, block = len(clean), lm.model.blocks[index]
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
        if name == "attention_mask" and not lm.is_bridge:  # it counts positions by summing this
            return source.diff(prepend=source.new_full([1], -1))[None]
        if name == "attention_mask" and value is None:
            return masked(clean.new_zeros(1, 1, width, width).to(lm.dtype))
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
        if not lm.is_bridge:  # it takes no 4-D mask, and works its own out from the columns
            attention = block.attn
            own = masked(attention.apply_causal_mask(clean.new_zeros(1, 1, width, width), 0, None))

            def apply_mask(scores: Tensor, *_: Any) -> Tensor:
                if (alibi := getattr(attention, "alibi", None)) is not None:
                    scores = (
                        scores + picked(alibi, -2, -1) - alibi[:, -len(source) :, : len(source)]
                    )
                return scores + own.to(scores)

            patched.enter_context(standing_in(attention, apply_causal_mask=apply_mask))
        return run_block(lm, index, torch.cat([clean, pushed])[None], arguments)[0, width:]


@dataclass(frozen=True)
class Snapshot:
    """What a model computes just now. What was learnt of it holds while this stays the same.

    Its logits on a few tokens show any adapter, hook or setting that acts on all text. Those tokens
    miss a rare neuron, expert, token or position, so each matrix is given an input of its own too.
    """

    outputs: Tensor
    settings: str

    @classmethod
    @torch.no_grad()
    @full_precision()
    def of(cls, lm: LanguageModel) -> "Snapshot":
        foreign, rng = lm.foreign_code(), torch.Generator().manual_seed(0)
        width = min(lm.n_ctx, 2 * WIDTH if foreign else 2)
        with lm.bare():
            logits = lm.model(torch.randint(lm.n_vocab, (1, width), generator=rng).to(lm.device))
        outputs = [logits[0, -1], logits[0].amax(-1)]
        for weight in (*lm.model.parameters(), *lm.model.buffers()):
            if weight.is_floating_point() and not weight.is_meta:
                matrix = torch.atleast_2d(weight.detach()).flatten(0, -2)
                outputs.append((1 + torch.rand(len(matrix), generator=rng)).to(matrix) @ matrix)
        places = {f"{weight.dtype} on {weight.device}" for weight in lm.model.parameters()}
        found = torch.cat([output.float().to(lm.device) for output in outputs]).nan_to_num().cpu()
        return cls(found, repr([sorted(places), foreign, lm.config.to_dict()]))

    def matches(self, other: "Snapshot") -> bool:
        return self.settings == other.settings and torch.equal(self.outputs, other.outputs)


@dataclass(frozen=True)
class ReferencePass:
    """The model's own pass over random tokens, with padding before, among and after them."""

    tokens: Int[Tensor, "2 pos"]
    mask: Bool[Tensor, "2 pos"]
    last: Float[Tensor, "2 pos d_model"]
    outputs: int  # the length of the tuple that a block returns, or 0

    @classmethod
    def of(cls, lm: LanguageModel, width: int = WIDTH) -> "ReferencePass":
        shape, seen = (2, min(width, lm.n_ctx)), []
        tokens = torch.randint(lm.n_vocab, shape, generator=torch.Generator().manual_seed(0))
        mask, middle = torch.ones(shape, dtype=torch.bool), shape[1] // 2
        mask[1, middle : middle + 3] = mask[1, -1] = False
        mask[1, :2] = lm.dtype == torch.float64  # there, Llama's own pass overflows on a first pad
        tokens, mask = tokens.to(lm.device), mask.to(lm.device)
        with lm.model.blocks[0].register_forward_hook(lambda _, __, output: seen.append(output)):
            last = lm.trunk(tokens, mask, lm.n_layers)
        require_finite(last[mask], "in the clean model")
        return cls(tokens, mask, last, len(seen[0]) if isinstance(seen[0], tuple) else 0)


def agrees(
    lm: LanguageModel,
    what: str,
    compute: Callable[[], Tensor],
    expected: Tensor,
    *,
    rough: bool = False,
    cost: str = "up to twice",
    size: Tensor | None = None,
) -> bool:
    """Whether a fast path gives what the model did. If not, the user is told what that costs.

    In half precision, errors within the rounding of values of that `size` are allowed.
    """
    length = expected.norm(dim=-1)
    rounding = 8 * torch.finfo(lm.dtype).eps * (length if size is None else size)
    try:
        with torch.no_grad():
            error = (compute() - expected).norm(dim=-1)
        if (
            (error / length).median() <= ROUGH_TOLERANCE
            if rough
            else (error <= TOLERANCE * length + rounding).all()
        ):
            return True
    except (AttributeError, IndexError, KeyError, TypeError, RuntimeError, ValueError):
        pass  # an architecture that this path does not know
    message = f"{what} does not match {lm.name}, so it is not used. That takes {cost} as long."
    warn(message)
    return False
