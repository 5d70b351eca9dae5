"""The grammar: how well one boundary's channels predict a later one's."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from babel_lens._display import tables
from babel_lens._maths.algebra import random_directions, solve
from babel_lens._maths.kernels import full_precision
from babel_lens._maths.stats import generator, seeded, whole_number
from babel_lens._model import Runner, generate
from babel_lens.codebook import codebook_of
from babel_lens.errors import BabelError
from babel_lens.hooks import add
from babel_lens.meter.meter import Meter
from babel_lens.paper.codec import Part, construction_of
from babel_lens.paper.instruments.common import (
    Predictor,
    fit_linear,
    median_r2,
    require_apart,
    states_after_first,
    top_directions,
)

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens

JITTER = 0.05  # of each read vector's length
MLP_WIDTH = 128
MLP_STEPS = 200
LISTED = 3  # channels


@dataclass(frozen=True)
class Seam(tables.Shown):
    """KL in nats once the channels at boundary + 1 are replaced by each prediction of them."""

    boundary: int
    linear: float
    copy: float  # as if the block had written nothing
    ablate: float  # their mean
    mlp: float
    rotated: float  # linear again, after a random rotation of the channels; it should not move
    jittered: float  # linear again, through perturbed read maps
    rederived: float  # linear again, on as many of the states' own top singular directions
    median_r2: float
    certified: bool  # linear is within the anchor and beats both copy and ablate

    def to_frame(self) -> tables.Frame:
        """A DataFrame with one row."""
        return tables.frame([self])

    def _view(self) -> tables.View:
        names = "linear", "mlp", "copy", "ablate", "rotated", "jittered", "rederived"
        rows = [{"predictor": name, "KL": getattr(self, name)} for name in names]
        title = f"Predicting the channels of boundary {self.boundary + 1} from the one before"
        verdict = "certified" if self.certified else "not certified"
        note = f"The linear map is {verdict}. Its median R² is {self.median_r2:.2f}."
        chart = tables.Chart(title, "predictor", ["KL"], "KL in nats")
        return tables.View(title, rows, notes=[note], chart=chart)


@full_precision()
def seam(
    lens: "BabelLens",
    boundary: int,
    fit: Tensor,
    test: Tensor,
    *,
    part: Part | None = None,
    seed: int = 0,
) -> Seam:
    """How well do the channels of `lens` at `boundary` predict the next boundary's?

    Predictors are fitted on the ids `fit` with `seed`, and priced on `test`. Position 0 keeps its
    true state. With `part`, only those channels of a paper codec are used. The paper uses its
    "core".
    """
    book = codebook_of(lens)
    boundary = book.boundary(boundary)
    runner, before, after = Runner(book.model), book.maps(boundary), book.maps(boundary + 1)
    require_apart(runner.lm, fit, test)
    rows = construction_of(book.codec).rows(part) if part else slice(None)
    read_in, read, write = before.read[rows], after.read[rows], after.write[:, rows]
    meter, rng = Meter(runner, test), generator(seed, "seam", boundary)
    fit_in, fit_out = states_after_first(runner, fit, [boundary, boundary + 1])
    test_in, test_out = (meter.state(b)[:, 1:] for b in (boundary, boundary + 1))

    def price(predicted: Tensor, read: Tensor = read, write: Tensor = write) -> float:
        error = F.pad((predicted - test_out @ read.T) @ write.T, (0, 0, 1, 0))
        return meter.kl(add(book.model, boundary + 1, error)).mean

    def linear_through(read_in: Tensor, read: Tensor, write: Tensor) -> float:
        predicted = fit_linear(fit_in @ read_in.T, fit_out @ read.T)(test_in @ read_in.T)
        return price(predicted, read, solve(read @ write, write, left=False))

    def rotate(read: Tensor) -> Tensor:
        return torch.linalg.qr(torch.randn(len(read), len(read), generator=rng)).Q.to(read) @ read

    def jitter(read: Tensor) -> Tensor:
        draws = random_directions(len(read), read.shape[1], rng).to(read)
        return read + JITTER * read.norm(dim=1, keepdim=True) * draws

    x, y, new = fit_in @ read_in.T, fit_out @ read.T, test_in @ read_in.T
    predict, both = fit_linear(x, y), torch.cat([fit_in, fit_out])
    top = top_directions(both - both.mean((0, 1)))
    linear, copy, ablate = price(predict(new)), price(test_in @ read.T), price(y.mean((0, 1)))
    anchor = book.codec.header.provenance.recipe["floors"]["anchor"]
    return Seam(
        boundary=boundary,
        linear=linear,
        copy=copy,
        ablate=ablate,
        mlp=price(predict(new) + fit_mlp(x, y - predict(x), seed)(new)),
        rotated=linear_through(rotate(read_in), rotate(read), write),
        jittered=linear_through(jitter(read_in), jitter(read), write),
        rederived=linear_through(top[: len(read_in)], top[: len(read)], top[: len(read)].T),
        median_r2=median_r2(predict(new), test_out @ read.T),
        certified=linear <= anchor and linear < min(copy, ablate),
    )


@torch.enable_grad()
def fit_mlp(inputs: Tensor, targets: Tensor, seed: int) -> Predictor:
    """One hidden layer, stopped where the last fifth of the rows is predicted best."""
    x, y = inputs.flatten(0, -2), targets.flatten(0, -2)
    mean, scale, size, cut = x.mean(0), x.std(0), y.std(), 4 * len(x) // 5
    x, y = (x - mean) / scale, y / size
    with seeded(seed, "mlp"):
        hidden = torch.nn.Linear(x.shape[1], MLP_WIDTH)
        output = torch.nn.Linear(MLP_WIDTH, y.shape[1])
        torch.nn.init.zeros_(output.weight)
        net = torch.nn.Sequential(hidden, torch.nn.GELU(), output).to(x)
        optimiser = torch.optim.AdamW(net.parameters(), lr=5e-3)
        least, best = torch.inf, net.state_dict()
        for step in range(MLP_STEPS + 1):
            if step % 10 == 0 and (loss := F.mse_loss(net(x[cut:]), y[cut:]).item()) < least:
                least, best = loss, {k: weight.clone() for k, weight in net.state_dict().items()}
            batch = torch.randint(cut, (512,))
            optimiser.zero_grad()
            F.mse_loss(net(x[batch]), y[batch]).backward()
            optimiser.step()
    net.requires_grad_(False).load_state_dict(best)
    return lambda new: size * net((new - mean) / scale)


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

    def _view(self) -> tables.View:
        steps = [
            {"token": repr(s.token), "highest now": " ".join(s.active)}
            | {"forecast": " ".join(s.forecast), "outcome": " ".join(s.outcome)}
            for s in self.steps
        ]
        rows = [
            {"from boundary": b, "forecast": r2, "copying": self.copy_r2[b]}
            for b, r2 in self.forecast_r2.items()
        ]
        title = "Median R² of forecasting the channels several blocks ahead"
        chart = tables.Chart(title, "from boundary", ["forecast", "copying"], "median R²")
        return tables.View(title, rows, chart=chart, more=[tables.View("", steps)])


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
    ahead = whole_number(ahead, "ahead", least=1, most=lm.n_layers - boundary)
    steps = whole_number(steps, "steps", least=2)
    if len(tokens) != 1:
        raise BabelError("Give one prompt.")
    end = book.boundary(boundary + ahead)
    known = dict(zip(own, states_after_first(runner, fit, own), strict=True))
    forecasters = {
        b: fit_linear(book.maps(b).encode(known[b]), book.maps(later).encode(known[later]))
        for b, later in pairwise(own)
    }

    sample = partial(generate, temperature=1, top_k=40, seed=seed, stop_at_eos=False)
    text = sample(book.model, tokens, max_new_tokens=steps)
    seen = zip(own, states_after_first(runner, text, own), strict=True)
    states = {b: state[0, -steps:] for b, state in seen}
    z = {b: book.maps(b).encode(state) for b, state in states.items()}
    forecasts = {b: z[b] for b in own if b + ahead in own}
    copies = {b: book.maps(b + ahead).encode(states[b]) for b in forecasts}
    for start in forecasts:
        for b in own[own.index(start) : own.index(start + ahead)]:
            forecasts[start] = forecasters[b](forecasts[start])

    def highest(b: int, values: Tensor) -> list[dict[str, float]]:
        ids = [channel.id for channel in book.channels(b, full=False)]
        count = min(LISTED, len(ids))
        return [{ids[i]: float(row[i]) for i in row.topk(count).indices.tolist()} for row in values]

    listed = highest(boundary, z[boundary]), highest(end, forecasts[boundary]), highest(end, z[end])
    return Narration(
        steps=list(map(Step, lm.spell(text[0, -steps:].tolist()), *listed)),
        forecast_r2={b: median_r2(forecasts[b], z[b + ahead]) for b in forecasts},
        copy_r2={b: median_r2(copies[b], z[b + ahead]) for b in forecasts},
    )
