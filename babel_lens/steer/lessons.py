"""What a push is trained on: tokens to raise or lower, and replies to prefer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from babel_lens._model import LanguageModel, Runner
from babel_lens.data.texts import OPENINGS, padded, windows
from babel_lens.errors import BabelError
from babel_lens.steer.examples import Pair, Reply, laid_out, shared, swapped

# Each leads the model to say something that goes with the phrase.
FRAMES = (
    "When I think of {}, I think of",
    "Words that go with {}:",
    "Tags: {},",
    "Everything about {}, such as the",
    "A book about {} and",
    "The world of {} is full of",
)
NO_PHRASE = "something"
TOKENS = 40
OWN_WEIGHT = 0.35  # of the phrase's own words, among its tokens
CANDIDATES = 1000
TEMPERATURE = 1.1  # of the tokens' weights; lower gives more of the concept, and more repetition
LEAST_RISE = 0.05  # in log-probability

BATCHES = 4
WIDTH = 13  # tokens per opening
ECHO = slice(4, 8)  # these tokens of an opening come again after it, as when a text loops
ECHO_WEIGHT = 1.3  # more gives less repetition, and less of the concept
RARE = 0.003  # tokens that are together less likely than this need no more lowering
LOWERING_WEIGHT = 2
PARTING_WEIGHT = 0.3
EXAMPLES_WEIGHT = 4
LESSON_TOKENS = 640


@dataclass(frozen=True)
class Target:
    ids: Int[Tensor, "token"]
    weights: Float[Tensor, "token"]  # they add up to 1


@dataclass(frozen=True)
class Expectation:
    """Each token's mean log-probability and mean probability, over some places in text."""

    log_prob: Float[Tensor, "vocab"]
    prob: Float[Tensor, "vocab"]

    @classmethod
    @torch.no_grad()
    def at(cls, runner: Runner, last: Float[Tensor, "place d_model"]) -> "Expectation":
        head = runner.head
        parts = (head.logits(head.norm(part)).log_softmax(-1) for part in last.split(128))
        sums = torch.stack([torch.stack([part.sum(0), part.exp().sum(0)]) for part in parts])
        return cls(*(sums.sum(0).cpu() / len(last)))

    def beyond(
        self,
        other: "Expectation",
        lm: LanguageModel,
        commonness: float = 0.3,
        most: float = torch.inf,
    ) -> Target:
        """The tokens that rise most from `other` to here, where a rise counts up to `most`.

        `commonness` counts against rare tokens.
        """
        rise, tokenizer = (self.log_prob - other.log_prob).clamp(max=most), lm.tokenizer
        rise[tokenizer.all_special_ids] = rise[len(tokenizer) :] = 0
        scores = (rise + commonness * self.prob.log()).where(rise > LEAST_RISE, -torch.inf)
        best = scores.topk(min(CANDIDATES, int(scores.isfinite().sum()))).indices
        ids = best[[_stands_alone(lm, token) for token in best.tolist()]][:TOKENS]
        return Target(ids, (scores[ids] / TEMPERATURE).softmax(0))


def _stands_alone(lm: LanguageModel, token: int) -> bool:
    """A word's ending or a part of a character fits only after its own beginning. Pushing it would
    garble other words."""
    once, twice = (lm.tokenizer.decode([token] * count) for count in (1, 2))
    first = twice[len(once) :][:1]
    within_word = first.islower() or (first.isupper() and not first.isascii())
    return not within_word and "\ufffd" not in once


def phrase_target(runner: Runner, phrase: str, against: list[str] | None) -> Target:
    def after(phrases: list[str]) -> Expectation:
        texts = [frame.format(one.strip()) for one in phrases for frame in FRAMES]
        rows = list(windows(runner.lm, texts))
        if len(rows) > len(texts):
            raise BabelError("That is too long for a phrase. Give it as examples=[...].")
        tokens, mask = padded(rows)
        last = runner.record(tokens, mask, keep=[]).states[-1]
        return Expectation.at(runner, last[range(len(rows)), mask.sum(1) - 1])

    found = after([phrase]).beyond(after(against or [NO_PHRASE]), runner.lm)
    own = torch.isin(found.ids, runner.lm.encode(f" {phrase}"))
    weights = (1 - OWN_WEIGHT) * found.weights + OWN_WEIGHT * own / own.sum().clamp(min=1)
    return Target(found.ids, weights / weights.sum())


def example_target(runner: Runner, pairs: Sequence[Pair]) -> Target:
    def within(replies: Sequence[Reply]) -> Expectation:
        """The tokens that the replies do hold count as likely, whatever the model expected."""
        tokens, mask, places = laid_out(replies)
        found = Expectation.at(runner, runner.record(tokens, mask, keep=[]).states[-1][places])
        held = torch.cat([reply.ids for reply in replies]).bincount(minlength=len(found.prob))
        return replace(found, prob=(found.prob + held / held.sum()) / 2)

    ours, other = map(within, zip(*pairs, strict=True))
    # In another language all its tokens rise hugely, and the common ones are those that start it.
    return ours.beyond(other, runner.lm, commonness=0.6, most=4.5)


@dataclass(frozen=True, eq=False)
class Lesson:
    """A batch of `replies`. `score` takes, at each of their tokens, the log-probabilities that the
    pushed model gave to the `asked` tokens there, and the KL.

    The dose is kept where `priced`. What is `sought` sets its price, and the rest only guards.
    """

    replies: Sequence[Reply]
    asked: Int[Tensor, "place k"]
    score: Callable[[Float[Tensor, "place k"], Float[Tensor, "place"]], Tensor]
    priced: Bool[Tensor, "place"]
    sought: Bool[Tensor, "place"]


