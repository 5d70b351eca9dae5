"""A concept: a vector at one boundary to steer by, another to steer away, and one to read with."""

import textwrap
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
from babel_lens._model import (
    Hooks,
    Identified,
    Identity,
    LanguageModel,
    Model,
    Prompts,
    Runner,
    is_chat,
)
from babel_lens.codebook import lm_of
from babel_lens.data.texts import Texts, checked, windows
from babel_lens.errors import BabelError, warn
from babel_lens.hooks.positions import Positions
from babel_lens.passages import Passages, find_passages
from babel_lens.steer import ascent, dose, examples, lessons, portrait
from babel_lens.steer.ascent import Ascent, Validation
from babel_lens.steer.examples import Pair, Reply
from babel_lens.steer.portrait import Detection, DoseCurve, Portrait

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens

Later = Callable[[], Tensor] | None  # finds a vector when it is first needed

DEPTH = 0.5  # later, a push acts like a bias on the logits, and the text repeats its tokens
TEXT_DEPTH = 2 / 3  # for a few texts, whose grammar or mood comes through less if pushed earlier
DEPTHS = (0.5, 0.6, 0.7)  # those that are tried on examples
STRONG_NATS, SAMPLED_TOKENS = 0.7, 20  # of text in which a vector shows its subject
STEADY = 0.65  # of the pairs must differ as the others do; by chance, half would
WORD_LEADS = " is about", " likes the", " saw some", " story of"  # a token is read after these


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
        self._source, self._lm = source, lm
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

    def _with(self, opposite: Later, reader: Later) -> "Concept":
        """Given None, each is learnt from the tokens that the vector raises."""
        self._opposite, self._reader = opposite, reader
        return self

    def _derived(self, new: "Concept", how: Callable[["Concept"], "Concept"]) -> "Concept":
        """`new`, which `how` made of it, can move to another boundary if it can."""
        if remake := self.remake:
            new.remake = lambda boundary: how(remake(boundary))
        return new

    @cached_property
    def opposite(self) -> Float[Tensor, "d_model"]:
        """The vector of `-concept`, which keeps the model off it. It is found when first needed."""
        with full_precision(), self._lm.bare():
            if self._opposite:
                return self._checked(self._opposite())
            runner, lm, b = Runner(self.model), self._lm, self.boundary
            size, target = self._raised
            if not len(target.ids):
                return -self.vector
            hooks, prompts = dose.pushing(lm, {b: self.vector}, size), dose.usual_prompts(lm)
            samples = dose.Samples.of(runner, *lm.batch(prompts), hooks, SAMPLED_TOKENS)
            course = [
                lessons.raising(lm, None),
                lessons.lowering(examples.written(samples), target),
            ]
            fishers = portrait.fishers_for(self._source, runner, [b])
            return Ascent(runner, [b], fishers).climb(course, b, ascent.NEGATION)

    @cached_property
    def reader(self) -> Float[Tensor, "d_model"]:
        """The direction along which `detect` reads. It is found when first needed."""
        with full_precision(), self._lm.bare():
            if self._reader:
                return self._checked(self._reader())
            if not len(ids := self._raised[1].ids):
                return self.vector / self.vector.norm()
            lm, leads = self._lm, list(windows(self._lm, WORD_LEADS))
            shown = [Reply(leads[n % len(leads)], one) for n, one in enumerate(ids.split(1))]
            neutral = portrait.neutral_replies(lm)
            return self._checked(portrait.find_reader(lm, self.boundary, shown, neutral))

    @cached_property
    def _raised(self) -> tuple[float, lessons.Target]:
        """The size of a strong push, and the tokens that stand for the concept under it."""
        runner = Runner(self.model)
        size = dose.rough_size(runner, {self.boundary: self.vector}, STRONG_NATS)
        return size, portrait.raised_by(runner, self.boundary, size * self.vector)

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
        return portrait.portray(self._source, self.name, self.boundary, self.vector)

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
        loaded = cls(source, file.name, file.boundary, torch.tensor(file.vector))
        loaded.validation = file.validation
        stored = file.opposite, file.reader
        return loaded._with(*(partial(torch.tensor, one) if one else None for one in stored))

    def __add__(self, other: "Concept") -> "Concept":
        return self._joined(other, "+") if isinstance(other, Concept) else NotImplemented

    def __radd__(self, zero: int) -> "Concept":
        return self if zero == 0 else NotImplemented  # for sum()

    def __sub__(self, other: "Concept") -> "Concept":
        return self._joined(other, "-") if isinstance(other, Concept) else NotImplemented

    def __neg__(self) -> "Concept":
        negated = Concept(self._source, f"-({self.name})", self.boundary, self.opposite)
        return self._derived(negated._with(lambda: self.vector, lambda: -self.reader), neg)

    def __mul__(self, weight: float) -> "Concept":
        if not isinstance(weight, Real):
            return NotImplemented
        one, size = -self if weight < 0 else self, abs(float(weight))
        name = f"{weight:g} * ({self.name})"
        scaled = Concept(self._source, name, self.boundary, size * one.vector)
        scaled._with(lambda: size * one.opposite, lambda: size * one.reader)
        return self._derived(scaled, partial(mul, weight))

    __rmul__ = __mul__

    def _joined(self, other: "Concept", symbol: str) -> "Concept":
        name = f"{self.name} {symbol} {other.name}"
        if other.model is not self.model and not Identity.of(lm_of(other.model)).matches(self._lm):
            raise BabelError(f"{self.name!r} and {other.name!r} are of different checkpoints.")
        ours, theirs = self.remake, other.remake
        if self.boundary != other.boundary:  # the later moves if it can, since a late phrase loops
            join = add if symbol == "+" else sub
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
        joined = Concept(self._source, name, self.boundary, total("vector"))
        return joined._with(partial(total, "opposite"), partial(total, "reader"))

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
    texts, others, asked = (None if v is None else checked(v, key) for key, v in given.items())
    boundary = None if boundary is None else lm.boundary(boundary)
    if texts is None and not all(isinstance(other, str) for other in others or []):
        raise BabelError("Beside a phrase, against= holds other phrases. Give chats as examples=.")

    @full_precision()
    def make(at: int | None) -> Concept:
        (runner := Runner(lm.model)).require_stepwise()
        maker = _Maker(source, runner, at)
        if texts is not None:
            return maker.from_examples(name, texts, others, asked)
        return maker.from_words(name, others, asked, instruction)

    found = make(boundary)
    found.remake = make if boundary is None else None
    return found


