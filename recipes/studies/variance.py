"""Does a direction's variance say how much the model depends on it? On prose."""

from functools import partial

import scipy.stats
from gpt2_setup import model, prose, record, state
from study import spread, top_directions

import babel_lens as bl

PLACES = [*range(8), 12, 16, 24, 32, 64, 128, 256]  # among the principal axes
meter = bl.Meter(model, spread(prose.holdout, 4)[:, :256])


def study(boundary):
    rows = state(spread(prose.fit, 16), boundary)[:, 1:].flatten(0, 1)  # position 0 would dominate
    mean = rows.mean(0)
    axes = top_directions(rows - mean)
    shares = (rows @ axes.T).var(0) / rows.var(0).sum()

    def cost(directions):
        hooks = bl.hooks.ablate(model, boundary, directions, mean=mean, positions=slice(1, None))
        return meter.kl(hooks).estimate

    kl = [cost(axes[place]) for place in PLACES]
    return {
        "axes": {
            p: {"variance": float(shares[p]), "kl": k} for p, k in zip(PLACES, kl, strict=True)
        },
        "spearman": float(scipy.stats.spearmanr(shares[PLACES], [k.mean for k in kl]).statistic),
        "top five": {"variance": float(shares[:5].sum()), "kl": cost(axes[:5])},
        "last half": {"variance": float(shares[384:].sum()), "kl": cost(axes[384:-1])},
    }


record("variance", {f"b{b}": partial(study, b) for b in (6, 11)})
