"""A traced circuit, and what can be done with one."""

import json
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch
import torch.nn.functional as F
from rich.console import RenderableType

from babel_lens._display import plots, tables
from babel_lens._display.pages import inline
from babel_lens._jobs import storage
from babel_lens._jobs.progress import track
from babel_lens._maths.kernels import full_precision
from babel_lens._maths.stats import Estimate, whole_number
from babel_lens._model import Hooks, Identity, LanguageModel, Model, Runner
from babel_lens.circuits import drawing, telling
from babel_lens.circuits.graph import Edge, Node
from babel_lens.circuits.runs import Grid, Runs, faithfulness, shape_of, shares
from babel_lens.circuits.telling import Check, Step, Verdict, figure
from babel_lens.codebook import lm_of
from babel_lens.data.pairs import Pairs
from babel_lens.data.texts import Texts
from babel_lens.errors import BabelError, visible
from babel_lens.explain.questions import Batch, Layout, Position, Question, ask_pairs, batches
from babel_lens.passages import Passages, PassageTest, find_passages

Choice: TypeAlias = Node | tuple[int, int | None, Position | None]
KIND = "circuit"
PRINTED = 12  # nodes
SHOWN = 4  # pairs that passages are found for


@dataclass(frozen=True, repr=False)
class Circuit(tables.Shown):
    """The heads and MLPs that carry a behaviour, from `trace`. Print it for the findings.

    `nodes` ranks all the nodes, most needed first, and the circuit is the first `size` of them.
    `edges` join the first 50, or the first `size`, and the strongest come first.
    """

    verdict: Verdict
    size: int
    check: Check | None  # None if the model does not have the behaviour
    curve: dict[int, Estimate]  # faithfulness by size, on the pairs of the check
    score: Estimate  # on the prompts, in nats
    baseline_score: Estimate
    gap: Estimate
    right: int | None  # prompts after which the answer beats what it is scored against
    nodes: list[Node]
    edges: list[Edge]
    example: int  # the number of the question that the next five fields spell out
    tokens: list[str]
    baseline_tokens: list[str]
    answer: list[str]
    against: list[str]
    remarks: list[str]
    questions: list[Question]
    unseen: list[int]  # the numbers of the questions that were set aside for the check
    layout: Layout
    rounds: int
    model_name: str
    shape: list[int]  # how many positions and blocks, and in a block, heads and MLPs
    identity: Identity

    def on(self, model: Model) -> "Circuit":
        """The same circuit, to be run on `model`: the one that was traced, or a fine-tune of it."""
        lm, ids = lm_of(model), self.questions[self.example].tokens
        if (shape := list(shape_of(lm, self.layout))) != self.shape:
            raise BabelError(
                f"This circuit is of {self.model_name}, with {self.shape[1]} blocks of "
                f"{self.shape[2] - 1} heads. {lm.name} has {shape[1]} of {shape[2] - 1}."
            )
        if max(ids) >= lm.n_vocab or lm.spell(ids) != self.tokens:
            raise BabelError(f"{lm.name} has other tokens than the traced {self.model_name}.")
        return attached(copy(self), lm, is_moved=not self.identity.matches(lm))

    @property
    def _model(self) -> LanguageModel:
        return vars(self)["_lm"]

    def top(self, count: int | None = None) -> list[Node]:
        """The first `count` nodes. By default, those of the circuit."""
        return self.nodes[: self.size if count is None else whole_number(count, "top")]

    def keep(
        self,
        nodes: Iterable[Choice] | None = None,
        *,
        top: int | None = None,
        pairs: Pairs | None = None,
    ) -> Hooks:
        """Hooks that hold every other head and MLP at its value on the baseline.

        Give `nodes`, or take the `top` ones; by default, the circuit. A node may be written as
        (block, head, position), with None for an MLP, or for every position. The hooks are for a
        run on the prompts of `pairs`, by default the traced ones, as one batch in their order.
        """
        return self._hooks(self._gates(nodes, top), pairs)

    def ablate(
        self,
        nodes: Iterable[Choice] | None = None,
        *,
        top: int | None = None,
        pairs: Pairs | None = None,
    ) -> Hooks:
        """Hooks that hold just these `nodes`, or the `top` ones, at their values on the baseline.

        They are for a run on the prompts of `pairs`, as those of `keep` are.
        """
        return self._hooks(1 - self._gates(nodes, top), pairs)

    @torch.no_grad()
    @full_precision()
    def _hooks(self, gates: Grid, pairs: Pairs | None) -> Hooks:
        lm = self._model
        questions = self.questions if pairs is None else ask_pairs(lm, pairs)
        batch = Batch(questions, list(range(len(questions))), lm.device)
        with lm.bare():
            return Runs(Runner(lm.model), batch, self.layout).hooks(gates)

    @torch.no_grad()
    @full_precision()
    def faithfulness(
        self,
        pairs: Pairs | None = None,
        *,
        top: int | None = None,
        nodes: Iterable[Choice] | None = None,
    ) -> Estimate:
        """1 - |1 - share|, for the share of the gap that remains on `pairs` under `keep`.

        The default pairs are those that were set aside, or else the traced ones. `top` and `nodes`
        are as for `keep`.
        """
        lm, gates = self._model, self._gates(nodes, top)
        own = [self.questions[n] for n in self.unseen] or self.questions
        groups = list(batches(lm, own if pairs is None else ask_pairs(lm, pairs)))
        runner = Runner(lm.model)
        runner.require_stepwise()
        every = (Runs(runner, batch, self.layout) for batch in track(groups, "Scoring"))
        return faithfulness(shares(every, [gates])[0])

    def _gates(self, nodes: Iterable[Choice] | None, top: int | None) -> Grid:
        if nodes is not None and top is not None:
            raise BabelError("Give nodes or top, and not both.")
        if nodes is None and top is None and not self.size:
            raise BabelError("No circuit was found, so say which nodes: give nodes or top.")
        chosen: Any = self.top(top) if nodes is None else nodes
        gates = torch.zeros(self.shape)
        for node in chosen if isinstance(chosen, Iterable) else [chosen]:
            gates[self._cells(node)] = 1
        return gates

    def _cells(self, node: Choice) -> tuple[list[int], int, int]:
        given = (node.block, node.head, node.position) if isinstance(node, Node) else node
        if not isinstance(given, tuple | list) or len(given) != 3:
            raise BabelError(
                f"Give a list of nodes, or of (block, head, position), not {node!r:.60}. "
                "For the first few, give top=."
            )
        (block, head, position), (_, blocks, units) = given, self.shape
        unit = units - 1 if head is None else whole_number(head, "A head", most=units - 2)
        return self._slots(position), whole_number(block, "A block", most=blocks - 1), unit

    def _slots(self, position: Position | None) -> list[int]:
        """An index is that of a token of the example, whatever the layout."""
        roles, count = self.layout.roles, len(self.tokens)
        if position is None or position in roles:
            return [n for n, role in enumerate(roles) if position in (None, role)]
        if isinstance(position, str):
            raise BabelError(f"There is no role {position!r}, only {[*dict.fromkeys(roles)]}.")
        index = whole_number(position, "A position", least=-count, most=count - 1)
        return [self.layout.slots(self.questions[self.example])[index]]

    @torch.no_grad()
    @full_precision()
    def passages(
        self,
        where: int | Choice,
        *,
        position: Position = -1,
        count: int = 5,
        text: Texts | None = None,
    ) -> Passages:
        """Up to `count` passages whose state carries what sets the prompts from their baselines.

        `where` is a boundary, which is read at `position`, or a node, for what that node writes.
        They come from `text`, by default a built-in sample, and are tested by patching them in.
        """
        lm, example = self._model, self.questions[self.example]
        if isinstance(where, Node | tuple):
            (*_, slot), block, unit = self._cells(where)
            boundary, cell, title = block + 1, (slot, block, unit), str(where)
        else:
            boundary, cell, slot = lm.boundary(where), None, self._slots(position)[-1]
            title = f"Boundary {boundary} at {self.layout.positions[slot]}"
        ordered = sorted(self.questions, key=lambda q: q is not example)
        having = list(islice((q for q in ordered if slot in self.layout.slots(q)), SHOWN))
        if slot < min(self.layout.slots(q)[q.changed.index(True)] for q in having):
            raise BabelError("The prompts and their baselines are the same up to that position.")
        batch, runner = Batch(having, list(range(len(having))), lm.device), Runner(lm.model)
        runs = Runs(runner, batch, self.layout)
        changes = runs.write(cell) if cell else runs.change((boundary, "in"))
        last = ((batch.slots(self.layout) == slot) & batch.mask).cumsum(1).argmax(1)  # in the slot
        change = F.pad(changes, (0, 0, runs.first, 0))[runs.rows, last]
        score = partial(batch.baseline.score, runner.head)
        test = PassageTest(batch.baseline.tokens, batch.partner[runs.rows, last], change, score)
        return find_passages(runner, boundary, title, test=test, text=text, count=count)

    def save(self, path: storage.Folder) -> None:
        """Write it as JSON, with its prompts, to the file `path`."""
        storage.save_json(path, KIND, self)

    def report(self, path: storage.Folder, *, text: Texts | None = None) -> Path:
        """Write one page that opens offline to `path`, and return that.

        It holds the prompts, and passages for the leading node of each step. Those come from
        `text`, by default a built-in sample.
        """
        path = storage.page_path(path, KIND)
        return storage.save_page(path, KIND, drawing.page(self, partial(self.passages, text=text)))

    def to_neuronpedia(self, path: storage.Folder) -> Path:
        """Write it to `path` as the graph JSON that Neuronpedia reads, and return that."""
        mark = f'"generator": {json.dumps(drawing.GENERATOR)}'.encode()
        path = storage.replaceable(path, "graph from babel-lens", lambda data: mark in data)
        storage.write_bytes(path, json.dumps(drawing.neuronpedia_graph(self, path.stem)).encode())
        return path

    def _repr_html_(self) -> str:
        return inline(drawing.page(self))

    @classmethod
    def load(cls, path: storage.Folder, model: Model) -> "Circuit":
        """Open the file `path`, to be run on `model`: the one that was traced, or a fine-tune."""
        stored = storage.read_json(storage.path_of(path), KIND, cls)
        return replace(stored, layout=Layout.of(stored.questions)).on(model)

    @property
    def headline(self) -> list[str]:
        """The verdict and its evidence, in sentences."""
        count, name = len(self.questions), self.model_name
        nodes = f"{self.size} nodes" if self.size > 1 else "one node"
        what, s = ("this behaviour", "s") if count > 1 else ("the difference in this one pair", "")
        verdict = {
            "found": f"A circuit of {nodes} holds {what} in {name}.",
            "no small circuit": f"No small circuit holds {what} in {name}. The best has {nodes}.",
            "no behaviour": f"No circuit: {name} does not have this behaviour. It does not clearly "
            "favour the answer more on a prompt than on its baseline.",
        }[self.verdict]
        scores = (
            f"The score is {self.score.mean:z.2f} nats on the prompt{s} and "
            f"{self.baseline_score.mean:z.2f} on the baseline{s}, a gap of {figure(self.gap)}."
        )
        if self.right is not None and self.right < count:
            scores += f" The model prefers the answer in only {self.right} of {count}."
        moved = "These figures are from the weights that were traced, and not from this model's."
        lines = [f"{verdict} {self.check}" if self.check else verdict, scores]
        return [*lines, moved] if vars(self)["_is_moved"] else lines

    @property
    def steps(self) -> list[Step]:
        """The few groups of nodes that matter most, in the order in which they act.

        Nodes that work against the answer count too, even if the circuit does without them.
        """
        opposed = [n for n in self.nodes[self.size :] if n.direct and n.effect.mean < 0]
        nodes = self.top() + opposed if self.size else []
        return telling.steps(nodes, self.edges, self.layout.positions)

    def summary(self) -> dict[str, object]:
        """Its `headline` and `steps`, the verdict's bars, and how the example's tokens line up."""
        example = self.questions[self.example]
        return {
            "headline": self.headline,
            "steps": storage.plain(self.steps),
            "bar": telling.BAR,
            "margin": telling.MARGIN,
            "slots": self.layout.slots(example),
            "changed": [example.changed, example.swapped().changed],
        }

    def to_frame(self, kind: Literal["nodes", "edges"] = "nodes") -> tables.Frame:
        """A DataFrame with a row for each of its nodes or edges, as `kind` says."""
        if kind not in ("nodes", "edges"):
            raise BabelError(f"There is no frame {kind!r}. Choose 'nodes' or 'edges'.")
        if kind == "nodes":
            return tables.frame(map(_row, self.nodes)).astype({"head": "Int64"})
        return tables.frame(
            vars(edge) | {"source": _place(edge.source), "target": _place(edge.target)}
            for edge in self.edges
        )

    def plot(
        self, kind: Literal["graph", "sizes"] = "graph", *, top: int | None = None
    ) -> plots.Figure:
        """By `kind`, the graph of the circuit or of the `top` nodes, or faithfulness by size."""
        title, curve = self.headline[0].partition(". ")[0], {"kept alone": self.curve.items()}
        figures = {
            "graph": lambda: drawing.picture(self, self.top(top), title),
            "sizes": lambda: plots.lines(
                title, "nodes", "faithfulness", curve, log_x=True, levels={"bar": telling.BAR}
            ),
        }
        return plots.choose(kind, figures)

    def __rich__(self) -> RenderableType:
        question = self.questions[self.example]
        answers = [_some(tokens) for tokens in (self.answer, self.against) if tokens]
        example = [
            f"Prompt:   {telling.marked(self.tokens, question.changed)}",
            f"Baseline: {telling.marked(self.baseline_tokens, question.swapped().changed)}",
            f"Answer:   {' against '.join(answers)}",
        ]
        lines = [*self.headline, "", *example, *self.remarks, ""]
        if self.steps:
            lines += [*(f"{n}. {step.sentence}" for n, step in enumerate(self.steps, 1)), ""]
        columns = ["name", "position", "token", "effect", "attends", "words"]
        if any(node.channels for node in self.top(PRINTED)):
            columns.append("channels")
        rows = [_printed_row(node) for node in self.top()]
        table = tables.View("Nodes, most needed first", rows, columns, most=PRINTED)
        return tables.stack(*map(visible, lines), table)

    def __repr__(self) -> str:
        return f"<Circuit of {self.model_name}: {self.verdict}, size {self.size}>"


def attached(circuit: Circuit, lm: LanguageModel, *, is_moved: bool = False) -> Circuit:
    """The model is no field, since a circuit's fields are what is saved."""
    vars(circuit).update(_lm=lm, _is_moved=is_moved)
    return circuit


def _place(node: Node) -> dict[str, Any]:
    return {"name": node.name, "block": node.block, "head": node.head, "position": node.position}


def _row(node: Node) -> dict[str, Any]:
    words, channels = " ".join(map(repr, node.words)), "; ".join(map(str, node.channels))
    return _place(node) | vars(node) | {"words": words, "channels": channels}


def _printed_row(node: Node) -> dict[str, Any]:
    """With its tokens in quotes, and only its first channel."""
    quoted = {"token": repr(node.token), "attends": node.attends and repr(node.attends.token)}
    return _row(node) | quoted | {"channels": node.channels[0] if node.channels else None}


def _some(tokens: Sequence[str]) -> str:
    return f"{tokens[0]!r} or {len(tokens) - 1} more" if len(tokens) > 1 else repr(tokens[0])
