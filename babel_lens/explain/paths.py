"""Integrated gradients: the score's mean slope on the straight line from a baseline's states."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._model import CHUNK_TOKENS, Runner, require_finite
from babel_lens.data.texts import ORDINARY
from babel_lens.explain.questions import Batch, Layout

BEND = 0.3  # of the mean slope; Simpson's rule then misses an effect by about 1% of the strongest
TOLERANCE = 0.02  # of the difference to be explained, or of MINOR if that is larger
MINOR = 0.5  # nats
MOST_POINTS = 96
ORDINARY_TOKENS = 256
BATCH_TOKENS = 384  # every point of every boundary's line is held for one batch

State = Float[Tensor, "batch pos d_model"]
Starts = list[tuple[int, State]]  # each with its boundary, and in order of boundary


@dataclass(frozen=True)
class Point:
    score: Float[Tensor, "batch"]
    slope: State


class Start:
    """The first tokens of a batch, which never change. The fused copy runs them only once."""

    def __init__(self, runner: Runner, tokens: Int[Tensor, "batch pos"], length: int) -> None:
        self.blocks = runner.replica or []
        self.length, self.past = length if self.blocks else 0, [list[Tensor]() for _ in self.blocks]
        state = runner.start(tokens).states[0][:, : self.length]
        for block, past in zip(self.blocks if self.length else [], self.past, strict=False):
            state = block(state, past=past)

    def padded(self, later: Tensor) -> State:
        return F.pad(later, (0, 0, self.length, 0))


class Run:
    """A batch's states at some boundaries, and passes that go on from edited states.

    In a `blank` run, every token but the first is replaced by the average of ordinary tokens.
    """

    def __init__(
        self, runner: Runner, batch: Batch, boundaries: list[int], start: Start, blank: bool
    ) -> None:
        self.runner, self.batch, self.start, self.states = runner, batch, start, dict[int, State]()
        self._recording = cache(lambda copies: runner.start(batch.tokens.repeat(copies, 1)))
        state, self.embedding = self._recording(1).states[0], self._recording(1).embedding
        if blank:
            ordinary = runner.lm.encode(" ".join(ORDINARY))[:ORDINARY_TOKENS, None]
            usual, own = runner.start(ordinary), runner.start(batch.tokens.view(-1, 1))
            shift = (usual.states[0].mean(0) - own.states[0]).view_as(state)
            state = state + F.pad(shift[:, 1:], (0, 0, 1, 0))
            self.embedding = usual.embedding.mean(0).expand_as(state)
        state = state[:, start.length :]
        for b in range(boundaries[-1] + 1):
            state = self._block(b - 1, state) if b else state
            if b in boundaries:
                require_finite(state, f"at {runner.lm.site(b)}")
                self.states[b] = start.padded(state)

    def _block(self, index: int, later: Tensor, only_scored: bool = False) -> Tensor:
        copies = len(later) // len(self.batch)
        if not self.start.blocks:
            return self.runner.block(index, later, self._recording(copies))
        past = [values.repeat(copies, 1, 1, 1) for values in self.start.past[index]]
        only = (self.batch.last - self.start.length).repeat(copies) if only_scored else None
        return self.start.blocks[index](later, past=past, only=only)

    @cached_property
    def ends(self) -> dict[int, Point]:
        """Its own score, with the slope at each of its boundaries."""
        return next(self.points([min(self.states.items())]))

    def _run(self, starts: Starts) -> tuple[Float[Tensor, "start batch"], dict[int, State]]:
        """The scores, and all the states at each boundary. A start joins at its own boundary."""
        last, joined, rows = self.runner.lm.n_layers, {}, list[Tensor]()
        for b in range(starts[0][0], last + 1):
            new = [state[:, self.start.length :] for at, state in starts if at == b]
            joined[b] = states = torch.cat([*rows, *(s.detach().requires_grad_() for s in new)])
            rows = [self._block(b, states, only_scored=b == last - 1)] if b < last else []
        scores = self.batch.score(self.runner.head, self.start.padded(states)).view(len(starts), -1)
        return scores, {b: joined[b] for b in self.states if b in joined}

    def _groups(self, starts: Starts) -> Iterator[Starts]:
        size = max(1, CHUNK_TOKENS // self.batch.tokens[:, self.start.length :].numel())
        return (starts[n : n + size] for n in range(0, len(starts), size))

    def scores(self, starts: Starts) -> Float[Tensor, "start batch"]:
        return torch.cat([self._run(group)[0] for group in self._groups(starts)])

    def points(self, starts: Starts) -> Iterator[dict[int, Point]]:
        """For each start, its score with its slope at its own boundary and at each later one."""
        for group in self._groups(starts):
            with torch.enable_grad():
                scores, states = self._run(group)
                slopes = torch.autograd.grad(scores.sum(), list(states.values()))
            whole = [self.start.padded(self.runner.lm.centre(slope)) for slope in slopes]
            own = {b: s.split(len(self.batch)) for b, s in zip(states, whole, strict=True)}
            for n, score in enumerate(scores.detach()):
                yield {b: Point(score, rows[n]) for b, rows in own.items() if n < len(rows)}


class Path:
    """Simpson's rule on a line from 0 to 1, along which the state moves by `change`.

    A sum can be right while its terms are wrong, so the slope itself must have converged too.
    """

    def __init__(self, change: State, steps: int) -> None:
        self.change, self.points, self.most = change, dict[float, Point](), steps + MOST_POINTS
        cells = (steps + 1) // 2
        self.edges = [n / cells for n in range(cells + 1)]

    def _cell(self, start: float, end: float) -> tuple[State, State, Tensor]:
        """The slope's integral, what a straight line would miss of it, and the rise it misses."""
        first, middle, last = (self.points[where] for where in (start, (start + end) / 2, end))
        straight = (end - start) * (first.slope + last.slope) / 2
        integral = straight.lerp((end - start) * middle.slope, 2 / 3)
        missed = last.score - first.score - (integral * self.change).sum((1, 2))
        return integral, integral - straight, missed

    @property
    def slope(self) -> State:
        """The mean slope. Its product with any part of the change is that part's effect."""
        return torch.stack([self._cell(*cell)[0] for cell in pairwise(self.edges)]).sum(0)

    def wanted(self) -> list[float]:
        """Where to look next. The cells that are furthest from converging are halved."""
        middles = [(start + end) / 2 for start, end in pairwise(self.edges)]
        if lacking := [where for where in self.edges + middles if where not in self.points]:
            return lacking
        integrals, bends, misses = zip(*(self._cell(*c) for c in pairwise(self.edges)), strict=True)
        weight = self.change.norm(dim=2, keepdim=True)  # a token's items grow with its change
        size = (torch.stack(integrals).sum(0) * weight).norm().clamp(min=1e-6)
        rise = (self.points[1].score - self.points[0].score).abs().clamp(min=MINOR).sum()
        bent = torch.stack([(bend * weight).norm() for bend in bends]) / (BEND * size)
        missed = torch.stack(misses).abs().sum(1) / (TOLERANCE * rise)
        if max(bent.sum(), missed.sum()) <= 1 or len(self.points) >= self.most:
            return []
        errors = torch.maximum(bent, missed).tolist()
        halved = [at for at, error in zip(middles, errors, strict=True) if error >= max(errors) / 2]
        self.edges = sorted(self.edges + halved)
        return self.wanted() if halved else []


