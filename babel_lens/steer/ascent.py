"""The push that does best on some lessons for its KL: natural gradient ascent at a fixed dose.

The first step is F^-1 g, which is best for a very small push (FishBack, arXiv 2605.17231). At a
useful dose the model is far from linear, so each further step takes the gradient under the push.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._display import tables
from babel_lens._maths.algebra import damped
from babel_lens._model import Runner
from babel_lens.codebook import Codebook
from babel_lens.errors import BabelError
from babel_lens.fit.gradients import RoughGradients, find_fisher
from babel_lens.steer.examples import Pair, laid_out, swapped
from babel_lens.steer.lessons import Course, Lesson, of_texts, preferring

FITTED_NATS, REPLY_NATS = 0.3, 0.5  # a push costs less on a short opening than in a longer text
ASIDE = 4  # one pair in this many
DAMPING = 0.3
FIRST_LENGTH = 0.25  # of a typical state's


@dataclass(frozen=True)
class Schedule:
    """How far each step `turns` the push, in radians, and how much of the last turn it keeps.

    The KL's `price` is a share of that at which pushing harder would gain nothing.
    """

    turns: Sequence[float]
    momentum: float = 0.6
    price: float = 0.8

    @classmethod
    def falling(cls, steps: int) -> "Schedule":
        return cls([0.5 * left / steps for left in range(steps, 0, -1)])


PHRASE = Schedule([1 / 2, 1 / 3, 1 / 4, 1 / 5], momentum=0, price=1)  # longer ones steered worse
NEGATION, TRIAL, EXAMPLES = map(Schedule.falling, (7, 4, 13))


@dataclass(frozen=True)
class Validation(tables.Shown):
    """How a concept does on the `count` pairs that were set aside, and not trained on.

    In `preferred` of them, the push does more for the example than for its partner. `gain` is the
    mean rise in the examples' score, in nats. `tried` has each boundary's gain after a few steps.
    """

    count: int
    preferred: int
    gain: float
    tried: dict[int, float]

    def _view(self) -> tables.View:
        rows = [{"boundary": boundary, "gain": gain} for boundary, gain in self.tried.items()]
        note = (
            f"It prefers the example in {self.preferred} of {self.count} pairs that were set "
            f"aside, and gains {self.gain:.2f} nats on them."
        )
        chart = tables.Chart("Gain on pairs set aside", "boundary", ["gain"], "nats")
        return tables.View("Boundaries tried", rows, ["boundary", "gain"], [note], chart=chart)


def fishers_for(book: Codebook | None, runner: Runner, wanted: list[int]) -> dict[int, Tensor]:
    """Those that no lens holds are measured once, and kept until the model changes."""
    held = book.fisher if book else None
    kept: dict[int, Tensor] = runner.once("Fisher matrices", dict)
    own = {b: held[b] for b in wanted if held is not None and b in held}
    if missing := [b for b in wanted if b not in own | kept]:
        found = runner.once(f"Fisher at {missing}", lambda: find_fisher(runner.lm.model, missing))
        kept.update({b: found[b] for b in missing})
    return kept | own


class _Pass:
    """A lesson's clean pass, from which a push at any of the `boundaries` is run and scored."""

    @torch.no_grad()
    def __init__(self, rough: RoughGradients, boundaries: list[int], lesson: Lesson) -> None:
        self.rough, self.lesson = rough, lesson
        tokens, mask, self.places = laid_out(lesson.replies)
        last = max(boundaries)
        self.recording = rough.runner.record(tokens, mask, stop=last, keep=boundaries)
        self.clean = rough.head.forecast(self._finish(self.recording.states[last], last))

    def _finish(self, state: Tensor, boundary: int) -> Float[Tensor, "place d_model"]:
        """The normed last states."""
        return self.rough.head.norm(self.rough.tail(state, boundary, self.recording)[self.places])

    def pushed(self, boundary: int, push: Tensor) -> Float[Tensor, "place d_model"]:
        first, rest = self.recording.states[boundary].tensor_split([1], 1)
        return self._finish(torch.cat([first, rest + push.to(rest)], 1), boundary)

    def scored(self, normed: Float[Tensor, "place d_model"]) -> tuple[Tensor, Tensor]:
        """The lesson's score, and the KL at its priced places."""
        asked = self.lesson.asked.to(normed.device)
        log_probs, kl = self.rough.head.scored(self.clean, normed, asked)
        return self.lesson.score(log_probs, kl), kl[self.lesson.priced]


