"""What a push does: the battery, far along one axis, to later channels, and on the way back."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._display import plots, tables
from babel_lens._maths.kernels import full_precision
from babel_lens._maths.stats import LEVEL, generator, p_value
from babel_lens._model import Model, Runner
from babel_lens.codebook import codebook_of
from babel_lens.errors import BabelError
from babel_lens.hooks import add
from babel_lens.hooks.core import require_width
from babel_lens.hooks.positions import AFTER_FIRST
from babel_lens.meter.meter import Meter
from babel_lens.meter.pushes import PushContexts, Readout, Shifts
from babel_lens.naming.battery import Battery, Directions, Outcome
from babel_lens.paper.instruments.common import random_like

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens

DOSES = (3, 5, 10)
SATURATED = 2.0  # nats
SHOWN = 12
ROUNDING = 1e-4  # sigmas; float32 alone gives responses below this


@full_precision()
def battery(
    model: Model,
    boundary: int,
    directions: Float[Tensor, "n d_model"],
    contexts: Int[Tensor, "context pos"],
    *,
    sigmas: float = 1,
    nulls: int = 999,
    span: Float[Tensor, "k d_model"] | None = None,
    snap: bool = False,
    seed: int = 0,
) -> Outcome:
    """Does pushing each of `directions` at `boundary` move `model` more than a random push does?

    Each is pushed by `sigmas` of its deviation on `contexts`, which are token ids. The `nulls` are
    random directions of the stream, or random mixtures of the rows of `span`, drawn with `seed`.
    `snap` rescales attention's writes instead of adding, as the paper does.
    """
    runner = Runner(model)
    lm, readout = runner.lm, Readout(runner)
    lm.site(boundary)
    require_width(lm, directions, "directions", (1, 2))
    passes = PushContexts(runner, contexts)
    if min(passes.recording.tokens.shape) < 2 or nulls < 1 or not sigmas > 0:
        raise BabelError(
            "The battery needs two contexts of two tokens, a null and a positive dose."
        )
    states = lm.centre(passes.recording.states[boundary][:, 1:]).flatten(0, 1)
    unit = F.normalize(lm.centre(torch.atleast_2d(directions)).to(states), dim=1)
    span = torch.eye(lm.d_model) if span is None else span
    require_width(lm, span, "span", (2,))
    deviations = (states @ unit.T).std(0)
    if not deviations.all():
        raise BabelError("A direction is zero, or does not vary on these contexts. Leave it out.")
    random = torch.randn(nulls, len(span), generator=generator(seed, "battery")).to(states)
    random = lm.centre(random @ span.to(states))
    tested = Directions.of(readout, unit * sigmas * deviations[:, None], unit)
    test = Battery(readout, passes, boundary, states.mean(0), snap=snap)
    return test.run(tested, Directions.of(readout, random, random))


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

    def _view(self) -> tables.View:
        rows = [{"sigmas": d, "kl": kl, "null_kl": self.null_kl[d]} for d, kl in self.kl.items()]
        columns = {"sigmas": "sigmas", "kl": "the axis", "null_kl": "random pushes"}
        title = f"KL in nats far along one axis: {self.verdict}"
        doubt = " Random pushes break the model too." if self.null_saturated else ""
        note = f"{self.verdict}: ratio {self.ratio:.2f}, p = {self.p:.3f}.{doubt}"
        chart = tables.Chart(title, "sigmas", ["kl", "null_kl"], "KL in nats")
        return tables.View(title, rows, columns, [note], chart=chart)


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
        both = (add(book.model, boundary, v, positions=AFTER_FIRST) for v in (vector, -vector))
        return sum(meter.kl(hooks).mean for hooks in both) / 2

    random = random_like(book.lm, sigma, nulls, generator(seed, "off-span"))
    kl = {dose: cost(dose * sigma) for dose in DOSES}
    draws = {dose: torch.tensor([cost(dose * v) for v in random]) for dose in DOSES}
    null_kl, top = {dose: float(draws[dose].mean()) for dose in DOSES}, DOSES[-1]
    ratio = kl[top] / max(null_kl[top], 1e-12)
    verdict = "structured" if ratio >= 1.5 else "manifold-bound" if ratio > 2 / 3 else "saturating"
    p = float(p_value(torch.tensor(kl[top]), draws[top]))
    return OffSpan(kl, null_kl, ratio, p, verdict, null_kl[top] > SATURATED)


@dataclass(frozen=True)
class Listeners(tables.Shown):
    """The later channels that were `found` to respond to a push, and the verdict."""

    found: dict[str, float]  # channel -> its mean response, in its own deviations
    null95: float  # of the largest response to a random dark push, over every later channel
    control: float  # the response read for a planted channel, which must beat null95
    verdict: str  # silent, concentrated (1 to 3), broadcast, or underpowered if the control failed

    def plot(self) -> plots.Figure:
        """The strongest responses, beside the planted control and the random pushes' level."""
        sizes = {name: abs(z) for name, z in list(self.found.items())[:SHOWN]}
        series = {"response": sizes | {"planted control": self.control}}
        title, levels = f"Who hears the push: {self.verdict}", {"random, 95%": self.null95}
        return plots.bars(title, "channel", "size of response in sigmas", series, levels=levels)

    def _view(self) -> tables.View:
        rows = [{"channel": name, "response": z} for name, z in self.found.items()]
        notes = [
            f"{self.verdict}: {len(self.found)} beat random pushes' {self.null95:.3f} sigmas.",
            f"A planted listener responds by {self.control:.3f}.",
        ]
        return tables.View("Responses in sigmas", rows, ["channel", "response"], notes, SHOWN)


