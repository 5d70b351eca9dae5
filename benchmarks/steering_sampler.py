"""Samples under many pushes at once, each row with its cost. The steering benchmarks share it.

A clean twin of each row runs beside it from the boundary on, so the KL needs no second pass.
Products are in bfloat16 where the processor has it, which costs GPT-2 0.005 nats.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from babel_lens._model import Runner
from babel_lens._model.fused import replicate

TEMPERATURE, TOP_K = 0.7, 40
LOOP = 0.25  # a sample loops if more than this share of its pairs of tokens are repeats
ROWS = 128  # at a time
SLOPE = 2.5  # the power of its length that a push's cost follows, until it has been measured


@dataclass
class Sample:
    text: str
    ended: bool
    tokens: int
    kl: float  # summed over the tokens, as is the surprisal
    surprisal: float  # of the unsteered model
    loops: bool


def per_token(samples: list[Sample], name: str) -> float:
    return sum(getattr(one, name) for one in samples) / sum(one.tokens for one in samples)


def keeper(folder: Path) -> Callable[[str, Callable[[], Any]], Any]:
    """Keeps each step's plain data under its name, so that a stopped run can go on."""
    folder.mkdir(parents=True, exist_ok=True)

    def kept(name: str, compute: Callable[[], Any]) -> Any:
        if not (path := folder / f"{name}.json").exists():
            path.write_text(json.dumps(compute()))
        return json.loads(path.read_text())

    return kept


class Cached:
    """A fused block with room for the keys and values of `width` columns."""

    def __init__(self, block, width: int) -> None:
        self.block, self.width, self.memory, self.at = block, width, None, 0

    def __call__(self, x: Tensor, positions: Tensor, allowed: Tensor) -> Tensor:
        block, end = self.block, self.at + x.shape[1]
        normed = block.norm_attn(x)
        q, k, v = (f(normed).unflatten(-1, (-1, block.d_head)).transpose(1, 2) for f in block.qkv)
        if block.rotary:
            q, k = block.rotary(q, positions), block.rotary(k, positions)
        if self.memory is None:
            self.memory = x.new_empty(2, *k.shape[:2], self.width, block.d_head)
        self.memory[:, :, :, self.at : end], self.at = torch.stack([k, v]), end
        group = q.shape[1] // k.shape[1]
        grouped = q.float().reshape(len(q), k.shape[1], -1, block.d_head)
        mixed = F.scaled_dot_product_attention(
            grouped, *self.memory[:, :, :, :end], attn_mask=allowed.repeat(1, 1, group, 1)
        )
        attention = block.attn_out(mixed.reshape(q.shape).transpose(1, 2).flatten(2))
        return block._write(x, attention)  # noqa: SLF001

    def take(self, rows: Tensor) -> None:
        self.memory = self.memory[:, rows]


