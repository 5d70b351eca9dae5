"""A generation, read step by step, with a forecast of each state several blocks ahead."""

from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import TYPE_CHECKING

from torch import Tensor

from babel_lens._display import plots, tables
from babel_lens._model import Runner, generate
from babel_lens.codebook import codebook_of
from babel_lens.errors import BabelError
from babel_lens.paper.instruments.common import fit_linear, median_r2, states_after_first

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens

SHOWN = 3


@dataclass(frozen=True)
class Step:
    """One generated token: its channels, their forecast, and what came of it."""

    token: str
    active: dict[str, float]  # the highest channels at the boundary, and their values
    forecast: dict[str, float]  # those expected to be highest, `ahead` blocks later
    outcome: dict[str, float]  # those that were


@dataclass(frozen=True)
class Narration(tables.Shown):
    """A generation's `steps`, and how well its channels could be forecast."""

    steps: list[Step]
    forecast_r2: dict[int, float]  # by starting boundary: the median over channels, on new tokens
    copy_r2: dict[int, float]  # of forecasting that the blocks write nothing

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each step, and each channel that it lists."""
        return tables.frame(
            {"step": n, "token": step.token, "list": name, "channel": channel, "z": z}
            for n, step in enumerate(self.steps)
            for name in ("active", "forecast", "outcome")
            for channel, z in getattr(step, name).items()
        )

    def plot(self) -> plots.Figure:
        """The forecast's median R², beside copying's, by starting boundary."""
        series = {"forecast": self.forecast_r2.items(), "copying": self.copy_r2.items()}
        title = "Forecasting the channels several blocks ahead"
        return plots.lines(title, "starting boundary", "median R²", series)

    def __rich__(self) -> tables.Group:
        steps = [
            [repr(s.token), *map(" ".join, (s.active, s.forecast, s.outcome))] for s in self.steps
        ]
        scores = [[b, r2, self.copy_r2[b]] for b, r2 in self.forecast_r2.items()]
        return tables.stack(
            tables.table("", ["token", "highest now", "forecast", "outcome"], steps),
            tables.table("Median R²", ["from boundary", "forecast", "copying"], scores),
        )


def narrate(
    lens: "BabelLens",
    prompt: str | Tensor,
    boundary: int,
    fit: Tensor,
    *,
    steps: int = 48,
    ahead: int = 4,
    seed: int = 0,
) -> Narration:
    """Sample `steps` tokens after `prompt` with `seed`, and read each through `lens` at `boundary`.

    The channels `ahead` blocks later are forecast by a linear map from each of the lens's
    boundaries to its next, fitted on the ids `fit`.
    """
    book = codebook_of(lens)
    runner, own, boundary = Runner(book.model), book.boundaries, book.boundary(boundary)
    lm, tokens = runner.lm, runner.lm.tokens(prompt)
    if not 0 < ahead <= lm.n_layers - boundary or len(tokens) != 1 or steps < 2:
        raise BabelError(
            f"Give one prompt, two steps or more, and `ahead` from 1 to {lm.n_layers - boundary}."
        )
    end = book.boundary(boundary + ahead)
    known = dict(zip(own, states_after_first(runner, fit, own), strict=True))
    forecasters = {
        b: fit_linear(book.maps(b).encode(known[b]), book.maps(later).encode(known[later]))
        for b, later in pairwise(own)
    }

    text = generate(book.model, tokens, max_new_tokens=steps, temperature=1, top_k=40, seed=seed)
    seen = zip(own, states_after_first(runner, text, own), strict=True)
    states = {b: state[0, -steps:] for b, state in seen}
    z = {b: book.maps(b).encode(state) for b, state in states.items()}
    forecasts = {
        b: reduce(lambda x, at: forecasters[at](x), [at for at in own if b <= at < b + ahead], z[b])
        for b in own
        if b + ahead in own
    }

    def highest(b: int, values: Tensor) -> dict[str, float]:
        top = values.topk(min(SHOWN, len(values)))
        return {
            f"b{b}.{i}": v for i, v in zip(top.indices.tolist(), top.values.tolist(), strict=True)
        }

    return Narration(
        steps=[
            Step(
                word,
                highest(boundary, z[boundary][i]),
                highest(end, forecasts[boundary][i]),
                highest(end, z[end][i]),
            )
            for i, word in enumerate(lm.spell(text[0, -steps:].tolist()))
        ],
        forecast_r2={b: median_r2(forecast, z[b + ahead]) for b, forecast in forecasts.items()},
        copy_r2={
            b: median_r2(book.maps(b + ahead).encode(states[b]), z[b + ahead]) for b in forecasts
        },
    )
