"""A concept: a vector at one boundary to steer by, another to steer away, and one to read with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Real
from operator import add, mul, neg, sub
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._display import plots, tables
from babel_lens._jobs import storage
from babel_lens._maths.kernels import full_precision
from babel_lens._model import Hooks, Identified, Identity, Model, Prompts, Runner, is_chat
from babel_lens.codebook import codebook_in, lm_of
from babel_lens.data.texts import Texts, checked, checked_together
from babel_lens.errors import BabelError
from babel_lens.hooks.positions import Positions
from babel_lens.passages import Passages, find_passages
from babel_lens.steer import dose, portrait
from babel_lens.steer.ascent import Validation
from babel_lens.steer.examples import instructed_pairs, meaning, swapped
from babel_lens.steer.making import Later, Learnt, Maker, Raised
from babel_lens.steer.portrait import Detection, DoseCurve, Portrait

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens


@dataclass(frozen=True)
class _File(Identified):
    name: str
    model: str
    identity: Identity
    boundary: int
    vector: list[float]
    opposite: list[float] | None = None
    reader: list[float] | None = None
    validation: Validation | None = None


class Concept(tables.Shown):
    """A `vector` to add at a `boundary` of `source`, a lens or a model. It goes by `name`.

    `concept` makes one from English. Concepts add, subtract, negate and take weights: `2 * a - b`.
    One that was learnt from four pairs or more has a `validation`, on those that were set aside.
    One that chose its own boundary can `remake` itself at another, as it does to join a sum.
    """

    def __init__(
        self,
        source: "BabelLens | Model",
        name: str,
        boundary: int,
        vector: Float[Tensor, "d_model"],
    ) -> None:
        lm = lm_of(source)
        self._source, self._book, self._lm = source, codebook_in(source), lm
        self.name, self.model, self.boundary = name, lm.model, lm.boundary(boundary)
        self.vector = own = self._checked(vector)
        self.validation: Validation | None = None
        self._opposite: Later = lambda: -own
        self._reader: Later = lambda: own / own.norm()
        self.remake: Callable[[int], Concept] | None = None

    def _checked(self, vector: Tensor) -> Tensor:
        if not (isinstance(vector, Tensor) and vector.shape == (self._lm.d_model,)):
            raise BabelError(f"A concept's vector must be a tensor of shape [{self._lm.d_model}].")
        if not (vector.isfinite().all() and vector.any()):
            raise BabelError(f"{self.name!r} moves nothing: its vector is zero, or is not finite.")
        return vector.detach().float().to(self._lm.device)

    @classmethod
    def _of(cls, source: "BabelLens | Model", learnt: Learnt) -> "Concept":
        new = cls(source, learnt.name, learnt.boundary, learnt.vector)
        new._opposite, new._reader = learnt.opposite, learnt.reader
        new.validation = learnt.validation
        return new

    def _derived(self, learnt: Learnt, how: Callable[["Concept"], "Concept"]) -> "Concept":
        """What `how` makes of it, which can move to another boundary if it can."""
        new = Concept._of(self._source, learnt)
        if remake := self.remake:
            new.remake = lambda boundary: how(remake(boundary))
        return new

    @cached_property
    def opposite(self) -> Float[Tensor, "d_model"]:
        """The vector of `-concept`, which keeps the model off it. It is found when first needed."""
        with full_precision(), self._lm.bare():
            return self._checked(self._opposite() if self._opposite else self._raised.opposite())

    @cached_property
    def reader(self) -> Float[Tensor, "d_model"]:
        """The direction along which `detect` reads. It is found when first needed."""
        with full_precision(), self._lm.bare():
            return self._checked(self._reader() if self._reader else self._raised.reader())

    @cached_property
    def _raised(self) -> Raised:
        return Raised(self._book, Runner(self.model), self.boundary, self.vector)

    def hooks(
        self,
        nats: float = dose.NATS,
        *,
        prompt: Prompts | None = None,
        temperature: float = dose.TEMPERATURE,
        text: Prompts | None = None,
        positions: Positions = None,
        mask: Tensor | None = None,
    ) -> Hooks:
        """Hooks that add as much of `vector` as costs `nats` per token.

        The cost is measured on what the steered model writes, at this `temperature`, after `prompt`
        or else after varied prompts. With `text` it is measured on that text itself. Either is
        strings, chats or token ids. `positions` are by default all but the first; fewer get the
        same push, and so cost less. `mask` is the batch's attention mask.
        """
        pushes = {self.boundary: self.vector}
        size = dose.find_size(Runner(self.model), pushes, nats, text, prompt, temperature)
        return dose.pushing(self._lm, pushes, size, positions, mask)

    def detect(self, text: Prompts) -> Detection | list[Detection]:
        """How much each token shows it, in `text`: a string, a chat or a row of ids.

        For a list of those, or several rows, there is a list of results.
        """
        is_list = isinstance(text, list | tuple) and len(text) and not is_chat(text)
        is_many = is_list or (isinstance(text, Tensor) and len(torch.atleast_2d(text)) > 1)
        texts: Any = text if is_many else [text]
        found = portrait.detect(self._lm, self.name, self.boundary, self.reader, texts)
        return found if is_many else found[0]

    def passages(self, count: int = 5, *, text: Texts | None = None) -> Passages:
        """The `count` passages that show it most, of `text` or else of the builtin text."""
        runner = Runner(self.model)
        return find_passages(
            runner, self.boundary, self.name, read=self.reader, text=text, count=count
        )

    @cached_property
    def portrait(self) -> Portrait:
        """The tokens that it raises, and the channels and words that it is made of."""
        return portrait.portray(
            self._book, Runner(self.model), self.name, self.boundary, self.vector
        )

    def curve(self) -> DoseCurve:
        """What pushes of several sizes cost, and how likely they make the tokens that it raises."""
        return portrait.dose_curve(Runner(self.model), self.portrait, self.vector)

    def to_frame(self) -> tables.Frame:
        """Its portrait's DataFrame."""
        return self.portrait.to_frame()

    def plot(self) -> plots.Figure:
        """Its dose curve."""
        return self.curve().plot()

    def to_dict(self) -> dict[str, Any]:
        """Its portrait, its vector and its validation, as data that `json.dumps` takes."""
        own = {"vector": self.vector.tolist(), "validation": storage.plain(self.validation)}
        return self.portrait.to_dict() | own

    def save(self, path: storage.Folder) -> None:
        """Write it to the JSON file `path`, with the model's identity. Examples are not stored."""
        opposite = self.opposite.tolist() if self._opposite else None
        reader = self.reader.tolist() if self._reader else None
        head = self.name, self._lm.name, Identity.of(self._lm), self.boundary
        file = _File(*head, self.vector.tolist(), opposite, reader, self.validation)
        storage.save_json(path, "concept", file)

    @classmethod
    def load(cls, path: storage.Folder, source: "BabelLens | Model") -> "Concept":
        """Open the file `path` for `source`: a lens or a model, with the weights it was made on."""
        file = storage.read_json(storage.path_of(path), "concept", _File)
        advice = "Load that model, or make the concept again"
        file.identity.require(lm_of(source), repr(file.name), file.model, advice)
        stored = file.opposite, file.reader
        opposite, reader = (partial(torch.tensor, one) if one else None for one in stored)
        vectors = torch.tensor(file.vector), opposite, reader
        return cls._of(source, Learnt(file.name, file.boundary, *vectors, file.validation))

    def __add__(self, other: "Concept") -> "Concept":
        return self._joined(other, "+") if isinstance(other, Concept) else NotImplemented

    def __radd__(self, zero: int) -> "Concept":
        return self if zero == 0 else NotImplemented  # for sum()

    def __sub__(self, other: "Concept") -> "Concept":
        return self._joined(other, "-") if isinstance(other, Concept) else NotImplemented

    def __neg__(self) -> "Concept":
        vectors = self.opposite, lambda: self.vector, lambda: -self.reader
        return self._derived(Learnt(f"-({self.name})", self.boundary, *vectors), neg)

    def __mul__(self, weight: float) -> "Concept":
        if not isinstance(weight, Real):
            return NotImplemented
        one, size = -self if weight < 0 else self, abs(float(weight))
        name = f"{weight:g} * ({self.name})"
        vectors = size * one.vector, lambda: size * one.opposite, lambda: size * one.reader
        return self._derived(Learnt(name, self.boundary, *vectors), partial(mul, weight))

    __rmul__ = __mul__

    def _joined(self, other: "Concept", symbol: str) -> "Concept":
        name = f"{self.name} {symbol} {other.name}"
        if other.model is not self.model and not Identity.of(lm_of(other.model)).matches(self._lm):
            raise BabelError(f"{self.name!r} and {other.name!r} are of different checkpoints.")
        ours, theirs, join = self.remake, other.remake, add if symbol == "+" else sub
        if self.boundary != other.boundary:  # the later moves if it can, since a late phrase loops
            if ours and (self.boundary > other.boundary or not theirs):
                return join(ours(other.boundary), other)
            if theirs:
                return join(self, theirs(self.boundary))
            raise BabelError(
                f"{self.name!r} is at boundary {self.boundary} and {other.name!r} at "
                f"{other.boundary}. Make both with the same boundary=, or join their hooks with +."
            )
        if symbol == "-" and torch.equal(self.vector, other.vector.to(self.vector)):
            raise BabelError(f"{name!r} moves nothing: the two are the same.")

        def total(field: str) -> Tensor:
            return getattr(self, field) + getattr(term, field).to(self.vector)

        term = -other if symbol == "-" else other
        vectors = total("vector"), partial(total, "opposite"), partial(total, "reader")
        new = Concept._of(self._source, Learnt(name, self.boundary, *vectors))
        if ours and theirs:
            new.remake = lambda boundary: join(ours(boundary), theirs(boundary))
        return new

    def __repr__(self) -> str:
        return f"Concept({self.name!r}, boundary={self.boundary})"

    def __rich__(self) -> tables.Group:
        return tables.stack(self.portrait, *filter(None, [self.validation]))


