"""A concept: one vector at one boundary, to steer by and to detect."""

import textwrap
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._display import plots, tables
from babel_lens._jobs import storage
from babel_lens._model import Hooks, LanguageModel, Model, Prompts, Runner
from babel_lens._model.checkpoints import Identity, Sketches, fingerprint, identify, matches
from babel_lens.codebook import lm_of
from babel_lens.data.texts import Texts, checked
from babel_lens.errors import BabelError
from babel_lens.hooks.positions import Positions
from babel_lens.steer.ascent import FITTED_NATS, ascend, fisher_for
from babel_lens.steer.detection import Detection, detect
from babel_lens.steer.dose import NATS, Dose, checked_nats, find_dose
from babel_lens.steer.portrait import DoseCurve, Portrait, dose_curve, portray
from babel_lens.steer.target import example_target, phrase_target

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens

DEPTH = 1 / 2  # later, a push acts like a bias on the logits, and the text repeats its tokens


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
        self,
        source: "BabelLens | Model",
        name: str,
        boundary: int,
        vector: Float[Tensor, "d_model"],
    ) -> None:
        lm = lm_of(source)
        self._source, self._lm = source, lm
        if not (isinstance(vector, Tensor) and vector.shape == (lm.d_model,)):
            raise BabelError(f"A concept's vector must be a tensor of shape [{lm.d_model}].")
        if not (vector.isfinite().all() and vector.any()):
            raise BabelError(f"{name!r} moves nothing: its vector is zero, or is not finite.")
        self.name, self.model, self.boundary = name, lm.model, lm.boundary(boundary)
        self.vector = vector.detach().float().to(lm.device)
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
        nats, lm, pushes = checked_nats(nats), self._lm, {self.boundary: self.vector}
        doses = self._doses if text is None else {}
        if nats not in doses:
            doses[nats] = find_dose(lm, pushes, nats, text, (nats / FITTED_NATS) ** 0.4)
        return doses[nats].hooks(lm, pushes, positions, mask)

    def detect(self, text: Prompts) -> Detection:
        """A score for each token of `text`, one string, chat or row of ids: how much it shows."""
        return detect(self._lm, self.name, self.boundary, self.vector, text)

    @cached_property
    def portrait(self) -> Portrait:
        """The tokens that it raises, and the channels and words that it is made of."""
        return portray(self._source, self.name, self.boundary, self.vector)

    def curve(self) -> DoseCurve:
        """What pushes of several sizes cost, and how likely they make the tokens that it raises."""
        return dose_curve(self._lm, self.portrait, self.vector)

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
        lm, vector = self._lm, self.vector.tolist()
        file = _File(self.name, lm.name, fingerprint(lm), identify(lm), self.boundary, vector)
        storage.write_json(Path(path), "concept", file)

    @classmethod
    def load(cls, path: storage.Folder, source: "BabelLens | Model") -> "Concept":
        """Open the file `path` for `source`: a lens or a model, with the weights it was made on."""
        lm = lm_of(source)
        file = storage.read_json(Path(path), "concept", _File)
        if not matches(lm, file.fingerprint, file.identity):
            raise BabelError(
                f"{file.name!r} was made on {file.model}, and the weights of {lm.name} are "
                "another checkpoint's. Load that model, or make the concept again."
            )
        return cls(source, file.name, file.boundary, torch.tensor(file.vector))

    def __add__(self, other: "Concept") -> "Concept":
        return self._joined(other, "+", 1) if isinstance(other, Concept) else NotImplemented

    def __radd__(self, zero: int) -> "Concept":
        return self if zero == 0 else NotImplemented  # for sum()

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
        theirs = LanguageModel(other.model)
        if not matches(self._lm, fingerprint(theirs), identify(theirs)):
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

    def __rich__(self) -> tables.Group:
        return self.portrait.__rich__()


@torch.inference_mode(False)
def concept(
    source: "BabelLens | Model",
    phrase: str | None = None,
    *,
    examples: Texts | None = None,
    against: Texts | None = None,
    boundary: int | None = None,
) -> Concept:
    """The push that makes a model talk about a `phrase`, or write like some `examples`.

    `source` is a lens or a bare model. `against` holds phrases to tell the phrase from, or texts to
    tell the examples from. Beside examples, a phrase is only the concept's name. The `boundary` is
    by default halfway through the model.
    """
    lm = lm_of(source)
    if not isinstance(phrase, str) and (phrase is not None or examples is None):
        raise BabelError("Give a phrase, such as 'weddings', or a list of texts as examples=.")
    phrase = None if phrase is None else checked(phrase, "the phrase")[0].strip()
    others = None if against is None else checked(against, "against")
    boundary = lm.boundary(round(DEPTH * lm.n_layers) if boundary is None else boundary)
    runner = Runner(lm.model)
    runner.require_stepwise()
    if examples is not None:
        texts = checked(examples, "examples")
        name = phrase or f"like: {textwrap.shorten(texts[0], 40, placeholder='...')}"
        target = example_target(runner, texts, others)
    else:
        assert phrase is not None
        name, target = phrase, phrase_target(runner, phrase, others)
        _check_spelling(lm, phrase)
    if not len(target.ids):
        raise BabelError(
            f"{name!r} moves nothing: the model expects the same tokens with it as without. Give a "
            "more specific phrase, or examples that differ from those of against=."
        )
    vector = ascend(runner, boundary, target, fisher_for(source, boundary))
    return Concept(source, name, boundary, vector)


def _check_spelling(lm: LanguageModel, phrase: str) -> None:
    """A tokenizer breaks text of a script that its model has seldom seen into single letters."""
    foreign = [c for c in phrase if not c.isascii()]
    if 2 * len(foreign) > len(phrase) and len(lm.encode(phrase)) > 0.75 * len(phrase):
        warnings.warn(
            f"{lm.name} has no words for {phrase!r}, so the push is likely to bring its script "
            "and not its meaning. To steer by the meaning, give the phrase in English.",
            stacklevel=4,
        )
