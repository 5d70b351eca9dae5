"""Nodes and edges, and how they are measured: what each node reads, attends to and writes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, get_args

import scipy.stats
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from babel_lens._maths.kernels import linear
from babel_lens._maths.stats import LEVEL, Estimate
from babel_lens._model import LanguageModel, Runner
from babel_lens.circuits.ranking import NEAR
from babel_lens.circuits.runs import UNITS, Cell, Runs, State
from babel_lens.codebook import Codebook
from babel_lens.codec.words import token_directions
from babel_lens.explain.questions import Position
from babel_lens.lexicon.direction import Direction

Into = Literal["q", "k", "v", "mlp"]
INTO: tuple[Into, ...] = get_args(Into)

WORDS = 3
IDLE = 0.05  # a head that gives no later token this much attention attends to the first


@dataclass(frozen=True)
class Written(Direction):
    """A channel that a node writes, and the part of the node's `effect` that passes through it.

    `amount` is how much more of it the node writes on the example's prompt than on its baseline.
    """

    effect: Estimate
    amount: float

    def __str__(self) -> str:
        return f"{'more' if self.amount > 0 else 'less'} of {self.id} ({self.caption.strip('()')})"


@dataclass(frozen=True)
class Attention:
    """The `token` that a head attends to most, its `index` in the example, and its `weight`."""

    index: int
    token: str
    weight: float


@dataclass(frozen=True)
class Node:
    """One head's output, or if `head` is None one MLP's, in a `block` at a `position`.

    `effect` estimates the nats of score that are lost when it alone is held at the baseline. If it
    is `patched`, a real run measured that. `token` and `attends` are from the circuit's example.
    The first 50 nodes, and all in the circuit, also have `direct`, their effect through no other
    node; the `words` that they raise in the example; and, given a lens, their `channels`.
    """

    block: int
    head: int | None
    position: Position
    effect: Estimate = field(compare=False)
    token: str = field(default="", compare=False)
    attends: Attention | None = field(default=None, compare=False)
    patched: bool = field(default=False, compare=False)
    direct: Estimate | None = field(default=None, compare=False)
    words: list[str] = field(default_factory=list, compare=False)
    channels: list[Written] = field(default_factory=list, compare=False)

    @property
    def name(self) -> str:
        """Such as "head 9.6" or "MLP 0"."""
        return f"MLP {self.block}" if self.head is None else f"head {self.block}.{self.head}"

    def __str__(self) -> str:
        return f"{self.name} at {self.position} ({self.token!r})"


def depth(node: Node) -> float:
    """In blocks. An MLP comes half a block after the heads."""
    return node.block + (0.5 if node.head is None else 0.0)


@dataclass(frozen=True)
class Edge:
    """What `source` writes, as `target` reads it: `into` its "q", "k" or "v", or its "mlp".

    `effect` estimates the nats of score that are lost when that one input of the target sees the
    source's value on the baseline. If it is `patched`, a real run measured that.
    """

    source: Node
    target: Node
    into: Into
    effect: Estimate = field(compare=False)
    patched: bool = field(default=False, compare=False)


class Wiring:
    """Some nodes' writes to the stream, and the score's gradient near the prompts of one batch."""

    def __init__(self, runs: Runs, cells: Sequence[Cell]) -> None:
        self.runs, self.cells = runs, cells
        covered = torch.stack([(runs.slots == cell[0]) & runs.mask for cell in cells])
        self.node, self.row, self.token = covered.nonzero().T  # a node may cover several tokens
        self.writes = torch.cat([runs.write(c)[at] for c, at in zip(cells, covered, strict=True)])
        self.seen, self.slopes = runs.run_at(NEAR, ("in", "attn", *UNITS), keep_graph=True)
        sites = [(b, "mlp" if unit == runs.shape[2] - 1 else "attn") for _, b, unit in cells]
        self.reads = torch.cat([self.slopes[k][at] for k, at in zip(sites, covered, strict=True)])
        self.depths = self.writes.new_tensor([b + 0.5 if at == "mlp" else b for b, at in sites])

    def _by_node(self, values: Float[Tensor, "write ..."]) -> Float[Tensor, "batch node ..."]:
        sums = values.new_zeros(len(self.runs.rows), len(self.cells), *values.shape[1:])
        return sums.index_put_((self.row, self.node), values, accumulate=True)

    def through(self, slope: State) -> Float[Tensor, "batch node"]:
        """Each node's effect by way of a gradient in the stream."""
        return self._by_node((self.writes * slope[self.row, self.token]).sum(-1))

    def _inputs(self, cell: Cell) -> Iterator[tuple[Into, State, float]]:
        """A node's gradient at each input, and the depth of the first writes that come too late."""
        (key, at), block = self.runs.output(cell), cell[1]
        output, slope, state = self.seen[key], self.slopes[key] * at, self.seen[block, "in"]
        if key[1] == "z":
            parts = [self.seen[block, into] for into in INTO[:3]]
            for into, part, inner in zip(INTO, parts, _back(output, parts, slope), strict=False):
                yield into, _back(part, [state], inner)[0], block
        elif (middle := _back(output, [self.seen[block, "attn"]], slope)[0]) is not None:
            yield "mlp", middle, block + 0.5
        else:  # it runs beside the attention
            yield "mlp", _back(output, [state], slope)[0], block

    def edges(self) -> Float[Tensor, "batch source target into"]:
        count = len(self.cells)
        found = self.writes.new_zeros(len(self.runs.rows), count, count, len(INTO))
        for target, cell in enumerate(self.cells):
            for into, slope, late in self._inputs(cell):
                found[:, :, target, INTO.index(into)] = self.through(slope) * (self.depths < late)
        return found

    def channels(self, book: Codebook, node: int, boundary: int) -> Float[Tensor, "batch 2 rank"]:
        """A node's effect through each channel of a boundary, and how much of each it writes."""
        own, maps = self.node == node, book.widened(boundary)
        amounts = linear(book.lm.centre(self.writes[own]), maps.read)
        effects = amounts * linear(book.lm.centre(self.reads[own]), maps.write.T)
        sums = amounts.new_zeros(len(self.runs.rows), 2, maps.rank)
        return sums.index_add_(0, self.row[own], torch.stack([effects, amounts], 1))

    def words(self, row: int) -> list[list[str]]:
        return words(self.runs.runner, *(self._by_node(x)[row] for x in (self.writes, self.reads)))


