"""Listeners: which later channels respond to a push, beyond the push itself?"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from babel_lens._display import plots, tables
from babel_lens._maths.stats import LEVEL, generator, p_value
from babel_lens._model import Runner
from babel_lens.codebook import codebook_of
from babel_lens.errors import BabelError
from babel_lens.hooks.core import require_width
from babel_lens.meter.readout import Shifts
from babel_lens.paper.instruments.common import random_like

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens

SHOWN = 12
ROUNDING = 1e-4  # sigmas; float32 alone gives responses below this


@dataclass(frozen=True)
class Listeners(tables.Shown):
    """The later channels that were `found` to respond to a push, and the verdict."""

    found: dict[str, float]  # channel -> its mean response, in its own deviations
    null95: float  # of the largest response to a random dark push, over every later channel
    control: float  # the response read for a planted channel, which must beat null95
    verdict: str  # silent, concentrated (1 to 3), broadcast, or underpowered if the control failed

    def _strongest(self) -> dict[str, float]:
        return dict(list(self.found.items())[:SHOWN]) | {"planted control": self.control}

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each channel that was found."""
        return tables.Frame(self.found.items(), columns=["channel", "response"])

    def plot(self) -> plots.Figure:
        """The strongest responses, beside the planted control and the random pushes' level."""
        sizes = {"response": {name: abs(z) for name, z in self._strongest().items()}}
        title, levels = f"Who hears the push: {self.verdict}", {"random, 95%": self.null95}
        return plots.bars(title, "channel", "size of response in sigmas", sizes, levels=levels)

    def __rich__(self) -> tables.Group:
        return tables.stack(
            tables.table("", ["channel", "response in sigmas"], self._strongest().items()),
            f"{self.verdict}: {len(self.found)} beat random pushes' {self.null95:.3f}.",
        )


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
    caused = shifts.odd(boundary, pushes)[:, [b - boundary for b in later]] - pushes[:, None, None]

    spreads = [
        book.maps(b).encode(lm.centre(shifts.recording.states[b][:, 1:])).std((0, 1)) for b in later
    ]
    z = torch.cat(
        [caused[:, i] @ book.maps(b).read.T / spreads[i] for i, b in enumerate(later)], -1
    )
    ids = [f"b{b}.{index}" for b in later for index in range(book.rank(b))]
    z = z.cpu()
    mean, null = z[0].mean(0), z[1:].mean(1).abs().amax(1)
    noise = (2 * z[0].std(0) / len(tokens) ** 0.5).clamp(min=ROUNDING)
    heard = (p_value(mean.abs(), null) <= LEVEL) & (mean.abs() >= noise)
    found = {
        ids[i]: float(mean[i]) for i in mean.abs().argsort(descending=True).tolist() if heard[i]
    }

    # Had a block copied the push, at full length, into a typical channel: would we have seen it?
    following = book.maps(later[0])
    typical = int((following.write.norm(dim=0) * spreads[0]).argsort()[following.rank // 2])
    planted = F.normalize(following.write[:, typical], dim=0) * push.norm()
    control = (
        (caused[0, 0] + planted).mean(0) @ following.read[typical] / spreads[0][typical]
    ).abs()
    quiet = "silent" if p_value(control, null) <= LEVEL else "underpowered"
    verdict = quiet if not found else "concentrated" if len(found) <= 3 else "broadcast"
    return Listeners(found, float(null.quantile(0.95)), float(control), verdict)
