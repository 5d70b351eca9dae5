"""What is asked of a model: prompts, their baselines, and the answers that score them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import permutations, takewhile
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from babel_lens._model import CHUNK_TOKENS, Head, LanguageModel, Prompts, Runner
from babel_lens.data.pairs import UNNAMED, Pairs, spaced
from babel_lens.errors import BabelError

Answer: TypeAlias = str | int | Tensor | Sequence[str | int]  # text, a token's id, or a set of them
Position: TypeAlias = int | str  # an index that counts BOS, or a role

CONTEXT = 64  # characters of a prompt's end, which decide how an answer is tokenised after it


@dataclass(frozen=True)
class Question:
    """Its score is log p(any token of `answer`), less log p(any of `against`) if there are some."""

    tokens: list[int]
    baseline: list[int] | None
    answer: list[int]
    against: list[int]
    family: str = UNNAMED
    given: list[Any] = field(default_factory=list)  # as plain data, in the order of a `Pair`

    @cached_property
    def partner(self) -> list[int]:
        """For each token, the position in the baseline that plays its part."""
        return partners(self.tokens, self.baseline or self.tokens)

    @cached_property
    def changed(self) -> list[bool]:
        """Whether each token is replaced, is spare, or follows spare tokens of the baseline."""
        around, other = [-1, *self.partner, -1], self.baseline or self.tokens
        return [
            token != other[at] or at == after or at > before + 1
            for token, before, at, after in zip(
                self.tokens, around, around[1:], around[2:], strict=False
            )
        ]

    @property
    def is_aligned(self) -> bool:
        """Whether each token's partner has the same index."""
        return self.partner == list(range(len(self.baseline or self.tokens)))

    @property
    def prompts(self) -> frozenset[tuple[int, ...]]:
        """The same for a pair, its copies and its mirror image, none of which can check another."""
        return frozenset([tuple(self.tokens), tuple(self.baseline or [])])

    def roles(self, changes: int) -> list[str]:
        """Each token's role. Changed stretches after that many `changes` count as the last."""
        roles, count = [], 0
        for before, here in zip([False, *self.changed], self.changed[:-1], strict=False):
            count = min(changes, count + (here and not before))
            roles.append(f"{'change' if here else 'after change'} {count}" if count else "start")
        return [*roles, "last"]

    @property
    def changes(self) -> int:
        """How many stretches of changed tokens come before the last token."""
        return len({role for role in self.roles(len(self.tokens)) if role.startswith("change")})

    def swapped(self) -> "Question":
        """The same score, with the prompt and the baseline in each other's place."""
        assert self.baseline is not None
        return replace(self, tokens=self.baseline, baseline=self.tokens)


@dataclass(frozen=True)
class Layout:
    """The positions that some questions share, by which any other question's tokens are matched."""

    positions: list[Position]  # indices if all the prompts have one length, and otherwise roles
    roles: list[str]  # of each position
    changes: int
    patterns: list[list[str]] = field(default_factory=list)  # of roles; these are matched by index

    @classmethod
    def of(cls, questions: Sequence[Question]) -> "Layout":
        """With as many changed stretches as all the `questions` have."""
        changes = max(1, min(question.changes for question in questions))
        patterns = Counter(tuple(question.roles(changes)) for question in questions)
        if len(set(map(len, patterns))) == 1:
            roles = list(min(patterns, key=lambda pattern: (-patterns[pattern], pattern)))
            return cls(list(range(len(roles))), roles, changes, list(map(list, patterns)))
        met = {role for pattern in patterns for role in pattern}
        roles = [role for role in _every_role(changes) if role in met]
        return cls(list(roles), roles, changes)

    def slots(self, question: Question) -> list[int]:
        """For each token of `question`, its number among the `positions`. Several may share one.

        Within a role, tokens are matched from its end. A role that is lacking joins the next.
        """
        roles, has_cue = question.roles(self.changes), "change 1" in self.roles
        if roles in self.patterns or (not has_cue and self.positions[-1] == len(roles) - 1):
            return list(range(len(roles)))
        free, following = dict[str, list[int]](), len(self.roles) - 1
        for role in reversed(_every_role(self.changes)):
            free[role] = [n for n, own in enumerate(self.roles) if own == role] or [following]
            following = free[role][0]
        backwards = [free[role] for role in reversed(roles)]
        return [slots.pop() if len(slots) > 1 else slots[0] for slots in backwards][::-1]


