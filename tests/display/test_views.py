"""One statement of a result's rows gives its print, its frame and its plot."""

from dataclasses import dataclass, replace

import pandas as pd
import pytest

import babel_lens as bl
from babel_lens._display import tables
from babel_lens._display.tables import Chart, View

ROWS = [
    {"name": "[red]a\x1b", "rank": 2, "kl": bl.Estimate(0.5, 0.25, 1), "ok": True, "ids": [1]},
    {"name": "b", "rank": 1, "kl": bl.Estimate(2.0), "ok": False, "ids": [2]},
    {"name": "b", "rank": 4, "kl": None, "ok": False, "ids": []},
]
VIEW = View("Costs", ROWS, {"name": "who", "kl": "KL", "ok": "passed"}, ["[b]a\nnote"], most=2)


@dataclass
class Result(tables.Shown):
    view: View

    def _view(self):
        return self.view


def test_the_print_has_the_chosen_columns_and_text_stays_text():
    title, heading, _, first, second, note = filter(None, str(Result(VIEW)).splitlines())
    assert title == "Costs (the first 2 of 3)" and heading.split() == ["who", "KL", "passed"]
    assert first.split() == ["[red]a\\x1b", "0.500", "[0.250,", "1.000]", "yes"]
    assert second.split() == ["b", "2.000"] and note == "[b]a\\nnote"


def test_the_frame_has_every_row_as_pandas_would_flatten_it():
    rows = [{"a": n, "b": {"c": {"d": n / 2}, "e": "x", "f": [n]}, "g": "y"} for n in range(3)]
    expected = pd.json_normalize(rows, sep="_").drop(columns="b_f")
    pd.testing.assert_frame_equal(tables.frame(rows), expected, check_like=True)
    frame = Result(VIEW).to_frame()
    assert list(frame) == ["name", "rank", "ok", "kl_mean", "kl_low", "kl_high"]
    assert frame.kl_mean.fillna(-1).tolist() == [0.5, 2, -1]
    assert list(Result(replace(VIEW, rows=[])).to_frame()) == ["name", "kl", "ok"]


def test_the_plot_has_lines_over_numbers_and_bars_over_names():
    (line,) = Result(replace(VIEW, chart=Chart("", "rank", ["kl"], "nats"))).plot().data
    assert (line.type, line.name, line.x, line.y) == ("scatter", "KL", (1, 2), (2, 0.5))
    bars = Result(replace(VIEW, chart=Chart("", "name", ["kl"], "nats", by="ok"))).plot().data
    assert [(b.type, b.name, *b.y) for b in bars] == [("bar", "True", 0.5), ("bar", "False", 2)]
    with pytest.raises(bl.BabelError, match="no plot"):
        Result(VIEW).plot()
