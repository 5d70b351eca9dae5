"""What several instruments share."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from babel_lens._maths.algebra import principal, ridge
from babel_lens._maths.kernels import gram
from babel_lens._model import LanguageModel, Runner
from babel_lens.data.splits import token_hash
from babel_lens.errors import BabelError

RIDGE = 1e-3

Predictor = Callable[[Tensor], Tensor]


def fit_linear(inputs: Float[Tensor, "... a"], targets: Float[Tensor, "... b"]) -> Predictor:
    """An affine map, damped by a share of the inputs' mean eigenvalue, as in the paper."""
    x, y = inputs.flatten(0, -2), targets.flatten(0, -2)
    x_mean, y_mean = x.mean(0), y.mean(0)
    x, y = x - x_mean, y - y_mean
    weight = ridge(gram(x, x), gram(x, y), share=RIDGE).to(x)
    return lambda new: (new - x_mean) @ weight + y_mean


def median_r2(predicted: Float[Tensor, "... k"], true: Float[Tensor, "... k"]) -> float:
    predicted, true = predicted.flatten(0, -2), true.flatten(0, -2)
    return float((1 - (predicted - true).square().mean(0) / true.var(0, correction=0)).median())


def top_directions(rows: Float[Tensor, "... d_model"]) -> Float[Tensor, "d_model d_model"]:
    """Right singular vectors, largest first."""
    rows = rows.flatten(0, -2)
    return principal(gram(rows, rows)).to(rows)


def states_after_first(runner: Runner, tokens: Tensor, boundaries: list[int]) -> list[Tensor]:
    """Clean states in codec coordinates. Position 0 is left out: it would dominate any fit."""
    states = runner.record(tokens, stop=max(boundaries)).states
    return [runner.lm.centre(states[b][:, 1:]) for b in boundaries]


def random_like(
    lm: LanguageModel, vector: Float[Tensor, "d_model"], count: int, rng: torch.Generator
) -> Tensor:
    """Random vectors of the same length, at right angles to `vector`."""
    if count < 1 or not vector.any():
        raise BabelError("Give at least one null, and a push that is not zero.")
    draws = lm.centre(torch.randn(count, len(vector), generator=rng).to(vector))
    unit = F.normalize(vector, dim=0)
    return F.normalize(draws - (draws @ unit)[:, None] * unit, dim=1) * vector.norm()


def require_apart(lm: LanguageModel, fit: Tensor, test: Tensor) -> None:
    if set(map(token_hash, lm.tokens(fit))) & set(map(token_hash, lm.tokens(test))):
        raise BabelError("The fit and test tokens share a row. Score on text that was not fitted.")
