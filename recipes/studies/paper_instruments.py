"""The inverse, the grammar of the core and the dark remainder, on GPT-2's paper codec."""

from functools import partial

from gpt2_setup import lens, prose, record, splits
from study import spread

from babel_lens import instruments

B = 6
short = spread(prose.holdout, 4)[:, :32]
jobs = {"round_trip": partial(instruments.round_trip, lens, spread(prose.holdout, 2))}
for name, index in {"core": 0, "corridor": 404}.items():
    jobs[f"off_span {name}"] = partial(
        instruments.off_span, lens, B, lens.codec(B).write[:, index], short
    )
for regime, split in splits.items():
    fit, test = spread(split.fit, 12)[:, :128], spread(split.holdout, 3)[:, :128]
    for b in lens.boundaries[:-1]:
        jobs[f"seam {regime} b{b}"] = partial(instruments.seam, lens, b, fit, test, part="core")
fit, test = spread(prose.fit, 48)[:, :256], prose.holdout[:, :128]
jobs["dark_ladder"] = partial(instruments.dark_ladder, lens, B, fit, test)
record("instruments", jobs, "paper")
