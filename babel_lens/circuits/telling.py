"""What was measured, as a verdict, and as a few steps in plain sentences."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from heapq import nlargest
from typing import Literal

from babel_lens._display.pages import stretches
from babel_lens._maths.stats import Estimate
from babel_lens.circuits.graph import Edge, Node, depth
from babel_lens.explain.questions import Position

Verdict = Literal["found", "no small circuit", "no behaviour"]

BAR, MARGIN = 0.8, 0.3  # the faithfulness of a circuit, and its lead over random nodes
MOST_STEPS, LEAST_STEP = 8, 0.05  # the latter is a share of the largest step's effect
NAMED = 5  # heads in a sentence
AROUND = 12  # tokens shown on each side of a change
INPUTS = {"q": "queries", "k": "keys", "v": "values", "mlp": "MLPs"}


@dataclass(frozen=True)
class Check:
    """Real runs with a circuit of `size` nodes, on so many `pairs`, which may be `unseen`.

    `kept` is its faithfulness, and `lost` the share of the gap that goes when it alone is ablated.
    `random_kept` and `random_lost` are the same for as many random nodes.
    """

    size: int
    pairs: int
    unseen: bool
    kept: Estimate
    lost: Estimate
    random_kept: float
    random_lost: float

    @property
    def passed(self) -> bool:
        """Whether `kept` reaches 0.8, and exceeds `random_kept` by 0.3."""
        return self.kept.mean >= max(BAR, self.random_kept + MARGIN)

    def __str__(self) -> str:
        pairs = f"{self.pairs} pairs" if self.pairs > 1 else "pair"
        on = f"{pairs} that did not choose them" if self.unseen else f"the {pairs} that chose them"
        return (
            f"On {on}, their faithfulness is {figure(self.kept)}, and without "
            f"them the model loses {figure(self.lost)} of the gap. As many random nodes give "
            f"{self.random_kept:z.2f} and {self.random_lost:z.2f}."
        )


@dataclass(frozen=True)
class Step:
    """`nodes` that do one job, the sum of their effects as `effect`, and a `sentence` on them."""

    nodes: list[Node]
    effect: float
    sentence: str


def figure(value: Estimate) -> str:
    spread = "" if value.low is None else f" [{value.low:z.2f}, {value.high:z.2f}]"
    return f"{value.mean:z.2f}{spread}"


def marked(tokens: Sequence[str], changed: Sequence[bool]) -> str:
    """A prompt with its changed tokens in brackets, less any long stretch far from them."""
    spelt = [f"[[{token}]]" if mark else token for token, mark in zip(tokens, changed, strict=True)]
    runs = stretches(changed, around=AROUND, longer_than=0)
    return "".join(" ... " if is_far else "".join(spelt[n] for n in run) for is_far, run in runs)


def steps(nodes: Sequence[Node], edges: Sequence[Edge], positions: list[Position]) -> list[Step]:
    """Nodes of one kind do one job if they share a position, a sign and what they attend to."""
    jobs = defaultdict(list)
    for node in sorted(nodes, key=lambda node: -abs(node.effect.mean)):
        looks = node.attends and node.attends.index
        jobs[node.position, node.head is None, looks, node.effect.mean > 0].append(node)
    largest = sorted(jobs.values(), key=lambda job: -abs(_total(job)))[:MOST_STEPS]
    chosen = [job for job in largest if abs(_total(job)) > LEAST_STEP * abs(_total(largest[0]))]

    def when(job: list[Node]) -> tuple[int, float]:
        weighted = sum(depth(node) * node.effect.mean for node in job)
        return positions.index(job[0].position), weighted / _total(job)

    found, earlier = [], dict[Node, int]()
    for number, job in enumerate(sorted(chosen, key=when), 1):
        reads = defaultdict[tuple[int, str], float](float)
        for edge in edges:
            if edge.source in earlier and edge.target in job:
                reads[earlier[edge.source], edge.into] += edge.effect.mean / _total(job)
        found.append(Step(job, _total(job), _sentence(job, reads)))
        earlier |= dict.fromkeys(job, number)
    return found


def _total(job: Sequence[Node]) -> float:
    return sum(node.effect.mean for node in job)


def _sentence(job: list[Node], reads: Mapping[tuple[int, str], float]) -> str:
    first, total = job[0], _total(job)
    s, their = ("", "their") if len(job) > 1 else ("s", "its")
    if first.head is None:
        blocks = _listed([str(block) for block in sorted(node.block for node in job)])
        subject = f"the MLP of block {blocks}" if s else f"the MLPs of blocks {blocks}"
    else:
        names = [node.name.removeprefix("head ") for node in job[:NAMED]]
        if len(job) > NAMED:
            names.append(f"{len(job) - NAMED} others")
        subject = f"{'head' if s else 'heads'} {_listed(names)}"
    does = [f"attend{s} to {looks.token!r} ({looks.index})"] if (looks := first.attends) else []
    if ways := [way for way in nlargest(2, reads, reads.__getitem__) if reads[way] >= 0.2]:
        sources = _listed([f"step {step}" for step in sorted({step for step, _ in ways})])
        inputs = _listed([*dict.fromkeys(INPUTS[into] for _, into in ways)])
        through = "" if inputs == "MLPs" else f" through {their} {inputs}"
        does.append(f"read{s} {sources}{through}")
    channel = [str(one) for one in first.channels[:1] if one.meaning]
    if first.words or channel:
        does.append(f"write{s} {', '.join([*map(repr, first.words), *channel])}")
    if sum(node.direct.mean for node in job if node.direct) / total > 0.5:
        does.append(f"{'raise' if total > 0 else 'lower'}{s} the score directly")
    elif total < 0 or not does:
        does.append(f"work{s} {'for' if total > 0 else 'against'} the answer")
    place = f"At {first.token!r} ({first.position})"
    return f"{place}, {subject} {_listed(does, ', and ')} ({total:+.2f} nats)."


def _listed(parts: Sequence[str], last: str = " and ") -> str:
    return last.join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