@dataclass(frozen=True)
class _Maker:
    source: "BabelLens | Model"
    runner: Runner
    boundary: int | None

    def from_words(
        self, name: str, against: list[str] | None, requests: Any, is_order: bool | None
    ) -> Concept:
        """Small models told never to do a thing do it more, so they are told to do it instead."""
        lm, may_be_order = self.runner.lm, is_order is not False
        banned = examples.PROHIBITION.fullmatch(name) if may_be_order else None
        wanted = banned[1] if banned else name
        if may_be_order and (subject := examples.SUBJECT.fullmatch(wanted)):
            found = self.from_phrase(subject[1], against)
        elif is_order or (may_be_order and lm.has_turns and (banned or examples.ORDER.match(name))):
            pairs = examples.instructed_pairs(self.runner, wanted, against, requests)
            return self.from_instruction(name, examples.swapped(pairs) if banned else pairs)
        else:
            found = self.from_phrase(wanted, against)
        found = -found if banned else found
        found.name = name
        return found

    def from_phrase(self, phrase: str, against: list[str] | None) -> Concept:
        lm = self.runner.lm
        b = round(DEPTH * lm.n_layers) if self.boundary is None else self.boundary
        target = lessons.phrase_target(self.runner, phrase, against)
        _require(len(target.ids), phrase)
        _check_spelling(lm, phrase)
        climber = Ascent(self.runner, [b], portrait.fishers_for(self.source, self.runner, [b]))
        vector = climber.climb([lessons.raising(lm, target)], b, ascent.PHRASE)
        return Concept(self.source, phrase, b, vector)._with(None, None)  # noqa: SLF001

    def from_instruction(self, name: str, pairs: list[Pair]) -> Concept:
        told = f"{self.runner.lm.name} does not follow {name!r} even when prompted"
        advice = "Write a few replies that do, and give them as examples=."
        if not pairs:
            raise BabelError(f"{told}: its replies are the same. {advice}")
        found = self.from_pairs(name, pairs, is_text=False)
        if portrait.steadiness(self.runner.lm, found.boundary, pairs) < STEADY:
            warn(f"{told}: its replies change in no steady way. {advice}")
        return found

    def from_examples(self, name: str, texts: Any, against: Any, requests: Any) -> Concept:
        lm = self.runner.lm
        if requests:
            texts = examples.as_chats(texts, requests, "examples")
            against = against and examples.as_chats(against, requests, "against")
        kinds = {isinstance(text, str) for text in texts + (against or [])}
        if len(kinds) > 1:
            raise BabelError("Give examples= and against= all as texts, or all as chats.")
        if is_text := kinds.pop():
            pairs = examples.text_pairs(lm, texts, against)
        else:
            pairs = examples.chat_pairs(self.runner, texts, against)
        _require(len(pairs), name or "The concept")
        first = lm.decode(pairs[0][0].ids, special=False)
        name = name or f"like: {textwrap.shorten(first, 40, placeholder='...')}"
        return self.from_pairs(name, pairs, is_text, has_other_side=not is_text or bool(against))

    def from_pairs(
        self, name: str, pairs: list[Pair], is_text: bool, has_other_side: bool = True
    ) -> Concept:
        source, lm = self.source, self.runner.lm
        usual = TEXT_DEPTH if is_text else DEPTH
        depths = DEPTHS if len(pairs) >= 2 * ascent.ASIDE else [usual]  # one pair cannot choose
        tried = sorted({round(depth * lm.n_layers) for depth in depths})
        tried = tried if self.boundary is None else [self.boundary]

        def learn(runner: Runner, at: list[int], away: bool) -> tuple[int, Tensor, Any]:
            fishers = portrait.fishers_for(source, runner, at) if is_text else None
            course = partial(lessons.of_texts, runner, away) if is_text else lessons.of_chats
            return Ascent(runner, at, fishers).learn(
                examples.swapped(pairs) if away else pairs, course
            )

        def opposite() -> Tensor:
            return learn(Runner(lm.model), [b], away=True)[1]

        def reader() -> Tensor:
            ours, theirs = map(list, zip(*pairs, strict=True))
            return portrait.find_reader(
                lm, b, ours, theirs + is_text * portrait.neutral_replies(lm)
            )

        b, vector, validation = learn(self.runner, tried, away=False)
        found = Concept(source, name, b, vector)
        found.validation = validation
        return found._with(opposite if has_other_side else None, reader)  # noqa: SLF001


def _require(count: int, name: str) -> None:
    if not count:
        raise BabelError(
            f"{name!r} moves nothing: the model expects the same tokens with it as without. Give a "
            "more specific phrase, or examples that differ from those of against=."
        )


def _check_spelling(lm: LanguageModel, phrase: str) -> None:
    """A tokenizer breaks text of a script that its model has seldom seen into single letters."""
    foreign = [c for c in phrase if not c.isascii()]
    if 2 * len(foreign) > len(phrase) and len(lm.encode(phrase)) > 0.75 * len(phrase):
        warn(
            f"{lm.name} has no words for {phrase!r}, so the push is likely to bring its script "
            "and not its meaning. To steer by the meaning, give the phrase in English."
        )
