"""The passages of a text in which a channel fires hardest."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from rich.table import Table
from rich.text import Text
from torch import Tensor

from babel_lens._display import tables
from babel_lens._jobs import storage
from babel_lens._model import LanguageModel
from babel_lens.data.texts import Texts, windows

BEFORE, AFTER = 10, 3  # tokens shown around the marked one


@dataclass(frozen=True)
class Passage:
    """A `token` in its context, and the channel's value there in `sigmas`."""

    before: str
    token: str
    after: str
    sigmas: float

    def __str__(self) -> str:
        return f"{self.before}[[{self.token}]]{self.after}"


@dataclass(frozen=True)
class Passages(tables.Shown):
    """A channel's passages, strongest first. Index it or loop over it as a list."""

    channel: str
    label: str
    passages: list[Passage]

    def __iter__(self) -> Iterator[Passage]:
        return iter(self.passages)

    def __len__(self) -> int:
        return len(self.passages)

    def __getitem__(self, index: int) -> Passage:
        return self.passages[index]

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each passage."""
        return tables.frame(self, list(Passage.__annotations__))

    def __rich__(self) -> Table:
        def marked(passage: Passage) -> Text:
            before, token, after = map(
                tables.visible, (passage.before, passage.token, passage.after)
            )
            return Text.assemble(before, (f"[[{token}]]", "bold"), after)

        rows = [[passage.sigmas, marked(passage)] for passage in self]
        return tables.table(f"{self.channel}  {self.label}", ["sigmas", "passage"], rows)


def strongest(
    lm: LanguageModel, values: Callable[[Tensor], Tensor], texts: Texts, count: int
) -> list[Passage]:
    """`values` reads the channel at each token of a row of ids. No two passages share a peak."""

    def peaks(row: Tensor) -> Iterator[Passage]:
        heights, taken = values(row).tolist(), set[int]()
        for at in sorted(range(1, len(row)), key=heights.__getitem__, reverse=True):
            if at not in taken:
                taken.update(range(at - AFTER, at + AFTER + 1))
                yield _passage(lm, row.tolist(), at, heights[at])

    found = (passage for row in windows(lm, texts) for passage in peaks(row))
    return heapq.nlargest(count, found, key=lambda passage: passage.sigmas)


def _passage(lm: LanguageModel, ids: Sequence[int], at: int, sigmas: float) -> Passage:
    before, after = ids[max(0, at - BEFORE) : at], ids[at + 1 : at + 1 + AFTER]
    (token,) = lm.spell([ids[at]])
    plain = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    before_text, after_text = (lm.tokenizer.decode(part, **plain) for part in (before, after))
    return Passage(before_text, token, after_text, sigmas)


@cache
def shipped() -> dict[str, list[Passage]]:
    """The frozen channels' examples by evidence hash, so that they follow a lexicon's copies."""
    files = sorted(storage.shipped("frozen").glob("*/examples.json"))
    found = (storage.read_json(file, "examples", dict[str, list[Passage]]) for file in files)
    return {evidence: passages for one in found for evidence, passages in one.items()}
