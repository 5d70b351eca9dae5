"""The one look that every figure has. Figures are returned, never shown.

Every text is escaped here, so callers pass tokens and labels as they are.
"""

import html
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import plotly.graph_objects as go
from plotly.graph_objects import Figure

from babel_lens._maths.stats import Estimate
from babel_lens.errors import BabelError, visible

__all__ = ["Figure"]

# Each colour has one meaning. All are from Okabe and Ito's or Tol's colour-blind-safe palettes.
LESS, MORE = "#56B4E9", "#E69F00"
PASSED, FAILED, UNDECIDED = "#5AAE61", "#9970AB", "#DDDDDD"
DIVERGING = [(0, LESS), (0.5, "#F7F7F7"), (1, MORE)]
JUDGED = [(0, PASSED), (0.5, "#D9F0D3"), (0.5, "#D8BFDF"), (1, FAILED)]  # a near miss must show
SERIES = ["#332288", "#777777", "#999933", "#000000", "#CC3311", "#44AA99", "#EE3377"]
SYMBOLS = ["circle", "square", "diamond", "triangle-up", "x", "star", "cross"]
TITLE_WIDTH, SOURCE_WIDTH = 64, 84  # characters, which fit a window of 600 pixels

Value = float | Estimate
Lines = str | Sequence[str]


def label(text: Lines) -> str:
    """Plotly reads labels as HTML, and as LaTeX between dollar signs."""
    lines = [text] if isinstance(text, str) else text
    return "<br>".join(html.escape(visible(s), quote=False).replace("$", "&#36;") for s in lines)


def choose(kind: str, figures: Mapping[str, Callable[[], Figure]]) -> Figure:
    if kind not in figures:
        raise BabelError(f"There is no plot {kind!r}. Choose one of {list(figures)}.")
    return figures[kind]()


def styled(figure: Figure, title: str, height: int = 430) -> Figure:
    lines = textwrap.wrap(visible(title), TITLE_WIDTH)
    return figure.update_layout(
        template="simple_white",
        colorway=SERIES,
        title={"text": label(lines), "x": 0.01, "y": 1, "yanchor": "top", "pad": {"t": 28}},
        title_font_size=15,
        height=height,
        margin={"t": 50 + 20 * len(lines), "l": 70, "r": 30, "b": 55},
        hoverlabel={"align": "left", "namelength": -1},
        modebar_remove=["sendChartToCloud"],
    )


def sourced(figure: Figure, source: str) -> Figure:
    """The figure, with what it was measured on under its title."""
    lines = textwrap.wrap(visible(source), SOURCE_WIDTH)
    return figure.update_layout(
        title_subtitle={"text": label(lines), "font": {"size": 12, "color": "#555555"}},
        margin_t=figure.layout.margin.t + 16 * len(lines),
        height=figure.layout.height + 16 * len(lines),
    )


def points(values: Iterable[Value]) -> dict[str, Any]:
    """Heights, with error bars where there are intervals."""
    found = [v if isinstance(v, Estimate) else Estimate(v) for v in values]
    above = [None if e.high is None else e.high - e.mean for e in found]
    below = [None if e.low is None else e.mean - e.low for e in found]
    bars = {"array": above, "arrayminus": below, "thickness": 1, "width": 2, "visible": any(above)}
    return {"y": [e.mean for e in found], "error_y": bars}


def _hover(*fields: tuple[str, str]) -> str:
    """Each value after its name. In a name, a per cent sign must not start a placeholder."""
    lines = [f"{name.replace('%', '&#37;')}: {value}" if name else value for name, value in fields]
    return "<br>".join(lines)


def _axis(title: str, log: bool = False) -> dict[str, Any]:
    ticks = {"type": "log", "dtick": "D2", "minorloglabels": "complete"} if log else {}
    return {"title": label(title), "exponentformat": "none", **ticks}


def _finish(figure: Figure, title: str, levels: Mapping[str, float] | None) -> Figure:
    x, y = figure.layout.xaxis.title.text, figure.layout.yaxis.title.text
    figure.update_traces(hovertemplate=_hover((x, "%{x}"), (y, "%{y:.3~f}")))
    for (name, level), dash in zip((levels or {}).items(), ["dash", "dot"], strict=False):
        line = {"dash": dash, "color": "black", "width": 1}
        figure.add_hline(level, line=line, opacity=1, name=label(name), showlegend=True)
    return styled(figure, title).update_layout(showlegend=len(figure.data) > 1 or bool(levels))


