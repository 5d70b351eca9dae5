"""A prompt with the answer that is asked about, and the one number that scores it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from numbers import Integral

import torch
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._model import LanguageModel, Prompts, Runner
from babel_lens._model.runner import CHUNK_TOKENS
from babel_lens.data.pairs import Pairs
from babel_lens.errors import BabelError

Answer = str | int | Tensor  # text, or one token's id


@dataclass(frozen=True)
class Question:
    """Its score is log p(answer), less log p(against) if there is one."""

    tokens: Int[Tensor, "pos"]
    answer: int
    against: int | None = None


def ask(lm: LanguageModel, prompt: Prompts, answer: Answer, against: Answer | None) -> Question:
    """Answers of several tokens are compared at the first token in which they differ.

    Any tokens that they share before it are added to the prompt.
    """
    tokens, ours = one_row(lm, prompt), _continuation(lm, prompt, answer)
    if against is None:
        return Question(tokens, ours[0])
    theirs = _continuation(lm, prompt, against)
    for shared, (one, other) in enumerate(zip(ours, theirs, strict=False)):
        if one != other:
            tokens = torch.cat([tokens, tokens.new_tensor(ours[:shared])])
            return Question(one_row(lm, tokens), one, other)
    raise BabelError(
        f"The answers {answer!r} and {against!r} are the same tokens for as long as both last. "
        "Give two that part ways."
    )


def one_row(lm: LanguageModel, prompt: Prompts) -> Int[Tensor, "pos"]:
    if len(tokens := lm.batch(prompt, None)[0]) != 1:
        raise BabelError(f"Give one prompt, not a batch of {len(tokens)}.")
    return tokens[0]


def _continuation(lm: LanguageModel, prompt: Prompts, answer: Answer) -> list[int]:
    number = answer.item() if isinstance(answer, Tensor) and answer.numel() == 1 else answer
    if isinstance(number, Integral) and not isinstance(number, bool):
        return lm.tokens(torch.tensor([number]))[0].tolist()
    if not isinstance(answer, str) or not len(alone := lm.encode(answer)):
        raise BabelError(f"An answer is some text, such as ' Mary', or a token id, not {answer!r}.")
    if not isinstance(prompt, str):
        return alone.tolist()
    # Some tokenizers spell a word otherwise at the start of a text than after a prompt.
    before, after = lm.encode(prompt).tolist(), lm.encode(prompt + answer).tolist()
    return (after[len(before) :] if after[: len(before)] == before else []) or alone.tolist()


def ask_pairs(lm: LanguageModel, pairs: Pairs) -> list[Question]:
    """Each pair's prompt and then its other prompt, both scored for the first one's answer."""
    if not isinstance(pairs, Pairs):
        raise BabelError("Give Pairs: Pairs.builtin(), Pairs.load(path) or Pairs([...]).")
    questions = []
    for number, pair in enumerate(pairs, 1):
        try:
            questions += [ask(lm, text, pair.answer, pair.other_answer) for text in pair[:2]]
        except BabelError as error:
            raise BabelError(f"Pair {number} ({pair.prompt[:40]!r}): {error}") from None
    return questions


def is_right(scores: Float[Tensor, "question"]) -> Tensor:
    """For each pair, whether the model prefers each prompt's own answer to the other's."""
    return (scores[0::2] > 0) & (scores[1::2] < 0)


def batches(questions: Sequence[Question]) -> Iterator[tuple[list[int], Int[Tensor, "batch pos"]]]:
    """The numbers and the tokens of questions of one length, so that nothing is padded."""
    order = sorted((len(question.tokens), n) for n, question in enumerate(questions))
    for length, members in groupby(order, lambda member: member[0]):
        numbers = torch.tensor([n for _, n in members])
        for part in numbers.split(max(1, CHUNK_TOKENS // length)):
            yield part.tolist(), torch.stack([questions[n].tokens for n in part])


def next_logits(runner: Runner, final: Float[Tensor, "n d_model"]) -> Float[Tensor, "n vocab"]:
    """From the last boundary's state at a prompt's last position."""
    return runner.head.logits(runner.head.norm(final)).float()


def score(
    runner: Runner, final: Float[Tensor, "n d_model"], questions: Sequence[Question]
) -> Float[Tensor, "n"]:
    logits = next_logits(runner, final)
    each = torch.arange(len(logits))
    ours = logits[each, [question.answer for question in questions]]
    rivals = [question.against for question in questions if question.against is not None]
    return ours - (logits[each, rivals] if rivals else logits.logsumexp(1))


def partners(tokens: Int[Tensor, "pos"], other: Int[Tensor, "other_pos"]) -> Int[Tensor, "pos"]:
    """For each token, the position in `other` that plays its part.

    What both start with is paired from the start, and the rest from the end. Spare tokens share
    the first position that differs.
    """
    shorter, here = min(len(tokens), len(other)), torch.arange(len(tokens))
    same = int((tokens[: shorter - 1] == other[: shorter - 1]).cpu().cumprod(0).sum())
    same = max(same, min(1, shorter - 1))  # position 0 is only ever paired with its like
    return torch.where(here < same, here, (here + len(other) - len(tokens)).clamp(min=same))
