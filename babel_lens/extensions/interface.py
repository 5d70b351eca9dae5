"""A test is a function from a `Bench` to findings. `run` adds p-values, corrections and a table."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jaxtyping import Float
from torch import Tensor

from babel_lens._jobs.progress import track
from babel_lens._maths.kernels import full_precision
from babel_lens._model import Hooks, Model, Runner
from babel_lens.codebook import codebook_in, codebook_of, lm_of
from babel_lens.data.splits import token_hash
from babel_lens.errors import BabelError
from babel_lens.findings import Finding, Findings, Result, corrected
from babel_lens.meter.meter import Meter, Price

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens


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


Test = Callable[[Bench], Iterable[Finding]]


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
        results += corrected(
            Result.of(name, b, found)
            for b in track(wanted, name)
            for found in _listed(test(Bench(b, seed, runner, lens, meters)))
        )
    return Findings(q, results)
