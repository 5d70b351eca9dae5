"""Parsing the text form of a reading. docs/formats.md describes it."""

import math
import re

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from babel_lens.errors import BabelError

FORMAT = 1
MAX_NUMBERS = 20_000_000
MAX_MB = 300
MAX_RANK = 65_536


def parse(text: str) -> tuple[Tensor, Tensor, dict[int, Tensor], str]:
    require_short(len(text))
    parser = _Parser()
    for number, line in enumerate(re.split("\r\n|\r|\n", text.removeprefix("\ufeff")), 1):
        try:
            parser.take(line.partition("#")[0])
        except BabelError as error:
            raise BabelError(f"Line {number} of the gloss: {error}") from None
    return parser.result()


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
        self.columns: dict[str, int] = {}
        self.rows: list[list[tuple[int, list[float | None]]]] = []
        self.longest = 0

    def take(self, line: str) -> None:
        if self.started and "=" in line:
            return self.take_values(line.replace("=", " = ").split())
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
            case ["lexicon", name] if not self.lexicon:
                self.lexicon = name
            case ["boundary", boundary, "channels", rank] if not self.rows:
                self.declare(_whole(boundary), _whole(rank))
            case ["row"]:
                self.rows.append([])
            case ["token", token] if self.rows:
                self.longest = max(self.longest, len(self.rows[-1]) + 1)
                require_small(len(self.rows) * self.longest * len(self.columns))
                self.rows[-1].append((_whole(token), [None] * len(self.columns)))
            case _:
                raise BabelError(
                    f"{line.strip()[:40]!r} does not belong here. After the header come 'row', "
                    "'token <id>' and values such as 'b6.17=+3.2'."
                )
        return None

    def declare(self, boundary: int, rank: int) -> None:
        if boundary in self.ranks or not 0 < rank <= MAX_RANK:
            raise BabelError(f"each boundary is declared once, with 1 to {MAX_RANK} channels.")
        require_small(len(self.columns) + rank)
        self.ranks[boundary] = rank
        self.columns |= {f"b{boundary}.{i}": len(self.columns) + i for i in range(rank)}

    def take_values(self, words: list[str]) -> None:
        if not self.rows or not self.rows[-1]:
            raise BabelError("values must follow a 'token' line.")
        if len(words) % 3 or set(words[1::3]) != {"="}:
            raise BabelError("write each value as channel=number, such as b6.17=+3.2.")
        values = self.rows[-1][-1][1]
        for name, number in zip(words[::3], words[2::3], strict=True):
            column = self.columns.get(name)
            if column is None:
                raise BabelError(f"{name!r} is not a channel of the boundaries in the header.")
            if values[column] is not None:
                raise BabelError(f"{name} already has a value for this token. Keep one.")
            try:
                value = float(number)
            except ValueError:
                value = math.nan
            if not abs(value) < 1e9:
                raise BabelError(f"{number!r} is not a usable number. Write it like -1.5.")
            values[column] = value

    def result(self) -> tuple[Tensor, Tensor, dict[int, Tensor], str]:
        if not (self.lexicon and self.ranks and self.rows and all(self.rows)):
            raise BabelError(
                "A gloss needs its lexicon and boundary lines, and a token in every row."
            )
        ids = [torch.tensor([token for token, _ in row]) for row in self.rows]
        values = [torch.tensor([[v or 0.0 for v in z] for _, z in row]) for row in self.rows]
        tokens = pad_sequence(ids, batch_first=True, padding_value=-1)
        z = pad_sequence(values, batch_first=True).split(list(self.ranks.values()), -1)
        return tokens.clamp(min=0), tokens >= 0, dict(zip(self.ranks, z, strict=True)), self.lexicon


def _whole(word: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", word):
        raise BabelError(f"expected a whole number, not {word[:40]!r}.")
    return int(word)
