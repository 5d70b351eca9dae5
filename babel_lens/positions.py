"""Which tokens an edit applies to, under padding and during generation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from babel_lens.errors import BabelError

Positions: TypeAlias = int | slice | Sequence[int] | Tensor | Literal["prompt", "generated"] | None


@dataclass(frozen=True)
class Place:
    """Where the tokens of one forward pass stand."""

    index: Int[Tensor, "batch pos"]  # counted over real tokens, from the start of the row
    selected: Bool[Tensor, "batch pos"]
    prompt_length: Int[Tensor, "batch 1"]


class Selection:
    """Follows a hook through the passes of one run, and says which of their tokens it edits.

    With a key-value cache a hook sees one token per pass and is not told which. So a one-token
    pass is taken to continue the last one, if the hook has stayed attached in between or the mask
    shows that the prompt was longer.
    """

    def __init__(self, positions: Positions, mask: Tensor | None) -> None:
        self.mask = None if mask is None else torch.atleast_2d(mask).bool().cpu()
        self.positions = _checked(positions, self.mask)
        self._seen = self._prompt_width = 0
        self._attachment: object = None

    def locate(self, batch: int, width: int, hook: Any) -> Place:
        attachment = [handle.hook.id for handle in getattr(hook, "fwd_hooks", ())]
        longer_prompt = self.mask is not None and self.mask.shape[1] > 1
        same_run = bool(attachment) and attachment == self._attachment
        start = self._seen if width == 1 and (same_run or longer_prompt) else 0
        if start == 0:
            self._prompt_width = width
        self._seen, self._attachment = start + width, attachment

        prompt = self.mask
        if prompt is None:
            prompt = torch.ones(batch, self._prompt_width, dtype=torch.bool)
        if len(prompt) != batch or prompt.shape[1] > self._seen:
            raise BabelError(
                f"The mask is {list(prompt.shape)} but the batch is {[batch, self._seen]}. "
                "Make the hooks with this batch's attention mask."
            )
        real = torch.cat([prompt, prompt.new_ones(batch, self._seen - prompt.shape[1])], 1)
        index = (real.cumsum(1) - 1).clamp(min=0)
        length = prompt.sum(1, keepdim=True)
        chosen = real & self._choose(index, length)
        return Place(index[:, start:], chosen[:, start:], length)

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


def _checked(positions: Positions, mask: Tensor | None) -> Tensor | slice | str | None:
    if isinstance(positions, str) and positions in ("prompt", "generated"):
        if mask is None:
            raise BabelError(
                f"positions={positions!r} needs to know where the prompt ends. "
                "Pass mask=, its attention mask: torch.ones_like(tokens) if it has no padding."
            )
        return positions
    if positions is None or (isinstance(positions, slice) and (positions.step or 1) > 0):
        return positions
    if not isinstance(positions, str | slice):
        chosen = torch.as_tensor(positions).cpu()
        if chosen.dtype == torch.bool and chosen.ndim in (1, 2):
            return torch.atleast_2d(chosen)
        if chosen.ndim <= 1 and not chosen.is_floating_point() and chosen.dtype != torch.bool:
            return chosen.flatten()
    raise BabelError(
        f"Cannot select positions with {positions!r}. Give an index, a list of them, a forward "
        "slice, a boolean [batch, pos] tensor, 'prompt' or 'generated'."
    )
