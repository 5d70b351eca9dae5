"""What a job will take in time, memory and disk."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from tqdm import tqdm

from babel_lens._display import tables
from babel_lens._jobs import progress, workers
from babel_lens._jobs.progress import Stages
from babel_lens._maths.kernels import FUSED, linear, rough_dtype
from babel_lens._model import Runner
from babel_lens._model.fused import Block
from babel_lens._model.head import Head
from babel_lens.data.recipe import Recipe
from babel_lens.data.splits import Splits

TOKENS = 512
HEAD_ROWS = 4096
SIDE = 256  # of the matrices that time the processor's algebra

PYTHON_BYTES = 0.9e9  # with PyTorch, TransformerLens and a tokeniser
USUAL_RANK = 0.5  # of the width; middle boundaries of four models took a third to two thirds

JobName = Literal["fit", "account", "name"]


@dataclass(frozen=True)
class Trial:
    """Speeds are in seconds for one token. A draft is a pass in the fastest short type."""

    width: int
    layers: int
    vocabulary: int
    weight_bytes: int
    has_copies: bool  # of its blocks' weights, for speed
    block: float
    head: float
    draft_block: float  # forward and back
    draft_head: float
    product: float  # one multiplication and addition of a float32 matrix product
    cube: float  # of the side of a matrix whose eigenvectors are found

    @classmethod
    def of(cls, runner: Runner) -> "Trial":
        runner.require_stepwise()
        return runner.once("trial", lambda: cls._run(runner))

    @classmethod
    def _run(cls, runner: Runner) -> "Trial":
        lm, head, short = runner.lm, runner.head, rough_dtype(runner.lm.device)
        rng, length = torch.Generator().manual_seed(0), min(128, lm.n_ctx)
        recording = runner.start(
            torch.randint(lm.n_vocab, (TOKENS // length, length), generator=rng)
        )
        state, square = recording.states[0], torch.randn(SIDE, SIDE, generator=rng)
        count, is_large = recording.tokens.numel(), lm.is_large
        rough = Block(lm, 0, short, is_large) if runner.replica else None

        @torch.enable_grad()
        def both_ways() -> Tensor:
            start = state.clone().requires_grad_()
            end = rough(start) if rough else runner.block(0, start, recording)
            return torch.autograd.grad(end.sum(), start)[0]

        def sweep(dtype: torch.dtype) -> float:
            part = Head(head.norm, head.rows[:HEAD_ROWS], head.bias[:HEAD_ROWS], dtype, is_large)
            # Extreme logits would give subnormal probabilities, on which a processor is slow.
            both = seconds(lambda: part.target(head.norm(state) / 100))
            return both / 2 / count * len(head.rows) / len(part.rows)

        return cls(
            lm.d_model,
            lm.n_layers,
            lm.n_vocab,
            lm.weight_bytes,
            has_copies=bool(runner.replica and FUSED) and not is_large,
            block=seconds(lambda: runner.block(0, state, recording)) / count,
            head=sweep(head.rows.dtype),
            draft_block=seconds(both_ways) / count,
            draft_head=sweep(short),
            product=seconds(lambda: linear(square.repeat(8, 1), square)) / (8 * SIDE**3),
            cube=seconds(lambda: torch.linalg.eigh(square.double())[0]) / SIDE**3,
        )


def seconds(work: Callable[[], Tensor]) -> float:
    """The middle one of three runs. The first also warms up."""

    def once() -> float:
        start = time.perf_counter()
        work().flatten()[0].item()  # a GPU returns before it has finished
        return time.perf_counter() - start

    return sorted(once() for _ in range(3))[1]


@dataclass(frozen=True)
class Cost:
    stages: Stages
    memory: float  # in bytes, beyond what the model holds in any job
    disk: float  # in bytes, of the result
    scratch: float  # in bytes, of the steps that it keeps until it has finished


@dataclass(frozen=True)
class Costs:
    trial: Trial
    recipe: Recipe
    fit_tokens: list[int]  # of each regime
    ranks: Mapping[int, float]  # by boundary

    @property
    def resident(self) -> float:
        """The bytes that every job holds."""
        t = self.trial
        return PYTHON_BYTES + t.weight_bytes + self._head_bytes + self._block_bytes * t.has_copies

    def fit(self) -> Cost:
        t, recipe, regimes, count = self.trial, self.recipe, len(self.fit_tokens), len(self.ranks)
        first, last, d = min(self.ranks), max(self.ranks), t.width
        tokens = recipe.splits.validation * recipe.splits.block
        moments = (
            (first + 2.4 * (last - first)) * t.block
            + (t.layers - last) * t.draft_block
            + 2 * t.draft_head
            + 1.5 * (1 + 3 * count) * d**2 * t.product
        )
        searches = sum(map(self._price, self.ranks)) * tokens
        clean = 1.1 * regimes * tokens * self._clean
        bases = count * 12 * d**3 * t.cube + self._refining
        stages = [
            ("sampling text", self._sampling),
            ("moments", recipe.basis.tokens * moments),
            ("floors", (regimes > 1) * (clean + (1 + regimes) * searches)),
            ("ranks", (regimes == 1) * clean + (2.5 + regimes) * searches + bases),
        ]
        sums, pool = 8 * (1 + 3 * count) * d**2, recipe.refine.steps * recipe.refine.tokens
        graph = 60 * max(TOKENS, recipe.splits.block) * (t.layers - first) * d
        states = 4 * d * (4 * pool + regimes * tokens * (count + 5))
        copies = t.has_copies * (self._block_bytes * (1.5 - first / t.layers) + self._head_bytes)
        codec = sum(8 * rank * d + 3 * d**2 for rank in self.ranks.values())
        return Cost(stages, sums + copies + states + max(graph, 120 * d**2), codec, sums + codec)

    def account(self) -> Cost:
        t, recipe, count = self.trial, self.recipe, len(self.ranks)
        tokens, block = recipe.splits.holdout * recipe.splits.block, recipe.splits.block
        clean, prices = tokens * self._clean, tokens * sum(map(self._price, self.ranks))
        principal = sum(min(24 * block, n) for n in self.fit_tokens) * max(self.ranks) * t.block
        stages = [("baselines", principal + count * 2 * t.width**3 * t.cube)]
        for regime in range(len(self.fit_tokens)):
            noises = 2 * recipe.floors.draws if regime else 2.4
            stages += [("noise", clean + noises * prices), ("prices", clean / 3 + 1.6 * prices)]
        memory = 4 * t.width * tokens * (count + 12) + 12 * count * t.width**2
        return Cost(stages, memory, 1e3 * count * len(self.fit_tokens), 4 * count * t.width**2)

    def name(self) -> Cost:
        t, naming, regimes = self.trial, self.recipe.naming, len(self.fit_tokens)
        supply = sum(self.fit_tokens) + self.recipe.sampled_tokens
        making, total = min(naming.tokens, 2 * supply / 3), sum(self.ranks.values())
        rows, cues = min(making, 30_000), 4 * min(3000, making / 25)
        reading = making * (max(self.ranks) * t.block + 2 * total * t.width * t.product)
        contexts = regimes * naming.sites * self.recipe.splits.block / 4

        def channels(boundary: int, rank: float) -> float:
            pushes = naming.sites * (2 * regimes * (naming.push_nulls + 1.4 * rank) + 3 * rank)
            axes = 48 * (rows * rank**2 * t.product + 2 * rank**3 * t.cube)
            describing = (naming.gloss_nulls + 60 * rank) * (1000 * cues + 5e6) * t.product
            nulls = naming.gloss_nulls * rank * (3 * cues + rows) * t.product
            contrasts = 2 * (rank + regimes * naming.push_nulls) * t.head
            battery = 1.1 * pushes * (t.layers - boundary) * t.block + contrasts
            return battery + axes + describing + nulls

        stages = [
            ("sampling text", self._sampling),
            ("reading", reading + contexts * t.layers * t.block),
            ("reading", 2 * reading / 3),
            ("channels", sum(channels(*pair) for pair in self.ranks.items())),
        ]
        surveys = (4 * rows + 16 * cues) * total
        memory = surveys + 8 * cues**2 + 12 * t.width * (contexts * t.layers + rows)
        return Cost(stages, memory, total * (700 + 4 * total / len(self.ranks)), surveys)

    def _price(self, boundary: int) -> float:
        return (self.trial.layers - boundary) * self.trial.block + self.trial.head

    @property
    def _clean(self) -> float:
        return self._price(0) + self.trial.head

    @property
    def _sampling(self) -> float:
        return 3 * self.recipe.sampled_tokens * self._price(0)

    @property
    def _refining(self) -> float:
        t, refine = self.trial, self.recipe.refine
        pool = t.layers * t.draft_block / 3 + 2 * t.draft_head + max(self.ranks) * t.block
        each = 2 * t.draft_head + 14 * t.width**2 * t.product
        passes = sum((t.layers - b) * t.draft_block + each for b in self.ranks)
        glances = 9 * len(self.fit_tokens) * self.recipe.splits.block * bool(refine.steps)
        solves = len(self.ranks) * t.width**3 * t.cube / 2
        return refine.steps * (refine.tokens * (pool + passes) + solves) + glances * (
            self._clean / 3 + sum(map(self._price, self.ranks))
        )

    @property
    def _head_bytes(self) -> float:
        return 4 * self.trial.vocabulary * self.trial.width

    @property
    def _block_bytes(self) -> float:
        return max(0, self.trial.weight_bytes - self._head_bytes)


JOBS: tuple[JobName, ...] = ("fit", "account", "name")
WORTH_SAYING = 5  # seconds


@dataclass(frozen=True)
class Plan(tables.Shown):
    """What some jobs should take, from their start: `seconds` for each, and bytes at the peak.

    `memory` is one process's, the model's included. `disk` counts the steps kept for resuming.
    """

    seconds: dict[str, float]
    memory: int
    disk: int
    _stages: progress.Stages = field(repr=False)

    def to_dict(self) -> dict[str, object]:
        """The three figures, as data that `json.dumps` takes."""
        return {"seconds": self.seconds, "memory": self.memory, "disk": self.disk}

    def _view(self) -> tables.View:
        parts = ", ".join(f"{job} {_duration(time)}" for job, time in self.seconds.items())
        memory, disk = (tqdm.format_sizeof(size, "B") for size in (self.memory, self.disk))
        whole = f"{_duration(sum(self.seconds.values()))} ({parts})"
        time = whole if len(self.seconds) > 1 else parts
        note = f"Estimate: {time}, {memory} of memory and {disk} of disk."
        return tables.View("", [self.to_dict()], notes=[note], most=0)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def plan_from(costs: Costs, jobs: Sequence[JobName]) -> Plan:
    found, share = {j: getattr(costs, j)() for j in jobs}, min(workers.count(), len(costs.ranks))
    return Plan(
        {job: sum(time for _, time in cost.stages) / share for job, cost in found.items()},
        int(costs.resident + max(cost.memory for cost in found.values())),
        int(sum(c.disk for c in found.values()) + max(c.scratch for c in found.values())),
        [stage for cost in found.values() for stage in cost.stages],
    )


def plan_for(
    jobs: Sequence[JobName],
    runner: Runner,
    recipe: Recipe,
    splits: Mapping[str, Splits],
    ranks: Mapping[int, int | None],
) -> Plan:
    """`ranks` are by boundary, and None before it is fitted."""
    guessed = {b: rank or USUAL_RANK * runner.lm.d_model for b, rank in ranks.items()}
    sizes = [split.fit.numel() for split in splits.values()]
    return plan_from(Costs(Trial.of(runner), recipe, sizes, guessed), jobs)


@contextmanager
def following(plan: Plan) -> Iterator[None]:
    """Say what the work will take, and show one bar for it, unless it is part of a larger plan."""
    is_long = sum(plan.seconds.values()) > WORTH_SAYING
    if is_long and workers.is_first() and not progress.is_planned():
        print(plan, file=sys.stderr)
    with progress.overall(plan._stages):  # noqa: SLF001
        yield
