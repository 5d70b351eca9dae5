"""Rank a text's tokens along a direction, and test the best by putting them into a baseline."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._maths.kernels import full_precision
from babel_lens._maths.stats import whole_number
from babel_lens._model import CHUNK_TOKENS, Runner
from babel_lens.data.texts import Texts
from babel_lens.passages.passage import AFTER, Passage, Passages, Verdict, excerpt
from babel_lens.passages.states import States, states_of

Effects = Mapping[int, float | None]  # by token

GRADIENT = 0.5  # its weight in the ranking, beside the change's
POOL = 2000  # the highest tokens, among which varied ones are chosen
REPEAT = 0.9  # what is left of a token's value for each use of the same token or document
DOSE = 2  # of a passage's state, times its cosine with the direction
DECOYS, SPARE = 20, 5  # random directions, and passages that are tested beyond those asked for
BAR, JUDGED = 0.9, 10  # the share of random passages to beat, and how many passages decide the bar
ALONE = 2.5  # times the best random effect: the bar for a passage that few others bear out


@dataclass(frozen=True)
class Contrast:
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
    contrast: Contrast | None = None,
    read: Float[Tensor, "d_model"] | None = None,
    mean: Float[Tensor, "d_model"] | None = None,
    text: Texts | None = None,
    count: int = 5,
) -> Passages:
    """The `count` passages of `text` that lie furthest along `read`, or else along a `contrast`.

    With a contrast they are tested. With a `mean`, (state - mean) @ read is already in sigmas.
    """
    count, boundary = whole_number(count, "count", least=1), runner.lm.boundary(boundary)
    states, read = states_of(runner, boundary, text), read if read is None else read.float().cpu()

    def listed(effects: Effects, side: int) -> list[Passage]:
        return [
            Passage(*excerpt(runner.lm, *states.place(token)), float(sigmas[token]), effects[token])
            for token in sorted(effects, key=lambda token: -side * float(sigmas[token]))
        ]

    if contrast is None:
        assert read is not None
        sigmas = states.sigmas(read) if mean is None else states.along(read) - read @ mean.to(read)
        high, low = (dict.fromkeys(_varied(states, side * sigmas, count)) for side in (1, -1))
        low = {token: None for token in low if sigmas[token] < 0 and token not in high}
        return Passages(title, listed(high, 1), opposite=listed(low, -1))
    sigmas, high, low, chance = _tested(runner, boundary, contrast, states, read, count)
    verdict: Verdict = "fits" if high else "no passage fits"
    return Passages(
        title, listed(high, 1), opposite=listed(low, -1), verdict=verdict, chance=chance
    )


def _tested(
    runner: Runner,
    boundary: int,
    contrast: Contrast,
    states: States,
    read: Tensor | None,
    count: int,
) -> tuple[Float[Tensor, "token"], Effects, Effects, float]:
    """Each token's sigmas, each side's tokens that passed, and the effect that they had to beat.

    In a long text some tokens lie far along any direction, and the gradient picks those that move
    the answer. So the random passages to beat are those of the same search along random directions.
    """
    runner.require_stepwise()
    baseline = runner.record(contrast.baselines, stop=boundary, keep=[]).states[-1]
    scores = partial(_scores, runner, boundary, contrast, baseline)
    change = runner.lm.centre(contrast.change.detach()).float().cpu()
    turned = torch.where(change @ change[0] < 0, -1.0, 1.0)[:, None]  # pairs may face either way
    with torch.enable_grad():
        halfway = (change / 2).requires_grad_()
        (slope,) = torch.autograd.grad(scores(halfway[None]).sum(), halfway)
    towards = (slope * change).sum().sign()  # the way in which the change moves the score

    reads = torch.cat([(turned * change).sum(0)[None], states.random(DECOYS)]) @ states.precision
    if read is not None:
        reads[0] = read * (read @ change[0]).sign()
    likeness = states.sigmas(reads) / states.oddness
    gradient = states.sigmas(towards * (turned * slope).sum(0)) / states.oddness
    own, *decoys = (likeness + GRADIENT * gradient) / (1 + GRADIENT)
    high, low = (_varied(states, side * own, max(count, 5) + SPARE) for side in (1, -1))
    random = [_varied(states, values, 1 + n % 5)[-1] for n, values in enumerate(decoys)]

    # The opposite side's cosines are negative, so its states are taken out of the baseline.
    tokens, directions = high + low + random, [0] * len(high + low) + [*range(1, 1 + DECOYS)]
    cosines = likeness[directions, tokens, None] / runner.lm.d_model**0.5
    shifts = F.pad(DOSE * cosines * (states[tokens] - states.mean), (0, 0, 1, 0))[:, None] * turned
    parts = shifts.split(max(1, CHUNK_TOKENS // contrast.baselines.numel()))
    found = torch.cat([scores(part) for part in parts])
    ours, theirs, null = (towards * (found[1:] - found[0])).split([len(high), len(low), DECOYS])
    chance = _bar(ours[: min(JUDGED, 1 + len(own) // 1000)], null)

    def passed(tokens: list[int], effects: Tensor) -> Effects:
        tried = zip(tokens, effects.tolist(), strict=True)
        return dict([(token, effect) for token, effect in tried if effect > chance][:count])

    return own, (fit := passed(high, ours)), passed(low, theirs) if fit else {}, chance


def _bar(best: Float[Tensor, "passage"], null: Float[Tensor, "decoy"]) -> float:
    """One passage in ten beats the usual bar by chance. Unless most of the `best` do, it rises."""
    usual = max(0.0, float(null.quantile(BAR)))
    return usual if (best > usual).float().mean() > 0.5 else max(0.0, ALONE * float(null.max()))


def _scores(
    runner: Runner,
    boundary: int,
    contrast: Contrast,
    baseline: Float[Tensor, "pair pos d_model"],
    shifts: Float[Tensor, "trial pair d_model"],
) -> Float[Tensor, "trial"]:
    """The baselines' mean score, with each shift added to their state at the contrast's token."""
    copies = runner.record(contrast.baselines.repeat(len(shifts), 1), stop=0)
    state = baseline.repeat(len(shifts), 1, 1)
    where = torch.arange(len(state), device=state.device), contrast.position.repeat(len(shifts))
    state = state.index_put(where, shifts.flatten(0, 1).to(state), accumulate=True)
    for index in range(boundary, runner.lm.n_layers):
        state = runner.block(index, state, copies)
    return contrast.score(state).view(len(shifts), -1).mean(1).cpu()


def _varied(states: States, values: Float[Tensor, "token"], count: int) -> list[int]:
    """The highest tokens, but none beside an earlier one, or beside a copy of its words."""
    left, tokens = values.where(states.ordinary, -torch.inf).topk(
        min(len(values), POOL + 50 * count)
    )
    (row, at), words, chosen = states.places[tokens].T, states.words[tokens], list[int]()
    while len(chosen) < count and left.max() > -torch.inf:
        chosen.append(int(tokens[best := left.argmax()]))
        same = words == words[best]
        copies = same.all(1)
        is_beside = (row[:, None] == row[copies]) & ((at[:, None] - at[copies]).abs() <= AFTER)
        is_like = same[:, same.shape[1] // 2] | (row == row[best])
        left = left.where(~is_like | (left < 0), REPEAT * left).where(~is_beside.any(1), -torch.inf)
    return chosen
