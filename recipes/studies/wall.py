"""The wall: the dark part of repetition's state at boundary 5, from the second period on."""

import torch
import torch.nn.functional as F
from gpt2_setup import (
    PERIOD,
    centre,
    copying,
    darken,
    lens,
    model,
    prose,
    record,
    recorded,
    repetition,
    state,
)
from study import block_mean, p_value, ridge, spread, top_directions

import babel_lens as bl

B, LATER, NULLS = 5, slice(PERIOD, None), 19
fit, test, short = repetition.fit[:32], repetition.holdout[:8], repetition.holdout[:2, :256]
known, new = state(fit, B), state(test, B)
mean = known[:, LATER].mean((0, 1))
wall, unseen = (darken(s[:, LATER] - mean) for s in (known, new))
true = darken(state(short, B) - mean)
meter = bl.Meter(model, short)


def geometry():
    variances = (wall @ top_directions(wall).T).var((0, 1))
    usual = darken(state(spread(prose.fit, 8), B)[:, LATER]).var((0, 1)).sum()
    return {
        "dimensions_for_90": int((variances.cumsum(0) < 0.9 * variances.sum()).sum()) + 1,
        "variance_over_prose": float(variances.sum() / usual),
    }


def reads():
    def features(tokens):
        token, place = model.W_E[tokens], torch.arange(tokens.shape[1]).expand_as(tokens)
        return {
            "token": token,
            "phase": F.one_hot(place % PERIOD).float(),
            "position": F.one_hot(place).float(),
            "token window": torch.cat([token.roll(back, 1) for back in range(3)], -1),
            "boundary 2": state(tokens, 2),
        }

    scores, later = {}, features(test)
    for name, x in features(fit).items():
        error = ridge(x[:, LATER], wall)(later[name][:, LATER]) - unseen
        scores[name] = block_mean(1 - error.square().sum((1, 2)) / unseen.square().sum((1, 2)))
    return scores


def causal():
    """Remove its eight strongest directions, or random dark ones at the same length per token."""
    axes = top_directions(wall)[:8]
    removed = true @ axes.T @ axes

    def leaving(change):
        return 1 - copying(short, bl.hooks.add(model, B, -change, positions=LATER)).mean()

    others = (darken(torch.randn(axes.shape)) for _ in range(NULLS))
    matched = (
        F.normalize(true @ a.T @ a, dim=-1) * removed.norm(dim=-1, keepdim=True) for a in others
    )
    found, null = leaving(removed), torch.stack(list(map(leaving, matched)))
    return {
        "clean": float(leaving(0 * removed)),
        "removed": float(found),
        "null_median": float(null.median()),
        "p": p_value(found, null),
    }


def writes(tokens):
    """Each head's and MLP's write, before the boundary."""
    wanted = [f"blocks.{i}.{end}" for i in range(B) for end in ("attn.hook_z", "hook_mlp_out")]
    seen = recorded(tokens, wanted, B)
    found = {f"MLP {i}": seen[f"blocks.{i}.hook_mlp_out"] for i in range(B)}
    for i in range(B):
        z, out = seen[f"blocks.{i}.attn.hook_z"], model.blocks[i].attn.W_O
        found |= {f"head {i}.{h}": z[:, :, h] @ out[h] for h in range(len(out))}
    return {name: centre(write - write[:, LATER].mean((0, 1))) for name, write in found.items()}


def circuit():
    """Hold each write at its mean; then rebuild the wall from the six that matter most."""
    sample = fit[:2, :256]
    clean, shares = darken(state(sample, B) - mean)[:, LATER], {}
    for name, write in writes(sample).items():
        kind, place = name.split()
        site = f"blocks.{place.split('.')[0]}.hook_{'mlp' if kind == 'MLP' else 'attn'}_out"
        write[:, :PERIOD] = 0
        hold = [(site, lambda output, hook, write=write: output - write)]
        held = model.run_with_hooks(sample, fwd_hooks=hold, stop_at_layer=B)
        left = darken(held - mean)[:, LATER]
        shares[name] = float(1 - (left * clean).sum() / clean.square().sum())
    ranked = sorted(shares, key=shares.get, reverse=True)
    dark = {name: darken(write) for name, write in writes(short).items()}

    def splice(parts):
        hooks = bl.hooks.add(model, B, sum(parts) - true, positions=LATER)
        return block_mean(meter.kl(hooks).per_token[:, LATER].mean(1))

    axes = top_directions(darken(writes(fit[:8])["MLP 0"])[:, LATER])
    rest = [dark[name] for name in ranked[:6] if name != "MLP 0"]
    drawn = (torch.randperm(len(ranked))[:6] for _ in range(NULLS))
    return {
        "share_lost": {name: shares[name] for name in ranked},
        "silent": splice([]),
        "spliced": splice([dark[name] for name in ranked[:6]]),
        "random_sets": [splice([dark[ranked[i]] for i in chosen]).mean for chosen in drawn],
        "by_width_of_mlp_0": {
            k: splice([*rest, dark["MLP 0"] @ axes[:k].T @ axes[:k]]) for k in (1, 8, 32, 128, 328)
        },
    }


def by_grain():
    whole = bl.Meter(model, repetition.holdout)
    return {
        g: whole.kl(lens.substitute(B, grain=g)).estimate for g in ("span", "small-fold", "fold")
    }


record("wall", {job.__name__: job for job in (geometry, reads, causal, circuit, by_grain)})