def _every_role(changes: int) -> list[str]:
    kinds = ("change", "after change")
    return ["start", *(f"{kind} {n + 1}" for n in range(changes) for kind in kinds), "last"]


class Batch:
    """Questions as tensors. Rows are padded on the right, which no real token can see."""

    def __init__(self, questions: Sequence[Question], numbers: list[int], device: Any) -> None:
        self.numbers, self.questions, self.device = numbers, [questions[n] for n in numbers], device
        self.tokens, self.mask = self._padded([q.tokens for q in self.questions])
        self.last: Int[Tensor, "batch"] = self.mask.sum(1) - 1
        self.partner, _ = self._padded([q.partner for q in self.questions])
        self.changed = self._padded([q.changed for q in self.questions])[0].bool()
        self._answer = self._padded([q.answer for q in self.questions])
        self._against = self._padded([q.against for q in self.questions])

    def _padded(self, rows: list[Any]) -> tuple[Int[Tensor, "batch n"], Bool[Tensor, "..."]]:
        ids = pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], True, -1)
        return ids.clamp(min=0).to(self.device), (ids >= 0).to(self.device)

    @cached_property
    def baseline(self) -> "Batch":
        """The baselines, as a batch with the same answers."""
        swapped = Batch([q.swapped() for q in self.questions], list(range(len(self))), self.device)
        swapped.numbers = self.numbers
        return swapped

    def __len__(self) -> int:
        return len(self.numbers)

    def slots(self, layout: Layout) -> Int[Tensor, "batch pos"]:
        """Each token's number among the layout's positions. Padding has 0, so use `mask` too."""
        return self._padded([layout.slots(question) for question in self.questions])[0]

    def aligned(self, theirs: Float[Tensor, "batch other ..."]) -> Float[Tensor, "batch pos ..."]:
        """Values of the baselines' run, laid out as the prompts' tokens are."""
        return theirs[torch.arange(len(self))[:, None], self.partner.to(theirs.device)]

    @cached_property
    def spare(self) -> Bool[Tensor, "batch pos"]:
        """Of tokens that share a partner, all but the last. The baseline has no place for them."""
        following = F.pad(self.partner.where(self.mask, -1)[:, 1:], (0, 1), value=-1)
        return self.mask & (self.partner == following)

    def onto_baseline(self, ours: Float[Tensor, "batch pos d"]) -> Float[Tensor, "batch other d"]:
        """The reverse of `aligned`, without the `spare` tokens."""
        rows, columns = (self.mask & ~self.spare).nonzero().T
        placed = ours.new_zeros(*self.baseline.tokens.shape, ours.shape[2])
        return placed.index_put((rows, self.partner[rows, columns]), ours[rows, columns])

    def score(self, head: Head, final: Float[Tensor, "rows pos d_model"]) -> Float[Tensor, "rows"]:
        """From the last boundary's states, of the batch or of several copies one after another."""
        own = torch.arange(len(final), device=self.device) % len(self)
        normed = head.norm(final[torch.arange(len(final)), self.last[own]])

        def total(ids: Tensor, real: Tensor) -> Tensor:
            return head.logits_of(normed, ids[own]).masked_fill(~real[own], -torch.inf).logsumexp(1)

        is_open = not self._against[0].numel()
        rivals = head.logits(normed).logsumexp(1) if is_open else total(*self._against)
        return (total(*self._answer) - rivals).float()


def batches(
    lm: LanguageModel, questions: Sequence[Question], tokens: int = CHUNK_TOKENS
) -> Iterator[Batch]:
    """Questions of like length together, in batches of about that many `tokens`."""
    lengths, group = [max(len(q.tokens), len(q.baseline or [])) for q in questions], list[int]()
    for number in sorted(range(len(questions)), key=lengths.__getitem__):
        if group and (len(group) + 1) * lengths[number] > tokens:
            yield Batch(questions, sorted(group), lm.device)
            group = []
        group.append(number)
    if group:
        yield Batch(questions, sorted(group), lm.device)


