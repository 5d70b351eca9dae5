"""A marked token in its sentence, and the result that lists some."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cache
from typing import Literal

from babel_lens._display import tables
from babel_lens._jobs import storage
from babel_lens._model import LanguageModel

Verdict = Literal["fits", "no passage fits", "untested"]

BEFORE, AFTER = 24, 5  # the most tokens that are shown around the marked one
INSIDE_A_CHARACTER = re.compile("<0x[89AB][0-9A-F]>")


@dataclass(frozen=True)
class Passage:
    """A `token` with the text `before` and `after` it, and the direction's value there in `sigmas`.

    If it was tested, `effect` is how many nats further it moved the score than random passages did.
    """

    before: str
    token: str
    after: str
    sigmas: float
    effect: float | None = None

    def __str__(self) -> str:
        return f"{self.before}[[{self.token}]]{self.after}"


@dataclass(frozen=True)
class Passages(tables.Shown):
    """A list of `passages` under a `title`, strongest first, and those of the `opposite` side.

    The `verdict` is "fits" or "no passage fits", or "untested" where there was no answer to move.
    `chance` is the effect that a passage had to beat, which random passages set.
    """

    title: str
    passages: list[Passage]
    _: KW_ONLY
    opposite: list[Passage] = field(default_factory=list)
    verdict: Verdict = "untested"
    chance: float | None = None

    def __iter__(self) -> Iterator[Passage]:
        return iter(self.passages)

    def __len__(self) -> int:
        return len(self.passages)

    def __getitem__(self, index: int) -> Passage:
        return self.passages[index]

    def brief(self, count: int = 2) -> str:
        """The last words of the first `count` passages on one line, or else "no passage fits"."""
        ends = [" ".join(p.before.split(" ")[-3:]) + f"[[{p.token}]]" for p in self.passages]
        return " | ".join(end.strip() for end in ends[:count]) or "no passage fits"

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each passage. Those of the opposite side are not in it."""
        return tables.frame(self, list(Passage.__annotations__))

    def _view(self) -> tables.View:
        def view(title: str, passages: list[Passage]) -> tables.View:
            rows = [vars(passage) | {"passage": str(passage)} for passage in passages]
            return tables.View(title, rows, ["sigmas", *["effect"] * is_tested, "passage"])

        is_tested = self.verdict != "untested"
        if not self.passages:
            return tables.View(self.title, [], notes=[f"{self.title}: no passage fits."])
        other = "What the baseline's state is like" if is_tested else "The opposite side"
        sides = [view(self.title, self.passages), view(other, self.opposite)]
        return tables.View(self.title, [], more=sides)


def excerpt(lm: LanguageModel, row: Sequence[int], at: int) -> tuple[str, str, str]:
    """The text before, of and after a token, in whole characters and, if it can be, whole words."""
    near = list(row[max(1, at - BEFORE) : at + AFTER + 2])
    pieces, here = lm.spell(near), min(at - 1, BEFORE)
    ends = [0] * (at <= BEFORE + 1) + [len(near)] * (at + AFTER + 2 >= len(row))
    characters = [n for n, piece in enumerate(pieces) if not INSIDE_A_CHARACTER.match(piece)] + ends
    spaces = [n for n in characters if pieces[n:] and pieces[n][:1].isspace()]
    words = spaces + [n for n in range(1, len(near)) if pieces[n - 1][-1:].isspace()] + ends
    start = max((n for n in characters if n <= here), default=here)
    stop = min((n for n in characters if n > here), default=here + 1)
    first = min([n for n in words if n < start] or [*characters, start])
    last = max([n for n in words if n >= stop] or [*characters, stop])
    before, token, after = map(lm.decode, (near[first:start], near[start:stop], near[stop:last]))
    return before, token, after


@cache
def shipped() -> dict[str, list[Passage]]:
    """The frozen channels' examples by evidence hash, so that they follow a lexicon's copies."""
    files = sorted(storage.shipped("frozen").glob("*/examples.json"))
    found = (storage.read_json(file, "examples", dict[str, list[Passage]]) for file in files)
    return {evidence: passages for one in found for evidence, passages in one.items()}
