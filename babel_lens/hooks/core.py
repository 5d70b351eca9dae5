"""What every intervention is made of."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from babel_lens._maths.kernels import no_autocast
from babel_lens._model import EMBED_SITE, Hooks, LanguageModel, Tap
from babel_lens._model.call import current_call
from babel_lens.errors import BabelError
from babel_lens.hooks.positions import Place, Positions, Selection

Change = Callable[[Tensor, Place], Tensor]  # state -> what to add to it

MARKS = 4  # numbers of its embedding, by which a hook knows a token


def edit(
    lm: LanguageModel, boundary: int, change: Change, positions: Positions, mask: Tensor | None
) -> Hooks:
    """Add a change to the state at a boundary. On a LayerNorm model, it sees the state centred."""
    site = lm.site(boundary)
    return edit_at(site, lambda state, place: change(lm.centre(state), place), positions, mask)


def with_batch(activation: Tensor) -> Float[Tensor, "batch pos d_model"]:
    """Under `remove_batch_dim=True` a hook is given one row."""
    return activation[None] if activation.ndim == 2 else activation


def edit_at(site: str, change: Change, positions: Positions, mask: Tensor | None) -> Hooks:
    """The one hook that all the others are made of."""
    selection = Selection(positions, mask)

    def apply(activation: Tensor, hook: Any) -> Tensor:
        state = with_batch(activation)
        place = selection.locate(site, len(state), state.shape[1])
        with no_autocast():  # a codec's products cancel large terms
            edited = state + change(state, place).to(state)
        is_selected = place.selected.to(state.device)[..., None]
        return torch.where(is_selected, edited, state).view_as(activation)

    return [(site, apply)]


def at_positions(
    values: Float[Tensor, "#batch pos width"], index: Int[Tensor, "batch seen"]
) -> Tensor:
    """Per-position values for one pass. They are zero past their end."""
    if len(values) not in (1, len(index)):
        raise BabelError(
            f"The edit was made for {len(values)} rows but the batch has {len(index)}."
        )
    index = index.to(values.device)
    rows = torch.arange(len(values), device=values.device)[:, None]
    return values[rows, index.clamp(max=values.shape[1] - 1)] * (index < values.shape[1])[..., None]


def at_columns(values: Float[Tensor, "#batch #pos width"], place: Place) -> Tensor:
    """For values that are laid out like the batch, padding included."""
    return at_positions(place.per_row(values), place.column * (values.shape[1] > 1))


def require_width(lm: LanguageModel, tensor: Tensor, name: str, ranks: tuple[int, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise BabelError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}.")
    if tensor.ndim not in ranks or tensor.shape[-1] != lm.d_model or not tensor.numel():
        raise BabelError(
            f"{name} has shape {list(tensor.shape)}. It needs {' or '.join(map(str, ranks))} "
            f"dimensions, the last of them the model's width, {lm.d_model}."
        )
    if not tensor.isfinite().all():
        raise BabelError(f"{name} holds NaN or infinity.")


def tapped(sites: list[str]) -> tuple[Hooks, Callable[[Tensor], list[Tensor]]]:
    """Hooks that look at `sites`, and a way for a later hook to get what they saw."""
    taps = [Tap() for _ in sites]

    def take(activation: Tensor) -> list[Tensor]:
        seen = [with_batch(x) for tap in taps if (x := tap.take()) is not None]
        seen = [x for x in seen if x.shape == activation.shape]
        if len(seen) < len(taps):
            raise BabelError(
                "This edit needs the tokens, but hook_embed did not fire in this pass. It does not "
                "under start_at_layer, or in HookedTransformer.generate: use babel_lens.generate."
            )
        return seen

    return list(zip(sites, taps, strict=True)), take


def edit_with_tokens(
    lm: LanguageModel,
    boundary: int,
    change: Callable[[Tensor, Tensor, Place], Tensor],
    positions: Positions,
    mask: Tensor | None,
    earlier: int | None = None,
) -> Hooks:
    """An edit that also needs each token's embedding, which a first hook picks up on the way.

    With `earlier`, that boundary's state in the same pass is put beside the embedding.
    """
    taps, take = tapped([EMBED_SITE] if earlier is None else [EMBED_SITE, lm.site(earlier)])

    def with_embedding(state: Tensor, place: Place) -> Tensor:
        return change(state, torch.cat([lm.centre(x).to(state) for x in take(state)], -1), place)

    return taps + edit(lm, boundary, with_embedding, positions, mask)


def without_padding(values: Tensor, mask: Tensor) -> Tensor:
    """Each row's real positions, moved to its start."""
    rows = [row[real] for row, real in zip(values, mask.to(values.device), strict=True)]
    return pad_sequence(rows, batch_first=True)


class _Expectation(Tap):
    """Refuses a run in which some rows of tokens are cut short, or stand later than they should.

    Other text altogether is the user's own choice.
    """

    def __init__(self, lm: LanguageModel, rows: list[list[int]], mask: Tensor | None) -> None:
        tokens = pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
        self.lm, self.selection = lm, Selection(None, mask)
        self.marks = lm.embed(tokens.to(lm.device))[..., :MARKS].cpu()
        self.lengths = torch.tensor(list(map(len, rows)))

    def __call__(self, activation: Tensor, hook: Any) -> None:
        state, site = with_batch(activation), self.lm.site(0)
        if (call := current_call(site, state.shape[1])).past:  # the prompt has been checked
            return
        marks = self.lm.centre(state)[..., :MARKS].detach().cpu()
        place = self.selection.locate(site, *marks.shape[:2])
        expected = zip(place.per_row(self.marks), place.per_row(self.lengths).tolist(), strict=True)
        for row, real, (own, length) in zip(marks, place.selected, cycle(expected)):
            seen, wanted = row[real], own[:length]
            is_short = len(seen) < length
            starts = _starts(seen, wanted) if is_short else _starts(wanted, seen)
            # With a cache, the rest of a short row may yet follow.
            if starts and (starts[0] or (is_short and not call.keeps_cache)):
                raise misplaced(self.lengths)


def _starts(part: Float[Tensor, "part mark"], whole: Float[Tensor, "pos mark"]) -> list[int]:
    """The positions of `whole` at which `part` begins."""
    windows = whole.unfold(0, len(part), 1).isclose(part.T, rtol=1e-2, atol=1e-6)
    return windows.flatten(1).all(1).nonzero()[:, 0].tolist()


def misplaced(lengths: Int[Tensor, "batch"]) -> BabelError:
    return BabelError(
        f"These hooks are for prompts of {lengths.tolist()!s:.80} tokens, with any BOS and any "
        "that both answers start with. Here they are cut short, or come later. Check prepend_bos=, "
        "give padded ids their attention_mask=, or make the hooks with pairs=."
    )


def expecting(lm: LanguageModel, rows: list[list[int]], mask: Tensor | None = None) -> Hooks:
    """A hook that guards edits which were laid out for these `rows` of token ids."""
    return [(EMBED_SITE, _Expectation(lm, rows, mask))]
