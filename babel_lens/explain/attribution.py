"""Why the model gave an answer: the change from a baseline, split into items and weighed."""

from collections.abc import Iterable

import pandas as pd
import scipy.stats
import torch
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
from babel_lens.explain.items import TOP, Axes, Dictionary, Ledger, Parts, Reader
from babel_lens.explain.paths import BATCH_TOKENS, Contrast
from babel_lens.explain.questions import Answer, Layout, Question, ask, batches, is_right, remarks
from babel_lens.lexicon.direction import Direction, labelling

SAMPLE, SAMPLE_TOKENS, LEAST_SAMPLE = 32, 2048, 8  # pairs that are held at once
KEY = ["slot", "id"]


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
    """Each item's sums over the questions so far, at one boundary."""

    def __init__(self, b: int, reader: Reader, held: list[Contrast]) -> None:
        self.b, self.reader = b, reader
        self.directions = {items.UNPAIRED.id: items.UNPAIRED}
        self.sums: pd.DataFrame | None = None
        # One question keeps its parts. They are small, and its hooks then need no further run.
        self.own = self._parts(held[0]) if len(held) == len(held[0].batch) == 1 else None
        self.by_member = pd.concat(map(self.add, held)).groupby(["member", *KEY]).effect.sum()

    def _parts(self, contrast: Contrast) -> Parts:
        return items.with_dark(self.reader(contrast, self.b), contrast.change(self.b))

    def add(self, contrast: Contrast) -> pd.DataFrame:
        """Count a batch in, and return each of its questions' items."""
        parts, integral = self.own or self._parts(contrast), contrast.integrals[self.b]
        new = {d.id: d for d in parts.directions if d.id not in self.directions}
        self.directions |= {name: Direction(**labelling(d)) for name, d in new.items()}
        token, part = parts.amounts.nonzero().T
        change = parts.amounts[token, part]
        effect = change * linear(integral.slope, parts.vectors)[token, part]
        ids = pd.Series([direction.id for direction in parts.directions]).array[part.cpu().numpy()]
        found = _entries(contrast, token, ids, effect, change)
        if not contrast.is_aligned:  # then the line does not start at the baseline's own score
            last = contrast.rows.bincount().cumsum(0) - 1
            missed = integral.score - contrast.scores[1]
            found = pd.concat(
                [found, _entries(contrast, last, items.UNPAIRED.id, missed, missed.sign())]
            )
        found = found.groupby(["member", "row", *KEY]).sum()
        found = found.astype(float).assign(square=lambda f: f.effect**2)
        sums = (found if self.own else found.assign(change=found.change.abs())).groupby(KEY).sum()
        self.sums = sums if self.sums is None else self.sums.add(sums, fill_value=0)
        return found

    def top_vector(self, contrast: Contrast) -> Tensor:
        """What the top items make up. Of several pairs, none has a say in which are its top."""
        assert self.sums is not None
        parts, vectors = self.own or self.reader(contrast, self.b), []
        for member in contrast.members.unique().tolist():
            effects = self.sums.effect
            if not self.own and member in self.by_member:
                effects = effects.sub(self.by_member[member], fill_value=0)
            readable = effects.drop([items.DARK.id, items.UNPAIRED.id], level="id", errors="ignore")
            vector = parts.only(readable.abs().nlargest(TOP).index.tolist(), contrast.slots)
            vectors.append(vector * (contrast.members == member)[:, None])
        return torch.stack(vectors).sum(0)

    def ledger(self, book: Codebook, count: int) -> Ledger:
        assert self.sums is not None
        rows = (self.sums / count).sort_values("effect", key=abs, ascending=False, kind="stable")
        variance = (rows.pop("square") - rows.effect**2).clip(lower=0)
        if count > 1:
            spread = (variance / (count - 1)) ** 0.5
            rows["margin"] = scipy.stats.t.isf(LEVEL / 2, count - 1) * spread
        channels = book.channels(self.b, True) if self.b in book.boundaries else []
        maps = book.widened(self.b) if channels else None  # an SAE may read a boundary with none
        reads = {channel.id: maps.read[channel.index] for channel in channels if maps}
        ledger = Ledger(rows.reset_index(), self.directions, self.reader, self.own, reads)
        return self.reader.told(book, self.b, ledger) if isinstance(self.reader, Axes) else ledger


def _entries(
    contrast: Contrast, token: Tensor, ids: object, effect: Tensor, change: Tensor
) -> pd.DataFrame:
    places = {"member": contrast.members, "row": contrast.rows, "slot": contrast.slots}
    columns = {k: v[token] for k, v in places.items()} | {"effect": effect, "change": change}
    return pd.DataFrame({k: v.cpu().numpy() for k, v in columns.items()}).assign(id=ids)
