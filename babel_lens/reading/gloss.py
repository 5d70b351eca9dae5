"""A gloss, which is a text's reading: each channel's z-score at each token."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from rich.text import Text
from torch import Tensor

from babel_lens._display import plots, tables
from babel_lens._jobs.storage import Folder, path_of, replaceable, write_bytes
from babel_lens._maths.stats import whole_number
from babel_lens.codec.words import Words
from babel_lens.data.textfiles import read_text
from babel_lens.errors import BabelError, visible
from babel_lens.lexicon.direction import Direction, unlabelled, word
from babel_lens.reading import parsing

ACTIVE = 2.0  # sigmas
STRONG = 4.0  # a channel with a meaning is always printed from here on
NEIGHBOURS = 2  # tokens on either side, from which a token is told apart
EXPLAINED = 5  # per token and boundary, the strongest channels get a line and a label each
SHOWN_TOKENS = 200
PLOTTED_TOKENS = 24
FIRST_TOKEN = "(first position: a special state, not described)"
LEGEND = """\
boundary  how many of the model's blocks the token has passed through
channel   one direction of the state; those that set the token apart from its neighbours come first
z         how far it is above (+) or below (-) its usual value, in standard deviations
what      a label, or the tokens that set it off: 'on: a b -> c' is high on a and b, and promotes c
(unread)  no label of this channel has passed its test; its `examples` show where it is high
missed    the share of the state that no channel holds"""
FULL_LEGEND = """\
b6.t2     a task channel: it was added for one behaviour, and the strongest either way is listed
words     tokens that the rest of the state points towards (+) or away from (-), beyond chance"""


class Token(NamedTuple):
    """A real token of a reading. Its `position` is its `column`, less any padding before it."""

    row: int
    column: int
    position: int
    id: int
    text: str


class Value(NamedTuple):
    """One direction's value at one token."""

    direction: Direction
    z: float

    @property
    def caption(self) -> str:
        """A label describes a channel's high side."""
        about = self.direction
        return f"less: {about.caption}" if about.meaning and self.z < 0 else about.caption

    def to_dict(self) -> dict[str, Any]:
        about = self.direction
        return {"id": about.id, "z": self.z, "label": about.caption, "verdict": about.verdict}


