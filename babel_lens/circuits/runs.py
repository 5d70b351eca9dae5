"""Runs of a batch of prompts in which any head or MLP can be held at its value on the baseline.

A *grid* has a number for each node, as [position, block, unit]. A block's units are its heads
and then its MLP.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from babel_lens._maths.stats import Estimate, ratio_of_sums
from babel_lens._model import Hooks, LanguageModel, Recording, Runner
from babel_lens._model.blocks import run_block
from babel_lens._model.fused import Block
from babel_lens.errors import BabelError
from babel_lens.explain.questions import Batch, Layout
from babel_lens.hooks.core import at_positions, edit_at, expecting, misplaced
from babel_lens.hooks.positions import Place

Key = tuple[int, str]  # a block, and a part of it: "in", which is its input, or one of SITES
Cell = tuple[int, int, int]  # a node's place in a grid
Edit = Callable[[Key, Tensor], Tensor]
Seen = dict[Key, Tensor]
State = Float[Tensor, "batch pos d_model"]
Grid = Float[Tensor, "*batch position block unit"]

PARTS = {"hook_attn_out": "attn", "hook_mlp_out": "mlp"}
SITES = {part: f"attn.hook_{part}" for part in "qkvz"} | {v: k for k, v in PARTS.items()}
UNITS = {"z": slice(None, -1), "mlp": slice(-1, None)}  # the parts that are nodes' outputs


def site(key: Key) -> str:
    return f"blocks.{key[0]}.{SITES[key[1]]}"


def shape_of(lm: LanguageModel, layout: Layout) -> torch.Size:
    return torch.Size([len(layout.positions), lm.n_layers, lm.model.cfg.n_heads + 1])


def by_unit(output: Tensor) -> Float[Tensor, "batch pos unit width"]:
    """Heads' outputs as they are, and an MLP's as one unit."""
    return output.reshape(*output.shape[:2], -1, output.shape[-1])


class Runs:
    """With the fused copy, the tokens before the `first` that changes are run only once.

    States and outputs then start at that token. `blocks` may be a rougher copy.
    """

    def __init__(
        self, runner: Runner, batch: Batch, layout: Layout, blocks: list[Block] | None = None
    ) -> None:
        self.runner, self.batch, self.blocks = runner, batch, blocks or runner.replica or []
        self.recording, self.shape = runner.start(batch.tokens), shape_of(runner.lm, layout)
        self.first = min(q.changed.index(True) for q in batch.questions) if self.blocks else 0
        self.slots, self.mask = batch.slots(layout)[:, self.first :], batch.mask[:, self.first :]
        self.rows = torch.arange(len(batch), device=batch.device)
        earlier, self.start = self.recording.states[0].tensor_split([self.first], 1)
        self.past = [list[Tensor]() for _ in self.blocks]
        for block, past in zip(self.blocks if self.first else [], self.past, strict=False):
            earlier = block(earlier, past=past)

        other, seen = runner.start(batch.baseline.tokens), Seen()
        final = self.run(other.states[0][:, self.first :], seen.setdefault, recording=other)
        self.baseline_scores = self.score(final, batch.baseline)
        partner = self.rows[:, None], (batch.partner[:, self.first :] - self.first).clamp(min=0)
        self.held = {key: seen[key][partner] for key in seen if key[1] in (*UNITS, "in", "attn")}

    def run(
        self,
        state: State,
        edit: Edit,
        blocks: range | None = None,
        recording: Recording | None = None,
    ) -> State:
        """The state after some `blocks`, by default all, whose parts pass through `edit`."""
        lm, arguments = self.runner.lm, (recording or self.recording).arguments

        def hook(key: Key, value: Tensor, hook: Any) -> Tensor:
            # The host misjudges a head's width where it is not that of its queries.
            shape = (*value.shape[:2], self.shape[2] - 1, -1) if key[1] == "z" else value.shape
            return edit(key, value.float().to(lm.device).reshape(shape)).to(value).view_as(value)

        def fused(b: int, name: str, value: Tensor) -> Tensor:
            return hook((b, PARTS.get(name.split(".")[-1], name)), value, None)

        for b in range(lm.n_layers) if blocks is None else blocks:
            state = edit((b, "in"), state)
            if self.blocks:
                through = partial(fused, b)
                state = self.blocks[b](state, None, through, [*self.past[b]], inner=through)
            else:
                hooks = [(site((b, part)), partial(hook, (b, part))) for part in SITES]
                with lm.model.hooks(fwd_hooks=hooks):
                    state = run_block(lm, b, state, arguments[b])
        return edit((b + 1, "in"), state)

    def score(self, final: State, batch: Batch | None = None) -> Float[Tensor, "batch"]:
        return (batch or self.batch).score(self.runner.head, F.pad(final, (0, 0, self.first, 0)))

    @cached_property
    @torch.no_grad()
    def own(self) -> Seen:
        """The prompts' values of the parts that are `held` for the baselines."""
        seen = Seen()
        self.run(self.start, seen.setdefault)
        return {key: seen[key] for key in self.held}

    @cached_property
    @torch.no_grad()
    def scores(self) -> Float[Tensor, "batch"]:
        """On the prompts, as they are."""
        return self.score(self.own[self.shape[1], "in"])

    @property
    def gaps(self) -> Float[Tensor, "batch"]:
        return self.scores - self.baseline_scores

    def change(self, key: Key) -> Tensor:
        """From the baseline to the prompt."""
        return self.own[key] - self.held[key]

    @torch.enable_grad()
    def run_at(self, where: float, parts: Collection[str], keep_graph: bool) -> tuple[Seen, Seen]:
        """A run from `where` on the line from the baseline, at 0, to the prompt, at 1.

        It gives all that the run saw, and the score's gradient at these `parts` of every block.
        """
        start, seen = self.held[0, "in"].lerp(self.start, where).requires_grad_(), Seen()
        score = self.score(self.run(start, seen.setdefault)).sum()
        keys = [key for key in seen if key[1] in parts]
        slopes = torch.autograd.grad(score, [seen[key] for key in keys], retain_graph=keep_graph)
        return seen, dict(zip(keys, slopes, strict=True))

    def output(self, cell: Cell) -> tuple[Key, Bool[Tensor, "batch pos ..."]]:
        """The part that holds a node's output, and where in that part it is."""
        (position, block, unit), heads = cell, self.shape[2] - 1
        at = ((self.slots == position) & self.mask)[..., None]
        if unit == heads:
            return (block, "mlp"), at
        return (block, "z"), (at & (torch.arange(heads, device=at.device) == unit))[..., None]

    def _within(self, block: int, fixed: Seen, less: State | int = 0) -> Seen:
        """One block's parts, when some are `fixed`, and its input is `less` by so much."""
        self.run(self.own[block, "in"] - less, fixed.setdefault, range(block, block + 1))
        return fixed

    def write(self, cell: Cell) -> State:
        """A node's change in the stream. A head's is what its block then lacks, after any norm."""
        (key, at), block = self.output(cell), cell[1]
        if key[1] == "mlp":
            return self.change(key) * at
        without = self._within(block, {key: self.held[key].where(at, self.own[key])})
        return self.own[block, "attn"] - without[block, "attn"]

    def node_patch(self, cell: Cell, outputs: Seen | None = None) -> Float[Tensor, "batch"]:
        """The score lost when one node's output is the baseline's, or is taken from `outputs`."""
        (key, at), block = self.output(cell), cell[1]
        fixed = {key: (outputs or self.held)[key].where(at, self.own[key])}
        final = self.run(self.own[block, "in"], fixed.get, range(block, self.shape[1]))
        return self.scores - self.score(final)

    def edge_patch(self, source: Cell, target: Cell, into: str) -> Float[Tensor, "batch"]:
        """The score lost when one input of the target sees the source as on the baseline."""
        block, attention = target[1], (target[1], "attn")
        parts = self._within(block, {attention: self.own[attention]}, less=self.write(source))
        if into != "mlp":
            parts = self._within(block, {(block, into): parts[block, into]})
        return self.node_patch(target, parts)

    def scores_with(self, gates: Grid) -> Float[Tensor, "batch"]:
        """A node whose gate is 1 runs as usual. One whose gate is 0 is held at the baseline."""
        blocks = self._by_token(gates).unbind(2)

        def hold(key: Key, value: Tensor) -> Tensor:
            if key[1] not in UNITS:
                return value
            gate = blocks[key[0]][..., UNITS[key[1]], None]
            return by_unit(self.held[key]).lerp(by_unit(value), gate).reshape(value.shape)

        return self.score(self.run(self.start, hold))

    def hooks(self, gates: Grid) -> Hooks:
        """The same as `scores_with`, for the user's own run of these prompts, padded in any way."""
        shut = (1 - self._by_token(gates)) * self.mask[..., None, None]
        found, prompts = Hooks(), [question.tokens for question in self.batch.questions]
        lengths = (self.batch.last + 1).cpu()
        for key in self.held:
            if key[1] in UNITS and (gate := shut[:, :, key[0], UNITS[key[1]], None]).any():
                parts = torch.broadcast_tensors(by_unit(self.held[key]), gate)
                held, weight = (F.pad(part.flatten(2), (0, 0, self.first, 0)) for part in parts)
                found += _holding(site(key), held, weight, lengths)
        return found and expecting(self.runner.lm, prompts) + found

    def _by_token(self, gates: Grid) -> Float[Tensor, "batch pos block unit"]:
        each = gates.to(self.start).expand(len(self.rows), *self.shape)
        return each[self.rows[:, None], self.slots]