def concept(
    source: "BabelLens | Model",
    phrase: str | None = None,
    *,
    examples: Texts | None = None,
    against: Texts | None = None,
    requests: Texts | None = None,
    instruction: bool | None = None,
    boundary: int | None = None,
) -> Concept:
    """The push that makes a model talk about a `phrase`, follow it, or write like some `examples`.

    `source` is a lens or a bare model. `examples` are texts, chats, or replies to `requests`.
    `against` holds what to prefer them to, in the same order, or phrases to tell the phrase from.
    Beside examples, a phrase is only a name. On a chat model, one that begins as an order does is
    an `instruction`, unless that is False, and is learnt from the model's own replies to `requests`
    or to varied ones. The `boundary` is by default chosen on examples that are set aside.
    """
    lm = lm_of(source)
    if not isinstance(phrase, str) and (phrase is not None or examples is None):
        raise BabelError("Give a phrase, such as 'weddings', or a list of texts as examples=.")
    name = "" if phrase is None else checked(phrase, "the phrase")[0].strip()
    given = {"examples": examples, "against": against, "requests": requests}
    lists = checked_together({key: value for key, value in given.items() if value is not None})
    texts, others, asked = map(lists.get, given)
    boundary = None if boundary is None else lm.boundary(boundary)
    if texts is None and not all(isinstance(other, str) for other in others or []):
        raise BabelError("Beside a phrase, against= holds other phrases. Give chats as examples=.")

    @full_precision()
    def make(at: int | None) -> Concept:
        maker = Maker(codebook_in(source), Runner(lm.model), at)
        built = partial(Concept._of, source)  # noqa: SLF001
        if texts is not None:
            return built(maker.from_examples(name, texts, others, asked))
        wanted, is_banned, is_order = meaning(name, instruction, lm.has_turns)
        if is_order:  # small models told never to do a thing do it more, so they are told to do it
            pairs = instructed_pairs(maker.runner, wanted, others, asked)
            return built(maker.from_instruction(name, swapped(pairs) if is_banned else pairs))
        subject = built(maker.from_phrase(wanted, others))
        found = -subject if is_banned else subject
        found.name = name
        return found

    found = make(boundary)
    found.remake = make if boundary is None else None
    return found
