"""One boundary's account: a `Tally` adds up its items' effects, and a `Ledger` holds them."""

import base64
from collections import defaultdict
from dataclasses import dataclass, field, fields
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import scipy.stats
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._jobs import storage
from babel_lens._maths.kernels import linear
from babel_lens._maths.stats import LEVEL, Estimate, block_mean, ratio_of_sums, whole_number
from babel_lens.codebook import Codebook
from babel_lens.explain.items import DARK, SUMS, UNPAIRED, Axes, Parts, Reader
from babel_lens.explain.paths import Contrast
from babel_lens.explain.questions import Position
from babel_lens.lexicon.direction import Direction, labelling
from babel_lens.lexicon.entries import Channel

TOP = 20
LEAST_DIFFERENCE = 0.25  # nats; a share of less would mostly show how small it is


@dataclass(frozen=True)
class Item(Direction):
    """One direction of the state, at one `boundary` and `position`, with its `effect` on the score.

    `change` is how much more of it the prompt has than the baseline: in standard deviations for a
    channel. Over several pairs, `change` is its mean size, `effect` is a mean with a 95% interval
    from `low` to `high`, and a question's direction lists its nearest named `channels`.
    """

    boundary: int
    position: Position
    effect: float
    change: float
    low: float | None = None
    high: float | None = None
    channels: list[str] = field(default_factory=list)


@dataclass
class Ledger:
    """One boundary's items, strongest first, and the means to rebuild the change that they make."""

    boundary: int
    positions: list[Position]  # by slot
    rows: pd.DataFrame  # slot, id, effect, change and, of several questions, low and high
    directions: dict[str, Direction]
    reader: Reader | None  # a file keeps only `Axes`
    own: Parts | None  # of a single question, so that its hooks need no further run
    reads: dict[str, Tensor] = field(default_factory=dict)  # the vector that reads each channel
    near: dict[str, list[str]] = field(default_factory=dict)  # the channels nearest to each axis

    def top(self, count: int | None) -> pd.DataFrame:
        """The strongest rows that are not dark, or all of them."""
        readable = self.rows[~self.rows.id.isin([DARK.id, UNPAIRED.id])]
        return readable if count is None else readable[: whole_number(count, "top")]

    def items(self, rows: pd.DataFrame) -> list[Item]:
        def item(slot: int, id: str, **figures: Any) -> Item:
            own, near = _shown(self.directions[id]) | figures, self.near.get(id, [])
            return Item(**own, boundary=self.boundary, position=self.positions[slot], channels=near)

        return [item(**row) for row in rows.to_dict("records")]

    def frame(self) -> pd.DataFrame:
        """The fields of all its items, but for their nearest channels."""
        found = self.rows.merge(pd.DataFrame(map(_shown, self.directions.values())), "left", "id")
        positions = found.slot.map(dict(enumerate(self.positions)))
        found = found.assign(boundary=self.boundary, position=positions)
        return found[[one.name for one in fields(Item) if one.name in found]]


def _shown(direction: Direction) -> dict[str, Any]:
    """A label that failed its test gives way to the caption."""
    return labelling(direction) | {"label": direction.meaning or direction.caption}


@dataclass(frozen=True)
class StoredLedger:
    rows: dict[str, list[Any]]
    directions: list[Direction]
    columns: list[str]  # the ids of a single question's parts
    near: dict[str, list[str]]
    tensors: str  # safetensors, in base 64

    @classmethod
    def of(cls, ledger: Ledger) -> "StoredLedger":
        reads, own = ledger.reads, ledger.own
        tensors = {f"read.{k}": reads[k].clone() for k in ledger.top(TOP).id if k in reads}
        if isinstance(source := own or ledger.reader, Parts | Axes):
            tensors |= {k: v for k, v in vars(source).items() if isinstance(v, Tensor)}
        columns = [direction.id for direction in own.directions] if own else []
        directions = [Direction(**labelling(one)) for one in ledger.directions.values()]
        data = base64.b64encode(storage.tensor_bytes(tensors)).decode()
        return cls(ledger.rows.to_dict("list"), directions, columns, ledger.near, data)

    def opened(self, b: int, positions: list[Position]) -> Ledger:
        tensors = safetensors.torch.load(base64.b64decode(self.tensors))
        known, reads = {d.id: d for d in self.directions}, storage.group(tensors, "read")
        axes = Axes(tensors["slots"], tensors["vectors"]) if "slots" in tensors else None
        columns = [known[name] for name in self.columns]
        own = Parts(columns, tensors["amounts"], tensors["vectors"]) if columns else None
        return Ledger(b, positions, pd.DataFrame(self.rows), known, axes, own, reads, self.near)


@dataclass(frozen=True)
class Balance:
    """One boundary's sums: `difference` = `directions` + `channels` + `tasks` + `words` + `dark` +
    `error`. `unpaired` is the part of `dark` that is due to the prompts' different lengths.

    `patched` is how far the score moved in a real run with the top 20 items restored to the
    baseline. If there is none, or it lacks their tokens, they are removed from the prompt. `share`
    is that over the difference, and is None if the difference is too small. Over several pairs,
    each is patched with items that were found and chosen without it.
    """

    difference: float
    directions: float
    channels: float
    tasks: float
    words: float
    dark: float
    error: float
    patched: float
    unpaired: float
    share: Estimate | None

    @classmethod
    def of(cls, ledger: Ledger, differences: Tensor, patched: Tensor) -> "Balance":
        """From a `ledger` and the `differences`. The first few were `patched`, and moved so."""
        effects, sums = ledger.rows.groupby("id").effect.sum(), dict.fromkeys(SUMS.values(), 0.0)
        for name, effect in effects.items():
            sums[SUMS[ledger.directions[name].kind]] += effect
        unpaired = float(effects.get(UNPAIRED.id, 0))
        total, checked = float(differences.mean()), differences[: len(patched)]
        gap = block_mean(checked)
        is_clear = abs(gap.mean) >= LEAST_DIFFERENCE and (gap.low or 1) * (gap.high or 1) > 0
        share = ratio_of_sums(patched, checked) if is_clear else None
        rest = {"error": total - sum(sums.values()), "patched": float(patched.mean())}
        return cls(difference=total, unpaired=unpaired, share=share, **sums, **rest)

    @property
    def closed(self) -> float | None:
        """The `share`, without its interval."""
        return self.share.mean if self.share else None


