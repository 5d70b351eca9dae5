"""The kinds of item. A reader splits a change of state into parts; what it leaves is dark.

To add a kind, write a function that returns its `Parts`, and add them in one of the readers that
`reader_of` chooses among. `SUMS` says in which column of a balance it is counted.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress
from typing import Protocol

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from babel_lens._maths.kernels import linear
from babel_lens._model import Hooks
from babel_lens.codebook import Codebook
from babel_lens.codec.words import WordReader, token_directions
from babel_lens.explain.paths import Contrast
from babel_lens.explain.questions import Question
from babel_lens.lexicon.direction import Direction, word

WORDY_TOKENS = 10  # words are dear to find, so only a prompt's tokens that matter most get any
AXES, AXIS_POSITIONS = 12, 16  # a question's directions at a position, and the positions with any
AXIS_TOKENS = 64  # of those at a position, the ones that matter most find its axes
NEAR = 0.3  # the least cosine, under the Fisher metric, of a channel that is listed as near
NEGLIGIBLE = 1e-3  # of the strongest axis, or of a vector's length

SUMS = {"question": "directions", "channel": "channels", "latent": "channels"}
SUMS |= {"task": "tasks", "word": "words", "dark": "dark"}

TOKEN = Direction("word", "token", "the token itself", verdict="named")
ANSWER = Direction("word", "answer", "the answer's own word", verdict="named")
DARK = Direction("dark", "dark", "not read", verdict="named")
UNPAIRED = Direction("dark", "length", "the prompts' different lengths", verdict="named")

Key = tuple[int, str]  # of an item: its position's slot, and its direction's id


@dataclass(frozen=True)
class Parts:
    """A token's change is the sum of its amounts times their vectors.

    Parts with one id are one item, whose vector differs from token to token.
    """

    directions: list[Direction]
    amounts: Float[Tensor, "token part"]
    vectors: Float[Tensor, "part d_model"]

    @classmethod
    def each(cls, direction: Direction, amounts: Tensor, vectors: Tensor) -> "Parts":
        """One item, with an amount and a vector for each token."""
        used = amounts != 0
        return cls([direction] * int(used.sum()), amounts.diag()[:, used], vectors[used])

    def __add__(self, more: "Parts") -> "Parts":
        amounts = torch.cat([self.amounts, more.amounts], 1)
        vectors = torch.cat([self.vectors, more.vectors])
        return Parts(self.directions + more.directions, amounts, vectors)

    @property
    def change(self) -> Float[Tensor, "token d_model"]:
        return self.amounts @ self.vectors

    def with_dark(self, change: Float[Tensor, "token d_model"]) -> "Parts":
        rest = change - self.change
        return self + Parts.each(DARK, rest.any(1).to(rest), rest)

    def only(self, keys: list[Key], slots: Tensor) -> Float[Tensor, "token d_model"]:
        """The change that some items make up."""
        columns: dict[str, list[int]] = {}
        for column, direction in enumerate(self.directions):
            columns.setdefault(direction.id, []).append(column)
        slots = slots.cpu()
        chosen = torch.zeros(int(slots.max()) + 1, len(self.directions), dtype=torch.bool)
        for slot, name in keys:
            chosen[slot : slot + 1, columns.get(name, [])] = True
        return (self.amounts * chosen[slots].to(self.amounts)) @ self.vectors


Reader = Callable[[Contrast, int], Parts]  # of a contrast at a boundary


class Dictionary(Protocol):
    """Another reading of the stream at one `boundary`, or `inside` the block before it: an SAE."""

    site: str
    boundary: int
    inside: bool

    def changes(self, state: Tensor, start: Tensor) -> tuple[list[Direction], Tensor, Tensor]:
        """The `Parts`, as fields, by which it rebuilds `state` otherwise than `start`."""

    def hooks(self) -> Hooks:
        """Hooks that replace the stream by its reconstruction."""


def reader_of(
    book: Codebook, full: bool, sae: Dictionary | None, sample: list[Contrast], b: int
) -> Reader:
    if sae:
        return partial(read_dictionary, sae)
    if not full:
        return partial(read_channels, book)
    is_single = len({question.prompts for question in _asked(sample)}) == 1
    return partial(read_fully, book) if is_single else Axes.of(sample, b)


def read_dictionary(dictionary: Dictionary, contrast: Contrast, b: int) -> Parts:
    state, start = contrast.run.states[b], contrast.batch.aligned(contrast.base.states[b])
    directions, *values = dictionary.changes(state[contrast.moved], start[contrast.moved])
    return Parts(directions, *(value.to(state.device, torch.float32) for value in values))


def read_channels(book: Codebook, contrast: Contrast, b: int) -> Parts:
    maps = book.maps(b)
    return Parts([*book.channels(b, False)], linear(contrast.change(b), maps.read), maps.write.T)


def read_fully(book: Codebook, contrast: Contrast, b: int) -> Parts:
    """Words, then channels and task channels, then the codec's guess from the token itself.

    Words come first because one word would otherwise be spread thinly over hundreds of channels.
    They are sought in the dark part, where they stand out most, and then in the whole change.
    """
    codec, maps = book.full(b), book.widened(b)
    words = _words([codec.words, codec.whole_words], contrast, b)
    rest = contrast.change(b) - words.change
    channels = Parts([*book.channels(b, True)], linear(rest, maps.read), maps.write.T)
    # The words may have taken some of the token term already, so its amount is fitted to the rest.
    embedding = contrast.difference(contrast.run.embedding, contrast.base.embedding)
    guess = linear(linear(embedding, maps.token_weight), codec.words.dark)
    ours, wanted = linear(guess, codec.words.into), linear(rest, codec.words.into)
    amounts = (ours * wanted).sum(1) / ours.square().sum(1).clamp(min=1e-12)
    return channels + words + Parts.each(TOKEN, amounts, guess)


def _words(readers: list[WordReader], contrast: Contrast, b: int) -> Parts:
    """The words that each reader shows in what the ones before it leave, with whole directions."""
    vectors, change = readers[0].directions, contrast.change(b)
    stakes = change.norm(dim=1) * contrast.integrals[b].slope.norm(dim=1)
    count = min(WORDY_TOKENS * len(contrast.batch), int(stakes.count_nonzero()))
    wordy = stakes.argsort(descending=True)[:count]
    left, found = change[wordy], []
    for reader in readers:
        words = reader.read(left, strict=True)
        left = left - (words.weights[:, None] @ vectors[words.ids])[:, 0]
        rows = wordy[words.shown.nonzero()[:, 0]]
        found.append((rows, words.ids[words.shown], words.weights[words.shown]))
    rows, ids, weights = map(torch.cat, zip(*found, strict=True))
    ids, columns = ids.unique(return_inverse=True)
    amounts = change.new_zeros(len(change), len(ids))
    amounts.index_put_((rows, columns), weights, accumulate=True)
    spelt = zip(ids.tolist(), contrast.runner.lm.spell(ids.tolist()), strict=True)
    return Parts([word(b, token, text) for token, text in spelt], amounts, vectors[ids])


@dataclass(frozen=True)
class Axes:
    """A question's own directions at one boundary: the principal axes of its changes of state.

    Axes would fit their own pairs trivially. So each pair of the sample has its own set, found
    without it and without any pair that shares a changed word. Other pairs get the last set.
    """

    slots: Int[Tensor, "axis"]
    vectors: Float[Tensor, "set axis d_model"]

    @classmethod
    def of(cls, sample: list[Contrast], b: int) -> "Axes":
        rows = [(c.change(b), c.integrals[b].slope, c.slots, c.members) for c in sample]
        change, slope, slots, members = (torch.cat(part).cpu() for part in zip(*rows, strict=True))
        stakes, met = (change * slope).sum(1).abs(), slots.unique()
        chosen = met[slots.bincount(stakes)[met].argsort(descending=True)[:AXIS_POSITIONS]]
        allowed, found = _unrelated(sample), []
        for slot in chosen:
            own = (slots == slot).nonzero()[:, 0]
            own = own[stakes[own].argsort(descending=True)[:AXIS_TOKENS]].sort().values
            found.append(_axes(allowed[:, members[own], None] * change[own]))
        counts = torch.tensor([axes.shape[1] for axes in found])
        return cls(chosen.repeat_interleave(counts), torch.cat(found, 1))

    def __call__(self, contrast: Contrast, b: int) -> Parts:
        """After the axes come two directions that are each pair's own, since no fixed direction
        can carry a word that differs from pair to pair: the changed token's, and the answer's."""
        change = contrast.change(b)
        sets, which = contrast.members.unique(return_inverse=True)
        vectors, slots = self.vectors[sets.cpu()].to(change), self.slots.to(change.device)
        own = F.one_hot(which)[:, :, None] * (contrast.slots[:, None] == slots)[:, None]
        own, vectors = own.flatten(1).bool(), vectors.flatten(0, 1)
        directions = [Direction("question", f"b{b}.q{n}", "") for n in range(len(slots))]
        parts = Parts(directions * len(sets), change @ vectors.T * own, vectors)
        token = _beside(contrast.alone[b], vectors, own)
        answer = _answers(contrast)
        answer = _beside(answer - (answer * token).sum(1, keepdim=True) * token, vectors, own)
        for direction, unit in [(TOKEN, token), (ANSWER, answer)]:
            parts += Parts.each(direction, (change * unit).sum(1), unit)
        return parts

    def told(
        self, book: Codebook, b: int, ids: Iterable[str]
    ) -> tuple[dict[str, Direction], dict[str, list[str]]]:
        """Of the axes among `ids`: labels from words that beat chance, and the nearest channels."""
        numbers = {f"b{b}.q{n}": n for n in range(len(self.slots))}
        ids = [name for name in ids if name in numbers]
        finder, writes = book.full(b).whole_words, book.widened(b).write.T
        axes = self.vectors[-1, [numbers[name] for name in ids]].to(writes)
        words, channels = finder.read(axes, strict=True), book.channels(b, True)
        cosines = linear(*(F.normalize(linear(v, finder.into)) for v in (axes, writes))).abs()
        cosines *= cosines.new_tensor([bool(channel.meaning) for channel in channels])
        labelled, near = {}, {}
        for n, name in enumerate(ids):
            texts, signs = book.lm.spell(words.ids[n].tolist()), (words.weights[n] < 0).tolist()
            shown = [f"{'+-'[signs[k]]}{texts[k]!r}" for k in range(int(words.shown[n, :4].sum()))]
            if shown:
                labelled[name] = Direction("question", name, " ".join(shown), verdict="named")
            nearest = [k for k in cosines[n].argsort(descending=True)[:2] if cosines[n, k] > NEAR]
            near[name] = [f"{channels[k].id} {channels[k].caption}" for k in nearest]
        return labelled, near


def _asked(sample: list[Contrast]) -> list[Question]:
    """Its questions, by their numbers."""
    asked = {n: q for c in sample for n, q in zip(c.batch.numbers, c.batch.questions, strict=True)}
    return [asked[number] for number in range(len(asked))]


def _unrelated(sample: list[Contrast]) -> Bool[Tensor, "set pair"]:
    """The pairs that find each set. A word that most pairs change is the behaviour itself."""
    asked = _asked(sample)
    words = [
        {word for q in (one, one.swapped()) for word in compress(q.tokens, q.changed)}
        for one in asked
    ]
    counts = Counter(chain(*words))
    rare = [{word for word in own if 2 * counts[word] <= len(words)} for own in words]
    marks = [{*own, question.prompts} for own, question in zip(rare, asked, strict=True)]
    return torch.tensor([[not ours & theirs for theirs in marks] for ours in [*marks, set()]])


def _axes(changes: Float[Tensor, "set token d_model"]) -> Float[Tensor, "set axis d_model"]:
    """Each set is turned, within its own span, to lie as near as it can to the last."""
    _, sizes, axes = torch.linalg.svd(changes, full_matrices=False)
    is_real = sizes[:, :AXES] > NEGLIGIBLE * sizes[:, :1]
    axes = (axes[:, :AXES] * is_real[..., None])[:, is_real[-1]]
    axes[-1] *= torch.where(axes[-1] @ changes[-1, :1].T < 0, -1, 1)  # the first prompt has more
    left, _, right = torch.linalg.svd(axes[-1] @ axes.mT)
    return left @ right @ axes


def _beside(wanted: Tensor, axes: Tensor, own: Bool[Tensor, "token axis"]) -> Tensor:
    """For each token, the unit vector along what its own axes leave of the `wanted` one."""
    rest = wanted - (wanted @ axes.T * own) @ axes
    return F.normalize(rest) * (rest.norm(dim=1) > NEGLIGIBLE * wanted.norm(dim=1))[:, None]


def _answers(contrast: Contrast) -> Float[Tensor, "token d_model"]:
    words = token_directions(contrast.runner)
    leads = [words[q.answer].mean(0) - words[q.against].mean(0) for q in contrast.batch.questions]
    return torch.stack(leads).float()[contrast.rows]
