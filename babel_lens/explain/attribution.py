"""Why the model gave an answer: the change from a baseline, split into items and weighed."""

from collections.abc import Iterable

import torch

from babel_lens._jobs.progress import track
from babel_lens._maths.kernels import full_precision
from babel_lens._maths.stats import generator, whole_number
from babel_lens._model import Boundaries, Prompts, Runner
from babel_lens.codebook import Codebook
from babel_lens.data.pairs import Pairs
from babel_lens.errors import BabelError
from babel_lens.explain.explanation import Explanation
from babel_lens.explain.items import Dictionary, reader_of
from babel_lens.explain.ledger import Balance, Tally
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
    tallies = {b: Tally(b, reader_of(book, full, sae, held, b), held) for b in boundaries}
    scores = [contrast.scores for contrast in held]
    for contrast in contrasts(rest):
        scores.append(contrast.scores)
        for tally in tallies.values():
            tally.add(contrast)
    checks = [c.moved_by({b: tally.top_vector(c) for b, tally in tallies.items()}) for c in held]

    ours, theirs = torch.cat(scores, 1).cpu()
    ledgers, balances = {}, {}
    for (b, tally), patched in zip(tallies.items(), torch.cat(checks, 1).cpu(), strict=True):
        ledgers[b] = tally.ledger(book, layout.positions, len(questions))
        balances[b] = Balance.of(ledgers[b], ours - theirs, patched)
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
        _layout=layout,
        _ledgers=ledgers,
    )


def _sample(questions: list[Question]) -> tuple[list[Question], list[Question]]:
    """The first question, which the others are shown by, and a random draw of the rest."""
    order = 1 + torch.randperm(len(questions) - 1, generator=generator("explained sample"))
    shuffled = [questions[n] for n in [0, *order.tolist()]]
    longest = max(len(question.tokens) for question in questions)
    count = min(SAMPLE, max(LEAST_SAMPLE, SAMPLE_TOKENS // longest))
    return shuffled[:count], shuffled[count:]
