"""An estimate for some jobs, and the announcement with which they start."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from tqdm import tqdm

from babel_lens.display import tables
from babel_lens.host import Runner
from babel_lens.inputs.corpora import Splits
from babel_lens.inputs.recipe import Recipe
from babel_lens.jobs import progress, workers
from babel_lens.planning.costs import USUAL_RANK, Costs
from babel_lens.planning.trial import Trial

JobName = Literal["fit", "account", "name"]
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

    def __rich__(self) -> tables.Group:
        parts = ", ".join(f"{job} {_duration(time)}" for job, time in self.seconds.items())
        memory, disk = (tqdm.format_sizeof(size, "B") for size in (self.memory, self.disk))
        whole = f"{_duration(sum(self.seconds.values()))} ({parts})"
        time = whole if len(self.seconds) > 1 else parts
        return tables.stack(f"Estimate: {time}, {memory} of memory and {disk} of disk.")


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
    guessed = {b: rank or USUAL_RANK * runner.host.d_model for b, rank in ranks.items()}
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
