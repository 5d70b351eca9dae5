"""The dark remainder: how many directions hold it, and whether students can learn to guess it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from babel_lens._display import tables
from babel_lens._jobs.progress import track
from babel_lens._maths.algebra import random_axes
from babel_lens._maths.kernels import full_precision
from babel_lens._maths.stats import Estimate, seeded, whole_number
from babel_lens._model import Hooks, Runner
from babel_lens.codebook import codebook_of
from babel_lens.codec.boundary import Reconstruction, reconstruct, substitute
from babel_lens.data.corpora import REPEATS
from babel_lens.errors import BabelError
from babel_lens.hooks.positions import Positions
from babel_lens.meter.meter import Meter
from babel_lens.paper.closure import NOTHING, Closure, Transplants
from babel_lens.paper.codec import construction_of
from babel_lens.paper.edit import log_probs
from babel_lens.paper.fit import lessons
from babel_lens.paper.instruments.common import Predictor, fit_linear, require_apart, top_directions

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens

ENOUGH = 0.8  # of the gap
STEP_TOKENS = 1024
RATE = 1e-3
SEEN_ROWS = 2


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
    boundary = book.boundary(boundary)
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

    state, readable = pairs.state(boundary), pairs.reconstruction(boundary, maps)
    base, whole = pairs.move(boundary, readable), pairs.move(boundary, state)
    if base.left - whole.left < NOTHING:
        raise BabelError(f"A transplant at boundary {boundary} leaves nothing behind to look for.")
    gap = whole.pooled.mean - base.pooled.mean

    def step(closure: Closure) -> Step:
        return Step(closure, (closure.pooled.mean - base.pooled.mean) / gap)

    def with_extra(change: Tensor) -> Step:
        return step(pairs.shift(boundary, readable.roll(1, 0) - readable + change))

    guess = from_earlier(book.maps(earlier).encode(pairs.state(earlier)))
    guess[:, 0] = 0  # position 0 was not fitted
    payloads = {
        "channels": step(pairs.move(boundary, maps.encode(state) @ maps.write.T)),
        "channels and token term": step(base),
        "and the earlier boundary's channels": step(pairs.move(boundary, readable + guess)),
        "whole state": step(whole),
    }
    dark = state - readable
    difference = dark.roll(1, 0) - dark
    shuffled = random_axes(width, width, seed, "dark").T.to(axes) @ axes
    ranks, random = {}, {}
    for rank in [r for r in (1, 8, 32, 128, 256) if r < width]:
        real, null = (difference @ basis[:rank].T @ basis[:rank] for basis in (axes, shuffled))
        ranks[rank] = with_extra(real)
        random[rank] = with_extra(F.normalize(null, dim=-1) * real.norm(dim=-1, keepdim=True))
    ranks[width] = with_extra(difference @ axes.T @ axes)
    needed = next((rank for rank, found in ranks.items() if found.gap_share >= ENOUGH), width)
    verdict = "low-rank" if needed <= 8 else "mid" if needed <= 32 else "diffuse"
    return DarkLadder(boundary, payloads, ranks, random, needed, verdict)


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, inputs // 2), nn.GELU(), nn.Linear(inputs // 2, outputs))


class Attention(nn.Module):
    """Learned positions and two causal blocks, a third as wide as the stream."""

    def __init__(self, inputs: int, outputs: int, positions: int) -> None:
        super().__init__()
        width = 4 * max(1, inputs // 24)
        self.enter, self.leave = nn.Linear(inputs, width), nn.Linear(width, outputs)
        self.positions = nn.Parameter(0.02 * torch.randn(positions, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 4, 2 * width, 0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(2)
        )

    def forward(self, inputs: Float[Tensor, "row pos input"]) -> Float[Tensor, "row pos output"]:
        length = inputs.shape[1]
        x = self.enter(inputs) + self.positions[:length]
        causal = nn.Transformer.generate_square_subsequent_mask(length, x.device)
        for block in self.blocks:
            x = block(x, causal, is_causal=True)
        return self.leave(x)


@torch.enable_grad()
def train(
    net: nn.Module,
    inputs: Float[Tensor, "row pos input"],
    targets: Float[Tensor, "row pos output"],
    counted: Bool[Tensor, "row pos"],
    steps: int,
) -> nn.Module:
    """Adam on the squared error, with no weight decay and no early stopping, as in the paper."""
    optimiser = torch.optim.Adam(net.parameters())
    for step in track(range(steps), "training a student"):
        rows = torch.randint(len(inputs), (max(1, STEP_TOKENS // inputs.shape[1]),))
        optimiser.param_groups[0]["lr"] = RATE * min(1, 2 * (1 - step / steps))
        optimiser.zero_grad()
        (net(inputs[rows]) - targets[rows])[counted[rows]].square().mean().backward()
        optimiser.step()
    return net.requires_grad_(False)


@dataclass(frozen=True)
class Student:
    """KL is in nats, with the span read and the rest guessed."""

    parameters: int
    kl: Estimate  # on the test rows
    twin_kl: Estimate
    seen_kl: float  # on the last quarter of training rows, which was held back; only there edited
    unseen_kl: float  # the same on test rows; far above seen_kl, it has memorised its segments
    fidelity: float  # probability of the true next token after the first eighth, over the clean one


@dataclass(frozen=True)
class Students(tables.Shown):
    """Each of the `students` of the dark part, beside having no guess at all (`silent`)."""

    boundary: int
    steps: int
    silent: Estimate  # with no guess at all
    students: dict[str, Student]

    def _view(self) -> tables.View:
        rows = [{"student": name, **vars(student)} for name, student in self.students.items()]
        title = f"Students against their shuffled-target twins, at boundary {self.boundary}"
        unit, levels = "KL in nats on unseen rows", {"no guess": self.silent.mean}
        notes = [
            f"With no guess, KL is {self.silent}. Networks took {self.steps} steps.",
            "seen_kl and unseen_kl edit only the last quarter of training and of test rows.",
        ]
        chart = tables.Chart(title, "student", ["kl", "twin_kl"], unit, levels=levels)
        return tables.View(title, rows, notes=notes, chart=chart)


@full_precision()
def students(
    lens: "BabelLens", boundary: int, fit: Tensor, test: Tensor, *, steps: int = 400, seed: int = 0
) -> Students:
    """Train rungs at `boundary` of `lens`, a paper codec, on the ids `fit`; price them on `test`.

    One is linear, in closed form. Two are networks, trained for `steps` steps from `seed`.
    """
    book = codebook_of(lens)
    runner, paper = Runner(book.model), construction_of(book.codec)
    lm, source = runner.lm, paper.layout.rung_source
    boundary, fit, test = lm.boundary(boundary), lm.tokens(fit), lm.tokens(test)
    require_apart(lm, fit, test)
    steps = whole_number(steps, "steps")
    if boundary <= source or not fit.shape[1] == test.shape[1] >= REPEATS:
        raise BabelError(f"Give a boundary after {source}, and rows of one length, from {REPEATS}.")
    inputs, targets = map(torch.cat, zip(*lessons(runner, paper, [boundary], fit), strict=True))
    mean, scale, size = inputs.mean((0, 1)), inputs.std((0, 1)).clamp(min=1e-6), targets.std()
    inputs, targets = inputs.sub_(mean).div_(scale), targets / size
    tail = slice(3 * fit.shape[1] // 4, None)
    counted = torch.ones_like(fit, dtype=torch.bool)
    counted[:SEEN_ROWS, tail] = False
    maps, dark = paper.maps(boundary, "doors+corridor").to(lm.device), paper.after("corridor")
    whole, *ends = (Meter(runner, rows) for rows in (test, fit[:SEEN_ROWS], test[:SEEN_ROWS]))
    n_in, n_out = len(mean), len(dark)

    def teach(name: str, lesson: Tensor) -> tuple[Predictor, int]:
        if name == "linear":
            return fit_linear(inputs[counted], lesson[counted]), (n_in + 1) * n_out
        net = mlp(n_in, n_out) if name == "MLP" else Attention(n_in, n_out, fit.shape[1])
        count = sum(weight.numel() for weight in net.parameters())
        return train(net.to(lm.device), inputs, lesson, counted, steps), count

    def hooks(student: Predictor, positions: Positions = None) -> Hooks:
        def guess(raw: Tensor) -> Tensor:
            return size * student((raw - mean) / scale) @ dark.to(raw)

        return reconstruct(lm, boundary, Reconstruction(maps, source, guess), positions)

    def copying(edits: Hooks) -> float:
        start = 1 + test.shape[1] // REPEATS
        return float(log_probs(runner, test[:SEEN_ROWS], start, edits).exp().mean())

    results, clean = {}, copying([])
    for name in track(["linear", "MLP", "attention"], "students"):
        with seeded(seed, "students", name):
            shuffled = targets.flatten(0, 1)[torch.randperm(counted.numel())].view_as(targets)
            (student, parameters), (twin, _) = teach(name, targets), teach(name, shuffled)
        seen, unseen = (float(m.kl(hooks(student, tail)).per_token[:, tail].mean()) for m in ends)
        kl, twin_kl = (whole.kl(hooks(one)).estimate for one in (student, twin))
        fidelity = copying(hooks(student)) / clean
        results[name] = Student(parameters, kl, twin_kl, seen, unseen, fidelity)
    silent = whole.kl(substitute(lm, boundary, maps)).estimate
    return Students(boundary, steps, silent, results)
