"""A concept: one vector at one boundary, to steer by and to detect."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from rich.console import Group
from torch import Tensor

from babel_lens.bound.codec import Lens
from babel_lens.concepts.ascent import FITTED_NATS
from babel_lens.concepts.detection import Detection, detect
from babel_lens.concepts.portrait import DoseCurve, Portrait, dose_curve, portray
from babel_lens.concepts.subject import Subject
from babel_lens.display import plots, tables
from babel_lens.errors import BabelError
from babel_lens.hooks.positions import Positions
from babel_lens.host import Hooks, Host, Model, Prompts
from babel_lens.host.identity import Identity, Sketches, fingerprint, identify, matches
from babel_lens.jobs import storage
from babel_lens.measure.dose import NATS, Dose, checked_nats, find_dose


@dataclass(frozen=True)
class _File:
    name: str
    model: str
    fingerprint: Sketches
    identity: Identity
    boundary: int
    vector: list[float]


class Concept(tables.Shown):
    """A `vector` to add at a `boundary` of `source`, a lens or a model. It goes by `name`.

    `concept` makes one from English. Concepts add, subtract, negate and take weights: `2 * a - b`.
    """

    def __init__(
        self, source: Lens | Model, name: str, boundary: int, vector: Float[Tensor, "d_model"]
    ) -> None:
        self._source, self._subject = source, Subject(source)
        host = self._subject.host
        if not (isinstance(vector, Tensor) and vector.shape == (host.d_model,)):
            raise BabelError(f"A concept's vector must be a tensor of shape [{host.d_model}].")
        if not (vector.isfinite().all() and vector.any()):
            raise BabelError(f"{name!r} moves nothing: its vector is zero, or is not finite.")
        self.name, self.model, self.boundary = name, host.model, host.boundary(boundary)
        self.vector = vector.detach().float().to(host.device)
        self._doses: dict[float, Dose] = {}  # by nats, on neutral text

    def hooks(
        self,
        nats: float = NATS,
        *,
        text: Prompts | None = None,
        positions: Positions = None,
        mask: Tensor | None = None,
    ) -> Hooks:
        """Hooks that add as much of `vector` as costs `nats` per token.

        The cost is measured on `text`, which is strings, chats or token ids, or else on
        neutral text. `positions` are by default all but the first; fewer get the same push, and so
        cost less. `mask` is the batch's attention mask.
        """
        nats, host, pushes = checked_nats(nats), self._subject.host, {self.boundary: self.vector}
        doses = self._doses if text is None else {}
        if nats not in doses:
            doses[nats] = find_dose(host, pushes, nats, text, (nats / FITTED_NATS) ** 0.4)
        return doses[nats].hooks(host, pushes, positions, mask)

    def detect(self, text: Prompts) -> Detection:
        """A score for each token of `text`, one string, chat or row of ids: how much it shows."""
        return detect(self._subject.host, self.name, self.boundary, self.vector, text)

    @cached_property
    def portrait(self) -> Portrait:
        """The tokens that it raises, and the channels and words that it is made of."""
        return portray(self._subject, self.name, self.boundary, self.vector)

    def curve(self) -> DoseCurve:
        """What pushes of several sizes cost, and how likely they make the tokens that it raises."""
        return dose_curve(self._subject.host, self.portrait, self.vector)

    def to_frame(self) -> tables.Frame:
        """Its portrait's DataFrame."""
        return self.portrait.to_frame()

    def plot(self) -> plots.Figure:
        """Its dose curve."""
        return self.curve().plot()

    def to_dict(self) -> dict[str, Any]:
        """Its portrait and its vector, as data that `json.dumps` takes."""
        return self.portrait.to_dict() | {"vector": self.vector.tolist()}

    def save(self, path: storage.Folder) -> None:
        """Write it to the JSON file `path`, with the fingerprint of the model's weights."""
        host, vector = self._subject.host, self.vector.tolist()
        file = _File(self.name, host.name, fingerprint(host), identify(host), self.boundary, vector)
        storage.write_json(Path(path), "concept", file)

    @classmethod
    def load(cls, path: storage.Folder, source: Lens | Model) -> "Concept":
        """Open the file `path` for `source`: a lens or a model, with the weights it was made on."""
        host = Subject(source).host
        file = storage.read_json(Path(path), "concept", _File)
        if not matches(host, file.fingerprint, file.identity):
            raise BabelError(
                f"{file.name!r} was made on {file.model}, and the weights of {host.name} are "
                "another checkpoint's. Load that model, or make the concept again."
            )
        return cls(source, file.name, file.boundary, torch.tensor(file.vector))

    def __add__(self, other: "Concept") -> "Concept":
        return self._joined(other, "+", 1) if isinstance(other, Concept) else NotImplemented

    def __sub__(self, other: "Concept") -> "Concept":
        return self._joined(other, "-", -1) if isinstance(other, Concept) else NotImplemented

    def __neg__(self) -> "Concept":
        return Concept(self._source, f"-({self.name})", self.boundary, -self.vector)

    def __mul__(self, weight: float) -> "Concept":
        if not isinstance(weight, int | float):
            return NotImplemented
        name = f"{weight:g} * ({self.name})"
        return Concept(self._source, name, self.boundary, weight * self.vector)

    __rmul__ = __mul__

    def _joined(self, other: "Concept", symbol: str, sign: int) -> "Concept":
        theirs = Host(other.model)
        if not matches(self._subject.host, fingerprint(theirs), identify(theirs)):
            raise BabelError(f"{self.name!r} and {other.name!r} are of different checkpoints.")
        if self.boundary != other.boundary:
            raise BabelError(
                f"{self.name!r} is at boundary {self.boundary} and {other.name!r} at "
                f"{other.boundary}. Make both with the same boundary=, or join their hooks with +."
            )
        vector = self.vector + sign * other.vector.to(self.vector)
        return Concept(self._source, f"{self.name} {symbol} {other.name}", self.boundary, vector)

    def __repr__(self) -> str:
        return f"Concept({self.name!r}, boundary={self.boundary})"

    def __rich__(self) -> Group:
        return self.portrait.__rich__()
