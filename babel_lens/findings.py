"""Measurements against their nulls, as extensions and the comparison with an SAE report them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from babel_lens._display import plots, tables
from babel_lens._jobs import storage
from babel_lens._maths.stats import Estimate, false_discovery, p_value
from babel_lens.errors import BabelError
from babel_lens.meter.meter import Price

SHOWN = 60
PLOTTED = 7  # subjects, as lines over the boundaries


@dataclass(frozen=True)
class Finding:
    """One measurement: the `value` of a `subject`, with any `notes` to show beside it.

    With a `null` of values that chance gives, larger counts as stronger.
    """

    subject: str
    value: float | Tensor | Estimate | Price
    null: Sequence[float] | Tensor | None = None
    notes: Mapping[str, float | str] = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    """A finding, with its p against its null and its q."""

    test: str
    boundary: int
    subject: str
    value: Estimate
    null_median: float | None
    p: float | None
    q: float | None  # Benjamini-Hochberg, over all of this test's findings at all boundaries
    notes: dict[str, float | str]

    @classmethod
    def of(cls, test: str, boundary: int, found: Finding) -> "Result":
        """From what the `test` of that name `found` at `boundary`."""
        if not isinstance(found, Finding):
            raise BabelError(f"The test {test!r} gave {type(found).__name__}, not a Finding.")
        given = found.value.estimate if isinstance(found.value, Price) else found.value
        try:
            value = given if isinstance(given, Estimate) else Estimate(float(given))
        except (TypeError, ValueError, RuntimeError):
            raise BabelError(f"The test {test!r} must give one number for each Finding.") from None
        if not math.isfinite(value.mean):
            raise BabelError(f"The test {test!r} gave {value.mean} for {found.subject!r}.")
        median = p = None
        if found.null is not None:
            null = torch.as_tensor(found.null).detach().cpu().double().flatten()
            p = float(p_value(torch.tensor(value.mean, dtype=torch.float64), null))
            median = float(null.median())
        notes = {k: v if isinstance(v, str) else float(v) for k, v in found.notes.items()}
        return cls(test, boundary, str(found.subject), value, median, p, None, notes)


@dataclass(frozen=True)
class Findings(tables.Shown, storage.Stored):
    """What `run` found: `results`, each with its p and its q. Print, plot or save it."""

    _kind = "findings"

    level: float  # the false-discovery rate
    results: list[Result]

    def summary(self) -> dict[str, object]:
        significant = sum(r.q is not None and r.q <= self.level for r in self.results)
        return {"findings": len(self.results), "significant": significant}

    def _by_test(self) -> dict[str, list[Result]]:
        names = dict.fromkeys(result.test for result in self.results)
        return {name: [r for r in self.results if r.test == name] for name in names}

    def plot(self, test: str | None = None) -> plots.Figure:
        """The values of the `test` of that name, by default the first."""
        if not self.results:
            raise BabelError("There are no findings to plot.")
        figures = {name: partial(_draw, name, found) for name, found in self._by_test().items()}
        return plots.choose(self.results[0].test if test is None else test, figures)

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each result."""
        return tables.frame(self.results)

    def _view(self) -> tables.View:
        def row(r: Result) -> dict[str, object]:
            own = {"b": r.boundary, "subject": r.subject, "value": r.value, "null": r.null_median}
            own |= {"p": r.p, "q": r.q}
            return own | {f"{key} (note)" if key in own else key: v for key, v in r.notes.items()}

        each = self._by_test().items()
        more = [tables.View(name, list(map(row, found)), most=SHOWN) for name, found in each]
        note = "{significant} of {findings} beat their null".format_map(self.summary())
        return tables.View("", [], notes=[f"{note} at q <= {self.level}."], more=more)


def _draw(name: str, found: list[Result]) -> plots.Figure:
    subjects = dict.fromkeys(r.subject for r in found)
    if len({r.boundary for r in found}) > 1 and len(subjects) <= PLOTTED:
        series = {s: [(r.boundary, r.value) for r in found if r.subject == s] for s in subjects}
        y = "value" if len(series) > 1 else found[0].subject  # one line has no legend
        return plots.lines(name, "boundary", y, series)
    rows = {f"{r.subject} @{r.boundary}": r for r in found[: SHOWN // 2]}
    nulls = {key: r.null_median for key, r in rows.items() if r.null_median is not None}
    values = {"found": {key: r.value for key, r in rows.items()}}
    return plots.bars(name, "subject @boundary", "value", {**values, "null's median": nulls})


def corrected(results: Iterable[Result]) -> list[Result]:
    """One test's results, each with its q."""
    results = list(results)
    p = torch.tensor([r.p for r in results if r.p is not None], dtype=torch.float64)
    adjusted = iter(false_discovery(p).tolist() if len(p) > 1 else p.tolist())
    return [r if r.p is None else replace(r, q=next(adjusted)) for r in results]