class Tally:
    """Each item's sums over the questions so far, at one boundary.

    They are sparse, by slot and by the number of the direction. The dark ones come first.
    """

    def __init__(self, b: int, reader: Reader, held: list[Contrast]) -> None:
        self.b, self.reader = b, reader
        self.directions = {DARK.id: DARK, UNPAIRED.id: UNPAIRED}
        self.sums = _summed(torch.zeros(2, 0, dtype=torch.long), torch.zeros(0, 3))
        self.own = self._parts(held[0]) if len(held) == len(held[0].batch) == 1 else None
        self.asked = defaultdict[frozenset, list[Tensor]](list)  # each pair's sums, and its twins'
        for contrast in held:
            for question, sums in zip(contrast.batch.questions, self.add(contrast), strict=True):
                self.asked[question.prompts].append(sums)

    def _parts(self, contrast: Contrast) -> Parts:
        return self.reader(contrast, self.b).with_dark(contrast.change(self.b))

    def add(self, contrast: Contrast) -> list[Tensor]:
        """Count a batch in. Returns each question's effects, changes and squared effects."""
        parts, integral = self.own or self._parts(contrast), contrast.integrals[self.b]
        self.directions |= {direction.id: direction for direction in parts.directions}
        numbers = {name: number for number, name in enumerate(self.directions)}
        token, part = parts.amounts.nonzero().T
        change = parts.amounts[token, part]
        effect = change * linear(integral.slope, parts.vectors)[token, part]
        number = part.new_tensor([numbers[d.id] for d in parts.directions])[part]
        if not contrast.is_aligned:  # then the line does not start at the baseline's own score
            last = contrast.rows.bincount().cumsum(0) - 1
            token, number = torch.cat([token, last]), F.pad(number, (0, len(last)), value=1)
            effect = torch.cat([effect, integral.score - contrast.scores[1]])
            change = F.pad(change, (0, len(last)), value=1)
        places, found = torch.stack([contrast.slots[token], number]).cpu(), []
        for row in range(len(contrast.batch)):
            own = (contrast.rows[token] == row).cpu()
            sums = _summed(places[:, own], torch.stack([effect, change], 1).cpu()[own])
            effects, changes = sums.values().T
            values = [effects, changes if self.own else changes.abs(), effects**2]
            found.append(_summed(sums.indices(), torch.stack(values, 1)))
        self.sums = sum(found, self.sums).coalesce()
        return found

    def top_vector(self, contrast: Contrast) -> Tensor:
        """What the top items make up. Of several pairs, none has a say in which are its top."""
        parts, vectors, ids = self.own or self.reader(contrast, self.b), [], list(self.directions)
        for member, question in zip(contrast.batch.numbers, contrast.batch.questions, strict=True):
            twins = self.asked[question.prompts] if len(self.asked) > 1 else []
            sums = reduce(torch.sub, twins, self.sums).coalesce()
            readable = sums.indices()[1] > 1
            order = sums.values()[readable, 0].abs().argsort(descending=True, stable=True)[:TOP]
            keys = [(slot, ids[n]) for slot, n in sums.indices()[:, readable][:, order].T.tolist()]
            vectors.append(parts.only(keys, contrast.slots) * (contrast.members == member)[:, None])
        return torch.stack(vectors).sum(0)

    def ledger(self, book: Codebook, positions: list[Position], count: int) -> Ledger:
        order = self.sums.values()[:, 0].abs().argsort(descending=True, stable=True)
        slot, number = self.sums.indices()[:, order].numpy()
        effect, change, square = self.sums.values()[order].T.numpy() / count
        ids = np.array(list(self.directions))[number]
        rows = pd.DataFrame({"slot": slot, "id": ids, "effect": effect, "change": change})
        if count > 1:
            spread = np.sqrt((square - effect**2).clip(0) / (count - 1))
            margin = scipy.stats.t.isf(LEVEL / 2, count - 1) * spread
            rows = rows.assign(low=effect - margin, high=effect + margin)
        ledger = Ledger(self.b, positions, rows, self.directions, self.reader, self.own)
        if isinstance(axes := self.reader, Axes):
            labelled, ledger.near = axes.told(book, self.b, ledger.top(TOP).id)
            ledger.directions |= labelled
            ledger.reader = Axes(axes.slots, axes.vectors[-1:].clone())  # the set for other pairs
        elif channels := [one for one in self.directions.values() if isinstance(one, Channel)]:
            read = book.widened(self.b).read
            ledger.reads = {channel.id: read[channel.index] for channel in channels}
        return ledger


def _summed(places: Int[Tensor, "2 entry"], values: Float[Tensor, "entry k"]) -> Tensor:
    size = 2**24, 2**32, values.shape[1]
    return torch.sparse_coo_tensor(places, values.double(), size, check_invariants=False).coalesce()
