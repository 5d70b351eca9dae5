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
IDLE = 0.1  # of the change's own effect, likewise; an idle one has nothing to show
SEEDS = 30  # tokens whose states give a change's direction anew
ALIKE = 0.15  # the mean whitened cosine of passages that share something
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

    Passages that the gradient helped to choose tend to move the score whatever they say. So they
    must also be like one another, or else those that the change alone chose must move it too.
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

    shared = (turned * change).sum(0)
    along = shared @ states.precision if read is None else read * (read @ change[0]).sign()
    reads = torch.stack([along, towards * (turned * slope).sum(0)])
    likeness, gradient = states.sigmas(reads) / states.oddness
    own = likeness.sign() * (likeness * gradient).clamp(min=0).sqrt()  # their geometric mean
    if read is None:
        ours, theirs = (_sharpened(states, side * own) / states.oddness for side in (1, -1))
        own = ours.where(ours > theirs, -theirs)

    high, low = (_strongest(states, side * own, max(count, 5) + SPARE) for side in (1, -1))
    judged = _varied(states, likeness, JUDGED)
    rng = generator("passages")
    drawn = states.ordinary.float().multinomial(RANDOM, replacement=True, generator=rng).tolist()
    drawn = [t for t in drawn if t not in judged[:3]] or drawn  # as they often are in a short text
    tokens = sorted({*high, *low, *judged, *drawn})
    shifts = DOSE * _usual(states, tokens)
    parts = (shifts[:, None] * turned).split(max(1, CHUNK_TOKENS // test.baselines.numel()))
    moved = torch.zeros_like(own)
    moved[tokens] = towards * torch.cat([scores(part) for part in parts]).float()
    effects, whole = moved - moved[drawn].mean(), float((slope * change).sum().abs())
    spread = max(float(moved[drawn].std().nan_to_num()), LEAST * whole)

    def passed(tokens: list[int], side: int) -> Effects:
        tried = zip(tokens, (side * effects[tokens]).tolist(), strict=True)
        return dict([(token, effect) for token, effect in tried if effect > EACH * spread][:count])

    is_borne_out = _are_alike(states, high, shared) or _is_clear(effects[judged] / spread)
    fit = passed(high, 1) if is_borne_out and whole > IDLE * spread else {}
    return own, fit, passed(low, -1) if fit else {}, EACH * spread


def _sharpened(states: States, values: Float[Tensor, "token"]) -> Float[Tensor, "token"]:
    """Sigmas along what the highest tokens share, which is free of one pair's own words."""
    return states.sigmas(
        _usual(states, _strongest(states, values, SEEDS)).sum(0) @ states.precision
    )


def _strongest(states: States, values: Float[Tensor, "token"], count: int) -> list[int]:
    tokens = _varied(states, values, count)
    return [token for token in tokens if values[token] > WEAKEST * values[tokens[0]].abs()]


def _usual(states: States, tokens: list[int]) -> Float[Tensor, "chosen d_model"]:
    """Their states about the mean, each scaled to the usual size."""
    return (states[tokens] - states.mean) / states.oddness[tokens, None]


def _are_alike(states: States, tokens: list[int], change: Float[Tensor, "d_model"]) -> bool:
    """Whether they are like one another and, taken together, like the change."""
    chosen, count = _usual(states, tokens), len(tokens)
    rows = torch.cat([chosen, torch.stack([chosen.sum(0), change])])
    products = rows @ states.precision @ rows.T
    cosines = products / products.diagonal().outer(products.diagonal()).sqrt()
    among = cosines[:count, :count][~torch.eye(count, dtype=torch.bool)].mean()
    return bool(among > ALIKE and cosines[-1, -2] > ALIKE)


def _is_clear(effects: Float[Tensor, "judge"]) -> bool:
    """In the random passages' standard deviations.

    A rare thing has few passages, so any number of the first may decide, against a higher bar.
    """
    sizes = torch.arange(1, len(effects) + 1)
    return bool((effects.cumsum(0) / sizes > (ERRORS / sizes.sqrt()).clamp(min=MEAN)).any())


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
