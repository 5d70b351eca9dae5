"""From a question to a checked circuit."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from heapq import nlargest
from itertools import chain
from statistics import fmean

import torch
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._jobs.progress import track
from babel_lens._maths.kernels import full_precision
from babel_lens._maths.stats import Estimate, generator, whole_number
from babel_lens._model import Identity, Model, Prompts, Runner, require_finite
from babel_lens.circuits import graph, ranking
from babel_lens.circuits.circuit import Circuit, attached
from babel_lens.circuits.graph import INTO, Edge, Node, Wiring, Written
from babel_lens.circuits.ranking import Mean
from babel_lens.circuits.runs import SITES, Cell, Grid, Runs, faithfulness, shape_of, shares, site
from babel_lens.circuits.telling import Check, Verdict
from babel_lens.codebook import Codebook, codebook_in, lm_of
from babel_lens.data.pairs import Pairs
from babel_lens.errors import BabelError
from babel_lens.explain.questions import Answer, Layout, Question, ask, batches, remarks
from babel_lens.lexicon.direction import Direction, labelling

ENOUGH = 12  # pairs, from which a third are set aside to check the circuit
MOST_UNSEEN = 96
POOL, POOL_TOKENS = 32, 2048  # the most pairs, and their tokens, that gates and edges are found on
ROWS, BATCH_TOKENS = 8, 512
LEAST_GAP = 0.5  # nats
AIM = 0.9  # the faithfulness at which a circuit stops growing; above BAR, as unseen pairs do worse
SLACK = 0.05  # how far below that its interval may reach
SIZES = (1, 2, 5, 10, 20, 30, 50, 100, 200)
DRAWS = 3  # sets of random nodes
MOST_NODES, WIRED, MOST_EDGES = 5000, 50, 500
PATCHED_NODES, PATCHED_EDGES = 12, 16  # whose estimates are most in doubt
CHANNELS, LEAST_PART = 3, 0.2  # listed for a node, and the least part of its effect that each has


@torch.no_grad()
@full_precision()
def trace(
    model: Model,
    prompt: Prompts | Pairs,
    answer: Answer | None = None,
    *,
    against: Answer | None = None,
    baseline: Prompts | None = None,
    rounds: int = ranking.ROUNDS,
) -> Circuit:
    """Find the heads and MLPs that make `model`, or a lens's model, give `answer` to `prompt`.

    The score is log p(`answer`), less log p(`against`) if that is given. What is traced is the gap
    between the scores on `prompt` and on `baseline`, a like prompt that lacks the cue. `prompt`
    may instead be `Pairs`, which hold all four. `rounds` is how long the order of the nodes is
    refined; with 0 they are ranked by integrated gradients alone.
    """
    lm, rounds = lm_of(model), whole_number(rounds, "rounds", most=10_000)
    questions = ask(lm, prompt, answer, against, baseline)
    if questions[0].baseline is None:
        raise BabelError(
            "Tracing compares two prompts. Give baseline=, a like prompt on which the answer "
            "would not follow, or give Pairs."
        )
    tracer = Tracer(Runner(lm.model), questions)
    order, (scores, baseline_scores) = tracer.rank()
    gap = Mean([scores - baseline_scores]).estimate()
    is_steady = (gap.low or 0) > 0 or bool((scores > baseline_scores).all())
    verdict: Verdict = "no behaviour"
    curve, check = dict[int, Estimate](), None
    if is_steady and gap.mean >= LEAST_GAP:
        order = tracer.refine(order, rounds)
        curve, check = tracer.check(order)
        verdict = "found" if check.passed else "no small circuit"
    size = check.size if check else 0
    nodes, edges = tracer.describe(order, max(WIRED, size), codebook_in(model))
    example = questions[tracer.example]
    circuit = Circuit(
        verdict=verdict,
        size=size,
        check=check,
        curve=curve,
        score=Mean([scores]).estimate(),
        baseline_score=Mean([baseline_scores]).estimate(),
        gap=gap,
        right=int((scores > 0).sum()) if example.against else None,
        nodes=nodes,
        edges=edges,
        example=tracer.example,
        tokens=lm.spell(example.tokens),
        baseline_tokens=lm.spell(example.baseline or []),
        answer=lm.spell(example.answer),
        against=lm.spell(example.against),
        remarks=remarks(lm, example),
        questions=questions,
        unseen=tracer.unseen,
        layout=tracer.layout,
        rounds=rounds,
        model_name=lm.name,
        shape=list(tracer.shape),
        identity=Identity.of(lm),
    )
    return attached(circuit, lm)


class Tracer:
    """The pairs that are `unseen` only ever check a circuit. A `pool` of the others refines it.

    If there are any unseen pairs, a third of the pool is kept from the gates, to judge the size.
    """

    def __init__(self, runner: Runner, questions: list[Question]) -> None:
        wanted = [site((block, part)) for block in range(runner.lm.n_layers) for part in SITES]
        if lacking := [name for name in wanted if name not in runner.points]:
            raise BabelError(
                f"Tracing needs attention heads and an MLP in every block. {runner.lm.name} has "
                f"no hook {lacking[0]}."
            )
        runner.require_stepwise()
        self.runner, self.questions, self.layout = runner, questions, Layout.of(questions)
        self.shape = shape_of(runner.lm, self.layout)
        self.seen, self.unseen = _split(questions)
        longest = max(len(question.tokens) for question in questions)
        self.tokens = min(BATCH_TOKENS, ROWS * longest)
        self.pooled = self.seen[: min(POOL, max(4, POOL_TOKENS // longest))]
        cut = len(self.pooled) // 3 if self.unseen else 0
        self.gated = sorted(self.pooled[cut:])
        self.parts = [self._runs(part) for part in (self.gated, self.pooled[:cut]) if part]
        self.pool = [*chain.from_iterable(self.parts)]
        self.shown, self.row = self._best_example()
        self.example = questions.index(self.shown.batch.questions[self.row])
        self.along, self.near = Mean(), Mean()  # the nodes' effects, as `ranking.effects` has them

    def _runs(self, numbers: Sequence[int], *, rough: bool = False) -> list[Runs]:
        groups = batches(self.runner.lm, [self.questions[n] for n in numbers], self.tokens)
        blocks = self.runner.rough_replica if rough else None
        return [Runs(self.runner, batch, self.layout, blocks) for batch in groups]

    def _each(self, numbers: Sequence[int], label: str) -> Iterator[Runs]:
        """One batch at a time, so that none is kept."""
        groups = batches(self.runner.lm, [self.questions[n] for n in numbers], BATCH_TOKENS)
        for batch in track(list(groups), label):
            yield Runs(self.runner, batch, self.layout)

    def rank(self) -> tuple[Int[Tensor, "node"], Float[Tensor, "2 pair"]]:
        """The nodes that can differ, by the size of their effects, and each pair's two scores."""
        scores = []
        for runs in chain(self.pool, self._each(self.seen[len(self.pooled) :], "Ranking nodes")):
            along, near = ranking.effects(runs)
            self.along.add(along)
            self.near.add(near)
            scores.append(torch.stack([runs.scores, runs.baseline_scores]))
        for runs in self._each(self.unseen, "Scoring"):
            scores.append(torch.stack([runs.scores, runs.baseline_scores]))
        require_finite(self.along.value, "on these prompts")
        first = min(self.layout.slots(q)[q.changed.index(True)] for q in self.questions)
        live = torch.arange(first * self.shape[1] * self.shape[2], self.shape.numel())
        order = self.along.value.flatten()[live].abs().argsort(descending=True, stable=True)
        return live[order], torch.cat(scores, 1)

    def refine(self, order: Tensor, rounds: int) -> Tensor:
        """A few short pairs are repeated, so that each round tries several sizes."""
        if not rounds:
            return order
        tokens = sum(len(self.questions[n].tokens) for n in self.gated)
        copies = max(1, min(ROWS // len(self.gated), 128 // tokens))
        return ranking.learn_order(self._runs(self.gated * copies, rough=True), order, rounds)

    def _gates(self, nodes: Int[Tensor, "node"]) -> Grid:
        return torch.zeros(self.shape.numel()).index_fill(0, nodes, 1).view(self.shape)

    def _curve(self, order: Tensor) -> tuple[int, dict[int, Estimate]]:
        """The least size that reaches the aim on the pool, or else the best, and the curve."""

        @cache
        def kept(size: int) -> list[Estimate]:
            gates = [self._gates(order[:size])]
            return [faithfulness(shares(part, gates)[0]) for part in self.parts]

        def merit(size: int) -> float:
            return min(AIM, *(min(one.mean, (one.low or 1) + SLACK) for one in kept(size)))

        sizes = sorted({min(size, max(1, len(order) // 2)) for size in SIZES})
        size = max(track(sizes, "Choosing a size"), key=merit)
        if merit(size) == AIM:
            least = 1 + max((n for n in sizes if n < size), default=0)
            size = bisect_left(range(size), AIM, least, key=merit)
        return size, {n: kept(n)[0] for n in sorted({*sizes, size})}

    def _checked(self, gates: list[Grid]) -> list[Estimate]:
        return shares(self._each(self.unseen, "Checking") if self.unseen else self.pool, gates)

    def check(self, order: Tensor) -> tuple[dict[int, Estimate], Check]:
        size, curve = self._curve(order)
        if self.unseen:
            found = self._checked([self._gates(order[:n]) for n in curve])
            curve = dict(zip(curve, map(faithfulness, found), strict=True))
        draws = [torch.randperm(len(order), generator=generator("nodes", n)) for n in range(DRAWS)]
        random = [self._gates(order[draw[:size]]) for draw in draws]
        ablated = [1 - gates for gates in (self._gates(order[:size]), *random)]
        found = self._checked(random + ablated)
        random_kept, (left, *random_left) = found[:DRAWS], found[DRAWS:]
        return curve, Check(
            size=size,
            pairs=len(self.unseen or self.pooled),
            unseen=bool(self.unseen),
            kept=curve[size],
            lost=Estimate(1 - left.mean, *(1 - x for x in (left.high, left.low) if x is not None)),
            random_kept=fmean(faithfulness(share).mean for share in random_kept),
            random_lost=1 - fmean(share.mean for share in random_left),
        )

    def _best_example(self) -> tuple[Runs, int]:
        """The first pair that fills most positions, among those that have the behaviour well."""
        usual = torch.cat([runs.gaps for runs in self.pool]).mean()

        def merit(runs: Runs, row: int) -> tuple[Tensor, Tensor, int]:
            filled = set(self.layout.slots(runs.batch.questions[row]))
            return runs.gaps[row] >= usual / 2, runs.scores[row] > 0, len(filled)

        rows = [(runs, row) for runs in self.pool for row in range(len(runs.rows))]
        return max(rows, key=lambda one: merit(*one))

    def describe(
        self, order: Tensor, wired: int, book: Codebook | None
    ) -> tuple[list[Node], list[Edge]]:
        """A gradient misjudges a large change. That shows as a gradient that varies on the line."""
        cells = _indices(order[:MOST_NODES], self.shape)
        nodes = self._nodes(cells)
        doubt = (self.along.value - self.near.value).abs().flatten()[order[:wired]]
        for n in doubt.argsort(descending=True)[:PATCHED_NODES].tolist():
            real = Mean(runs.node_patch(cells[n]) for runs in self.pool)
            nodes[n] = replace(nodes[n], effect=real.estimate(), patched=True)
        links = self._wire(nodes, cells[:wired], book)
        sizes = links.value.abs()
        count = min(MOST_EDGES, int(sizes.count_nonzero()))
        strongest = _indices(sizes.flatten().topk(count).indices, sizes.shape)
        doubted = nlargest(PATCHED_EDGES, strongest[:WIRED], lambda at: doubt[at[0]] * sizes[at])
        edges = []
        for source, target, n in strongest:
            edge = Edge(nodes[source], nodes[target], INTO[n], links.estimate(source, target, n))
            if (source, target, n) in doubted:
                real = Mean(r.edge_patch(cells[source], cells[target], INTO[n]) for r in self.pool)
                edge = replace(edge, effect=real.estimate(), patched=True)
            edges.append(edge)
        return nodes, sorted(edges, key=lambda edge: -abs(edge.effect.mean))

    def _nodes(self, cells: list[Cell]) -> list[Node]:
        lm, example, spans = self.runner.lm, self.questions[self.example], defaultdict(list)
        for index, slot in enumerate(self.layout.slots(example)):
            spans[slot].append(index)
        attends, spelt = graph.attention(lm, example.tokens), lm.spell(example.tokens)
        nodes = []
        for slot, block, unit in cells:
            head, span = None if unit == self.shape[2] - 1 else unit, spans[slot]
            looks = attends(span[-1], block, head) if span and head is not None else None
            effect, text = self.near.estimate(slot, block, unit), "".join(spelt[n] for n in span)
            nodes.append(Node(block, head, self.layout.positions[slot], effect, text, looks))
        return nodes

    def _wire(self, nodes: list[Node], cells: list[Cell], book: Codebook | None) -> Mean:
        """Add to the first nodes what they write, and give the effects of the edges among them."""
        links, direct, channels = Mean(), Mean(), defaultdict[int, Mean](Mean)
        boundaries, amounts = book.boundaries if book else [], {}
        after = [min((b for b in boundaries if b > block), default=None) for _, block, _ in cells]
        for runs in track(sorted(self.pool, key=lambda runs: runs is self.shown), "Finding edges"):
            wiring = Wiring(runs, cells)  # the last is the example's
            links.add(wiring.edges())
            direct.add(wiring.through(wiring.slopes[self.shape[1], "in"]))
            for n, boundary in enumerate(after):
                if book and boundary:
                    effects, amounts[n] = wiring.channels(book, n, boundary).unbind(1)
                    channels[n].add(effects)
        for n, (words, boundary) in enumerate(zip(wiring.words(self.row), after, strict=True)):
            own = book.channels(boundary, True) if book and boundary else None
            written = _written(nodes[n], own, channels[n], amounts[n][self.row]) if own else []
            nodes[n] = replace(nodes[n], direct=direct.estimate(n), words=words, channels=written)
        return links


def _indices(flat: Int[Tensor, "n"], shape: torch.Size) -> list[Cell]:
    return list(map(tuple, torch.stack(torch.unravel_index(flat, shape), 1).tolist()))


def _written(node: Node, own: Sequence[Direction], effects: Mean, amounts: Tensor) -> list[Written]:
    """The few of a boundary's `own` channels that carry much of a node's effect."""
    sizes = effects.value.abs()
    return [
        Written(**labelling(own[n]), effect=effects.estimate(n), amount=float(amounts[n]))
        for n in sizes.argsort(descending=True)[:CHANNELS].tolist()
        if sizes[n] > LEAST_PART * abs(node.effect.mean)
    ]


def _split(questions: Sequence[Question]) -> tuple[list[int], list[int]]:
    """Shuffled numbers of the seen pairs, and the unseen. A pair and its mirror stay together."""
    groups = defaultdict(list)
    for number, question in enumerate(questions):
        groups[question.prompts].append(number)
    alike = list(groups.values())
    shuffled = [alike[n] for n in torch.randperm(len(alike), generator=generator("split"))]
    cut = min(MOST_UNSEEN, len(alike) // 3) if len(alike) >= ENOUGH else 0
    seen, unseen = ([*chain.from_iterable(part)] for part in (shuffled[cut:], shuffled[:cut]))
    return seen, sorted(unseen)
