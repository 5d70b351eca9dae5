"""The causal battery: does pushing a direction move the model more than a random push does?

Each direction is pushed up and down, at two doses, at its strongest token in each context. Only
the odd part of the response counts: half of (up minus down). There are three tests.

vocabulary    the change in the logits of the tokens that the direction points at
intermediate  the same contrast, read from the stream at the next three boundaries
field         the size of what the next block writes in response
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from babel_lens._display import tables
from babel_lens._maths.stats import LEVEL, p_value
from babel_lens.lexicon.evidence import TESTS
from babel_lens.meter.pushes import PushContexts, Pushes, Readout

LOOKAHEAD = 3


@dataclass(frozen=True)
class Directions:
    """Directions to push. `read` gives the coordinate that picks each one's sites."""

    write: Float[Tensor, "n d_model"]  # one sigma of the coordinate
    read: Float[Tensor, "n d_model"]
    contrast: Float[Tensor, "n d_model"]

    @classmethod
    def of(cls, readout: Readout, write: Tensor, read: Tensor) -> "Directions":
        return cls(write, read, readout.own_contrast(write))

    def __getitem__(self, part: slice | Tensor) -> "Directions":
        return Directions(self.write[part], self.read[part], self.contrast[part])


@dataclass(frozen=True)
class Response:
    vocabulary: Float[Tensor, "context n"]
    echo: Float[Tensor, "context n"]  # had the push gone straight to the last boundary
    intermediate: Float[Tensor, "context n ahead"]
    intermediate_echo: Float[Tensor, "context n"]
    field: Float[Tensor, "sign n d_model"]

    def sizes(self) -> Float[Tensor, "n 4"]:
        """The three tests' statistics, then the vocabulary test's without its echo."""
        columns = [
            self.vocabulary.mean(0).abs(),
            self.intermediate.mean(0).abs().amax(-1),
            (self.field[0] - self.field[1]).norm(dim=-1) / 2,
            (self.vocabulary - self.echo).mean(0).abs(),
        ]
        return torch.stack(columns, -1)

    def at(self, ahead: Int[Tensor, "n"]) -> Float[Tensor, "context n"]:
        return self.intermediate[:, torch.arange(len(ahead)), ahead]

    def trend(self, ahead: Int[Tensor, "n"]) -> Float[Tensor, "n test"]:
        """The sign of a response that is two standard errors from zero, and otherwise 0.

        For the field it is 1 if pushes up and down have opposite responses.
        """
        signs = [
            x.mean(0).sign() * (x.mean(0).abs() > 2 * x.std(0) / len(x) ** 0.5)
            for x in (self.vocabulary, self.at(ahead))
        ]
        return torch.stack([*signs, F.cosine_similarity(self.field[0], self.field[1]) <= -0.5], -1)


@dataclass(frozen=True)
class Outcome(tables.Shown):
    """One regime's results, at one sigma. At the last boundary only the first test exists."""

    value: Float[Tensor, "n test"]
    p: Float[Tensor, "n test"]
    stable: Bool[Tensor, "n test"]  # beats its null and its own noise, and holds at two sigmas
    echo: Float[Tensor, "n 2"]  # of the vocabulary and intermediate tests
    computed_p: Float[Tensor, "n"]  # of the vocabulary test, with the echo taken out

    def to_dict(self) -> dict[str, Any]:
        return {name: tensor.tolist() for name, tensor in vars(self).items()}

    def _view(self) -> tables.View:
        rows = [
            {"direction": n, "test": test}
            | {key: getattr(self, key)[n, t].item() for key in ("value", "p", "stable")}
            for n in range(len(self.p))
            for t, test in enumerate(TESTS)
        ]
        title, levels = "Each direction against random pushes", {f"p = {LEVEL}": LEVEL}
        chart = tables.Chart(title, "direction", ["p"], "p", "test", levels, log_y=True)
        return tables.View("", rows, chart=chart)


class Battery:
    """The battery at one boundary, in one regime."""

    def __init__(
        self,
        readout: Readout,
        contexts: PushContexts,
        boundary: int,
        mean: Tensor,
        *,
        snap: bool = False,
    ) -> None:
        self.readout, self.contexts, self.boundary, self.snap = readout, contexts, boundary, snap
        self.offsets = contexts.lm.centre(contexts.recording.states[boundary]) - mean

    def run(self, tested: Directions, nulls: Directions) -> Outcome:
        """The nulls are pushed once, by the median length, and scaled to each direction's."""
        lengths = tested.write.norm(dim=-1)
        null = self.respond(nulls, lengths.median()).sizes()
        null = null.T * (lengths / lengths.median())[:, None, None]
        first = self.respond(tested, lengths)
        exact = p_value(first.sizes(), null)
        p, beats_null = exact.float().to(lengths.device), (exact <= LEVEL).to(lengths.device)

        peak = first.intermediate.mean(0).abs().argmax(-1)
        trend = first.trend(peak)
        stable = beats_null[:, :3] & (trend != 0)
        if (again := stable.any(1)).any():  # the second dose can only take a pass away
            second = self.respond(tested[again], 2 * lengths[again])
            stable[again] &= second.trend(peak[again]) == trend[again]
        values = [first.vocabulary.mean(0), first.at(peak).mean(0), first.sizes()[:, 2]]
        echoes = [first.echo.mean(0), first.intermediate_echo.mean(0)]
        return Outcome(torch.stack(values, -1), p[:, :3], stable, torch.stack(echoes, -1), p[:, 3])

    def respond(self, tested: Directions, lengths: Tensor) -> Response:
        lengths = lengths.expand(len(tested.write))
        parts = [self._respond(tested[s], lengths[s]) for s in self.contexts.batches(len(lengths))]
        return Response(*(torch.cat(field, 1) for field in zip(*parts, strict=True)))

    def _respond(self, tested: Directions, lengths: Tensor) -> tuple[Tensor, ...]:
        contexts, readout, boundary = self.contexts, self.readout, self.boundary
        unit = F.normalize(tested.write, dim=-1)
        # Position 0 is unlike any other, and would be every large direction's strongest site.
        position = 1 + (self.offsets[:, 1:] @ tested.read.T).abs().argmax(1)
        amount = lengths.expand(position.shape)
        if self.snap:
            along = (self.offsets @ unit.T).gather(1, position[:, None])[:, 0]
            amount = torch.where(along.abs() < 1e-6, 0, amount / along)
        up, down = (
            contexts.run(boundary, Pushes(unit, position, s * amount, self.snap)) for s in (1, -1)
        )

        def score(normed: Tensor) -> Tensor:
            return (normed * tested.contrast).sum(-1)

        odd = [(a - b) / 2 for a, b in zip(up[: 1 + LOOKAHEAD], down, strict=False)]
        last = contexts.clean(contexts.lm.n_layers, position)
        vocabulary = score(readout.norm(up[-1]) - readout.norm(down[-1])) / 2
        echo = score(readout.norm(last + odd[0]) - readout.norm(last - odd[0])) / 2
        if len(up) == 1:
            nothing = torch.zeros_like(echo)
            return echo, echo, nothing[..., None], nothing, torch.zeros(2, *unit.shape).to(unit)
        carried, *ahead = (score(readout.unnormed(change)) for change in odd)
        written = contexts.clean(boundary + 1, position) - contexts.clean(boundary, position)
        field = torch.stack([(run[1] - run[0] - written).mean(0) for run in (up, down)])
        field = contexts.lm.centre(field)
        field = field - (field * unit).sum(-1, keepdim=True) * unit
        return vocabulary, echo, torch.stack(ahead, -1), carried, field
