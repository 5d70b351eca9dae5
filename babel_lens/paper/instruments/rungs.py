"""Three students of the dark part, each against a twin that was given shuffled targets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._display import plots, tables
from babel_lens._jobs.progress import track
from babel_lens._maths.kernels import full_precision
from babel_lens._maths.stats import Estimate, block_mean, seeded
from babel_lens._model import Hooks, Runner
from babel_lens._model.watching import resolve
from babel_lens.codebook import codebook_of
from babel_lens.codec.boundary import Reconstruction, Rung
from babel_lens.codec.reconstruction import reconstruct, substitute
from babel_lens.data.corpora import REPEATS
from babel_lens.errors import BabelError
from babel_lens.hooks.positions import Positions
from babel_lens.meter.meter import Meter
from babel_lens.meter.readout import Readout
from babel_lens.paper.instruments.common import Predictor, fit_linear, require_apart
from babel_lens.paper.instruments.networks import Attention, mlp, train
from babel_lens.paper.rungs import lessons

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens

SEEN_ROWS = 2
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

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each student."""
        return tables.frame({"student": name, **vars(s)} for name, s in self.students.items())

    def plot(self) -> plots.Figure:
        """Each student's KL beside its twin's."""
        series = {
            "student": {name: s.kl for name, s in self.students.items()},
            "its twin": {name: s.twin_kl for name, s in self.students.items()},
        }
        title = f"Students against their shuffled-target twins, at boundary {self.boundary}"
        levels = {"no guess": self.silent.mean}
        return plots.bars(title, "student", "KL in nats on unseen rows", series, levels=levels)

    def __rich__(self) -> tables.Group:
        columns = ["student", "parameters", "KL", "twin's", "seen", "unseen", "copy fidelity"]
        rows = [[name, *vars(student).values()] for name, student in self.students.items()]
        note = (
            f"With no guess, KL is {self.silent}. Networks took {self.steps} steps. 'seen' and "
            "'unseen' edit only the last quarter of training and of test rows."
        )
        return tables.stack(tables.table(f"Boundary {self.boundary}", columns, rows), note)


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
    runner, paper = Runner(book.model), book.codec.paper()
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

        return reconstruct(lm, boundary, Reconstruction(maps, Rung(source, guess)), positions)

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