def listeners(
    lens: "BabelLens",
    boundary: int,
    push: Float[Tensor, "d_model"],
    tokens: Tensor,
    *,
    nulls: int = 99,
    seed: int = 0,
) -> Listeners:
    """Which later channels of `lens` respond to `push`, added at `boundary` after position 0?

    Responses are measured on the ids `tokens`, with standard errors over rows, against `nulls`
    random pushes drawn with `seed`.
    """
    book = codebook_of(lens)
    runner, maps = Runner(book.model), book.maps(boundary)
    lm, tokens = runner.lm, runner.lm.tokens(tokens)
    require_width(lm, push, "push", (1,))
    later = [b for b in book.boundaries if b > boundary]
    if not later or min(tokens.shape) < 2:
        raise BabelError("Listeners need a later boundary, and at least two rows of two tokens.")
    shifts, push = Shifts(runner, tokens), lm.centre(push).to(maps.read)
    random = random_like(lm, push, nulls, generator(seed, "listeners"))
    random = F.normalize(random - random @ maps.read.T @ maps.write.T, dim=1) * push.norm()
    pushes = torch.cat([push[None], random])
    shifted = shifts.odd(boundary, pushes)

    ids, responses, lengths = [], [], []  # the length of a channel is that of one deviation
    for b in later:
        theirs = book.maps(b)
        sigma = theirs.encode(lm.centre(shifts.recording.states[b][:, 1:])).std((0, 1))
        ids += [channel.id for channel in book.channels(b, full=False)]
        responses.append((shifted[:, b - boundary] - pushes[:, None]) @ theirs.read.T / sigma)
        lengths.append(theirs.write.norm(dim=0) * sigma)
    z = torch.cat(responses, -1).cpu()
    mean, null = z[0].mean(0), z[1:].mean(1).abs().amax(1)
    noise = (2 * z[0].std(0) / len(tokens) ** 0.5).clamp(min=ROUNDING)
    heard = (p_value(mean.abs(), null) <= LEVEL) & (mean.abs() >= noise)
    strongest = mean.abs().argsort(descending=True).tolist()
    found = {ids[i]: float(mean[i]) for i in strongest if heard[i]}

    # Had a block copied the push, at full length, into a typical channel: would we have seen it?
    typical = int(lengths[0].argsort()[len(lengths[0]) // 2])
    control = (mean[typical] + float(push.norm() / lengths[0][typical])).abs()
    quiet = "silent" if p_value(control, null) <= LEVEL else "underpowered"
    verdict = quiet if not found else "concentrated" if len(found) <= 3 else "broadcast"
    return Listeners(found, float(null.quantile(0.95)), float(control), verdict)
