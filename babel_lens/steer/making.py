"""How a concept's vectors are found: from a phrase, an instruction, examples or its own push."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

from jaxtyping import Float
from torch import Tensor

from babel_lens._model import LanguageModel, Runner
from babel_lens.codebook import Codebook
from babel_lens.data.texts import windows
from babel_lens.errors import BabelError, warn
from babel_lens.steer import dose, examples, lessons, portrait
from babel_lens.steer.ascent import ASIDE, NEGATION, PHRASE, Ascent, Validation
from babel_lens.steer.examples import Pair, Reply, swapped

Later = Callable[[], Tensor] | None  # finds a vector when it is first needed

DEPTH = 0.5  # later, a push acts like a bias on the logits, and the text repeats its tokens
TEXT_DEPTH = 2 / 3  # for a few texts, whose grammar or mood comes through less if pushed earlier
DEPTHS = (0.5, 0.6, 0.7)  # those that are tried on examples
STRONG_NATS, SAMPLED_TOKENS = 0.7, 20  # of text in which a vector shows its subject
STEADY = 0.65  # of the pairs must differ as the others do; by chance, half would
WORD_LEADS = " is about", " likes the", " saw some", " story of"  # a token is read after these


@dataclass(frozen=True)
class Learnt:
    """What a concept is made of. If its `opposite` or `reader` is None, `Raised` finds that."""

    name: str
    boundary: int
    vector: Float[Tensor, "d_model"]
    opposite: Later = None
    reader: Later = None
    validation: Validation | None = None


class Maker:
    """Learns at `boundary`, or else at one that it chooses."""

    def __init__(self, book: Codebook | None, runner: Runner, boundary: int | None) -> None:
        runner.require_stepwise()
        self.book, self.runner, self.lm, self.boundary = book, runner, runner.lm, boundary

    def from_phrase(self, phrase: str, against: list[str] | None) -> Learnt:
        b = round(DEPTH * self.lm.n_layers) if self.boundary is None else self.boundary
        target = lessons.phrase_target(self.runner, phrase, against)
        _require(len(target.ids), phrase)
        _check_spelling(self.lm, phrase)
        course = [lessons.raising(self.lm, target)]
        return Learnt(phrase, b, Ascent(self.book, self.runner, [b]).climb(course, b, PHRASE))

    def from_instruction(self, name: str, pairs: list[Pair]) -> Learnt:
        told = f"{self.lm.name} does not follow {name!r} even when prompted"
        advice = "Write a few replies that do, and give them as examples=."
        if not pairs:
            raise BabelError(f"{told}: its replies are the same. {advice}")
        found = self._from_pairs(name, pairs, is_text=False)
        if portrait.steadiness(self.lm, found.boundary, pairs) < STEADY:
            warn(f"{told}: its replies change in no steady way. {advice}")
        return found

    def from_examples(self, name: str, texts: Any, against: Any, requests: Any) -> Learnt:
        if requests:
            texts = examples.as_chats(texts, requests, "examples")
            against = against and examples.as_chats(against, requests, "against")
        kinds = {isinstance(text, str) for text in texts + (against or [])}
        if len(kinds) > 1:
            raise BabelError("Give examples= and against= all as texts, or all as chats.")
        if is_text := kinds.pop():
            pairs = examples.text_pairs(self.lm, texts, against)
        else:
            pairs = examples.chat_pairs(self.runner, texts, against)
        _require(len(pairs), name or "The concept")
        first = self.lm.decode(pairs[0][0].ids, special=False)
        name = name or f"like: {textwrap.shorten(first, 40, placeholder='...')}"
        found = self._from_pairs(name, pairs, is_text)
        return replace(found, opposite=None) if is_text and not against else found

    def _from_pairs(self, name: str, pairs: list[Pair], is_text: bool) -> Learnt:
        book, lm = self.book, self.lm  # what is found later must not hold this call's runner
        usual = TEXT_DEPTH if is_text else DEPTH
        depths = DEPTHS if len(pairs) >= 2 * ASIDE else [usual]  # one pair cannot choose
        tried = sorted({round(depth * lm.n_layers) for depth in depths})
        tried = tried if self.boundary is None else [self.boundary]
        b, vector, validation = Ascent(book, self.runner, tried, is_text).learn(pairs)

        def opposite() -> Tensor:
            return Ascent(book, Runner(lm.model), [b], is_text).learn(swapped(pairs), away=True)[1]

        def reader() -> Tensor:
            ours, theirs = zip(*pairs, strict=True)
            neutral = portrait.neutral_replies(lm) if is_text else []
            return portrait.find_reader(lm, b, ours, [*theirs, *neutral])

        return Learnt(name, b, vector, opposite, reader, validation)


class Raised:
    """The tokens that a strong push along `vector` raises. They stand in for missing examples."""

    def __init__(
        self, book: Codebook | None, runner: Runner, boundary: int, vector: Tensor
    ) -> None:
        self.book, self.lm, self.boundary, self.vector = book, runner.lm, boundary, vector
        self.size = dose.rough_size(runner, {boundary: vector}, STRONG_NATS)
        self.target = portrait.raised_by(runner, boundary, self.size * vector)

    def opposite(self) -> Float[Tensor, "d_model"]:
        if not len(self.target.ids):
            return -self.vector
        runner, lm, b = Runner(self.lm.model), self.lm, self.boundary
        hooks, prompts = dose.pushing(lm, {b: self.vector}, self.size), dose.usual_prompts(lm)
        samples = dose.Samples.of(runner, *lm.batch(prompts), hooks, SAMPLED_TOKENS)
        lowering = lessons.lowering(examples.written(samples), self.target)
        course = [lessons.raising(lm, None), lowering]
        return Ascent(self.book, runner, [b]).climb(course, b, NEGATION)

    def reader(self) -> Float[Tensor, "d_model"]:
        if not len(self.target.ids):
            return self.vector / self.vector.norm()
        shown = list(map(Reply, cycle(windows(self.lm, WORD_LEADS)), self.target.ids.split(1)))
        neutral = portrait.neutral_replies(self.lm)
        return portrait.find_reader(self.lm, self.boundary, shown, neutral)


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