def _back(output: Tensor, inputs: list[Tensor], slope: Tensor) -> Any:
    return torch.autograd.grad(output, inputs, slope, retain_graph=True, allow_unused=True)


def words(
    runner: Runner, writes: Float[Tensor, "node d_model"], slopes: Float[Tensor, "node d_model"]
) -> list[list[str]]:
    """The tokens that each write raises, and that the score depends on there.

    Both must stand out further than the best token of a vocabulary would by chance.
    """
    logits = linear(runner.lm.centre(torch.stack([writes, slopes])), token_directions(runner))
    raised, read = (logits - logits.mean(-1, keepdim=True)) / logits.std(-1, keepdim=True)
    bar = scipy.stats.norm.isf(LEVEL / logits.shape[-1])
    best = (raised * (read.abs() > bar)).topk(min(WORDS, logits.shape[-1]))
    return [runner.lm.spell(ids[s > bar].tolist()) for s, ids in zip(*best, strict=True)]


def attention(lm: LanguageModel, tokens: list[int]) -> Callable[[int, int, int], Attention | None]:
    """By token, block and head. Heads rest on the first token, so any other is preferred."""
    found, spelt = dict[int, tuple[Tensor, Tensor]](), lm.spell(tokens)

    def note(block: int, pattern: Tensor, hook: Any) -> None:
        index = F.pad(pattern[0, ..., 1:], (1, 0), value=IDLE).argmax(-1, keepdim=True)
        found[block] = index.cpu(), pattern[0].gather(-1, index).cpu()

    def attends(token: int, block: int, head: int) -> Attention | None:
        if block not in found:  # a fused attention kernel makes no pattern
            return None
        index, weight = (values[head, token] for values in found[block])
        return Attention(int(index), spelt[int(index)], float(weight))

    hooks = [(f"blocks.{b}.attn.hook_pattern", partial(note, b)) for b in range(lm.n_layers)]
    with lm.model.hooks(fwd_hooks=hooks):
        lm.trunk(*lm.batch(torch.tensor(tokens)), lm.n_layers)
    return attends