class Contrast:
    """A batch's prompts against their baselines or, if they have none, against a blank run.

    Only tokens from the first difference on can have changed. What is said of each `token` is said
    of those, one row after another.
    """

    def __init__(
        self, runner: Runner, batch: Batch, layout: Layout, boundaries: list[int], steps: int
    ) -> None:
        self.runner, self.batch, self.boundaries, self.steps = runner, batch, boundaries, steps
        self.is_blank = batch.questions[0].baseline is None
        self.is_aligned = all(question.is_aligned for question in batch.questions)
        moved = batch.mask.cumsum(1) > 1 if self.is_blank else batch.changed.cumsum(1) > 0
        self.moved = moved & batch.mask
        start = Start(runner, batch.tokens, int(self.moved.int().argmax(1).min()))
        other = batch if self.is_blank else batch.baseline
        self.run = Run(runner, batch, boundaries, start, blank=False)
        self.base = Run(runner, other, boundaries, start, blank=self.is_blank)
        self.rows: Int[Tensor, "token"] = self.moved.nonzero()[:, 0]
        self.slots: Int[Tensor, "token"] = batch.slots(layout)[self.moved]
        self.members = torch.full_like(self.rows, -1)  # each token's pair, if it is in the sample

    def difference(self, ours: Tensor, theirs: Tensor) -> Float[Tensor, "token d_model"]:
        return self.runner.lm.centre((ours - self.batch.aligned(theirs))[self.moved])

    def change(self, b: int) -> Float[Tensor, "token d_model"]:
        return self.difference(self.run.states[b], self.base.states[b])

    def spread(self, vectors: Float[Tensor, "token d_model"]) -> State:
        placed = vectors.new_zeros(*self.moved.shape, vectors.shape[1])
        return placed.index_put((self.moved,), vectors)

    @cached_property
    def integrals(self) -> dict[int, Point]:
        """By boundary, the score at which the line starts, and each token's mean slope."""
        paths = {b: Path(self.spread(self.change(b)), self.steps) for b in self.boundaries}
        for b, path in paths.items():
            path.points = {1: self.run.ends[b]} | (
                {0: self.base.ends[b]} if self.is_aligned else {}
            )
        going = paths
        while wanted := [(b, where) for b, path in going.items() for where in path.wanted()]:
            starts = [(b, self.run.states[b] - (1 - at) * paths[b].change) for b, at in wanted]
            for (b, where), points in zip(wanted, self.run.points(starts), strict=True):
                paths[b].points[where] = Point(points[b].score, points[b].slope.clone())
            going = {b: paths[b] for b, _ in wanted}
        return {b: Point(p.points[0].score, p.slope[self.moved]) for b, p in paths.items()}

    @property
    def scores(self) -> Float[Tensor, "2 batch"]:
        """The prompts' and the baselines'."""
        return torch.stack([run.ends[self.boundaries[0]].score for run in (self.run, self.base)])

    def moved_by(self, vectors: dict[int, Tensor]) -> Float[Tensor, "boundary batch"]:
        """How far the score really moves when each is put into the baselines.

        Where a baseline is blank, or has no place for most of it, it is taken out of the prompt.
        """
        placed = {b: self.spread(vector) for b, vector in vectors.items()}
        effects = [self.spread(v * self.integrals[b].slope).sum(-1) for b, v in vectors.items()]
        sizes = torch.stack(effects).abs()
        is_lacking = ((sizes * self.batch.spare).sum(-1) > sizes.sum(-1) / 2) | self.is_blank
        moved = torch.zeros_like(sizes[..., 0])
        if is_lacking.any():
            starts = [(b, self.run.states[b] - vector) for b, vector in placed.items()]
            moved = self.scores[0] - self.run.scores(starts)
        if not is_lacking.all():
            onto = self.batch.onto_baseline
            starts = [(b, self.base.states[b] + onto(vector)) for b, vector in placed.items()]
            moved = moved.where(is_lacking, self.base.scores(starts) - self.scores[1])
        return moved

    @cached_property
    def alone(self) -> dict[int, Float[Tensor, "token d_model"]]:
        """By boundary, the change that each replaced token makes out of its context.

        It follows only the prompt's first token and the one before it, which may begin its word.
        """

        def excerpts(tokens: Tensor) -> Int[Tensor, "batch pos 3"]:
            before = torch.cat([tokens[:, :1], tokens[:, :-1]], 1)
            return torch.stack([tokens[:, :1].expand_as(tokens), before, tokens], 2)

        ours = excerpts(self.batch.tokens)[self.moved]
        theirs = self.batch.aligned(excerpts(self.base.batch.tokens))[self.moved]
        found = {b: torch.zeros_like(self.change(b)) for b in self.boundaries}
        if (differs := ours[:, 2] != theirs[:, 2]).any():
            rows = torch.cat([ours[differs], theirs[differs]])
            states = self.runner.record(rows, stop=self.boundaries[-1]).states
            for b, change in found.items():
                change[differs] = torch.sub(*self.runner.lm.centre(states[b][:, 2]).chunk(2))
        return found
