"""Why the model gave an answer: the change from a baseline, split up and weighed."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._maths.kernels import full_precision
from babel_lens._model import Boundaries, Prompts, Runner
from babel_lens.codebook import Codebook
from babel_lens.data.pairs import spaced
from babel_lens.data.texts import ORDINARY
from babel_lens.errors import BabelError
from babel_lens.explain.explanation import TOP, Explanation, balance_of, onto_baseline
from babel_lens.explain.items import Ledger, codec_parts, latent_parts
from babel_lens.explain.paths import Path, Tails, integrate
from babel_lens.explain.single import Answer, Question, ask, next_logits, one_row, partners
from babel_lens.sae.splice import Sae, SplicedSae

LENGTH = 24  # tokens of each ordinary text


def average_states(runner: Runner, length: int) -> Float[Tensor, "site length d_model"]:
    """The baseline when none is given: ordinary text's embedding, and then each boundary.

    The codec's mean would not do. A text's first few states are far from it, whatever they say.
    Later positions get the mean of the last ones.
    """

    def measure() -> Tensor:
        # Each text runs on into the next, so that all are long enough.
        texts = map(" ".join, zip(ORDINARY, ORDINARY[1:] + ORDINARY[:1], strict=True))
        recording = runner.record(torch.cat([runner.lm.tokens(text)[:, :LENGTH] for text in texts]))
        return torch.stack([states.mean(0) for states in [recording.embedding, *recording.states]])

    early = runner.once("average states", measure)
    late = early[:, LENGTH // 2 :].mean(1, keepdim=True).expand(-1, length, -1)
    return torch.cat([early, late], 1)[:, :length]


class Run:
    """A prompt's clean pass: its states, and its score's slope at every boundary from `first`."""

    def __init__(self, runner: Runner, question: Question, first: int) -> None:
        recording = runner.record(question.tokens)
        self.tokens, self.tails = question.tokens, Tails(runner, question)
        self.embedding = recording.embedding[0].float()
        self.states = [state[0] for state in recording.states]
        (self.points,) = self.tails.points([(first, self.states[first])])
        self.score = self.points[first].score


class Contrast:
    """A prompt's run, and what each of its tokens is set against: its partner in any baseline's
    run, or else an average state."""

    def __init__(self, book: Codebook, run: Run, base: Run | None) -> None:
        self.book, self.run, self.base = book, run, base
        self.partner, here = None, torch.arange(len(run.tokens))
        if base is None:
            embedding, *self.starts = average_states(run.tails.runner, len(here))
            same = here == 0  # the first state is unlike any other, and is left as it is
        else:
            self.partner = partner = partners(run.tokens, base.tokens)
            embedding, self.starts = base.embedding[partner], [s[partner] for s in base.states]
            same = (run.tokens == base.tokens[partner]).cpu() & (partner == here)
        # Up to the first difference, any change is only rounding.
        self.moved = 1 - same.cumprod(0)[:, None].to(embedding)
        self.embedding_change = book.lm.centre(run.embedding - embedding) * self.moved

    def path(self, b: int) -> Path:
        state, centre = self.run.states[b], self.book.lm.centre
        path = Path(state, (centre(state) - centre(self.starts[b])) * self.moved)
        path.points[1] = self.run.points[b]
        if self.base and len(self.base.tokens) == len(state):
            path.points[0] = self.base.points[b]
        return path

    def ledger(self, b: int, path: Path, splice: SplicedSae | None, full: bool) -> Ledger:
        if splice:
            parts = latent_parts(splice, path.state, self.starts[b], self.moved)
        else:
            parts = codec_parts(self.book, b, path, self.run.tokens, self.embedding_change, full)
        return Ledger(b, parts, path.change, path.slope)

    def moved_by(self, vectors: dict[int, Tensor]) -> list[float]:
        """How far the score really moves when each is put into the baseline, or taken out."""
        run, base, partner = self.run, self.base, self.partner
        if base is None or partner is None:
            starts = [(b, (run.states[b] - v).to(run.states[b])) for b, v in vectors.items()]
            return [run.score - score for score in run.tails.scores(starts)]
        added = {b: onto_baseline(v, partner) for b, v in vectors.items()}
        starts = [(b, (base.states[b] + v).to(base.states[b])) for b, v in added.items()]
        return [score - base.score for score in base.tails.scores(starts)]


def contrast_of(
    book: Codebook,
    prompt: Prompts,
    answer: Answer | None,
    against: Answer | None,
    baseline: Prompts | None,
    first: int,
) -> Contrast:
    runner, lm = Runner(book.model), book.lm
    runner.require_stepwise()
    if answer is None:
        final = runner.record(one_row(lm, prompt)).states[-1][:, -1]
        answer = int(next_logits(runner, final).argmax())
    question = ask(lm, prompt, answer, against)
    if baseline is None:
        if len(question.tokens) == 1:
            raise BabelError("A prompt of one token needs a baseline. Give one, or more text.")
        return Contrast(book, Run(runner, question, first), None)
    other = replace(question, tokens=ask(lm, baseline, answer, against).tokens)
    if torch.equal(other.tokens, question.tokens):
        raise BabelError("The baseline is the prompt itself. Give one that differs, or none.")
    return Contrast(book, Run(runner, question, first), Run(runner, other, first))


@full_precision()
@torch.no_grad()
def explain(
    book: Codebook,
    prompt: Prompts,
    answer: Answer | None,
    against: Answer | None,
    baseline: Prompts | None,
    boundary: Boundaries,
    full: bool,
    sae: Sae | None,
    steps: int,
) -> Explanation:
    lm, boundaries = book.lm, sorted(book.choose(boundary))
    if not isinstance(steps, int) or not 1 <= steps <= 1000:
        raise BabelError(f"steps must be a whole number from 1 to 1000, not {steps!r}.")
    if splice := None if sae is None else SplicedSae(lm, sae):
        if splice.inside or (boundary is not None and boundaries != [splice.boundary]):
            raise BabelError(f"This SAE reads {splice.site}, and explains no other boundary.")
        boundaries = [splice.boundary]
    contrast = contrast_of(book, prompt, answer, against, baseline, boundaries[0])
    run, base, question = contrast.run, contrast.base, contrast.run.tails.question
    paths = {b: contrast.path(b) for b in boundaries}
    integrate(run.tails, paths, steps)
    ledgers = {b: contrast.ledger(b, path, splice, full) for b, path in paths.items()}
    patches = contrast.moved_by({b: own.vector(own.top(TOP)) for b, own in ledgers.items()})
    balances = {}
    for (b, path), patched in zip(paths.items(), patches, strict=True):
        start = path.points[0].score
        unpaired = start - base.score if base else 0
        balances[b] = balance_of(ledgers[b], run.score - start + unpaired, unpaired, patched)

    notes = [
        f"{text!r} has no leading space, so it continues the prompt's last word."
        for text in (answer, against)
        if isinstance(prompt, str) and isinstance(text, str) and spaced(prompt, text) != text
    ]
    if isinstance(answer, str) and len(lm.encode(answer)) > 1:
        notes.append(f"{answer!r} has several tokens, of which one is explained.")
    return Explanation(
        tokens=lm.spell(run.tokens.tolist()),
        baseline=lm.spell(base.tokens.tolist()) if base else None,
        answer=lm.spell([question.answer])[0],
        against=None if question.against is None else lm.spell([question.against])[0],
        score=run.score,
        balances=balances,
        notes=notes,
        _lm=lm,
        _ledgers=ledgers,
        _partner=contrast.partner,
    )