class Ascent:
    """Trains pushes at some `boundaries`, under their Fisher matrices if it `is_text`.

    Those are of plain text, and no Fisher matrix made training on replies faster.
    """

    def __init__(
        self, book: Codebook | None, runner: Runner, boundaries: list[int], is_text: bool = True
    ) -> None:
        self.runner, self.boundaries, self.is_text = runner, boundaries, is_text
        self.fishers = fishers_for(book, runner, boundaries) if is_text else {}
        self.nats = FITTED_NATS if is_text else REPLY_NATS
        self.pass_of = cache(partial(_Pass, RoughGradients(runner), boundaries))

    @torch.enable_grad()
    def slope(
        self, lessons: list[Lesson], boundary: int, push: Tensor, share: float
    ) -> tuple[Tensor, float]:
        """The gradient of the lessons' scores less the KL's price, and the KL."""
        push = push.float().requires_grad_()
        passes = list(map(self.pass_of, lessons))
        normed = [one.pushed(boundary, push) for one in passes]
        scores, kls = zip(*map(_Pass.scored, passes, normed), strict=True)
        score, kl = torch.stack([one.mean() for one in scores]).sum(), torch.cat(kls).mean()
        # The price is read off at the last state, which saves a second pass back to the push.
        moves = torch.cat(normed).detach() - torch.cat([one.clean.normed for one in passes])
        sought = torch.cat([lesson.sought for lesson in lessons])

        def rate(value: Tensor) -> float:
            slopes = torch.autograd.grad(value, normed, retain_graph=True)
            return float((torch.cat(slopes) * moves)[sought].sum())

        price = share * max(0, rate(score)) / max(rate(kl), 1e-9) if push.any() else 0
        return torch.autograd.grad(score - price * kl, push)[0].double(), float(kl.detach())

    def climb(
        self, course: Course, boundary: int, schedule: Schedule, start: Tensor | None = None
    ) -> Float[Tensor, "d_model"]:
        lm = self.runner.lm
        fisher = self.fishers[boundary] if self.is_text else torch.eye(lm.d_model)
        metric = damped(fisher.cpu().double(), DAMPING)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(metric))

        def unit(vector: Tensor) -> Tensor:
            return vector / (vector @ metric @ vector).sqrt().clamp(min=1e-30)

        def slope(step: int, push: Tensor) -> tuple[Tensor, float]:
            lessons = [each[step % len(each)] for each in course]
            return self.slope(lessons, boundary, push, schedule.price)

        if start is None:
            start = lm.centre(inverse @ slope(0, torch.zeros(lm.d_model))[0])
            if not start.any():
                raise BabelError(f"A push at boundary {boundary} moves nothing. Choose another.")
            recording = self.pass_of(course[0][0]).recording
            states = lm.centre(recording.states[boundary][recording.mask])
            start *= FIRST_LENGTH * float(states.norm(dim=-1).median()) / start.norm()
        push, drift = start.cpu().double(), torch.zeros(lm.d_model).double()
        for step, turn in enumerate(schedule.turns, 1):
            (gradient, kl), direction = slope(step, push), unit(push)
            sideways = inverse @ gradient - direction * (gradient @ direction)
            drift = schedule.momentum * drift + unit(sideways)
            size = (push @ metric @ push).sqrt()
            size *= min(1.5, max(0.6, (self.nats / max(kl, 1e-9)) ** 0.25))
            push = size * unit(direction + turn * unit(drift))
        return lm.centre(push).float().to(lm.device)

    @torch.no_grad()
    def gains(self, lessons: list[Lesson], boundary: int, push: Tensor) -> Float[Tensor, "pair"]:
        passes = list(map(self.pass_of, lessons))
        before = torch.cat([one.scored(one.clean.normed)[0] for one in passes])
        return torch.cat([one.scored(one.pushed(boundary, push))[0] for one in passes]) - before

    def learn(self, pairs: list[Pair], away: bool = False) -> tuple[int, Tensor, Validation | None]:
        """The boundary that does best on a quarter of the pairs, and a push from the others."""
        aside = pairs[ASIDE - 1 :: ASIDE]
        rest = [pair for number, pair in enumerate(pairs, 1) if number % ASIDE]
        course = of_texts(self.runner, rest, away) if self.is_text else [preferring(rest)]
        starts = {b: self.climb(course, b, TRIAL) for b in self.boundaries}
        if not aside:
            ((boundary, start),) = starts.items()
            return boundary, self.climb(course, boundary, EXAMPLES, start), None
        ours, theirs = (
            [preferring([pair])[0] for pair in some] for some in (aside, swapped(aside))
        )
        tried = {b: float(self.gains(ours, b, start).mean()) for b, start in starts.items()}
        boundary = max(tried, key=tried.__getitem__)
        push = self.climb(course, boundary, EXAMPLES, starts[boundary])
        gains, others = (self.gains(lessons, boundary, push) for lessons in (ours, theirs))
        found = Validation(len(aside), int((gains > others).sum()), float(gains.mean()), tried)
        return boundary, push, found