def lines(
    title: str,
    x: str,
    y: str,
    series: Mapping[str, Iterable[tuple[float, Value]]],
    *,
    log_x: bool = False,
    log_y: bool = False,
    joined: bool = True,
    levels: Mapping[str, float] | None = None,
) -> Figure:
    figure = Figure(layout={"xaxis": _axis(x, log_x), "yaxis": _axis(y, log_y)})
    for number, (name, pairs) in enumerate(series.items()):
        pairs = sorted(pairs, key=lambda pair: pair[0])
        figure.add_scatter(
            x=[at for at, _ in pairs],
            **points(value for _, value in pairs),
            name=label(name),
            mode="lines+markers" if joined else "markers",
            marker={"symbol": SYMBOLS[number % len(SYMBOLS)], "size": 8 if len(pairs) < 60 else 3},
        )
    if len(places := {at for trace in figure.data for at in trace.x}) == 1:
        figure.update_xaxes(tickvals=list(places))  # or a lone boundary gets ticks such as 5.5
    return _finish(figure, title, levels)


def bars(
    title: str,
    x: str,
    y: str,
    series: Mapping[str, Mapping[str, Value]],
    *,
    log_y: bool = False,
    stacked: bool = False,
    colours: Sequence[str] = SERIES,
    levels: Mapping[str, float] | None = None,
) -> Figure:
    figure = Figure(layout={"xaxis": _axis(x) | {"type": "category"}, "yaxis": _axis(y, log_y)})
    for name, values in series.items():
        names = [label(textwrap.wrap(visible(key), 22) or key) for key in values]
        figure.add_bar(x=names, **points(values.values()), name=label(name))
    layout = {"barmode": "stack" if stacked else "group", "colorway": colours}
    return _finish(figure, title, levels).update_layout(layout)


def heatmap(
    title: str,
    x: tuple[str, Sequence[Lines]],
    y: tuple[str, Sequence[Lines]],
    scale: str,
    z: Sequence[Sequence[float | None]],
    *,
    text: Sequence[Sequence[Lines]] | None = None,
    hover: Sequence[Sequence[Lines]] | None = None,
    limits: tuple[float, float] | None = None,
    judged: bool = False,
    row_height: int = 44,
) -> Figure:
    """`x` and `y` are each an axis's title and its ticks. The first row is at the top.

    The colours run from less to more or, if the values are `judged`, from passed to failed.
    """
    cells = go.Heatmap(
        z=z,
        y=list(map(label, y[1])),
        colorscale=JUDGED if judged else DIVERGING,
        colorbar={"title": {"text": label(scale), "side": "right"}, "thickness": 14},
        colorbar_ticksuffix="\N{NO-BREAK SPACE}",  # keeps the title off the numbers
        hoverongaps=False,
        xgap=1,
        ygap=1,
    )
    if limits:
        cells.update(zmin=limits[0], zmax=limits[1])
    if text:
        cells.update(text=[list(map(label, row)) for row in text], texttemplate="%{text}")
        cells.update(textfont={"size": 11, "color": "black"})
    if hover:
        cells.update(hovertext=[list(map(label, row)) for row in hover], hoverinfo="text")
    if not hover or isinstance(hover[0][0], str):  # a bare value needs the axes' names
        value = label(scale), "%{hovertext}" if hover else "%{z:.3~f}"
        names = _hover((label(x[0]), "%{customdata}"), (label(y[0]), "%{y}"), value)
        cells.update(customdata=[list(map(label, x[1]))] * len(z))
        cells.update(hovertemplate=f"{names}<extra></extra>")
    bare = {"showline": False, "ticks": "", "ticklabelstandoff": 4}
    # Columns are numbered, since as categories two equal tokens would share one.
    columns = {"tickvals": list(range(len(x[1]))), "ticktext": list(map(label, x[1]))}
    rows = {"type": "category", "dtick": 1, "autorange": "reversed"}
    layout = {"xaxis": _axis(x[0]) | bare | columns, "yaxis": _axis(y[0]) | bare | rows}
    return styled(Figure(cells, layout), title, max(300, 190 + row_height * len(z)))