Course = list[list[Lesson]]  # each step takes one lesson from each list, in turn


def openings(lm: LanguageModel, batch: int = 0) -> Int[Tensor, "row pos"]:
    rows = [next(windows(lm, text, WIDTH)) for text in OPENINGS[batch::BATCHES]]
    return torch.stack([row[: min(map(len, rows))] for row in rows])


def presence(log_probs: Float[Tensor, "place token"], target: Target) -> Tensor:
    """Each place should expect one of the tokens, and each token be expected somewhere.

    With the first term alone, a single token would do, and the text would repeat it.
    """
    weights = target.weights.to(log_probs)
    return (log_probs + weights.log()).logsumexp(1).mean() + log_probs.logsumexp(0) @ weights


def raising(lm: LanguageModel, target: Target | None) -> list[Lesson]:
    """On neutral text: make any target's tokens likely, and the model slower to copy itself."""

    def lesson(batch: int) -> Lesson:
        rows = openings(lm, batch)
        width, rows = rows.shape[1], torch.cat([rows, rows[:, ECHO]], 1)
        column = torch.arange(2, rows.shape[1]).repeat(len(rows))  # of the token that is predicted
        is_plain = column <= width

        def score(log_probs: Tensor, kl: Tensor) -> Tensor:
            shown = presence(log_probs[is_plain, 1:], target) if target else 0
            return shown - ECHO_WEIGHT * log_probs[~is_plain, 0].mean()

        asked = rows[:, 2:].reshape(-1, 1)
        asked = torch.cat([asked, target.ids.expand(len(asked), -1)], 1) if target else asked
        return Lesson([Reply(row[:2], row[2:]) for row in rows], asked, score, is_plain, is_plain)

    return list(map(lesson, range(BATCHES)))


def lowering(replies: Sequence[Reply], target: Target) -> list[Lesson]:
    """In `replies` that are full of the target: make its tokens unlikely."""

    def score(log_probs: Tensor, kl: Tensor) -> Tensor:
        return -LOWERING_WEIGHT * (log_probs.exp().sum(1) + RARE).log().mean()

    def lesson(some: Sequence[Reply]) -> Lesson:
        every = torch.ones(sum(len(reply.ids) for reply in some), dtype=torch.bool)
        return Lesson(some, target.ids.expand(len(every), -1), score, ~every, every)

    return [lesson(replies[part::BATCHES]) for part in range(min(BATCHES, len(replies)))]


def preferring(pairs: Sequence[Pair], weight: float = 1) -> list[Lesson]:
    """Make what differs in each example likely, and leave alone what its partner shares.

    Many behaviours are decided at one token, which a mean would drown. So the token at which a
    pair parts must also beat the partner's. The score is one number for each pair.
    """

    def lesson(some: Sequence[Pair]) -> Lesson:
        asked, shares = map(torch.cat, zip(*(_contrast(*pair) for pair in some), strict=True))
        lengths = [len(example.ids) for example, _ in some]

        def score(log_probs: Tensor, kl: Tensor) -> Tensor:
            own, other = log_probs.T
            terms = torch.stack([own, F.logsigmoid(own - other), -kl], 1) * shares.to(kl)
            return weight * torch.stack([part.sum() for part in terms.split(lengths)])

        every = torch.ones(len(asked), dtype=torch.bool)
        return Lesson([example for example, _ in some], asked, score, every, every)

    parts = min(len(pairs), math.ceil(sum(len(one.row) for one, _ in pairs) / LESSON_TOKENS))
    return [lesson(pairs[part::parts]) for part in range(parts)]


def of_texts(runner: Runner, pairs: Sequence[Pair], away: bool) -> Course:
    """A text's manner must be brought into any other text and, `away`, its partner's kept out."""
    target = example_target(runner, pairs)
    neutral = raising(runner.lm, target if len(target.ids) else None)
    course = [neutral, preferring(pairs, EXAMPLES_WEIGHT)]
    if away:
        course.append(lowering([b for _, b in pairs], example_target(runner, swapped(pairs))))
    return course


def _contrast(example: Reply, other: Reply) -> tuple[Int[Tensor, "token 2"], Tensor]:
    """Each token with its rival; and its weights as a token that differs, parts or is shared."""
    ours, theirs = example.ids.tolist(), other.ids.tolist()
    rivals, (differs, parts) = example.ids.clone(), torch.zeros(2, len(ours))
    for kind, start, stop, *_ in SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes():
        if kind != "equal":  # what is left out shows at the token that comes in its place
            differs[min(start, len(ours) - 1) : max(stop, start + 1)] = 1
    if (at := shared(ours, theirs)) < min(len(ours), len(theirs)):
        rivals[at], differs[at], parts[at] = theirs[at], 1, 1
    if example.rivals is not None and (changed := (example.rivals != example.ids).float()).any():
        rivals, differs, parts = example.rivals, changed, changed / changed.sum()
    differing = (1 - PARTING_WEIGHT) * differs / differs.sum()
    weights = [differing, PARTING_WEIGHT * parts, (1 - differs) / len(ours)]
    return torch.stack([example.ids, rivals], 1), torch.stack(weights, 1)
