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
from babel_lens.lexicon.direction import Direction, Kind, unlabelled

FORMAT = 1
MAX_NUMBERS = 20_000_000
MAX_MB = 300
MAX_COLUMNS = 1_000_000
AXES = ("channels", "coordinates")  # of a boundary that is named, and of one that is not
WORD = re.compile("b(0|[1-9][0-9]{0,8})[.]w[0-9]{1,9}")


def parse(text: str) -> dict[str, Any]:
    """The fields of a Gloss."""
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
        self.directions: dict[int, list[Direction]] = {}
        self.full: set[int] = set()  # the boundaries that have task channels and words
        self.ids: set[str] = set()  # of all the directions
        self.rows: list[list[tuple[int, dict[str, float]]]] = []  # of tokens, with values by id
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
                require_small(len(self.rows) * self.longest * len(self.ids))
                self.rows[-1].append((_whole(token), {}))
            case _:
                raise BabelError(
                    f"{line.strip()[:40]!r} does not belong here. After the header come 'row', "
                    "'token <id>' and values such as 'b6.17=+3.2'."
                )

    def declare(self, boundary: int, axes: str, rank: int, tasks: int | None = None) -> None:
        if boundary in self.directions or not rank:
            raise BabelError("each boundary is declared once, with at least one channel.")
        if len(self.ids) + rank + (tasks or 0) > MAX_COLUMNS:
            raise BabelError(f"a gloss may declare {MAX_COLUMNS:,} channels at most.")
        self.directions[boundary] = unlabelled(boundary, rank, tasks or 0, axes == "channels")
        self.ids.update(one.id for one in self.directions[boundary])
        if tasks is not None:
            self.full.add(boundary)

    def take_values(self, words: list[str]) -> None:
        if not self.rows or not self.rows[-1]:
            raise BabelError("values must follow a 'token' line.")
        if len(words) % 3 or set(words[1::3]) != {"="}:
            raise BabelError("write each value as channel=number, such as b6.17=+3.2.")
        values = self.rows[-1][-1][1]
        for name, number in zip(words[::3], words[2::3], strict=True):
            if name not in self.ids:
                word = WORD.fullmatch(name)
                if not (word and int(word[1]) in self.full):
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
        if not (self.lexicon and self.directions and self.rows and all(self.rows)):
            raise BabelError(
                "A gloss needs its lexicon and boundary lines, and a token in every row."
            )
        ids = [torch.tensor([token for token, _ in row]) for row in self.rows]
        tokens = pad_sequence(ids, batch_first=True, padding_value=-1)
        return {
            "tokens": tokens.clamp(min=0),
            "mask": tokens >= 0,
            "z": {b: self.z(b, "channel") for b in self.directions},
            "lexicon_hash": self.lexicon,
            "_directions": self.directions,
            "tasks": {b: self.z(b, "task") for b in self.directions if b in self.full},
            "words": {b: self.words(b) for b in self.directions if b in self.full},
        }

    def grid(self, numbers: Callable[[dict[str, float]], list[Any]]) -> Tensor:
        rows = [torch.tensor([numbers(values) for _, values in row]) for row in self.rows]
        return pad_sequence(rows, batch_first=True)

    def z(self, boundary: int, kind: Kind) -> Tensor:
        ids = [one.id for one in self.directions[boundary] if one.kind == kind]
        return self.grid(lambda values: [values.get(key, 0.0) for key in ids])

    def words(self, boundary: int) -> Words:
        def own(values: dict[str, float]) -> list[str]:
            return [name for name in values if name.startswith(f"b{boundary}.w")]

        most = max(1, *(len(own(values)) for row in self.rows for _, values in row))
        require_small(len(self.rows) * self.longest * most)
        ids = self.grid(lambda v: ([int(k.split("w")[1]) for k in own(v)] + [0] * most)[:most])
        weights = self.grid(lambda v: ([v[k] for k in own(v)] + [0.0] * most)[:most])
        return Words(ids, weights, torch.zeros_like(ids, dtype=torch.bool))


def _whole(word: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", word):
        raise BabelError(f"expected a whole number, not {word[:40]!r}.")
    return int(word)
