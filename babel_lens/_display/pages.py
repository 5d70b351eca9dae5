"""Pages that open offline. All share the design in templates/."""

import html
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from babel_lens._jobs.storage import plain
from babel_lens.errors import visible

Data = dict[str, Any]  # what a result's `to_dict` gives

AROUND = 20  # tokens that are shown on each side of a change, and at a prompt's end
MOST_CODE = 150_000  # characters of pairs that a page's Python spells out
COLUMNS, SLIGHT = 10, 0.02  # tokens in an explanation's grid, and the least share of the strongest
QUOTED = re.compile(r"""(?<!\w)('(?:[^'\\]|\\.)+'|"(?:[^"\\]|\\.)+")(?!\w)""")  # as repr writes
TOLD = 3  # items with passages at the best boundary, and other boundaries with one


def render(template: Path | str, **values: object) -> str:
    """One of the templates here by its name, or by its path one that builds on them."""
    folders = [Path(__file__).parent / "templates"]
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader([(folders[0] / template).parent, *folders]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: visible(value) if type(value) is str else value,
        trim_blocks=True,
    )
    pages.globals |= {"stretches": stretches, "columns_of": _grid, "quotes": QUOTED.split}
    return pages.get_template(Path(template).name).render(values)


def inline(page: str) -> str:
    """For a notebook. In a frame, a page's styles, ids and script cannot meet any other's."""
    style = "width: 100%; height: 760px; border: 1px solid #d9dce1; resize: vertical"
    frame = f'title="babel-lens" sandbox="allow-scripts" style="{style}"'
    return f'<iframe {frame} srcdoc="{html.escape(page)}"></iframe>'


def explanation_page(why: Data, find: Callable[[int, int], object] | None = None) -> str:
    """`find` gives the passages of an item, from its boundary and its rank there."""
    others = [one for one in why["boundaries"] if one["boundary"] != why["best"]]
    for one in why["boundaries"] if find else []:
        is_told = one in others[:: -(-len(others) // TOLD) or 1]
        count = TOLD if one["boundary"] == why["best"] else int(is_told)
        for rank, item in enumerate(one["items"][:count] if one["share"] else []):
            item["passages"] = plain(find and find(one["boundary"], rank))
    options = [f"{name}={value!r}" for name, value in why["options"].items() if name != "sae"]
    setup = [f"lens = bl.BabelLens.from_pretrained(model, {why['lens'] or 'FOLDER'!r})"]
    if site := why["options"].get("sae"):
        setup, options = [*setup, f"sae = ...  # the SAE that reads {site}"], [*options, "sae=sae"]
    code = python(why["model"], setup, "why = lens.explain(", why["given"], options)
    return render("explanation.html", why=why, code=code)


def python(
    model: str, setup: list[str], call: str, given: list[list[Any]], options: list[str]
) -> list[str]:
    """The lines that make a result again. Each of `given` is a question as it was asked."""

    def spelt(prompt: Any) -> str:
        is_ids = isinstance(prompt, list) and np.asarray(prompt).dtype == int
        return f"torch.tensor({prompt!r})" if is_ids else repr(prompt)

    (prompt, baseline, answer, against), *more = given
    if more:
        rows, asked = repr(list(map(tuple, given))), ["pairs"]
        too_many = f'.load("pairs.jsonl")  # {len(given):,} pairs, too many to list here'
        inputs = ["pairs = bl.Pairs" + (f"({rows})" if len(rows) <= MOST_CODE else too_many)]
    else:
        inputs = [f"prompt = {spelt(prompt)}", *[f"baseline = {spelt(baseline)}"] * bool(baseline)]
        asked = ["prompt", repr(answer), *[f"against={against!r}"] * (against is not None)]
        asked += ["baseline=baseline"] * bool(baseline)
    imports = ["import torch"] * any(" = torch." in line[:20] for line in inputs)
    start = [*imports, "import babel_lens as bl", "", f"model = bl.load_model({model!r})"]
    return [*start, *setup, *inputs, f"{call}{', '.join(asked + options)})"]


def stretches(
    changed: Sequence[bool], around: int = AROUND, longer_than: int = AROUND
) -> Iterator[tuple[bool, list[int]]]:
    """A prompt's indices in runs, each with whether it is long and far from any change."""
    marks = [*changed[:-1], True]
    runs = groupby(range(len(marks)), lambda n: any(marks[max(0, n - around) : n + around]))
    for is_near, indices in runs:
        run = list(indices)
        yield not is_near and len(run) > longer_than, run


def _grid(why: Data) -> tuple[list[int], float]:
    """The positions that matter most to an explanation, and the largest effect of any."""
    effects = zip(*(one["by_position"] for one in why["boundaries"]), strict=True)
    sizes = [max(map(abs, column)) for column in effects]
    strongest = sorted(range(len(sizes)), key=lambda n: -sizes[n])[:COLUMNS]
    return sorted(n for n in strongest if sizes[n] >= SLIGHT * max(sizes)), max(sizes) or 1
