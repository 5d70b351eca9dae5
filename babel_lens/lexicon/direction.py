"""A labelled direction of the stream, and the one way in which its label is printed."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Literal

Kind = Literal["channel", "task", "word", "latent", "question", "dark"]
Verdict = Literal["named", "no gloss", "underpowered", "untested"]

MECHANICAL = "mechanical"  # the source of a label that nobody wrote
SUMMARIES = (MECHANICAL, "model-labelled")  # these only sum up the tokens that were tested
UNREAD = "(unread)"


@dataclass(frozen=True)
class Direction:
    """A direction of some `kind`, with an `id` and a `label`. Print its `caption`, not its label.

    `verdict` is "named" if the label passed its test. `label_source` says who wrote the label, and
    `serves` is the behaviour that a task channel was added for.
    """

    kind: Kind
    id: str
    label: str
    _: KW_ONLY
    verdict: Verdict = "untested"
    label_source: str = MECHANICAL
    serves: str = ""

    @property
    def named(self) -> bool:
        """Whether its label passed its test."""
        return self.verdict == "named"

    @property
    def meaning(self) -> str:
        """The label if it passed its test or a person wrote it, and otherwise empty."""
        return self.label if self.named or self.label_source not in SUMMARIES else ""

    @property
    def caption(self) -> str:
        """What to print for it: its meaning and what it serves, or else "(unread)"."""
        if not self.serves:
            return self.meaning or UNREAD
        return f"{self.meaning} (serves {self.serves})" if self.meaning else f"serves {self.serves}"


def labelling(direction: Direction) -> dict[str, Any]:
    """The fields that make it a direction, with which to build a subclass of `Direction`."""
    return {field.name: getattr(direction, field.name) for field in fields(Direction)}


def column_ids(boundary: int, rank: int, tasks: int, named: bool) -> list[tuple[Kind, str]]:
    """Naming turns a boundary's coordinates into other directions, so theirs are other ids."""
    own = f"b{boundary}." if named else f"b{boundary}.c"
    channels: list[tuple[Kind, str]] = [("channel", f"{own}{index}") for index in range(rank)]
    return channels + [("task", f"b{boundary}.t{number}") for number in range(tasks)]


def unlabelled(boundary: int, rank: int, tasks: int, named: bool) -> list[Direction]:
    return [Direction(kind, key, "") for kind, key in column_ids(boundary, rank, tasks, named)]


def word(boundary: int, token: int, text: str) -> Direction:
    """A token's own direction. Its test is to stand out beyond chance, so check that first."""
    return Direction("word", f"b{boundary}.w{token}", text, verdict="named")
