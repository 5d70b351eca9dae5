"""A test is a function from a `Bench` to findings. `run` adds p-values, corrections and a table."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._display import plots, tables
from babel_lens._jobs import storage
from babel_lens._jobs.progress import track
from babel_lens._maths.kernels import full_precision
from babel_lens._maths.stats import Estimate, false_discovery, p_value
from babel_lens._model import Hooks, Model, Runner
from babel_lens.codebook import codebook_in, codebook_of, lm_of
from babel_lens.data.corpora import token_hash
from babel_lens.errors import BabelError
from babel_lens.meter.meter import Meter, Price

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens

SHOWN = 60
PLOTTED = 7  # subjects, as lines over the boundaries


@dataclass(frozen=True)
class Bench:
    """What a test is given: a `boundary`, a `seed`, and clean passes that the whole run shares."""

    boundary: int
    seed: int
    _runner: Runner
    _lens: "BabelLens | None"
    _meters: dict[object, Meter]

    @property
    def model(self) -> Model:
        """The model under test."""
        return self._runner.lm.model

    @property
    def lens(self) -> "BabelLens":
        """The BabelLens under test. It is an error to ask for it in a run on a bare model."""
        if self._lens is None:
            raise BabelError("This test needs a codec. Run it on a BabelLens, not on a model.")
        return self._lens

    def states(
        self, tokens: str | Tensor, *, mask: Tensor | None = None
    ) -> Float[Tensor, "batch pos d_model"]:
        """The clean states of `tokens`, with any attention `mask`, at this boundary, centred."""
        return self._meter(tokens, mask).state(self.boundary)

    def price(self, tokens: str | Tensor, hooks: Hooks, *, mask: Tensor | None = None) -> Price:
        """What `hooks` cost in nats on `tokens`, with any attention `mask`."""
        return self._meter(tokens, mask).kl(hooks)

    def _meter(self, source: str | Tensor, given: Tensor | None) -> Meter:
        tokens, mask = self._runner.lm.batch(source, given)
        key = tokens.shape, token_hash(tokens), token_hash(mask)
        if key not in self._meters:
            self._meters[key] = Meter(self._runner, tokens, mask=mask)
        return self._meters[key]


@dataclass(frozen=True)
class Finding:
    """One measurement: the `value` of a `subject`, with any `notes` to show beside it.

    With a `null` of values that chance gives, larger counts as stronger.
    """

    subject: str
    value: float | Tensor | Estimate | Price
    null: Sequence[float] | Tensor | None = None
    notes: Mapping[str, float | str] = field(default_factory=dict)


Test = Callable[[Bench], Iterable[Finding]]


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

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each result."""
        return tables.frame(self.results)

    def plot(self, test: str | None = None) -> plots.Figure:
        """The values of the `test` of that name, by default the first."""

        def draw(name: str, found: list[Result]) -> plots.Figure:
            subjects = dict.fromkeys(r.subject for r in found)
            if len({r.boundary for r in found}) > 1 and len(subjects) <= PLOTTED:
                series = {
                    s: [(r.boundary, r.value) for r in found if r.subject == s] for s in subjects
                }
                y = "value" if len(series) > 1 else found[0].subject  # one line has no legend
                return plots.lines(name, "boundary", y, series)
            rows = {f"{r.subject} @{r.boundary}": r for r in found[: SHOWN // 2]}
            nulls = {key: r.null_median for key, r in rows.items() if r.null_median is not None}
            values = {"found": {key: r.value for key, r in rows.items()}}
            return plots.bars(
                name, "subject @boundary", "value", {**values, "null's median": nulls}
            )

        if not self.results:
            raise BabelError("There are no findings to plot.")
        figures = {name: partial(draw, name, found) for name, found in self._by_test().items()}
        return plots.choose(next(iter(figures)) if test is None else test, figures)

    def __rich__(self) -> tables.Group:
        parts = []
        for name, found in self._by_test().items():
            notes = list(dict.fromkeys(key for result in found for key in result.notes))
            rows = [
                [r.boundary, r.subject, r.value, r.null_median, r.p, r.q, *map(r.notes.get, notes)]
                for r in found[:SHOWN]
            ]
            title = name + f" (the first {SHOWN} of {len(found)})" * (len(found) > SHOWN)
            blanked = [["" if cell is None else cell for cell in row] for row in rows]
            parts.append(
                tables.table(title, ["b", "subject", "value", "null", "p", "q", *notes], blanked)
            )
        counts = self.summary()
        note = (
            f"{counts['significant']} of {counts['findings']} beat their null at q <= {self.level}."
        )
        return tables.stack(*parts, note)


def _listed(found: Iterable[Finding]) -> Iterable[Finding]:
    """A lone Finding counts as a list of one, and anything else is refused as a wrong finding."""
    return found if isinstance(found, Iterable) else [found]


@full_precision()
def run(
    subject: "BabelLens | Model",
    tests: Sequence[Test] | Mapping[str, Test],
    boundaries: int | Iterable[int] | None = None,
    *,
    q: float = 0.05,
    seed: int = 0,
) -> Findings:
    """Run `tests`, a list or a dictionary by name, on `subject`, a lens or a bare model.

    Each is called with a `Bench` at each of `boundaries`, by default all that it has, and with
    `seed`. `q` is the false-discovery rate over each test's findings.
    """
    lens = subject if codebook_in(subject) else None
    runner = Runner(lm_of(subject).model)
    runner.require_stepwise()
    every = runner.lm.boundaries if lens is None else codebook_of(lens).boundaries
    wanted = runner.lm.choose(every if boundaries is None else boundaries)
    if isinstance(tests, Sequence):
        names = [getattr(test, "__name__", type(test).__name__) for test in tests]
        if len(set(names)) < len(names):
            raise BabelError("Two tests have one name. Give them as a dictionary, by name.")
        tests = dict(zip(names, tests, strict=True))
    given = tests.values() if isinstance(tests, Mapping) else [None]
    if not all(callable(test) and not isinstance(test, type) for test in given) or not 0 < q < 1:
        raise BabelError("Give a list of tests, each a function of a Bench, and q between 0 and 1.")
    results, meters = [], dict[object, Meter]()
    for name, test in tests.items():
        own = [
            Result.of(name, b, found)
            for b in track(wanted, name)
            for found in _listed(test(Bench(b, seed, runner, lens, meters)))
        ]
        p = torch.tensor([r.p for r in own if r.p is not None], dtype=torch.float64)
        adjusted = iter(false_discovery(p).tolist() if len(p) > 1 else p.tolist())
        results += [r if r.p is None else replace(r, q=next(adjusted)) for r in own]
    return Findings(q, results)
