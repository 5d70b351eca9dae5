"""A result states its title, rows and notes once. Its print, its frame and its plot follow."""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import pandas as pd
from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from babel_lens._display import plots
from babel_lens._jobs.storage import Plain, plain
from babel_lens.errors import BabelError, visible

Frame: TypeAlias = pd.DataFrame

WIDTH = 110
RULE = box.Box("    \n" * 2 + " -- \n" + "    \n" * 5, ascii=True)  # any console can print it


@dataclass(frozen=True)
class Chart:
    """Columns of a view against its column `x`: lines if that holds numbers, and otherwise bars."""

    title: str
    x: str
    y: Sequence[str]  # a series for each of these columns,
    unit: str  # the title of the y axis
    by: str | None = None  # or, for one column, a series for each value of this one
    levels: Mapping[str, float] | None = None
    log_x: bool = False
    log_y: bool = False


@dataclass(frozen=True)
class View:
    """What a result shows. Its `rows` are dictionaries or dataclasses, and a frame has them whole.

    `columns` picks the keys that are printed, by default all, and may map each to its heading.
    """

    title: str
    rows: Sequence[Any]
    columns: Sequence[str] | Mapping[str, str] = ()
    notes: Sequence[str] = ()  # a line each, printed last
    most: int | None = None  # rows that are printed
    chart: Chart | None = None
    more: Sequence[RenderableType] = field(default=(), kw_only=True)  # views, printed under it

    def records(self, count: int | None = None) -> list[Mapping[str, Any]]:
        return [row if isinstance(row, Mapping) else vars(row) for row in self.rows[:count]]

    def heading(self, key: str) -> str:
        return self.columns.get(key, key) if isinstance(self.columns, Mapping) else key

    def __rich__(self) -> Group:
        shown = self.records(self.most)
        keys = self.columns or list(dict.fromkeys(key for row in shown for key in row))
        cut = f" (the first {len(shown)} of {len(self.rows)})" * (len(shown) < len(self.rows))
        cells = [[row.get(key) for key in keys] for row in shown]
        own = [table(self.title + cut, list(map(self.heading, keys)), cells)] if shown else []
        return stack(*own, *self.more, *map(visible, self.notes))

    def plot(self) -> plots.Figure:
        if (chart := self.chart) is None:
            raise BabelError("This result has no plot. Print it, or use to_frame().")
        series: dict[str, dict[Any, plots.Value]] = {}
        for key in chart.y:
            for row in self.records():
                if row.get(key) is not None and row[chart.x] is not None:
                    name = str(row[chart.by]) if chart.by else self.heading(key)
                    series.setdefault(name, {})[row[chart.x]] = row[key]
        axes = chart.title, self.heading(chart.x), chart.unit
        if any(isinstance(x, str) for values in series.values() for x in values):
            return plots.bars(*axes, series, log_y=chart.log_y, levels=chart.levels)
        curves = {name: values.items() for name, values in series.items()}
        return plots.lines(*axes, curves, log_x=chart.log_x, log_y=chart.log_y, levels=chart.levels)


class Shown(Plain):
    """A result. Its `_view` gives it a table, in print or a notebook, a frame and a plot."""

    def _view(self) -> View:
        return View("", [self.to_dict()])

    def summary(self) -> dict[str, object]:
        """The headline figures."""
        return {}

    def to_dict(self) -> dict[str, Any]:
        """The headline figures and every field, as data that `json.dumps` takes."""
        return self.summary() | plain(self)

    def to_frame(self) -> Frame:
        """A pandas DataFrame of its rows, with one value in each cell."""
        view = self._view()
        return frame(view.rows, () if view.rows else list(view.columns))

    def plot(self) -> plots.Figure:
        """A plotly figure of its rows."""
        return self._view().plot()

    def __rich__(self) -> RenderableType:
        return self._view().__rich__()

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


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    rows = list(rows)
    result = Table(title=Text(visible(title)), box=RULE, title_justify="left")
    result.pad_edge, result.collapse_padding = False, True
    for number, column in enumerate(columns):
        numeric = any(isinstance(row[number], int | float) for row in rows)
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
    if value is None or isinstance(value, bool):
        return Text("yes" if value else "")
    return Text(f"{value:z.3f}" if isinstance(value, float) else visible(str(value)))


def frame(rows: Iterable[object], columns: Sequence[str] = ()) -> Frame:
    """One value in each cell: nested fields get names such as kl_low, and lists are left out.

    With `columns`, it has just those, even if there are no rows.
    """
    flat = _flattened(plain(list(rows)))
    return flat.reindex(columns=columns) if columns else flat


def _flattened(records: list[dict[str, Any]]) -> Frame:
    """A column at a time: `json_normalize` takes a row at a time, and is far slower."""
    flat, nested = pd.DataFrame(records, index=range(len(records))), []
    for name in flat.columns[flat.dtypes == "object"]:
        kinds = set(map(type, flat[name]))
        if dict in kinds:
            inner = _flattened([cell if isinstance(cell, dict) else {} for cell in flat[name]])
            nested.append(inner.add_prefix(f"{name}_"))
        if kinds & {dict, list}:
            del flat[name]
    return pd.concat([flat, *nested], axis=1)
