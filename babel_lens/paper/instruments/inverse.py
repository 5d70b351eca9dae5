"""The write map: does it invert the read map, and what does the model do far along one axis?"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._display import plots, tables
from babel_lens._maths.stats import generator, p_value
from babel_lens._model import Runner
from babel_lens.codebook import codebook_of
from babel_lens.hooks import add
from babel_lens.hooks.core import require_width
from babel_lens.meter.meter import Meter
from babel_lens.paper.instruments.common import random_like

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens

DOSES = (3, 5, 10)
SATURATED = 2.0  # nats


def round_trip(lens: "BabelLens", tokens: str | Tensor) -> list[float]:
    """Per boundary of `lens`, the largest error of encode(decode(c)) in `tokens`, relative to c."""
    book = codebook_of(lens)
    embedding, states = book.lm.observe(book.lm.tokens(tokens))
    errors = []
    for boundary in book.boundaries:
        maps = book.maps(boundary)
        read = maps.encode(states[boundary])
        again = maps.encode(maps.decode(read, embedding))
        errors.append(float(((again - read).norm(dim=-1) / read.norm(dim=-1)).max()))
    return errors


@dataclass(frozen=True)
class OffSpan(tables.Shown):
    """By dose, in nats, averaged over both signs. The rest is at the largest dose."""

    kl: dict[int, float]
    null_kl: dict[int, float]
    ratio: float
    p: float
    verdict: str  # the paper's: structured, manifold-bound or saturating
    null_saturated: bool  # if so, a ratio near 1 may only mean that both pushes broke the model

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each dose."""
        return tables.frame(
            {"sigmas": d, "kl": kl, "null_kl": self.null_kl[d]} for d, kl in self.kl.items()
        )

    def plot(self) -> plots.Figure:
        """KL against dose, for the axis and for random pushes."""
        series = {"the axis": self.kl.items(), "random pushes": self.null_kl.items()}
        return plots.lines(f"Far along one axis: {self.verdict}", "sigmas", "KL in nats", series)

    def __rich__(self) -> tables.Group:
        rows = [[dose, kl, self.null_kl[dose]] for dose, kl in self.kl.items()]
        doubt = " Random pushes break the model too." * self.null_saturated
        return tables.stack(
            tables.table("KL in nats", ["sigmas", "axis", "random"], rows),
            f"{self.verdict}: ratio {self.ratio:.2f}, p = {self.p:.3f}.{doubt}",
        )


def off_span(
    lens: "BabelLens",
    boundary: int,
    sigma: Float[Tensor, "d_model"],
    tokens: str | Tensor,
    *,
    nulls: int = 19,
    seed: int = 0,
) -> OffSpan:
    """Push far along `sigma` at `boundary` of `lens`, and price that on `tokens`.

    `sigma` is one deviation of an axis, such as `lens.codec(b).write[:, i]`. Beside it stand
    `nulls` random pushes as long, drawn with `seed`.
    """
    book = codebook_of(lens)
    require_width(book.lm, sigma, "sigma", (1,))
    meter = Meter(Runner(book.model), tokens)

    def cost(vector: Tensor) -> float:
        return meter.kl(add(book.model, boundary, vector, positions=slice(1, None))).mean

    random = random_like(book.lm, sigma, nulls, generator(seed, "off-span"))
    kl = {dose: (cost(dose * sigma) + cost(-dose * sigma)) / 2 for dose in DOSES}
    draws = {
        dose: torch.tensor([(cost(dose * v) + cost(-dose * v)) / 2 for v in random])
        for dose in DOSES
    }
    null_kl, top = {dose: float(draws[dose].mean()) for dose in DOSES}, DOSES[-1]
    ratio = kl[top] / max(null_kl[top], 1e-12)
    verdict = "structured" if ratio >= 1.5 else "manifold-bound" if ratio > 2 / 3 else "saturating"
    p = float(p_value(torch.tensor(kl[top]), draws[top]))
    return OffSpan(kl, null_kl, ratio, p, verdict, null_kl[top] > SATURATED)