@dataclass(frozen=True, repr=False, eq=False)
class Gloss(tables.Shown):
    """`z[boundary]` is in standard deviations from each channel's mean.

    A full reading also has `tasks[boundary]`, the same for task channels, and `words[boundary]`.
    `unread[boundary]` is the share of each state's squared distance from the mean that the codec
    misses. It is empty for a gloss that came from text, which has no true state to compare with.
    """

    tokens: Int[Tensor, "batch pos"]
    mask: Bool[Tensor, "batch pos"]
    z: dict[int, Float[Tensor, "batch pos channel"]]
    lexicon_hash: str
    _directions: Mapping[int, Sequence[Direction]] = field(default_factory=dict)  # of its columns
    tasks: dict[int, Float[Tensor, "batch pos task"]] = field(default_factory=dict)
    words: dict[int, Words] = field(default_factory=dict)
    unread: dict[int, Float[Tensor, "batch pos"]] = field(default_factory=dict)
    _spelling: dict[int, str] = field(default_factory=dict)  # by token id

    def __repr__(self) -> str:
        return f"<Gloss of {int(self.mask.sum())} tokens at boundaries {list(self.z)}>"

    def columns(self, boundary: int) -> Float[Tensor, "batch pos column"]:
        """The channels' z-scores at `boundary`, and then those of any task channels."""
        return torch.cat([z[boundary] for z in (self.z, self.tasks) if boundary in z], -1)

    def to_text(self, *, decimals: int = 1, strongest: int | None = None) -> str:
        """Text that a person can edit, with z-scores rounded to `decimals`.

        `strongest` keeps only that many channels per token.
        """
        decimals = whole_number(decimals, "decimals", most=6)
        strongest = None if strongest is None else whole_number(strongest, "strongest")
        parsing.require_small(self.tokens.numel() * sum(z.shape[-1] for z in self.z.values()))
        lines = [f"babel-lens gloss {parsing.FORMAT}", f"lexicon {self.lexicon_hash}"]
        channels = {b: self._channels(b) for b in self.z}
        columns = {b: self.columns(b) for b in self.z}
        for b, z in self.z.items():
            rank, tasks = z.shape[-1], columns[b].shape[-1] - z.shape[-1]
            axes = "coordinates" if ".c" in channels[b][0].id else "channels"
            full = f" tasks {tasks}" if b in self.words else ""
            lines.append(f"boundary {b} {axes} {rank}{full}")
        lines.append(
            "# Values are in standard deviations. A channel that is left out is at 0, its mean."
        )
        form = f"%s=%+.{decimals}f"
        for token in self._tokens():
            lines += ["", "row"] if token.position == 0 else []
            lines.append(f"token {token.id}  # {token.text!r}")
            for b, z in columns.items():
                values = z[token.row, token.column].round(decimals=decimals)
                order = values.abs().argsort(descending=True, stable=True)
                kept = order[: int(values.count_nonzero())][:strongest].tolist()
                numbers = values.tolist()
                pairs = [form % (channels[b][index].id, numbers[index]) for index in kept]
                for index, pair in zip(kept[:EXPLAINED], pairs, strict=False):
                    meaning = visible(channels[b][index].meaning)
                    lines.append(f"  {pair:<14}# {meaning}" if meaning else f"  {pair}")
                if pairs[EXPLAINED:]:
                    lines.append("  " + " ".join(pairs[EXPLAINED:]))
                for found, weight in self._words(b, token):
                    comment = f"  # {found.label!r}" if found.named else ""
                    lines.append("  " + form % (found.id, weight) + comment)
        text = "\n".join(lines) + "\n"
        parsing.require_short(len(text.encode()))  # what is written must open again
        return text

    @classmethod
    def from_text(cls, text: str) -> "Gloss":
        """Parse `text` as `to_text` writes it. A wrong line is named by its number."""
        return cls(**parsing.parse(text))

    def save(self, path: Folder, *, decimals: int = 1, strongest: int | None = None) -> None:
        """Write its text to the file `path`. `decimals` and `strongest` are as in `to_text`."""
        path = replaceable(path, "gloss", parsing.is_gloss)
        write_bytes(path, self.to_text(decimals=decimals, strongest=strongest).encode())

    @classmethod
    def load(cls, path: Folder) -> "Gloss":
        """Open the text file `path`, which `save` wrote and you may have edited."""
        return cls.from_text(read_text(path_of(path), parsing.MAX_MB))

    def _spelt(self, token: int) -> str:
        return self._spelling.get(token, f"<{token}>")

    def _channels(self, boundary: int) -> Sequence[Direction]:
        """One for each of its `columns`."""
        rank, tasks = (z[boundary].shape[-1] if boundary in z else 0 for z in (self.z, self.tasks))
        return self._directions.get(boundary) or unlabelled(boundary, rank, tasks, named=True)

    def _tokens(self) -> list[Token]:
        ids = self.tokens.tolist()
        return [
            Token(row, column, position, ids[row][column], self._spelt(ids[row][column]))
            for row, real in enumerate(self.mask)
            for position, column in enumerate(real.nonzero()[:, 0].tolist())
        ]

    def _words(self, boundary: int, token: Token) -> list[Value]:
        """Each word that is used here, with its weight. One that may be chance has no label."""
        parts = vars(self.words[boundary]).values() if boundary in self.words else []
        picks = zip(*(part[token.row, token.column].tolist() for part in parts), strict=True)
        found = [(word(boundary, n, self._spelt(n)), weight, shown) for n, weight, shown in picks]
        return [Value(w if shown else Direction("word", w.id, ""), z) for w, z, shown in found if z]

    def _tasks(self, b: int, token: Token) -> list[Value]:
        """The active task channels, strongest first."""
        values = self.tasks[b][token.row, token.column].tolist() if b in self.tasks else []
        found = map(Value, self._channels(b)[self.z[b].shape[-1] :], values)
        return sorted((one for one in found if abs(one.z) >= ACTIVE), key=lambda one: -abs(one.z))

    def _particular(self, boundary: int, token: Token, count: int) -> list[Value]:
        """The `count` channels that most set a token apart, then the strong ones with a meaning.

        By size alone, a channel for a text's start or its topic would lead at every token, so what
        the neighbours share is taken off. Channels that have a meaning come before the rest.
        """
        row, position = token.row, token.position
        z, channels = self.z[boundary][row, self.mask[row].bool()].float(), self._channels(boundary)
        own, near = z[position], range(position - NEIGHBOURS, position + NEIGHBOURS + 1)
        others = [p for p in near if p != position and 0 < p < len(z)]
        shared = (z[others].quantile(0.5, 0) * own.sign()).clamp(min=0) if others else 0
        order = (own.abs() - shared).argsort(descending=True, stable=True)
        active = order[own[order].abs() >= ACTIVE].tolist()
        found = [Value(channels[index], float(own[index])) for index in active]
        found.sort(key=lambda one: not one.direction.meaning)
        meant = [one for one in found if one.direction.meaning]
        least = min(STRONG, max((abs(one.z) for one in meant), default=0))
        return found[:count] + [one for one in meant[count:] if abs(one.z) >= least]

    def _missed(self, boundary: int, token: Token) -> float | None:
        return float(self.unread[boundary][token.row, token.column]) if self.unread else None

    def _at(self, b: int, token: Token) -> dict[str, Any]:
        values, channels = self.z[b][token.row, token.column], self._channels(b)
        top = values.topk(min(10, len(values)))
        found = map(Value, [channels[n] for n in top.indices.tolist()], top.values.tolist())
        active = [one.to_dict() for one in found if one.z >= ACTIVE]
        fields: dict[str, Any] = {"boundary": b, "unread": self._missed(b, token), "active": active}
        if b in self.words:
            fields["tasks"] = [one.to_dict() for one in self._tasks(b, token)]
            fields["words"] = [
                {"id": int(one.id.partition("w")[2]), "text": one.label, "weight": weight}
                for one, weight in self._words(b, token)
                if one.named
            ]
        return fields

    def to_dict(self) -> dict[str, Any]:
        tokens = [
            {"row": token.row, "position": token.position, "id": token.id, "text": token.text}
            | {"boundaries": [self._at(b, token) for b in self.z]}
            for token in self._tokens()
        ]
        return {"lexicon_hash": self.lexicon_hash, "tokens": tokens}

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each token and each channel or word that is read there."""
        tokens, parts, real = self._tokens(), [], self.mask.bool()
        rows = tables.frame({"row": t.row, "position": t.position, "token": t.text} for t in tokens)

        def about(one: Direction) -> dict[str, str | None]:
            label = one.caption if one.meaning or one.serves else None
            return {"id": one.id, "kind": one.kind, "label": label, "verdict": one.verdict}

        for b in self.z:
            channels = tables.frame(map(about, self._channels(b)))
            values = self.columns(b)[real].detach().float().flatten().numpy()
            parts.append(rows.assign(boundary=b).merge(channels, "cross").assign(value=values))
            words = [
                {"at": at, "boundary": b, **about(one), "value": weight}
                for at, token in enumerate(tokens)
                for one, weight in self._words(b, token)
            ]
            if words:
                parts.append(rows.join(tables.frame(words).set_index("at"), how="inner"))
        return pd.concat(parts, ignore_index=True)

    def plot(self, *, row: int = 0, start: int = 1) -> plots.Figure:
        """The channel that most sets each token apart, for 24 tokens of `row` from `start` on."""
        shown = [t for t in self._tokens() if t.row == row and t.position >= start][:PLOTTED_TOKENS]
        if not shown:
            raise BabelError(f"Row {row} of this gloss has no token from position {start} on.")
        boundaries, words = sorted(self.z, reverse=True), [token.text for token in shown]
        grid = [[self._particular(b, token, 5) for token in shown] for b in boundaries]

        def brief(one: Value) -> list[str]:
            name = one.caption if one.direction.meaning else one.direction.id
            return textwrap.wrap(visible(name), 13, max_lines=3, placeholder="…")

        def listing(token: str, b: int, found: list[Value]) -> list[str]:
            lines = [f"{one.direction.id}  {one.z:+.1f} sigmas  {one.caption}" for one in found]
            return [f"{token!r} at boundary {b}", *lines]

        return plots.heatmap(
            "The channel that most sets each token apart from its neighbours",
            ("token", [textwrap.wrap(repr(token), 12) for token in words]),
            ("boundary (blocks passed)", list(map(str, boundaries))),
            "sigmas from its mean",
            [[cell[0].z if cell else 0 for cell in cells] for cells in grid],
            text=[[brief(cell[0]) if cell else "" for cell in cells] for cells in grid],
            hover=[
                [listing(token, b, cell) for token, cell in zip(words, cells, strict=True)]
                for b, cells in zip(boundaries, grid, strict=True)
            ],
            limits=(-10, 10),
            row_height=50,
        ).update_layout(width=max(700, 170 + 98 * len(shown)), xaxis_tickangle=0)

    def _lines(self, b: int, token: Token) -> list[list[Any]]:
        count = 3 if len(self.z) == 1 else 2 if len(self.z) <= 4 else 1
        values = self._particular(b, token, count) + self._tasks(b, token)[:1]
        lines = [[one.direction.id, f"{one.z:+.1f}", one.caption] for one in values]
        words = [(one.label, z) for one, z in self._words(b, token) if one.named]
        if signed := [f"{'+' if weight > 0 else '-'}{text!r}" for text, weight in words]:
            lines.append(["words", "", " ".join(signed)])
        first, *rest = lines or [["", "", "(nothing stands out)"]]
        missed = f"{self._missed(b, token):.0%}" if self.unread else ""
        return [[b, *first, missed], *(["", *line, ""] for line in rest)]

    def __rich__(self) -> tables.Group:
        rows: list[list[object]] = []
        tokens, unsaid = self._tokens(), ["", "", "", FIRST_TOKEN, ""]
        for token in tokens[:SHOWN_TOKENS]:
            lines = (line for b in self.z for line in self._lines(b, token))
            first, *rest = lines if token.position else [unsaid]
            rows += [[Text(repr(token.text), style="bold"), *first], *(["", *r] for r in rest)]
        columns = ["token", "boundary", "channel", "z", "what it responds to", "missed"]
        notes = [LEGEND, FULL_LEGEND] if self.words else [LEGEND]
        if len(tokens) > SHOWN_TOKENS:
            notes.append(f"The first {SHOWN_TOKENS} of {len(tokens):,} tokens are shown.")
        return tables.stack(tables.table("", columns, rows), Text("\n".join(notes), style="dim"))
