"""The frozen rungs on unseen segments and period lengths, and the three students at the wall."""

from functools import partial

import torch
from gpt2_setup import copying, lens, model, record, repetition
from study import spread

import babel_lens as bl

RUNGS = 5, 6, 7


def repeats(period, seed):
    rng = torch.Generator().manual_seed(seed)
    return torch.randint(50256, (4, period), generator=rng).repeat(1, -(-512 // period))[:, :512]


def rungs_on(tokens):
    meter = bl.Meter(model, tokens)
    return {b: meter.kl(lens.substitute(b, grain="rung")).estimate for b in RUNGS}


def fidelity(tokens):
    clean = copying(tokens, []).mean()
    return {
        b: float(copying(tokens, lens.substitute(b, grain="rung")).mean() / clean) for b in RUNGS
    }


jobs = {"holdout": partial(rungs_on, repetition.holdout)}
jobs["fidelity"] = partial(fidelity, repetition.holdout[:4])
for seed in range(9000, 9500, 100):
    jobs[f"fresh {seed}"] = partial(rungs_on, repeats(64, seed))
for period in (24, 48, 100):
    jobs[f"period {period}"] = partial(rungs_on, repeats(period, period))
fit, test = repetition.fit[:96], spread(repetition.holdout, 6)
jobs["students"] = partial(bl.instruments.students, lens, RUNGS[0], fit, test, steps=400)
record("students", jobs)
