"""Why the model gave an answer: the change from a baseline, split into items and weighed."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import scipy.stats
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._jobs.progress import track
from babel_lens._maths.kernels import full_precision, linear
from babel_lens._maths.stats import LEVEL, generator, whole_number
from babel_lens._model import Boundaries, Prompts, Runner
from babel_lens.codebook import Codebook
from babel_lens.data.pairs import Pairs
from babel_lens.errors import BabelError
from babel_lens.explain import items
from babel_lens.explain.explanation import Balance, Explanation
from babel_lens.explain.items import DARK, TOP, UNPAIRED, Axes, Dictionary, Ledger, Parts, Reader
from babel_lens.explain.paths import BATCH_TOKENS, Contrast
from babel_lens.explain.questions import Answer, Layout, Question, ask, batches, is_right, remarks

SAMPLE, SAMPLE_TOKENS, LEAST_SAMPLE = 32, 2048, 8  # pairs that are held at once


@full_precision()
@torch.no_grad()
def explain(
    book: Codebook,
    prompt: Prompts | Pairs,
    answer: Answer | None,
    against: Answer | None,
    baseline: Prompts | None,
    boundary: Boundaries,
    full: bool,
    sae: Dictionary | None,
    steps: int,
) -> Explanation:
    """A sample of the questions is held, to find directions and to check them. The rest stream."""
    lm, boundaries = book.lm, sorted(book.choose(boundary))
    steps = whole_number(steps, "steps", least=1, most=1000)
    if sae:
        if sae.inside or (boundary is not None and boundaries != [sae.boundary]):
            raise BabelError(f"This SAE reads {sae.site}, and explains no other boundary.")
        boundaries = [sae.boundary]
    runner = Runner(book.model)
    runner.require_stepwise()
    questions = ask(lm, prompt, answer, against, baseline)
    if questions[0].baseline is None and len(questions[0].tokens) == 1:
        raise BabelError("A prompt of one token needs a baseline. Give one, or more text.")
    layout, (sample, rest) = Layout.of(questions), _sample(questions)

    def contrasts(some: list[Question]) -> Iterable[Contrast]:
        found = list(batches(lm, some, BATCH_TOKENS))
        for batch in track(found, "pairs") if len(found) > 1 else found:
            contrast = Contrast(runner, batch, layout, boundaries, steps)
            contrast.integrals  # noqa: B018 (the long work, under the progress bar)
            yield contrast

    held = sorted(contrasts(sample), key=lambda contrast: contrast.batch.numbers[0])
    for contrast in held:
        contrast.members = contrast.rows.new_tensor(contrast.batch.numbers)[contrast.rows]
    tallies = {b: Tally(b, items.reader_of(book, full, sae, held, b), held) for b in boundaries}
    scores = [contrast.scores for contrast in held]
    for contrast in contrasts(rest):
        scores.append(contrast.scores)
        for tally in tallies.values():
            tally.add(contrast)
    checks = [c.moved_by({b: tally.top_vector(c) for b, tally in tallies.items()}) for c in held]

    ours, theirs = torch.cat(scores, 1).cpu()
    ledgers = {b: tally.ledger(book, len(questions)) for b, tally in tallies.items()}
    balances = {
        b: Balance.of(ledger, ours - theirs, patched)
        for (b, ledger), patched in zip(ledgers.items(), torch.cat(checks, 1).cpu(), strict=True)
    }
    return Explanation(
        questions=questions,
        score=float(ours.mean()),
        right=int(is_right(ours, theirs).sum()),
        balances=balances,
        notes=remarks(lm, questions[0]),
        options={"boundary": boundaries, "full": bool(full), "steps": steps}
        | ({"sae": sae.site} if sae else {}),
        lens=book.home.name if book.home else None,
        _lm=lm,
        _ledgers=ledgers,
    )


def _sample(questions: list[Question]) -> tuple[list[Question], list[Question]]:
    """The first question, which the others are shown by, and a random draw of the rest."""
    order = 1 + torch.randperm(len(questions) - 1, generator=generator("explained sample"))
    shuffled = [questions[n] for n in [0, *order.tolist()]]
    longest = max(len(question.tokens) for question in questions)
    count = min(SAMPLE, max(LEAST_SAMPLE, SAMPLE_TOKENS // longest))
    return shuffled[:count], shuffled[count:]


class Tally:
    """Each item's sums over the questions so far, at one boundary.

    They are sparse, by slot and by the number of the direction. The dark ones come first.
    """

    def __init__(self, b: int, reader: Reader, held: list[Contrast]) -> None:
        self.b, self.reader, self.numbers = b, reader, {DARK.id: 0, UNPAIRED.id: 1}
        self.directions = [DARK, UNPAIRED]
        self.sums = _summed(torch.zeros(2, 0, dtype=torch.long), torch.zeros(0, 3))
        # One question keeps its parts, so that its hooks need no further run.
        self.own = self._parts(held[0]) if len(held) == len(held[0].batch) == 1 else None
        self.members = {
            n: own for c in held for n, own in zip(c.batch.numbers, self.add(c), strict=True)
        }

    def _parts(self, contrast: Contrast) -> Parts:
        return items.with_dark(self.reader(contrast, self.b), contrast.change(self.b))

    def add(self, contrast: Contrast) -> list[Tensor]:
        """Count a batch in. Returns each question's effects, changes and squared effects."""
        parts, integral = self.own or self._parts(contrast), contrast.integrals[self.b]
        for direction in parts.directions:
            if self.numbers.setdefault(direction.id, len(self.numbers)) == len(self.directions):
                self.directions.append(direction)
        token, part = parts.amounts.nonzero().T
        change = parts.amounts[token, part]
        effect = change * linear(integral.slope, parts.vectors)[token, part]
        number = part.new_tensor([self.numbers[d.id] for d in parts.directions])[part]
        if not contrast.is_aligned:  # then the line does not start at the baseline's own score
            last, missed = (
                contrast.rows.bincount().cumsum(0) - 1,
                integral.score - contrast.scores[1],
            )
            token, number = torch.cat([token, last]), F.pad(number, (0, len(last)), value=1)
            effect, change = torch.cat([effect, missed]), F.pad(change, (0, len(last)), value=1)
        places, found = torch.stack([contrast.slots[token], number]).cpu(), []
        for row in range(len(contrast.batch)):
            own = (contrast.rows[token] == row).cpu()
            sums = _summed(places[:, own], torch.stack([effect, change], 1).cpu()[own])
            effects, changes = sums.values().T
            values = [effects, changes if self.own else changes.abs(), effects**2]
            found.append(_summed(sums.indices(), torch.stack(values, 1)))
        self.sums = sum(found, self.sums).coalesce()
        return found

    def top_vector(self, contrast: Contrast) -> Tensor:
        """What the top items make up. Of several pairs, none has a say in which are its top."""
        parts, vectors = self.own or self.reader(contrast, self.b), []
        for member in contrast.batch.numbers:
            sums = self.sums if self.own else (self.sums - self.members[member]).coalesce()
            readable = sums.indices()[1] > 1
            order = sums.values()[readable, 0].abs().argsort(descending=True, stable=True)[:TOP]
            top = sums.indices()[:, readable][:, order].T.tolist()
            keys = [(slot, self.directions[number].id) for slot, number in top]
            vectors.append(parts.only(keys, contrast.slots) * (contrast.members == member)[:, None])
        return torch.stack(vectors).sum(0)

    def ledger(self, book: Codebook, count: int) -> Ledger:
        order = self.sums.values()[:, 0].abs().argsort(descending=True, stable=True)
        slot, number = self.sums.indices()[:, order].numpy()
        effect, change, square = self.sums.values()[order].T.numpy() / count
        rows = {"slot": slot, "id": np.array([*self.numbers])[number], "effect": effect}
        rows["change"] = change
        if count > 1:
            spread = np.sqrt((square - effect**2).clip(0) / (count - 1))
            margin = scipy.stats.t.isf(LEVEL / 2, count - 1) * spread
            rows |= {"low": effect - margin, "high": effect + margin}
        channels = book.channels(self.b, True) if self.b in book.boundaries else []
        rows_read = [*book.widened(self.b).read] if channels else []  # an SAE needs no channels
        reads = {channel.id: rows_read[channel.index] for channel in channels}
        directions = dict(zip(self.numbers, self.directions, strict=True))
        ledger = Ledger(pd.DataFrame(rows), directions, self.reader, self.own, reads)
        return self.reader.told(book, self.b, ledger) if isinstance(self.reader, Axes) else ledger


def _summed(places: Int[Tensor, "2 entry"], values: Float[Tensor, "entry k"]) -> Tensor:
    size = 2**24, 2**32, values.shape[1]
    return torch.sparse_coo_tensor(places, values.double(), size, check_invariants=False).coalesce()