def is_right(scores: Float[Tensor, "pair"], baseline_scores: Float[Tensor, "pair"]) -> Tensor:
    """Whether the model prefers each prompt's own answer to the other's."""
    return (scores > 0) & (baseline_scores < 0)


def ask(
    lm: LanguageModel,
    prompt: Prompts | Pairs,
    answer: Answer | None = None,
    against: Answer | None = None,
    baseline: Prompts | None = None,
) -> list[Question]:
    """One question for a prompt, or one for each pair. The default answer is the model's own."""
    if isinstance(prompt, Pairs):
        if any(given is not None for given in (answer, against, baseline)):
            raise BabelError("Pairs hold their own answers and baselines, so give no others.")
        return ask_pairs(lm, prompt)
    if answer is None:
        runner = Runner(lm.model)
        final = runner.record(torch.tensor(_one_row(lm, prompt))).states[-1][:, -1]
        answer = int(runner.head.logits(runner.head.norm(final)).argmax())
    return [_question(lm, partial(_continuation, lm), prompt, baseline, answer, against)]


def ask_pairs(lm: LanguageModel, pairs: Pairs) -> list[Question]:
    """A pair's other prompt is its baseline, and its other answer is what it is scored against."""
    if not isinstance(pairs, Pairs):
        raise BabelError("Give Pairs: Pairs.builtin(), Pairs.load(path) or Pairs([...]).")
    questions, continuation = [], cache(partial(_continuation, lm))
    for number, pair in enumerate(pairs, 1):
        try:
            questions.append(replace(_question(lm, continuation, *pair[:4]), family=pair.family))
        except BabelError as error:
            raise BabelError(f"Pair {number} ({str(pair.prompt)[:40]!r}): {error}") from None
    return questions


def _question(
    lm: LanguageModel,
    continuation: Any,
    prompt: Prompts,
    baseline: Prompts | None,
    answer: Answer,
    against: Answer | None,
) -> Question:
    """Answers are scored at the first token in which they differ, or at their first but a space.

    The tokens before that one are added to the prompt.
    """
    answers, rivals = _members(lm, answer), [] if against is None else _members(lm, against)
    members = answers + rivals

    def split(prompt: Prompts) -> tuple[list[int], list[int], list[int]]:
        tokens = _one_row(lm, prompt)
        end = (prompt if isinstance(prompt, str) else lm.decode(tokens[-CONTEXT:]))[-CONTEXT:]
        found = [continuation(end, a) if isinstance(a, str) else (0, [a]) for a in members]
        kept = len(tokens) - max(taken for taken, _ in found)
        rests = [tokens[kept : len(tokens) - taken] + more for taken, more in found]
        columns = list(zip(*rests, strict=False))[:-1]
        shared = [column[0] for column in takewhile(lambda ids: len(set(ids)) == 1, columns)]
        if not rivals:
            shared = list(takewhile(lambda token: not lm.spell([token])[0].strip(" "), shared))
        scored = [rest[len(shared) :] for rest in rests]
        sides = scored[: len(answers)], scored[len(answers) :]
        ours, theirs = ({ids[0] for ids in side} for side in sides)
        if not ours - theirs or (theirs and not theirs - ours):
            raise BabelError(
                f"The answers {answer!r:.80} and {against!r:.80} are the same tokens for as long "
                "as both last. Give two that part ways."
            )
        for side, other in permutations(sides):
            _require_told_apart(lm, side, other)
        row = _one_row(lm, torch.tensor(tokens[:kept] + shared, dtype=torch.long))
        return row, sorted(ours - theirs), sorted(theirs - ours)

    tokens, ours, theirs = split(prompt)
    other = None if baseline is None else split(baseline)[0]
    if other == tokens:
        raise BabelError("The baseline is the prompt itself. Give one that differs.")
    prompts = [p.tolist() if isinstance(p, Tensor) else p for p in (prompt, baseline)]
    sides = [side[0] if len(side) == 1 else side or None for side in (answers, rivals)]
    return Question(tokens, other, ours, theirs, given=prompts + sides)


