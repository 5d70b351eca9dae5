"""Replacing the state by a codec's reconstruction of it."""

from torch import Tensor

from babel_lens._model import Hooks, LanguageModel
from babel_lens.codec.boundary import BoundaryCodec, Reconstruction
from babel_lens.hooks.core import edit_with_tokens
from babel_lens.hooks.positions import Place, Positions


def reconstruct(
    lm: LanguageModel,
    boundary: int,
    how: Reconstruction,
    positions: Positions = None,
    mask: Tensor | None = None,
) -> Hooks:
    maps = how.maps.to(lm.device)

    def change(state: Tensor, known: Tensor, place: Place) -> Tensor:
        read, known = maps.encode(state.to(maps.mean)), known.to(maps.mean)
        new = maps.complete(read, how.guess(known)) if how.guess else maps.decode(read, known)
        return new.to(state) - state

    return edit_with_tokens(lm, boundary, change, positions, mask, how.source)


def substitute(lm: LanguageModel, boundary: int, maps: BoundaryCodec) -> Hooks:
    """The usual reconstruction, by the token term, at every position."""
    return reconstruct(lm, boundary, Reconstruction(maps))
