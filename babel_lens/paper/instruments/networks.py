"""Three students of the dark part, each against a twin that was given shuffled targets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from babel_lens._display import tables
from babel_lens._jobs.progress import track
from babel_lens._maths.kernels import full_precision
from babel_lens._maths.stats import Estimate, block_mean, seeded
from babel_lens._model import Hooks, Runner
from babel_lens._model.watching import resolve
from babel_lens.codebook import codebook_of
from babel_lens.codec.boundary import Reconstruction
from babel_lens.codec.reconstruction import reconstruct, substitute
from babel_lens.data.corpora import REPEATS
from babel_lens.errors import BabelError
from babel_lens.hooks.positions import Positions
from babel_lens.meter.meter import Meter
from babel_lens.meter.readout import Readout
from babel_lens.paper.codec import construction_of
from babel_lens.paper.fit import lessons
from babel_lens.paper.instruments.common import Predictor, fit_linear, require_apart

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens

STEP_TOKENS = 1024
RATE = 1e-3
SEEN_ROWS = 2


def mlp(inputs: int, outputs: int, positions: int) -> nn.Module:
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


NETWORKS: dict[str, Callable[[int, int, int], torch.nn.Module]] = {
    "MLP": mlp,
    "attention": Attention,
}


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


@torch.no_grad()
def next_token_probability(
    runner: Runner, tokens: Tensor, hooks: Hooks
) -> Float[Tensor, "row pos_but_last"]:
    """What the model gives to each token that really comes next."""
    head, recording = Readout(runner).head, runner.record(tokens)
    normed = head.norm(runner.resume(recording, resolve(runner.points, hooks)))[:, :-1]
    return head.log_prob(normed, recording.tokens[:, 1:]).exp()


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
    if boundary <= source or steps < 0 or not fit.shape[1] == test.shape[1] >= REPEATS:
        raise BabelError(
            f"Give a boundary after {source}, steps from 0 up, and fit and test rows of one "
            f"length, from {REPEATS}."
        )
    inputs, targets = map(torch.cat, zip(*lessons(runner, paper, [boundary], fit), strict=True))
    mean, scale, size = inputs.mean((0, 1)), inputs.std((0, 1)).clamp(min=1e-6), targets.std()
    inputs, targets = inputs.sub_(mean).div_(scale), targets / size
    tail = slice(3 * fit.shape[1] // 4, None)
    counted = torch.ones_like(fit, dtype=torch.bool)
    counted[:SEEN_ROWS, tail] = False
    maps, dark = paper.maps(boundary, "doors+corridor").to(lm.device), paper.after("corridor")
    whole, *ends = (Meter(runner, rows) for rows in (test, fit[:SEEN_ROWS], test[:SEEN_ROWS]))

    def teach(name: str, lesson: Tensor) -> tuple[Predictor, int]:
        if name not in NETWORKS:
            return fit_linear(inputs[counted], lesson[counted]), (len(mean) + 1) * len(dark)
        net = NETWORKS[name](len(mean), len(dark), fit.shape[1]).to(lm.device)
        count = sum(weight.numel() for weight in net.parameters())
        return train(net, inputs, lesson, counted, steps), count

    def hooks(student: Predictor, positions: Positions = None) -> Hooks:
        def guess(raw: Tensor) -> Tensor:
            return size * student((raw - mean) / scale) @ dark.to(raw)

        return reconstruct(lm, boundary, Reconstruction(maps, source, guess), positions)

    def copying(edits: Hooks) -> float:
        chances = next_token_probability(runner, test[:SEEN_ROWS], edits)
        return float(chances[:, test.shape[1] // REPEATS :].mean())

    results, clean = {}, copying([])
    for name in track(["linear", *NETWORKS], "students"):
        with seeded(seed, "students", name):
            shuffled = targets.flatten(0, 1)[torch.randperm(counted.numel())].view_as(targets)
            (student, parameters), (twin, _) = teach(name, targets), teach(name, shuffled)
        seen, unseen = (
            block_mean(meter.kl(hooks(student, tail)).per_token[:, tail].mean(1)).mean
            for meter in ends
        )
        kl, twin_kl = (whole.kl(hooks(one)).estimate for one in (student, twin))
        results[name] = Student(
            parameters, kl, twin_kl, seen, unseen, copying(hooks(student)) / clean
        )
    silent = whole.kl(substitute(lm, boundary, maps)).estimate
    return Students(boundary, steps, silent, results)
