"""Rank a text's tokens along a direction, and test the best by putting them into a baseline."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._maths.kernels import full_precision
from babel_lens._maths.stats import generator, whole_number
from babel_lens._model import CHUNK_TOKENS, Runner
from babel_lens.data.texts import Texts
from babel_lens.passages.passage import AFTER, Passage, Passages, Verdict, excerpt
from babel_lens.passages.states import States, states_of

Effects = Mapping[int, float | None]  # by token

POOL = 400  # of the highest tokens for each passage, among which varied ones are chosen
REPEAT = 0.9  # what is left of a token's value for each use of the same token or document
WEAKEST = 0.5  # of the best passage's sigmas
LEAST = 0.01  # of the change's own effect: a text that varies less than this lacks it
DOSE = 0.5  # of a passage's state
RANDOM, JUDGED = 24, 10  # passages to compare with, and passages that judge a direction
SPARE = 4  # passages that are tested in case others fail
EACH, MEAN = 0.7, 1.0  # bars for a passage and for the judges, in the random ones' deviations
IDLE, STRONG = 0.1, 1.5  # of the change's own effect, likewise; an idle one has nothing to show
SHARE = 0.2  # of a strong change's own effect; passages that make less are about something else
ERRORS = 3.0  # the judges' other bar, in standard errors


@dataclass(frozen=True)
class PassageTest:
    """What some pairs' prompts have at one token of a boundary, and their baselines lack.

    `score` takes the last boundary's states, of several copies of `baselines` one after another.
    """

    baselines: Int[Tensor, "pair pos"]  # padded on the right
    position: Int[Tensor, "pair"]  # in each baseline
    change: Float[Tensor, "pair d_model"]  # the prompt's state less the baseline's, or a part of it
    score: Callable[[Tensor], Float[Tensor, "rows"]]


@torch.inference_mode(False)
@torch.no_grad()
@full_precision()
def find_passages(
    runner: Runner,
    boundary: int,
    title: str,
    *,
    test: PassageTest | None = None,
    read: Float[Tensor, "d_model"] | None = None,
    mean: Float[Tensor, "d_model"] | None = None,
    text: Texts | None = None,
    count: int = 5,
) -> Passages:
    """The `count` passages of `text` that lie furthest along `read`, and pass any `test`.

    Without `read`, the test's change gives the direction. With a `mean`, (state - mean) @ read is
    already in sigmas.
    """
    count, boundary = whole_number(count, "count", least=1), runner.lm.boundary(boundary)
    states, read = states_of(runner, boundary, text), read if read is None else read.float().cpu()

    def listed(effects: Effects, side: int) -> list[Passage]:
        return [
            Passage(*excerpt(runner.lm, *states.place(token)), float(sigmas[token]), effects[token])
            for token in sorted(effects, key=lambda token: -side * float(sigmas[token]))
        ]

    high: Effects
    low: Effects
    if test is None:
        assert read is not None
        sigmas = states.sigmas(read) if mean is None else states.along(read) - read @ mean.to(read)
        high, low = (dict.fromkeys(_varied(states, side * sigmas, count)) for side in (1, -1))
        low = {token: None for token in low if sigmas[token] < 0 and token not in high}
        return Passages(title, listed(high, 1), opposite=listed(low, -1))
    sigmas, high, low, chance = _tested(runner, boundary, test, states, read, count)
    verdict: Verdict = "fits" if high else "no passage fits"
    passages, opposite = listed(high, 1), listed(low, -1)
    return Passages(title, passages, opposite=opposite, verdict=verdict, chance=chance)


def _tested(
    runner: Runner,
    boundary: int,
    test: PassageTest,
    states: States,
    read: Tensor | None,
    count: int,
) -> tuple[Float[Tensor, "token"], Effects, Effects, float]:
    """Each token's sigmas, each side's tokens that passed, and the effect that they had to beat.

    Passages that the gradient helped to choose tend to move the score whatever they say. So the
    direction is also judged by the passages that lie furthest along it without the gradient.
    """
    runner.require_stepwise()
    baseline = runner.record(test.baselines, stop=boundary, keep=[]).states[-1]
    scores = partial(_scores, runner, boundary, test, baseline)
    change = runner.lm.centre(test.change.detach()).float().cpu()
    turned = torch.where(change @ change[0] < 0, -1.0, 1.0)[:, None]  # pairs may face either way
    with torch.enable_grad():
        halfway = (change / 2).requires_grad_()
        (slope,) = torch.autograd.grad(scores(halfway[None]).sum(), halfway)
    towards = (slope * change).sum().sign()  # the way in which the change moves the score

    if read is None:
        read = (turned * change).sum(0) @ states.precision
    else:
        read = read * (read @ change[0]).sign()
    reads = torch.stack([read, towards * (turned * slope).sum(0)])
    likeness, gradient = states.sigmas(reads) / states.oddness
    own = likeness.sign() * (likeness * gradient).clamp(min=0).sqrt()  # their geometric mean

    high, low = (_varied(states, side * own, max(count, 5) + SPARE) for side in (1, -1))
    judged = _varied(states, likeness, JUDGED)
    rng = generator("passages")
    drawn = states.ordinary.float().multinomial(RANDOM, replacement=True, generator=rng).tolist()
    drawn = [t for t in drawn if t not in judged[:3]] or drawn  # as they often are in a short text
    tokens = sorted({*high, *low, *judged, *drawn})
    shifts = DOSE * (states[tokens] - states.mean) / states.oddness[tokens, None]
    parts = (shifts[:, None] * turned).split(max(1, CHUNK_TOKENS // test.baselines.numel()))
    moved = torch.zeros_like(own)
    moved[tokens] = towards * torch.cat([scores(part) for part in parts]).float()
    effects, whole = moved - moved[drawn].mean(), float((slope * change).sum().abs())
    spread = max(float(moved[drawn].std().nan_to_num()), LEAST * whole)

    def passed(tokens: list[int], side: int) -> Effects:
        strong = [t for t in tokens if side * own[t] > WEAKEST * (side * own[tokens[0]]).abs()]
        tried = zip(strong, (side * effects[strong]).tolist(), strict=True)
        return dict([(token, effect) for token, effect in tried if effect > EACH * spread][:count])

    is_borne_out = _borne_out(effects[judged] / spread, effects[high] / spread, whole, spread)
    fit = passed(high, 1) if is_borne_out else {}
    return own, fit, passed(low, -1) if fit else {}, EACH * spread


def _borne_out(judges: Tensor, best: Tensor, whole: float, spread: float) -> bool:
    """Effects are in the random passages' standard deviations.

    A rare thing has few passages, so any number of the first `judges` may decide, against a higher
    bar. If the `whole` change is strong and the `best` passages pass, judges need only agree.
    """
    sizes = torch.arange(1, len(judges) + 1)
    is_clear = (judges.cumsum(0) / sizes > (ERRORS / sizes.sqrt()).clamp(min=MEAN)).any()
    agree = len(judges) == JUDGED and judges.mean() > 0  # a few would agree by chance
    bar = max(MEAN, SHARE * whole / spread)
    is_strong = whole > STRONG * spread and best[:JUDGED].median() > bar and agree
    return whole > IDLE * spread and bool(is_clear or is_strong)


def _scores(
    runner: Runner,
    boundary: int,
    test: PassageTest,
    baseline: Float[Tensor, "pair pos d_model"],
    shifts: Float[Tensor, "trial pair d_model"],
) -> Float[Tensor, "trial"]:
    """The baselines' mean score, with each shift added to their state at the tested token."""
    copies = runner.record(test.baselines.repeat(len(shifts), 1), stop=0)
    state = baseline.repeat(len(shifts), 1, 1)
    where = torch.arange(len(state), device=state.device), test.position.repeat(len(shifts))
    state = state.index_put(where, shifts.flatten(0, 1).to(state), accumulate=True)
    for index in range(boundary, runner.lm.n_layers):
        state = runner.block(index, state, copies)
    return test.score(state).view(len(shifts), -1).mean(1).cpu()


def _varied(states: States, values: Float[Tensor, "token"], count: int) -> list[int]:
    """The highest tokens, but none beside an earlier one, or beside a copy of its words."""
    pool = min(len(values), POOL * count)
    left, tokens = values.where(states.ordinary, -torch.inf).topk(pool)
    (row, at), words, chosen = states.places[tokens].T, states.words[tokens], list[int]()
    while len(chosen) < count and left.max() > -torch.inf:
        chosen.append(int(tokens[best := left.argmax()]))
        same = words == words[best]
        copies = same.all(1)
        is_beside = (row[:, None] == row[copies]) & ((at[:, None] - at[copies]).abs() <= AFTER)
        is_like = same[:, same.shape[1] // 2] | (row == row[best])
        left = left.where(~is_like | (left < 0), REPEAT * left).where(~is_beside.any(1), -torch.inf)
    return chosen
