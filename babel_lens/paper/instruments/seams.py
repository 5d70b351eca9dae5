"""The grammar: how well do one boundary's channels predict the next one's?"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from babel_lens._display import plots, tables
from babel_lens._maths.algebra import solve
from babel_lens._maths.kernels import full_precision
from babel_lens._maths.stats import generator, seeded
from babel_lens._model import Runner
from babel_lens.codebook import codebook_of
from babel_lens.hooks import add
from babel_lens.meter.meter import Meter
from babel_lens.paper.construction import Part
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

    def _prices(self) -> dict[str, float]:
        names = "linear", "mlp", "copy", "ablate", "rotated", "jittered", "rederived"
        return {name: getattr(self, name) for name in names}

    def plot(self) -> plots.Figure:
        """Each predictor's KL."""
        title = f"Predicting the channels of boundary {self.boundary + 1} from the one before"
        return plots.bars(title, "predictor", "KL in nats", {"KL": self._prices()})

    def __rich__(self) -> tables.Group:
        verdict = "certified" if self.certified else "not certified"
        return tables.stack(
            tables.table(f"Seam {self.boundary}", ["predictor", "KL"], self._prices().items()),
            f"The linear map is {verdict}. Its median R² is {self.median_r2:.2f}.",
        )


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
    runner, before, after = Runner(book.model), book.maps(boundary), book.maps(boundary + 1)
    require_apart(runner.lm, fit, test)
    if part:
        rows = book.codec.paper().rows(part)
        before, after = (
            replace(c, read=c.read[rows], write=c.write[:, rows]) for c in (before, after)
        )
    meter, rng = Meter(runner, test), generator(seed, "seam", boundary)
    fit_in, fit_out = states_after_first(runner, fit, [boundary, boundary + 1])
    test_in, test_out = (meter.state(b)[:, 1:] for b in (boundary, boundary + 1))

    def price(predicted: Tensor, read: Tensor = after.read, write: Tensor = after.write) -> float:
        error = F.pad((predicted - test_out @ read.T) @ write.T, (0, 0, 1, 0))
        return meter.kl(add(book.model, boundary + 1, error)).mean

    def linear_through(read_in: Tensor, read: Tensor, write: Tensor) -> float:
        predicted = fit_linear(fit_in @ read_in.T, fit_out @ read.T)(test_in @ read_in.T)
        return price(predicted, read, solve(read @ write, write, left=False))

    def rotation(size: int) -> Tensor:
        return torch.linalg.qr(torch.randn(size, size, generator=rng)).Q.to(fit_in)

    def jitter(read: Tensor) -> Tensor:
        draws = F.normalize(torch.randn(read.shape, generator=rng).to(read), dim=1)
        return read + JITTER * read.norm(dim=1, keepdim=True) * draws

    x, y, new = fit_in @ before.read.T, fit_out @ after.read.T, test_in @ before.read.T
    predict, both = fit_linear(x, y), torch.cat([fit_in, fit_out])
    top = top_directions(both - both.mean((0, 1)))
    linear, copy, ablate = price(predict(new)), price(test_in @ after.read.T), price(y.mean((0, 1)))
    anchor = book.codec.header.provenance.recipe["floors"]["anchor"]
    return Seam(
        boundary=boundary,
        linear=linear,
        copy=copy,
        ablate=ablate,
        mlp=price(predict(new) + fit_mlp(x, y - predict(x), seed)(new)),
        rotated=linear_through(
            rotation(before.rank) @ before.read, rotation(after.rank) @ after.read, after.write
        ),
        jittered=linear_through(jitter(before.read), jitter(after.read), after.write),
        rederived=linear_through(top[: before.rank], top[: after.rank], top[: after.rank].T),
        median_r2=median_r2(predict(new), test_out @ after.read.T),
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
        best = (torch.inf, net.state_dict())
        for step in range(MLP_STEPS + 1):
            if step % 10 == 0 and (loss := F.mse_loss(net(x[cut:]), y[cut:]).item()) < best[0]:
                best = loss, {name: value.clone() for name, value in net.state_dict().items()}
            batch = torch.randint(cut, (512,))
            optimiser.zero_grad()
            F.mse_loss(net(x[batch]), y[batch]).backward()
            optimiser.step()
    net.requires_grad_(False).load_state_dict(best[1])
    return lambda new: size * net((new - mean) / scale)
