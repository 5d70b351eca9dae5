"""Which tokens an edit applies to, under padding and during generation."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from babel_lens._model.call import Call, current_call
from babel_lens._model.text import as_mask
from babel_lens.errors import BabelError

Positions: TypeAlias = int | slice | Sequence[int] | Tensor | Literal["prompt", "generated"] | None
AFTER_FIRST = slice(1, None)  # position 0 holds a state unlike any other


@dataclass(frozen=True)
class Place:
    """Where the tokens of one forward pass stand."""

    index: Int[Tensor, "batch pos"]  # counted over real tokens, from the start of the row
    column: Int[Tensor, "batch pos"]  # counted over padding too
    selected: Bool[Tensor, "batch pos"]
    prompt_length: Callable[[], Int[Tensor, "batch 1"]]  # it raises where that cannot be known
    per_row: Callable[[Tensor], Tensor]  # repeats a prompt's row for each of its beams or samples


class Selection:
    """Says which tokens of a pass a hook edits, from the model's own mask and cache."""

    def __init__(self, positions: Positions, mask: Tensor | None) -> None:
        self.mask = None if mask is None else as_mask(mask).cpu()
        self.positions = _checked(positions)
        self._prompt_width = self._end = 0  # of the last run; only a hand-written cache loop asks

    def locate(self, site: str, batch: int, width: int) -> Place:
        call = current_call(site, width)
        end = call.past + width

        def per_row(values: Tensor) -> Tensor:
            is_repeated = call.prompt_width and len(values) > 1 and batch % len(values) == 0
            return values.repeat_interleave(batch // len(values), 0) if is_repeated else values

        real = torch.ones(batch, end, dtype=torch.bool) if call.mask is None else call.mask
        prompt_width = call.prompt_width or self._follow(call, width)
        if self.mask is not None:
            is_shared = call.prompt_width and len(self.mask) == 1
            given = self.mask.expand(batch, -1) if is_shared else per_row(self.mask)
            real, prompt_width = _merged(given, real, call), self.mask.shape[1]
        elif call.is_opaque:
            raise _needs_mask("The model's mask is not [batch, pos], so the edit needs its own")
        elif isinstance(self.positions, str) and not call.prompt_width:
            raise _needs_mask(f"positions={self.positions!r} needs to know where the prompt ends")

        def prompt_length() -> Tensor:
            if prompt_width is None:
                raise _needs_mask("This pass continues a cache, and the prompt's end is unknown")
            return real[:, :prompt_width].sum(1, keepdim=True)

        index = (real.cumsum(1) - 1).clamp(min=0)
        if isinstance(self.positions, Tensor) and self.positions.dtype == torch.bool:
            chosen = real & _columns(per_row(self.positions), index, call)
        else:
            chosen = real & self._choose(index, prompt_length)
        if call.is_priced and not chosen.any():
            raise BabelError("An edit's positions select no token of this batch. Check them.")
        now = slice(call.past, end)
        column = torch.arange(call.past, end).expand(batch, -1)
        return Place(index[:, now], column, chosen[:, now], prompt_length, per_row)

    def _follow(self, call: Call, width: int) -> int | None:
        """A pass with no past is a prompt, and single tokens that follow it are its answer."""
        if call.past == 0:
            self._prompt_width = width
        elif width > 1 or not 0 < self._prompt_width <= call.past <= self._end:
            return None
        self._end = call.past + width
        return self._prompt_width

    def _choose(self, index: Tensor, length: Callable[[], Tensor]) -> Tensor | bool:
        def absolute(given: Any) -> Tensor:
            position = torch.as_tensor(given).view(1, -1)
            return position + length() * (position < 0) if (position < 0).any() else position

        positions = self.positions
        if positions is None:
            return True
        if isinstance(positions, str):
            return index < length() if positions == "prompt" else index >= length()
        if isinstance(positions, slice):
            first = absolute(positions.start or 0).clamp(min=0)
            chosen = (index >= first) & ((index - first) % (positions.step or 1) == 0)
            return chosen if positions.stop is None else chosen & (index < absolute(positions.stop))
        return (index[..., None] == absolute(positions)[:, None]).any(-1)


def _merged(given: Tensor, real: Tensor, call: Call) -> Tensor:
    """The hooks' own mask, which is the prompt's, and after it the model's."""
    (rows, width), shared = given.shape, min(given.shape[1], real.shape[1])
    if rows != len(real) or (width > shared and not call.keeps_cache):
        raise _wrong_mask(f"is {[rows, width]} but the batch is {list(real.shape)}")
    ours, theirs = given[:, :shared], real[:, :shared]
    if (ours != theirs if call.is_priced else ours > theirs).any():
        raise _wrong_mask("is not the one that the model is run with")
    return torch.cat([given, real[:, width:]], 1)


def _columns(chosen: Bool[Tensor, "#batch pos"], index: Tensor, call: Call) -> Tensor:
    is_too_wide = chosen.shape[1] > index.shape[1] and not (call.keeps_cache or call.prompt_width)
    if len(chosen) not in (1, len(index)) or is_too_wide:
        raise BabelError(f"positions is {list(chosen.shape)} but the batch is {list(index.shape)}.")
    return F.pad(chosen, (0, index.shape[1] - chosen.shape[1]))


def _needs_mask(reason: str) -> BabelError:
    return BabelError(
        f"{reason}. Pass mask=, the prompt's attention mask: torch.ones_like(tokens) if it has no "
        "padding."
    )


def _wrong_mask(fault: str) -> BabelError:
    return BabelError(f"The hooks' mask is wrong: it {fault}. Use this batch's attention mask.")


def _checked(positions: Positions) -> Tensor | slice | str | None:
    if positions is None or (isinstance(positions, str) and positions in ("prompt", "generated")):
        return positions
    if isinstance(positions, slice) and (positions.step or 1) > 0:
        return positions
    with suppress(TypeError, ValueError, RuntimeError):  # not numbers
        chosen = torch.as_tensor(positions).cpu()
        if chosen.dtype == torch.bool and chosen.ndim in (1, 2):
            return torch.atleast_2d(chosen)
        if chosen.ndim <= 1 and not chosen.is_floating_point() and chosen.dtype != torch.bool:
            return chosen.flatten()
    raise BabelError(
        f"Cannot select positions with {positions!r}. Give an index, a list of them, a forward "
        "slice, a boolean [batch, pos] tensor, 'prompt' or 'generated'."
    )
