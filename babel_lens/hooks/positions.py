"""Which tokens an edit applies to, under padding and during generation."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from babel_lens.errors import BabelError
from babel_lens.host.batch import CURRENT_BATCH, Batch, attachments
from babel_lens.host.model import as_mask

Positions: TypeAlias = int | slice | Sequence[int] | Tensor | Literal["prompt", "generated"] | None
AFTER_FIRST = slice(1, None)  # position 0 holds a state unlike any other


@dataclass(frozen=True)
class Place:
    """Where the tokens of one forward pass stand."""

    index: Int[Tensor, "batch pos"]  # counted over real tokens, from the start of the row
    column: Int[Tensor, "batch pos"]  # counted over padding too
    selected: Bool[Tensor, "batch pos"]
    prompt_length: Int[Tensor, "batch 1"]


class Selection:
    """Follows a hook through the passes of one run, and says which of their tokens it edits.

    With a key-value cache a hook sees one token per pass and is not told which. So a one-token
    pass is taken to continue the last one, if the hook has stayed attached in between or the mask
    shows that the prompt was longer.
    """

    def __init__(self, positions: Positions, mask: Tensor | None) -> None:
        self.mask = None if mask is None else as_mask(mask).cpu()
        self.positions = _checked(positions)
        self._start = self._end = self._prompt_width = self._repeats = 0
        self._attachment: list[int] = []

    def locate(self, batch: int, width: int, hook: Any, function: object) -> Place:
        """`function` is the one that `hook`, a hook point, is calling."""
        known = CURRENT_BATCH.get()
        prompt = self._prompt_mask(known)
        self._advance(width, hook, function, prompt is not None and prompt.shape[1] > 1)
        if prompt is None:
            prompt = torch.ones(batch, self._prompt_width, dtype=torch.bool)
        if len(prompt) != batch or prompt.shape[1] > self._end:
            raise _wrong_mask(f"is {list(prompt.shape)} but the batch is {[batch, self._end]}")
        real = torch.cat([prompt, prompt.new_ones(batch, self._end - prompt.shape[1])], 1)
        index, column = (real.cumsum(1) - 1).clamp(min=0), torch.arange(self._end).expand_as(real)
        length = prompt.sum(1, keepdim=True)
        chosen = real & self._choose(index, length)
        if known and not known.grows and not chosen.any():
            raise BabelError("An edit's positions select no token of this batch. Check them.")
        now = slice(self._start, None)
        return Place(index[:, now], column[:, now], chosen[:, now], length)

    def _prompt_mask(self, known: Batch | None) -> Tensor | None:
        if self.mask is not None:
            if known and not torch.equal(self.mask, known.mask[:, : self.mask.shape[1]]):
                raise _wrong_mask("is not the one that the model is run with")
            return self.mask
        if isinstance(self.positions, str) and not (known and known.grows):
            raise BabelError(
                f"positions={self.positions!r} needs to know where the prompt ends. "
                "Pass mask=, its attention mask: torch.ones_like(tokens) if it has no padding."
            )
        return known.mask if known else None

    def _advance(self, width: int, hook: Any, function: object, longer_prompt: bool) -> None:
        own = attachments(hook, function)
        # If the user has wrapped it, all that can be known is whether anything here has changed.
        attachment = own or [handle.hook.id for handle in getattr(hook, "fwd_hooks", [])]
        same_run = bool(attachment) and attachment == self._attachment
        if same_run and self._repeats:  # attached several times, and so called again in one pass
            self._repeats -= 1
            return
        self._start = self._end if width == 1 and (same_run or longer_prompt) else 0
        if self._start == 0:
            self._prompt_width = width
        self._end, self._attachment = self._start + width, attachment
        self._repeats = max(0, len(own) - 1)

    def _choose(self, index: Tensor, length: Tensor) -> Tensor | bool:
        def absolute(position: Any) -> Tensor:
            return position + length * (position < 0)

        positions = self.positions
        if positions is None:
            return True
        if isinstance(positions, str):
            return index < length if positions == "prompt" else index >= length
        if isinstance(positions, slice):
            first = absolute(positions.start or 0).clamp(min=0)
            chosen = (index >= first) & ((index - first) % (positions.step or 1) == 0)
            return chosen if positions.stop is None else chosen & (index < absolute(positions.stop))
        if positions.dtype == torch.bool:
            if len(positions) not in (1, len(index)) or positions.shape[1] > index.shape[1]:
                raise BabelError(
                    f"positions is {list(positions.shape)} but the batch is {list(index.shape)}."
                )
            return torch.nn.functional.pad(positions, (0, index.shape[1] - positions.shape[1]))
        return (index[..., None] == absolute(positions[None])[:, None]).any(-1)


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