class Sampler:
    def __init__(self, model) -> None:
        runner = Runner(model)
        dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32  # noqa: SLF001
        self.runner, self.lm = runner, runner.lm
        self.ends = torch.tensor(self.lm.end_tokens if self.lm.has_turns else [], dtype=torch.long)
        self.blocks, self.head = replicate(self.lm, dtype), runner.head.shortened(dtype, False)
        rotary = self.blocks[0].rotary
        self.places = 0 * self.lm.model.W_E[:1].expand(1024, -1) if rotary else model.W_pos

    def __call__(
        self, prompts: list, boundary: int, pushes: Tensor, count: int, seed: int = 0
    ) -> list[list[Sample]]:
        """For each push, a sample of `count` tokens after each prompt."""
        found, each = [], max(1, ROWS // len(prompts))
        for number, some in enumerate(pushes.split(each)):
            found += self._batch(prompts, boundary, some, count, 1000 * seed + number)
        return [found[i : i + len(prompts)] for i in range(0, len(found), len(prompts))]

    def dosed(
        self, prompts: list, boundary: int, pushes: Tensor, count: int, nats: float, rounds: int = 1
    ) -> Tensor:
        """The pushes, each scaled so that it costs about `nats` on its own samples."""
        for seed in range(100, 100 + rounds):
            pushes = self.corrected(pushes, self(prompts, boundary, pushes, count, seed), nats)
        return pushes

    @staticmethod
    def corrected(pushes: Tensor, samples: list[list[Sample]], nats: float) -> Tensor:
        costs = torch.tensor([per_token(some, "kl") for some in samples])
        return pushes * ((nats / costs) ** (1 / SLOPE)).clamp(0.4, 2.5)[:, None]

    @torch.no_grad()
    def _batch(self, prompts: list, boundary: int, pushes: Tensor, count: int, seed: int) -> list:
        distinct = [p for i, p in enumerate(prompts) if p not in prompts[:i]]
        tokens, mask = self.lm.batch(distinct)
        width, rng = tokens.shape[1], torch.Generator().manual_seed(seed)
        blocks = [Cached(block, width + count) for block in self.blocks]
        lower, upper = blocks[:boundary], blocks[boundary:]

        def run(blocks: list[Cached], x: Tensor, mask: Tensor) -> Tensor:
            columns, new = torch.arange(mask.shape[1]), slice(-x.shape[1], None)
            allowed = (columns <= columns[new, None]) & mask[:, None] | (
                columns == columns[new, None]
            )
            for block in blocks:
                x = block(x, (mask.cumsum(1) - 1)[:, new], allowed[:, None])
            return x

        def embed(tokens: Tensor, mask: Tensor) -> Tensor:
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            return self.lm.model.W_E[tokens] + self.places[positions]

        # Each distinct prompt is read once clean, and once under each push.
        state = run(lower, embed(tokens, mask), mask)
        added = F.pad(pushes, (0, 0, 1, 0))[:, None, None] * (mask.cumsum(1) > 1)[..., None]
        last = run(upper, (state + added).flatten(0, 1), mask.repeat(len(added), 1))[:, -1]
        own = torch.tensor(list(map(distinct.index, prompts))).repeat(len(pushes))
        push = torch.arange(len(pushes)).repeat_interleave(len(prompts))
        below, above = own, torch.cat([own, own + (push + 1) * len(distinct)])
        last, mask, added, live = last[above], mask[own], pushes[push], torch.arange(len(own))
        rows = torch.full((len(own), count), -1)
        totals, done = torch.zeros(2, len(own)), torch.zeros(len(own), dtype=torch.bool)
        for step in range(count):
            clean, pushed = self.head.logits(self.head.norm(last)).log_softmax(-1).chunk(2)
            top = pushed.topk(TOP_K)
            drawn = torch.multinomial((top.values / TEMPERATURE).softmax(1), 1, generator=rng)
            new = top.indices.gather(1, drawn)
            costs = [(clean.exp() * (clean - pushed)).sum(1), -clean.gather(1, new)[:, 0]]
            totals[:, live] += torch.stack(costs) * ~done
            rows[live, step] = new[:, 0].masked_fill(done, -1)
            done |= torch.isin(new[:, 0], self.ends)
            if done.all() or step == count - 1:
                break
            if step and done.float().mean() > 0.15:  # rows that have ended leave the batch
                (below,) = (~done).nonzero(as_tuple=True)
                above = torch.cat([below, below + len(done)])
                live, new, mask, added, done = (x[below] for x in (live, new, mask, added, done))
            if below is not None:
                for block in blocks:
                    block.take(below if block in lower else above)
            below, mask = None, F.pad(mask, (0, 1), value=True)
            state = run(lower, embed(new, mask), mask)
            last = run(upper, torch.cat([state, state + added[:, None]]), mask.repeat(2, 1))[:, 0]
        return [self._sample(row[row >= 0], *t) for row, t in zip(rows, totals.T, strict=True)]

    def _sample(self, ids: Tensor, kl: Tensor, surprisal: Tensor) -> Sample:
        pairs = list(pairwise(ids.tolist()))
        loops = len(pairs) - len(set(pairs)) > LOOP * len(pairs)
        text = self.lm.tokenizer.decode(ids, skip_special_tokens=True)
        return Sample(text, ids[-1] in self.ends, len(ids), float(kl), float(surprisal), loops)
