"""Parsing the text form of a reading. docs/formats.md describes it."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from babel_lens.codec.words import Words
from babel_lens.errors import BabelError
from babel_lens.lexicon.direction import column_ids

FORMAT = 1
MAX_NUMBERS = 20_000_000
MAX_MB = 300
MAX_COLUMNS = 1_000_000
AXES = ("channels", "coordinates")  # of a boundary that is named, and of one that is not
WORD = re.compile("b(0|[1-9][0-9]{0,8})[.]w[0-9]{1,9}")


def parse(text: str) -> dict[str, Any]:
    """The fields of a Gloss, and the `ids` of each boundary's columns."""
    require_short(len(text))
    parser = _Parser()
    for number, line in enumerate(re.split("\r\n|\r|\n", text.removeprefix("\ufeff")), 1):
        try:
            parser.take(line.partition("#")[0])
        except BabelError as error:
            raise BabelError(f"Line {number} of the gloss: {error}") from None
    return parser.result()


def is_gloss(data: bytes) -> bool:
    """Whether a file starts as one of our format does."""
    return re.match(rb"(\xef\xbb\xbf)?babel-lens gloss %d\s" % FORMAT, data) is not None


def require_short(size: int) -> None:
    if size > MAX_MB * 1e6:
        raise BabelError(f"A gloss may take {MAX_MB} MB at most. Use fewer tokens or boundaries.")


def require_small(numbers: int) -> None:
    if numbers > MAX_NUMBERS:
        raise BabelError(
            f"A gloss may hold {MAX_NUMBERS:,} numbers at most. Use fewer tokens or boundaries."
        )


class _Parser:
    def __init__(self) -> None:
        self.started, self.lexicon = False, ""
        self.ranks: dict[int, int] = {}
        self.tasks: dict[int, int] = {}  # how many, at the boundaries of a full reading
        self.ids: dict[int, list[str]] = {}
        self.columns: set[str] = set()
        self.rows: list[list[tuple[int, dict[str, float]]]] = []
        self.longest = 0

    def take(self, line: str) -> None:
        match line.split():
            case []:
                pass
            case ["babel-lens", "gloss", version] if not self.started:
                if _whole(version) > FORMAT:
                    raise BabelError(
                        f"format {version} is newer than this release. Upgrade babel-lens."
                    )
                self.started = True
            case _ if not self.started:
                raise BabelError(f"a gloss starts with 'babel-lens gloss {FORMAT}'.")
            case _ if "=" in line:
                self.take_values(line.replace("=", " = ").split())
            case ["lexicon", name] if not self.lexicon:
                self.lexicon = name
            case ["boundary", boundary, axes, rank] if axes in AXES and not self.rows:
                self.declare(_whole(boundary), axes, _whole(rank))
            case ["boundary", boundary, axes, rank, "tasks", n] if axes in AXES and not self.rows:
                self.declare(_whole(boundary), axes, _whole(rank), _whole(n))
            case ["row"]:
                self.rows.append([])
            case ["token", token] if self.rows:
                self.longest = max(self.longest, len(self.rows[-1]) + 1)
                require_small(len(self.rows) * self.longest * len(self.columns))
                self.rows[-1].append((_whole(token), {}))
            case _:
                raise BabelError(
                    f"{line.strip()[:40]!r} does not belong here. After the header come 'row', "
                    "'token <id>' and values such as 'b6.17=+3.2'."
                )

    def declare(self, boundary: int, axes: str, rank: int, tasks: int | None = None) -> None:
        if boundary in self.ranks or not rank:
            raise BabelError("each boundary is declared once, with at least one channel.")
        if len(self.columns) + rank + (tasks or 0) > MAX_COLUMNS:
            raise BabelError(f"a gloss may declare {MAX_COLUMNS:,} channels at most.")
        self.ranks[boundary] = rank
        self.tasks |= {} if tasks is None else {boundary: tasks}
        self.ids[boundary] = column_ids(boundary, rank, tasks or 0, axes == "channels")
        self.columns.update(self.ids[boundary])

    def take_values(self, words: list[str]) -> None:
        if not self.rows or not self.rows[-1]:
            raise BabelError("values must follow a 'token' line.")
        if len(words) % 3 or set(words[1::3]) != {"="}:
            raise BabelError("write each value as channel=number, such as b6.17=+3.2.")
        values = self.rows[-1][-1][1]
        for name, number in zip(words[::3], words[2::3], strict=True):
            word = name not in self.columns and WORD.fullmatch(name)
            if name not in self.columns and not (word and int(word[1]) in self.tasks):
                raise BabelError(f"{name!r} is not a channel of the boundaries in the header.")
            if name in values:
                raise BabelError(f"{name} already has a value for this token. Keep one.")
            try:
                value = float(number)
            except ValueError:
                value = math.nan
            if not abs(value) < 1e9:
                raise BabelError(f"{number!r} is not a usable number. Write it like -1.5.")
            values[name] = value

    def result(self) -> dict[str, Any]:
        if not (self.lexicon and self.ranks and self.rows and all(self.rows)):
            raise BabelError(
                "A gloss needs its lexicon and boundary lines, and a token in every row."
            )
        ids = [torch.tensor([token for token, _ in row]) for row in self.rows]
        columns = [name for names in self.ids.values() for name in names]
        values = self.grid(lambda named: [named.get(name, 0.0) for name in columns])
        tokens = pad_sequence(ids, batch_first=True, padding_value=-1)
        widths = [n for b, rank in self.ranks.items() for n in (rank, self.tasks.get(b, 0))]
        parts = values.split(widths, -1)
        tasks = dict(zip(self.ranks, parts[1::2], strict=True))
        return {
            "ids": self.ids,
            "tokens": tokens.clamp(min=0),
            "mask": tokens >= 0,
            "z": dict(zip(self.ranks, parts[::2], strict=True)),
            "lexicon_hash": self.lexicon,
            "tasks": {b: tasks[b] for b in self.tasks},
            "words": {b: self.words(b) for b in self.tasks},
        }

    def grid(self, numbers: Callable[[dict[str, float]], list[Any]]) -> Tensor:
        rows = [torch.tensor([numbers(named) for _, named in row]) for row in self.rows]
        return pad_sequence(rows, batch_first=True)

    def words(self, boundary: int) -> Words:
        def own(named: dict[str, float]) -> list[str]:
            return [name for name in named if name.startswith(f"b{boundary}.w")]

        most = max(1, *(len(own(named)) for row in self.rows for _, named in row))
        require_small(len(self.rows) * self.longest * most)
        ids = self.grid(lambda v: ([int(k.split("w")[1]) for k in own(v)] + [0] * most)[:most])
        weights = self.grid(lambda v: ([v[k] for k in own(v)] + [0.0] * most)[:most])
        return Words(ids, weights, torch.zeros_like(ids, dtype=torch.bool))


def _whole(word: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", word):
        raise BabelError(f"expected a whole number, not {word[:40]!r}.")
    return int(word)
