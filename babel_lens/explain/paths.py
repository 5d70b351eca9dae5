"""Integrated gradients along a straight line of states, at several boundaries side by side."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._model import Runner
from babel_lens.explain.single import Question, score

TOLERANCE = 0.02  # of the difference to be explained, or of MINOR if that is larger
MINOR = 0.5  # nats
MOST_POINTS = 24
BATCH_TOKENS = 1024

State = Float[Tensor, "pos d_model"]


@dataclass(frozen=True)
class Point:
    score: float
    slope: State


class Tails:
    """Runs one prompt on from given states. A row joins the batch when its boundary is reached."""

    def __init__(self, runner: Runner, question: Question) -> None:
        self.runner, self.question = runner, question
        self.recording = cache(lambda rows: runner.start(question.tokens.expand(rows, -1)))

    def _run(self, starts: list[tuple[int, State]]) -> tuple[Tensor, dict[int, Tensor]]:
        """The scores, and the batch at each boundary. `starts` are in order of boundary."""
        last, batches, rows = self.runner.lm.n_layers, {}, list[Tensor]()
        for b in range(starts[0][0], last + 1):
            rows += [state[None].detach().requires_grad_() for at, state in starts if at == b]
            batches[b] = batch = torch.cat(rows)
            rows = [self.runner.block(b, batch, self.recording(len(batch)))] if b < last else []
        return score(self.runner, batch[:, -1], [self.question] * len(batch)), batches

    def _groups(self, starts: list[tuple[int, State]]) -> Iterator[list[tuple[int, State]]]:
        size = max(1, BATCH_TOKENS // len(self.question.tokens))
        return (starts[n : n + size] for n in range(0, len(starts), size))

    @torch.no_grad()
    def scores(self, starts: list[tuple[int, State]]) -> list[float]:
        return [value for group in self._groups(starts) for value in self._run(group)[0].tolist()]

    @torch.enable_grad()
    def points(self, starts: list[tuple[int, State]]) -> list[dict[int, Point]]:
        """For each start, its score with its slope at its own boundary and at each later one."""
        found = []
        for group in self._groups(starts):
            scores, batches = self._run(group)
            slopes = torch.autograd.grad(scores.sum(), list(batches.values()))
            found += [
                {
                    b: Point(value, self.runner.lm.centre(slope[row]))
                    for b, slope in zip(batches, slopes, strict=True)
                    if row < len(slope)
                }
                for row, value in enumerate(scores.tolist())
            ]
        return found


class Path:
    """The line that reaches a prompt's state, at 1, from that state less `change`, at 0."""

    def __init__(self, state: State, change: State) -> None:
        self.state, self.change, self.points = state, change, dict[float, Point]()

    def at(self, where: float) -> State:
        return (self.state - (1 - where) * self.change).to(self.state)

    def _stretches(self) -> Iterator[tuple[float, State, float]]:
        """Between neighbouring points: the middle, the slope's integral, and the rise it misses.

        The slopes at the two ends are mixed in the proportion that best gives the measured rise.
        """
        for (start, one), (end, other) in pairwise(sorted(self.points.items())):
            rise, width = other.score - one.score, end - start
            low, high = (width * float((p.slope * self.change).sum()) for p in (one, other))
            mix = min(1, max(0, (rise - low) / (high - low))) if high != low else 0.5
            missed = rise - low - mix * (high - low)
            yield (start + end) / 2, width * one.slope.lerp(other.slope, mix), abs(missed)

    @property
    def slope(self) -> State:
        """The mean slope. Its product with any part of the change is that part's effect."""
        return torch.stack([integral for _, integral, _ in self._stretches()]).sum(0)

    def wanted(self, steps: int) -> list[float]:
        """Where to look next: at even steps, and then wherever the rise is not accounted for."""
        if even := [n / steps for n in range(steps + 1) if n / steps not in self.points]:
            return even
        misses = {middle: missed for middle, _, missed in self._stretches()}
        allowed = TOLERANCE * max(abs(self.points[1].score - self.points[0].score), MINOR)
        if sum(misses.values()) <= allowed or len(self.points) >= steps + MOST_POINTS:
            return []
        return [max(misses, key=misses.__getitem__)]


def integrate(tails: Tails, paths: dict[int, Path], steps: int) -> None:
    """Add points to the paths, which are in order of boundary, until none wants more."""
    while wanted := [(b, where) for b, path in paths.items() for where in path.wanted(steps)]:
        found = tails.points([(b, paths[b].at(where)) for b, where in wanted])
        for (b, where), points in zip(wanted, found, strict=True):
            paths[b].points[where] = points[b]


def mean_along(measure: Callable[[float], Tensor], steps: int) -> Tensor:
    """The mean of `measure` from 0 to 1, from the middles of that many even `steps`."""
    return sum(measure((n + 0.5) / steps) for n in range(steps)) / steps
