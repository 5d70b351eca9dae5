"""Rank a text's tokens along a direction, and test the best by putting them into a baseline."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._maths.algebra import damped, solve
from babel_lens._maths.stats import generator, whole_number
from babel_lens._model import CHUNK_TOKENS, Runner
from babel_lens.data.texts import Texts
from babel_lens.passages.passage import AFTER, Passage, Passages, excerpt
from babel_lens.passages.states import States, states_of

DAMPING = 0.3
REPEAT = 0.9
NULLS = 19


@dataclass(frozen=True)
class Contrast:
    """What some pairs' prompts have at one token of a boundary, and their baselines lack.

    `score` takes the last boundary's states, of several copies of `baselines` one after another.
    """

    baselines: Int[Tensor, "pair pos"]  # padded on the right
    position: Int[Tensor, "pair"]  # in each baseline
    change: Float[Tensor, "pair d_model"]  # the prompt's state less the baseline's, or a part of it
    score: Callable[[Tensor], Float[Tensor, "rows"]]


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
    """The passages of `text` that lie furthest along `read`, or else along a `contrast`."""
    count, boundary = whole_number(count, "count", least=1), runner.lm.boundary(boundary)
    states = states_of(runner, boundary, text)
    if contrast is not None:
        recording = runner.record(contrast.baselines, stop=boundary, keep=[])
        pairs = torch.arange(len(contrast.change))
        own = runner.lm.centre(recording.states[-1][pairs, contrast.position]).cpu()
        change = runner.lm.centre(contrast.change.detach()).cpu()

        def scores(shifts: Tensor) -> Tensor:
            copies = runner.record(contrast.baselines.repeat(len(shifts), 1), stop=0)
            state = recording.states[-1].repeat(len(shifts), 1, 1)
            where = torch.arange(len(state)), contrast.position.repeat(len(shifts))
            state = state.index_put(where, shifts.flatten(0, 1).to(state), accumulate=True)
            for index in range(boundary, runner.lm.n_layers):
                state = runner.block(index, state, copies)
            return contrast.score(state).view(len(shifts), -1).cpu()

        signs = torch.where(change @ change[0] < 0, -1.0, 1.0)
        if read is None:
            with torch.enable_grad():
                half = (change[None] / 2).requires_grad_()
                (slope,) = torch.autograd.grad(scores(half).sum(), half)
            slope = slope[0] * (slope[0] * change).sum().sign()
            terms = torch.stack(
                [signs @ slope, solve(damped(states.covariance, DAMPING), signs @ change)]
            )
            read = (
                terms
                / ((terms @ states.covariance) * terms).sum(1, keepdim=True).sqrt().clamp(min=1e-20)
            ).sum(0)
        elif read.cpu().float() @ change[0] < 0:
            read = -read
    read = read.detach().cpu().float()
    values = states.along(read[None])[0]
    usual = values[states.ordinary]
    sigmas = (
        (values - usual.mean()) / usual.std(correction=0).clamp(min=1e-20)
        if mean is None
        else values - read @ mean.cpu().float()
    )
    sides = [_varied(states, side * sigmas, count) for side in (1, -1)]

    def passage(token: int, effect: float | None = None) -> Passage:
        row, at = states.places[token].tolist()
        return Passage(
            *excerpt(runner.lm, states.rows[row].tolist(), at), float(sigmas[token]), effect
        )

    if contrast is None:
        return Passages(title, [*map(passage, sides[0])], opposite=[*map(passage, sides[1])])
    drawn = states.ordinary.float().multinomial(NULLS, True, generator=generator("passages"))
    tried = states[sides[0] + sides[1] + drawn.tolist()]
    shifts = torch.cat([0 * change[None], change[None], tried[:, None] - own])
    with torch.no_grad():
        found = torch.cat(
            [
                scores(part)
                for part in shifts.split(max(1, CHUNK_TOKENS // contrast.baselines.numel()))
            ]
        )
    gaps = found[1] - found[0]
    effects = (((found[2:] - found[0]) * signs).sum(1) + gaps[signs < 0].sum()) / gaps.sum()
    top, bottom, null = effects.split([len(sides[0]), len(sides[1]), NULLS])
    kept = [
        passage(t, float(e)) for t, e in zip(sides[0], top, strict=True) if e > null.quantile(0.8)
    ]
    other = [
        passage(t, float(e)) for t, e in zip(sides[1], bottom, strict=True) if e < null.median()
    ]
    verdict = "fits" if kept else "no passage fits"
    return Passages(
        title,
        kept,
        opposite=other if kept else [],
        verdict=verdict,
        chance=float(null.quantile(0.8)),
    )


def _varied(states: States, values: Tensor, count: int) -> list[int]:
    """The highest tokens, where each use of a token or of a row counts against the next."""
    row, at = states.places.T
    ids = torch.cat([one[1:] for one in states.rows])
    left, chosen = values.where(states.ordinary, -torch.inf), list[int]()
    while len(chosen) < count and left.max() > -torch.inf:
        chosen.append(best := int(left.argmax()))
        left = left.where((row != row[best]) | ((at - at[best]).abs() > AFTER), -torch.inf)
        left = left.where((left < 0) | (ids != ids[best]) & (row != row[best]), REPEAT * left)
    return sorted(chosen, key=lambda token: -float(values[token]))