def _holding(name: str, held: State, shut: State, lengths: Int[Tensor, "batch"]) -> Hooks:
    def change(output: Tensor, place: Place) -> Tensor:
        target, weight = (at_positions(place.per_row(x), place.index) for x in (held, shut))
        if not place.column[0, 0] and (place.prompt_length()[:, 0] < place.per_row(lengths)).any():
            raise misplaced(lengths)  # even where hook_embed, and so `expecting`, does not fire
        return (target.to(output) - output) * weight.to(output)

    ((_, apply),) = edit_at(name, change, None, None)

    def hold(output: Tensor, hook: Any) -> Tensor:
        flat = output.flatten(-2) if name.endswith("z") else output
        return apply(flat, hook).reshape(output.shape)

    return [(name, hold)]


def shares(every: Iterable[Runs], gates: Sequence[Grid]) -> list[Estimate]:
    """For each grid of gates, the share of the gap between baselines and prompts that remains."""
    found = [
        torch.stack([runs.scores, *map(runs.scores_with, gates)]) - runs.baseline_scores
        for runs in every
    ]
    gaps, *kept = torch.cat(found, 1)
    if not gaps.sum():
        raise BabelError("These prompts score the same as their baselines, so no share is defined.")
    return [ratio_of_sums(one, gaps) for one in kept]


def faithfulness(share: Estimate) -> Estimate:
    """1 - |1 - share|, since overshooting is as bad as falling short."""
    if share.low is None or share.high is None:
        return Estimate(1 - abs(1 - share.mean))
    nearest = min(max(1, share.low), share.high)
    mean, best, *ends = (1.0 - abs(1 - x) for x in (share.mean, nearest, share.low, share.high))
    return Estimate(mean, min(ends), best)
