"""The dark remainder: what a transplant leaves behind, and how many dimensions hold it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from babel_lens._display import tables
from babel_lens._maths.stats import generator
from babel_lens._model import Runner
from babel_lens.codebook import codebook_of
from babel_lens.errors import BabelError
from babel_lens.paper.closure import Closure, Transplants
from babel_lens.paper.instruments.common import fit_linear, require_apart, top_directions

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens

ENOUGH = 0.8


@dataclass(frozen=True)
class Step:
    """One transplant's closure, and its share of the gap that the codec's leaves."""

    closure: Closure
    gap_share: float  # 0 for the codec's transplant and 1 for the whole state's, by pooled closure


@dataclass(frozen=True)
class DarkLadder(tables.Shown):
    """How much more of the gap a transplant closes as dark directions are added to it."""

    boundary: int
    payloads: dict[str, Step]
    ranks: dict[int, Step]  # the codec's transplant, plus that many dark directions
    random: dict[int, Step]  # random dark directions instead, scaled to the same length per token
    rank_needed: int  # the first on the ladder with a gap share of 0.8
    verdict: str  # the paper's: low-rank up to 8, mid up to 32, and diffuse above

    def _view(self) -> tables.View:
        rows = [{"moved": name, "rank": None, **vars(step)} for name, step in self.payloads.items()]
        for name, ladder in {"dark": self.ranks, "random": self.random}.items():
            rows += [{"moved": name, "rank": rank, **vars(step)} for rank, step in ladder.items()]
        title = f"The dark remainder at boundary {self.boundary} is {self.verdict}"
        unit, levels = "share of the remaining gap closed", {"enough": ENOUGH}
        chart = tables.Chart(title, "rank", ["gap_share"], unit, "moved", levels, log_x=True)
        columns = {"moved": "moved", "rank": "directions added", "closure": "closure"}
        note = f"{self.verdict}: {self.rank_needed} directions close {ENOUGH} of the gap."
        return tables.View(title, rows, columns | {"gap_share": "gap share"}, [note], chart=chart)


def dark_ladder(
    lens: "BabelLens", boundary: int, fit: Tensor, test: Tensor, *, seed: int = 0
) -> DarkLadder:
    """How many directions hold what a transplant through `lens` leaves behind at `boundary`?

    Directions come from pairs of `fit` rows, and are scored on pairs of `test` rows, beside random
    ones drawn with `seed`. Only what the token term missed is added to it, so nothing is counted
    twice and the last step is the true state.
    """
    book = codebook_of(lens)
    runner, maps, earlier = Runner(book.model), book.maps(boundary), max(boundary - 1, 0)
    require_apart(runner.lm, fit, test)
    if len(runner.lm.tokens(fit)) < 2:
        raise BabelError("The directions are fitted on pairs of rows, so give at least two.")
    pairs, recording = Transplants(runner, test), runner.record(fit, stop=boundary)
    embedding, previous, state = (
        runner.lm.centre(x[:, 1:])
        for x in (recording.embedding, recording.states[earlier], recording.states[boundary])
    )
    fit_dark = state - maps.reconstruct(state, embedding)
    from_earlier = fit_linear(book.maps(earlier).encode(previous), fit_dark)
    width = runner.lm.d_model - maps.rank - runner.lm.centred
    axes = top_directions(fit_dark.roll(1, 0) - fit_dark)[:width]

    readable = pairs.reconstruction(boundary, maps)
    dark = pairs.state(boundary) - readable
    base, whole = pairs.move(boundary, readable), pairs.move(boundary, readable + dark)

    def step(closure: Closure) -> Step:
        gap = max(whole.pooled.mean - base.pooled.mean, 1e-12)
        return Step(closure, (closure.pooled.mean - base.pooled.mean) / gap)

    def with_extra(change: Tensor) -> Step:
        return step(pairs.shift(boundary, readable.roll(1, 0) - readable + change))

    guess = from_earlier(book.maps(earlier).encode(pairs.state(earlier)))
    guess[:, 0] = 0  # position 0 was not fitted
    payloads = {
        "channels": step(pairs.move(boundary, maps.encode(pairs.state(boundary)) @ maps.write.T)),
        "channels and token term": step(base),
        "and the earlier boundary's channels": step(pairs.move(boundary, readable + guess)),
        "whole state": step(whole),
    }
    difference = dark.roll(1, 0) - dark
    shuffled = (
        torch.linalg.qr(torch.randn(width, width, generator=generator(seed, "dark"))).Q.to(axes)
        @ axes
    )
    ranks, random = {}, {}
    for rank in [r for r in (1, 8, 32, 128, 256) if r < width]:
        real, null = (difference @ basis[:rank].T @ basis[:rank] for basis in (axes, shuffled))
        ranks[rank] = with_extra(real)
        random[rank] = with_extra(F.normalize(null, dim=-1) * real.norm(dim=-1, keepdim=True))
    ranks[width] = with_extra(difference @ axes.T @ axes)
    needed = next((rank for rank, found in ranks.items() if found.gap_share >= ENOUGH), width)
    verdict = "low-rank" if needed <= 8 else "mid" if needed <= 32 else "diffuse"
    return DarkLadder(boundary, payloads, ranks, random, needed, verdict)
