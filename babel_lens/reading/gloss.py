"""A reading: each channel's z-score at each token. Its public name is `Gloss`."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from rich.text import Text
from torch import Tensor

from babel_lens._display import plots, tables
from babel_lens._jobs.storage import Folder, path_of, replaceable, write_bytes
from babel_lens.codec.words import Words
from babel_lens.data.textfiles import read_text
from babel_lens.errors import BabelError
from babel_lens.lexicon.entries import Entry
from babel_lens.lexicon.tasks import task_id, task_label
from babel_lens.reading import parsing

ACTIVE = 2.0  # sigmas
NEIGHBOURS = 2  # tokens on either side, from which a token is told apart
EXPLAINED = 5  # per token and boundary, the strongest channels get a line and a label each
SHOWN_TOKENS = 200
PLOTTED_TOKENS = 24
LEGEND = """\
boundary  how many of the model's blocks the token has passed through
channel   one direction of the state; those that set the token apart from its neighbours come first
z         how far it is above (+) or below (-) its usual value, in standard deviations
what      a label, or the tokens that set it off: 'on: a b -> c' is high on a and b, and promotes c
verdict   'named' if its trigger words predicted it on unseen text; if not, the label is a guess
unread    the share of the state that no channel holds"""
FULL_LEGEND = """\
b6.t2     a task channel: it was added for one behaviour, and the strongest either way is listed
words     tokens that the rest of the state points towards (+) or away from (-), beyond chance"""


@dataclass(frozen=True)
class Annotations:
    """What the model and the lexicon add to the bare numbers."""

    words: dict[int, str]
    entries: dict[int, dict[int, Entry]]  # by boundary and column; what is unnamed has none
    unread: dict[int, Float[Tensor, "batch pos"]]
    families: dict[int, list[str]]  # that the task channels serve


@dataclass(frozen=True, repr=False, eq=False)
class Gloss(tables.Shown):
    """`z[boundary]` is in standard deviations from each channel's mean.

    A full reading also has `tasks[boundary]`, the same for task channels, and `words[boundary]`.
    """

    tokens: Int[Tensor, "batch pos"]
    mask: Bool[Tensor, "batch pos"]
    z: dict[int, Float[Tensor, "batch pos channel"]]
    lexicon_hash: str
    _notes: Annotations | None = None
    tasks: dict[int, Float[Tensor, "batch pos task"]] = field(default_factory=dict)
    words: dict[int, Words] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<Gloss of {int(self.mask.sum())} tokens at boundaries {list(self.z)}>"

    @property
    def unread(self) -> dict[int, Float[Tensor, "batch pos"]]:
        """The share of each state's squared distance from the mean that the codec misses.

        It is empty for a gloss that came from text, which has no true state to compare with.
        """
        return self._notes.unread if self._notes else {}

    def columns(self, boundary: int) -> Float[Tensor, "batch pos column"]:
        """The channels' z-scores at `boundary`, and then those of any task channels."""
        return torch.cat([z[boundary] for z in (self.z, self.tasks) if boundary in z], -1)

    def to_text(self, *, decimals: int = 1, strongest: int | None = None) -> str:
        """Text that a person can edit, with z-scores rounded to `decimals`.

        `strongest` keeps only that many channels per token.
        """
        if not 0 <= decimals <= 6 or (strongest is not None and strongest < 0):
            raise BabelError("decimals must be from 0 to 6, and strongest must not be negative.")
        parsing.require_small(self.tokens.numel() * sum(z.shape[-1] for z in self.z.values()))
        lines = [f"babel-lens gloss {parsing.FORMAT}", f"lexicon {self.lexicon_hash}"]
        names, columns = {}, {b: self.columns(b) for b in self.z}
        for b, z in self.z.items():
            rank, tasks = z.shape[-1], columns[b].shape[-1] - z.shape[-1]
            lines.append(f"boundary {b} channels {rank}" + f" tasks {tasks}" * (b in self.words))
            names[b] = parsing.column_names(b, rank, tasks)
        lines.append(
            "# Values are in standard deviations. A channel that is left out is at 0, its mean."
        )
        form = f"%s=%+.{decimals}f"
        for row, column, position in self._places():
            token = int(self.tokens[row, column])
            lines += ["", "row"] if position == 0 else []
            lines.append(f"token {token}  # {self._word(token)!r}")
            for b, z in columns.items():
                values = z[row, column].round(decimals=decimals)
                order = values.abs().argsort(descending=True, stable=True)
                kept = order[: int(values.count_nonzero())][:strongest].tolist()
                numbers = values.tolist()
                pairs = [form % (names[b][index], numbers[index]) for index in kept]
                for index, pair in zip(kept[:EXPLAINED], pairs, strict=False):
                    entry = self._entry(b, index)
                    doubt = "" if entry is None or entry.named else f" ({entry.verdict})"
                    lines.append(
                        f"  {pair:<14}# {tables.visible(entry.label)}{doubt}"
                        if entry
                        else f"  {pair}"
                    )
                if pairs[EXPLAINED:]:
                    lines.append("  " + " ".join(pairs[EXPLAINED:]))
                for word, weight, shown in self._picks(b, row, column):
                    comment = f"  # {self._word(word)!r}" if shown else ""
                    lines.append("  " + form % (f"b{b}.w{word}", weight) + comment)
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

    def _word(self, token: int) -> str:
        return self._notes.words[token] if self._notes else f"<{token}>"

    def _entry(self, boundary: int, index: int) -> Entry | None:
        return self._notes.entries[boundary].get(index) if self._notes else None

    def _picks(self, boundary: int, row: int, column: int) -> list[tuple[int, float, bool]]:
        """The id and the weight of each word that is used here, and whether it is shown."""
        parts = vars(self.words[boundary]).values() if boundary in self.words else []
        picks = zip(*(part[row, column].tolist() for part in parts), strict=True)
        return [(word, weight, shown) for word, weight, shown in picks if weight]

    def _more(self, boundary: int, row: int, column: int) -> dict[str, list[dict[str, Any]]]:
        """What a full reading adds: the active task channels, strongest first, and the words."""
        if boundary not in self.words:
            return {}
        tasks, rank = [], self.z[boundary].shape[-1]
        for n, z in enumerate(self.tasks[boundary][row, column].tolist()):
            if abs(z) >= ACTIVE:
                entry = self._entry(boundary, rank + n)
                known: dict[str, Any] = {"verdict": entry.verdict} if entry else {}
                if self._notes:
                    known["label"] = task_label(self._notes.families[boundary][n], entry)
                tasks.append({"id": task_id(boundary, n), "z": z, **known})
        words = [
            {"id": word, "text": self._word(word), "weight": weight}
            for word, weight, shown in self._picks(boundary, row, column)
            if shown
        ]
        return {"tasks": sorted(tasks, key=lambda task: -abs(task["z"])), "words": words}

    def _more_lines(self, boundary: int, row: int, column: int) -> list[list[str]]:
        more, lines = self._more(boundary, row, column), []
        for task in more.get("tasks", [])[:1]:
            known = [task.get(key, "") for key in ("label", "verdict")]
            lines.append([task["id"], f"{task['z']:+.1f}", *known])
        if words := more.get("words"):
            signed = [f"{'+' if word['weight'] > 0 else '-'}{word['text']!r}" for word in words]
            lines.append(["words", "", " ".join(signed), ""])
        return lines

    def _places(self) -> Iterator[tuple[int, int, int]]:
        """Row, column and position of each real token."""
        for row, real in enumerate(self.mask):
            for position, column in enumerate(real.nonzero()[:, 0].tolist()):
                yield row, column, position

    def _channel(self, boundary: int, index: int, z: float) -> dict[str, Any]:
        entry = self._entry(boundary, index)
        known = {"label": entry.label, "verdict": entry.verdict} if entry else {}
        return {"id": f"b{boundary}.{index}", "z": z, **known}

    def _highest(self, boundary: int, row: int, column: int, count: int) -> list[dict[str, Any]]:
        values = self.z[boundary][row, column]
        top = values.topk(min(count, len(values)))
        found = zip(top.indices.tolist(), top.values.tolist(), strict=True)
        return [self._channel(boundary, index, z) for index, z in found if z >= ACTIVE]

    def _particular(
        self, boundary: int, row: int, position: int, count: int
    ) -> list[dict[str, Any]]:
        """The channels that are far from their means, either way, less what the neighbours share.

        By size alone, a channel for a text's start or its topic would lead at every token.
        """
        z = self.z[boundary][row, self.mask[row].bool()].float()
        own, near = z[position], range(position - NEIGHBOURS, position + NEIGHBOURS + 1)
        others = [p for p in near if p != position and 0 < p < len(z)]
        shared = (z[others].quantile(0.5, 0) * own.sign()).clamp(min=0) if others else 0
        order = (own.abs() - shared).argsort(descending=True, stable=True)
        active = order[own[order].abs() >= ACTIVE][:count].tolist()
        return [self._channel(boundary, index, float(own[index])) for index in active]

    def to_dict(self) -> dict[str, Any]:
        tokens = [
            {
                "row": row,
                "position": position,
                "id": int(self.tokens[row, column]),
                "text": self._word(int(self.tokens[row, column])),
                "boundaries": [
                    {
                        "boundary": b,
                        "unread": float(self.unread[b][row, column]) if self.unread else None,
                        "active": self._highest(b, row, column, 10),
                        **self._more(b, row, column),
                    }
                    for b in self.z
                ],
            }
            for row, column, position in self._places()
        ]
        return {"lexicon_hash": self.lexicon_hash, "tokens": tokens}

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each token and each channel or word that is read there."""
        places, parts, real = list(self._places()), [], self.mask.bool()
        tokens = tables.frame(
            {"row": row, "position": position, "token": self._word(int(self.tokens[row, column]))}
            for row, column, position in places
        )
        for b, z in self.z.items():
            values, rank = self.columns(b)[real].detach().float(), z.shape[-1]
            channels = [
                self._channel(b, n, 0) | {"id": name, "kind": "channel" if n < rank else "task"}
                for n, name in enumerate(parsing.column_names(b, rank, values.shape[1] - rank))
            ]
            words = [
                {"at": at, "boundary": b, "id": f"b{b}.w{word}", "kind": "word"}
                | {"label": self._word(word) if shown else None, "value": weight}
                for at, (row, column, _) in enumerate(places)
                for word, weight, shown in self._picks(b, row, column)
            ]
            about = tables.frame(channels, ["id", "kind", "label", "verdict"])
            each = tokens.assign(boundary=b).merge(about, "cross")
            parts.append(each.assign(value=values.flatten().numpy()))
            if words:
                parts.append(tokens.join(tables.frame(words).set_index("at"), how="inner"))
        return pd.concat(parts, ignore_index=True)

    def plot(self, *, row: int = 0, start: int = 1) -> plots.Figure:
        """The channel that most sets each token apart, for 24 tokens of `row` from `start` on."""
        places = [(c, p) for r, c, p in self._places() if r == row and p >= start][:PLOTTED_TOKENS]
        if not places:
            raise BabelError(f"Row {row} of this gloss has no token from position {start} on.")
        boundaries = sorted(self.z, reverse=True)
        words = [self._word(int(self.tokens[row, column])) for column, _ in places]
        grid = [[self._particular(b, row, p, 5) for _, p in places] for b in boundaries]
        guesses = any(_doubt(cell[0]) for cells in grid for cell in cells if cell)

        def brief(channel: dict[str, Any]) -> list[str]:
            name = "? " * bool(_doubt(channel)) + (_meaning(channel) or channel["id"])
            return textwrap.wrap(tables.visible(name), 13, max_lines=3, placeholder="…")

        def listing(word: str, b: int, channels: list[dict[str, Any]]) -> list[str]:
            lines = [f"{c['id']}  {c['z']:+.1f} sigmas  {_meaning(c)}{_doubt(c)}" for c in channels]
            return [f"{word!r} at boundary {b}", *lines]

        return plots.heatmap(
            "The channel that most sets each token apart from its neighbours"
            + ". A label with ? has not passed its test, and is a guess" * guesses,
            ("token", [textwrap.wrap(repr(word), 12) for word in words]),
            ("boundary (blocks passed)", list(map(str, boundaries))),
            "sigmas from its mean",
            [[cell[0]["z"] if cell else 0 for cell in cells] for cells in grid],
            text=[[brief(cell[0]) if cell else "" for cell in cells] for cells in grid],
            hover=[
                [listing(word, b, cell) for word, cell in zip(words, cells, strict=True)]
                for b, cells in zip(boundaries, grid, strict=True)
            ],
            limits=(-10, 10),
            row_height=50,
        ).update_layout(width=max(700, 170 + 98 * len(places)), xaxis_tickangle=0)

    def __rich__(self) -> tables.Group:
        rows: list[list[object]] = []
        per_boundary = 3 if len(self.z) == 1 else 2 if len(self.z) <= 4 else 1
        places = list(self._places())
        for row, column, position in places[:SHOWN_TOKENS]:
            word = Text(repr(self._word(int(self.tokens[row, column]))), style="bold")
            if position == 0:
                rows.append(
                    [word, "", "", "", "(first position: a special state, not described)", "", ""]
                )
                continue
            lines: list[list[object]] = []
            for b in self.z:
                unread = f"{self.unread[b][row, column]:.0%}" if self.unread else ""
                found = [
                    [c["id"], f"{c['z']:+.1f}", _meaning(c), c.get("verdict", "")]
                    for c in self._particular(b, row, position, per_boundary)
                ] + self._more_lines(b, row, column) or [["", "", "(nothing stands out)", ""]]
                lines += [[b, *found[0], unread], *(["", *more, ""] for more in found[1:])]
            rows += [[word, *lines[0]], *(["", *line] for line in lines[1:])]
        columns = ["token", "boundary", "channel", "z", "what it responds to", "verdict", "unread"]
        notes = [LEGEND, FULL_LEGEND] if self.words else [LEGEND]
        if len(places) > SHOWN_TOKENS:
            notes.append(f"The first {SHOWN_TOKENS} of {len(places):,} tokens are shown.")
        return tables.stack(tables.table("", columns, rows), Text("\n".join(notes), style="dim"))


def _meaning(channel: dict[str, Any]) -> str:
    """A label describes a channel's high side."""
    label = channel.get("label", "")
    return f"less: {label}" if label and channel["z"] < 0 else label


def _doubt(channel: dict[str, Any]) -> str:
    verdict = channel.get("verdict", "named")
    return "" if verdict == "named" else f" ({verdict})"
