"""Is the rung at boundary 6 a gauge or a lever? The score is the probability of copying correctly.

The paper pushes only through the front door's scalar, an input that a rung hardly needs. So the
rung's strongest output is pushed too, and the score is also taken where it is not yet saturated.
"""

from functools import partial

import torch
import torch.nn.functional as F
from gpt2_setup import PERIOD, centre, copying, darken, lens, model, record, recorded, repetition
from study import block_mean, p_value, ridge, top_directions

import babel_lens as bl

B, LATER, NULLS, ONSET = 6, slice(PERIOD, None), 19, 8
fit, test = repetition.fit[:32], repetition.holdout[:4, : 2 * PERIOD]
SITES = "hook_embed", "blocks.1.hook_resid_post", "blocks.0.hook_mlp_out"
seen = recorded(fit, [*SITES, f"blocks.{B - 1}.hook_resid_post"], B)
*inputs, front, state = (centre(x[:, LATER]) for x in seen.values())
inputs = torch.cat([*inputs, front @ top_directions(front)[:1].T], -1)
inputs = (inputs - inputs.mean((0, 1))) / inputs.std((0, 1))
rung = ridge(inputs, darken(state - lens.codec(B).mean))
outputs = rung(inputs)
strongest = top_directions(outputs - outputs.mean((0, 1)))[0]
score = copying(fit[:8], [])
low, high = score.quantile(torch.tensor([0.25, 0.75]))
nothing = torch.zeros(inputs.shape[-1])
PUSHES = {
    "front door": 3 * (rung(F.pad(nothing[1:], (0, 1), value=1)) - rung(nothing)),
    "strongest output": 3 * (outputs @ strongest).std() * strongest,
    "positive control": state[:8, :-1][score >= high].mean(0)
    - state[:8, :-1][score <= low].mean(0),
}


def effect(vector):
    up, down = (copying(test, bl.hooks.add(model, B, s * vector, positions=LATER)) for s in (1, -1))
    return (up - down) / 2


def lever(push):
    random = F.normalize(centre(torch.randn(NULLS, len(push))), dim=1) * push.norm()
    found, null = effect(push), torch.stack(list(map(effect, random)))
    parts = {"second period": slice(None), "onset": slice(ONSET)}
    return {"length": float(push.norm())} | {
        name: {
            "effect": block_mean(found[:, part].mean(1)),
            "p": p_value(found[:, part].mean().abs(), null[..., part].mean((1, 2)).abs()),
        }
        for name, part in parts.items()
    }


def gauge():
    """The correlation of the rung's output with the score, row by row."""
    directions = {"mean output": outputs.mean((0, 1)), "strongest output": strongest}
    return {
        name: block_mean(
            [
                torch.stack(pair).corrcoef()[0, 1]
                for pair in zip(outputs[:8, :-1] @ d, score, strict=True)
            ]
        )
        for name, d in directions.items()
    }


jobs = {name: partial(lever, push) for name, push in PUSHES.items()} | {"gauge": gauge}
for name in ("front door", "strongest output"):
    jobs[f"listeners, {name}"] = partial(
        bl.instruments.listeners, lens, B, PUSHES[name], test[:3], nulls=19
    )
record("gauge", jobs)
