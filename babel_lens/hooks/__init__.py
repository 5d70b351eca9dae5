"""Interventions, as plain hook lists for `run_with_hooks` and `model.hooks`.

Every one takes `positions` and `mask`. Positions count real tokens from the start of each row, and
negative ones count back from the end of its prompt. Padding is never edited: it is read from the
model's own call, so `mask`, the prompt's attention mask, is needed only where that cannot tell.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from babel_lens._maths.algebra import small
from babel_lens._maths.kernels import affine
from babel_lens._maths.stats import whole_number
from babel_lens._model import Hooks, LanguageModel, Model
from babel_lens.errors import BabelError
from babel_lens.hooks.core import Change, at_columns, at_positions, edit, edit_at, require_width
from babel_lens.hooks.positions import Place, Positions

__all__ = ["ablate", "add", "door", "keep", "noise", "replace"]


def add(
    model: Model,
    boundary: int,
    vector: Float[Tensor, "d_model"] | Float[Tensor, "#batch #pos d_model"],
    *,
    positions: Positions = None,
    mask: Tensor | None = None,
) -> Hooks:
    """Add `vector`: [d_model] everywhere, [batch, 1, d_model] per row, or one for each column.

    The edit is at `boundary` of `model`. `positions` selects tokens, by default all, and `mask` is
    the batch's attention mask.
    """
    lm = LanguageModel(model)
    require_width(lm, vector, "vector", (1, 3))

    def change(state: Tensor, place: Place) -> Tensor:
        return vector if vector.ndim == 1 else at_columns(vector, place)

    return edit(lm, boundary, change, positions, mask)


def replace(
    model: Model,
    boundary: int,
    function: Callable[[Float[Tensor, "batch pos d_model"]], Float[Tensor, "batch pos d_model"]],
    *,
    positions: Positions = None,
    mask: Tensor | None = None,
) -> Hooks:
    """Put what `function` makes of the state in its place, both in codec coordinates.

    The edit is at `boundary` of `model`. `positions` selects tokens, by default all, and `mask` is
    the batch's attention mask.
    """
    lm = LanguageModel(model)

    def change(state: Tensor, place: Place) -> Tensor:
        new = function(state.to(torch.promote_types(lm.dtype, state.dtype), copy=True))
        if not isinstance(new, Tensor) or new.shape != state.shape:
            raise BabelError(f"The function must return a tensor of shape {list(state.shape)}.")
        return new - state

    return edit(lm, boundary, change, positions, mask)


def keep(
    model: Model,
    boundary: int,
    directions: Float[Tensor, "k d_model"],
    *,
    mean: Float[Tensor, "d_model"] | None = None,
    positions: Positions = None,
    mask: Tensor | None = None,
) -> Hooks:
    """Keep what lies in the span of `directions`; set the rest to `mean`, or to zero.

    The edit is at `boundary` of `model`. `positions` selects tokens, by default all, and `mask` is
    the batch's attention mask.
    """
    lm = LanguageModel(model)
    split = _splitter(lm, directions, mean)
    return edit(lm, boundary, lambda x, _: -split(x)[1], positions, mask)


def ablate(
    model: Model,
    boundary: int,
    directions: Float[Tensor, "k d_model"],
    *,
    mean: Float[Tensor, "d_model"] | None = None,
    positions: Positions = None,
    mask: Tensor | None = None,
) -> Hooks:
    """Set what lies in the span of `directions` to `mean`, or to zero; keep the rest.

    The edit is at `boundary` of `model`. `positions` selects tokens, by default all, and `mask` is
    the batch's attention mask.
    """
    lm = LanguageModel(model)
    split = _splitter(lm, directions, mean)
    return edit(lm, boundary, lambda x, _: -split(x)[0], positions, mask)


def door(
    model: Model,
    group: str | Sequence[str],
    directions: Float[Tensor, "k d_model"],
    *,
    means: Mapping[str, Float[Tensor, "d_model"]] | None = None,
    positions: Positions = None,
    mask: Tensor | None = None,
) -> Hooks:
    """Confine a group's writes to the span of `directions`, around each one's mean, or zero.

    The group is "attention", "mlp" (all but the first and last), their "union", "front" (the first
    MLP), or a list of `hook_attn_out` and `hook_mlp_out` names. `means` is keyed by those names.

    `group` is of `model`. `positions` selects tokens, and `mask` is the batch's attention mask.
    """
    lm, hooks = LanguageModel(model), []
    split, sites = _splitter(lm, directions, None), lm.writers(group)

    def outside(mean: Tensor) -> Change:
        return lambda write, _: -split(lm.centre(write - mean.to(write)))[1]

    for site in sites:
        if means is not None and site not in means:
            raise BabelError(f"means has no entry for {site}. Give one for each write, or none.")
        mean = torch.zeros(lm.d_model) if means is None else means[site]
        require_width(lm, mean, "mean", (1,))
        hooks += edit_at(site, outside(mean), positions, mask)
    return hooks


def noise(
    model: Model,
    boundary: int,
    length: float | Float[Tensor, "#batch #pos"],
    *,
    seed: int = 0,
    positions: Positions = None,
    mask: Tensor | None = None,
) -> Hooks:
    """Push each token by `length` in a random direction of its own.

    Give an edit's per-token lengths to get noise matched to it. Row i draws from `seed` + i, so it
    gets the noise that it would get alone with that seed.

    The edit is at `boundary` of `model`. `positions` selects tokens, by default all, and `mask` is
    the batch's attention mask.
    """
    lm, seed = LanguageModel(model), whole_number(seed, "seed")
    lengths = torch.as_tensor(length, dtype=torch.float32)
    if lengths.ndim not in (0, 2) or not (lengths.isfinite() & (lengths >= 0)).all():
        raise BabelError("length must be one number or [batch, pos], finite and not negative.")

    def change(state: Tensor, place: Place) -> Tensor:
        # NumPy's stream starts the same however much is drawn, which cached generation needs.
        shape = (int(place.index.max()) + 1, lm.d_model)
        streams = [np.random.default_rng(seed + row) for row in range(len(state))]
        draws = np.stack([stream.standard_normal(shape, dtype=np.float32) for stream in streams])
        unit = F.normalize(at_positions(torch.from_numpy(draws), place.index), dim=-1)
        size = at_columns(lengths[..., None], place) if lengths.ndim else lengths
        return unit.to(state) * size.to(state)

    return edit(lm, boundary, change, positions, mask)


def _splitter(
    lm: LanguageModel, directions: Tensor, mean: Tensor | None
) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """state -> its offset from the mean inside the span, and outside it."""
    require_width(lm, directions, "directions", (1, 2))
    if mean is not None:
        require_width(lm, mean, "mean", (1,))

    def solve() -> tuple[Tensor, Tensor]:
        rows = small(lm.centre(torch.atleast_2d(directions)))
        return rows, torch.linalg.pinv(rows, rtol=1e-6)  # the rows need not be independent

    fixed = None if directions.requires_grad else solve()  # a graph serves one backward pass

    def split(state: Tensor) -> tuple[Tensor, Tensor]:
        rows, dual = fixed or solve()
        offset = state if mean is None else state - lm.centre(mean).to(state)
        inside = affine(affine(offset, dual.T.to(state)), rows.T.to(state))
        return inside, offset - inside

    return split
