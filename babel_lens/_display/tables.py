"""Tables for terminals and notebooks, in which users' text stays text."""

import io
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import pandas as pd
from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from babel_lens._jobs.storage import Plain, plain

Frame: TypeAlias = pd.DataFrame

WIDTH = 110
RULE = box.Box("    \n" * 2 + " -- \n" + "    \n" * 5, ascii=True)  # any console can print it


def visible(text: str) -> str:
    """Newlines, escapes and other control characters, written out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    rows = list(rows)
    result = Table(title=Text(visible(title)), box=RULE, title_justify="left")
    result.pad_edge, result.collapse_padding = False, True
    for number, column in enumerate(columns):
        numeric = bool(rows) and isinstance(rows[0][number], int | float)
        result.add_column(
            Text(visible(column)), justify="right" if numeric else "left", overflow="fold"
        )
    for row in rows:
        result.add_row(*map(_cell, row))
    return result


def stack(*parts: RenderableType) -> Group:
    """Tables and notes, one under another. A note is never read as markup."""
    return Group(*(Text(part) if isinstance(part, str) else part for part in parts))


def _cell(value: object) -> Text:
    if isinstance(value, Text):
        return value
    return Text(f"{value:z.3f}" if isinstance(value, float) else visible(str(value)))


def frame(rows: Iterable[object], columns: Sequence[str] = ()) -> Frame:
    """One value in each cell: nested fields get names such as kl_low, and lists are left out.

    With `columns`, it has just those, even if there are no rows.
    """
    flat = pd.json_normalize([plain(row) for row in rows], sep="_")
    single = [name for name in flat if not any(isinstance(cell, list) for cell in flat[name])]
    return flat.reindex(columns=columns or single)


class Shown(Plain):
    """A result: its `__rich__` table under `print` and in a notebook, and its data as JSON."""

    def summary(self) -> dict[str, object]:
        """The headline figures."""
        return {}

    def to_dict(self) -> dict[str, Any]:
        """The headline figures and every field, as data that `json.dumps` takes."""
        return self.summary() | plain(self)

    def to_frame(self) -> Frame:
        """A pandas DataFrame with one row, which holds its single values."""
        return frame([self.to_dict()])

    def _console(self) -> Console:
        console = Console(file=io.StringIO(), record=True, width=WIDTH, force_jupyter=False)
        console.print(self)
        return console

    def __str__(self) -> str:
        return "\n".join(line.rstrip() for line in self._console().export_text().splitlines())

    def _repr_html_(self) -> str:
        return self._console().export_html(inline_styles=True, code_format="<pre>{code}</pre>")

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