def _require_told_apart(lm: LanguageModel, side: list[list[int]], other: list[list[int]]) -> None:
    """Each answer is its tokens from the scored one on. A few that tell nothing there may go."""
    taken = {ids[0] for ids in other}
    for ids in side:
        if not other and ids[1:] and not lm.spell(ids[:1])[0].strip(" "):
            raise BabelError(f"{lm.decode(ids)!r:.40} begins with a bare space. Ask it alone.")
    lost = [ids for ids in side if ids[0] in taken and ids not in other]
    if lost and 2 * len(lost) >= len(side):
        raise BabelError(
            f"One token is scored for all the answers, and there {lm.decode(lost[0])!r:.40} is not "
            "yet told from the other side's. Leave such answers out, or ask about them alone."
        )


def remarks(lm: LanguageModel, question: Question) -> list[str]:
    """Where the tokens that are scored may not be the ones that the user had in mind."""
    prompt, _, *sides = question.given
    texts = [side for side in sides if isinstance(side, str)]
    notes = [
        f"{text!r} has no leading space, so it continues the prompt's last word."
        for text in texts
        if isinstance(prompt, str) and spaced(prompt, text) != text
    ]
    for text, ids in zip(sides, (question.answer, question.against), strict=True):
        if text in texts and (token := lm.spell(ids)[0]).strip() != text.strip():
            notes.append(f"{text!r} has several tokens, of which {token!r} is scored.")
        if isinstance(text, list):
            spelt = {token.strip() for token in lm.spell(ids)}
            if long := [one for one in text if isinstance(one, str) and one.strip() not in spelt]:
                notes.append(
                    f"Of answers such as {long[0]!r}, one token is scored. Any that the other side "
                    "has too is left out."
                )
    return notes


def _one_row(lm: LanguageModel, prompt: Prompts) -> list[int]:
    if len(tokens := lm.batch(prompt, None)[0]) != 1:
        raise BabelError(f"Give one prompt, or Pairs, and not a batch of {len(tokens)}.")
    return tokens[0].tolist()


def _members(lm: LanguageModel, answer: Any) -> list[str | int]:
    given = answer.flatten().tolist() if isinstance(answer, Tensor | np.ndarray) else answer
    members = list(given) if isinstance(given, list | tuple | set | range) and given else [given]
    for member in members:
        if isinstance(member, Integral) and not isinstance(member, bool):
            lm.tokens(torch.tensor([member]))
        elif not isinstance(member, str) or not member:
            raise BabelError(
                "An answer is some text, such as ' Mary', a token id, or a list of them, "
                f"not {answer!r:.80}."
            )
    return [member if isinstance(member, str) else int(member) for member in members]


def _continuation(lm: LanguageModel, end: str, answer: str) -> tuple[int, list[int]]:
    """How many tokens an answer takes from a prompt that has this `end`, and its own tokens.

    It takes only a last space. If it would merge with the prompt otherwise, it is spelt as it is
    after a line break, since alone some tokenizers would put a space before it.
    """
    for text in (end, "\n", ""):
        before, after = lm.encode(text).tolist(), lm.encode(text + answer).tolist()
        for taken in range(1 + text.endswith(" ")):
            kept = len(before) - taken
            if after[:kept] == before[:kept] and after[kept:]:
                return taken, after[kept:]
    raise BabelError(f"The answer {answer!r:.80} has no tokens.")


def partners(tokens: list[int], other: list[int]) -> list[int]:
    """For each token, its position in `other` under the fewest replacements, insertions and cuts.

    The first tokens are partners, and so are the last. A spare token shares the next one's partner.
    """
    if min(len(tokens), len(other)) == 1:
        return [len(other) - 1] * len(tokens)
    differs = np.not_equal.outer(tokens[1:-1], other[1:-1])
    columns = np.arange(len(other) - 1)
    costs = [columns]
    for row in differs:
        reached = np.append(costs[-1][0] + 1, np.minimum(costs[-1][:-1] + row, costs[-1][1:] + 1))
        costs.append(np.minimum.accumulate(reached - columns) + columns)
    found, (i, j) = [len(other) - 1], differs.shape
    while i:
        if j and costs[i][j] == costs[i - 1][j - 1] + differs[i - 1, j - 1]:
            found, i, j = [j, *found], i - 1, j - 1
        elif costs[i][j] == costs[i - 1][j] + 1:
            found, i = [found[0], *found], i - 1
        else:
            j -= 1
    return [0, *found]
