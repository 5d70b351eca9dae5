"""Run the smaller instruments on GPT-2's frozen codec: instruments.py [PAPER_DATA_FOLDER]

The results go to frozen/compact/instruments.json. A killed run resumes.
"""

import sys
from functools import partial

import torch
from study import FROZEN, run_jobs, spread

import babel_lens as bl
from babel_lens import instruments

B = 6

model = bl.load_model("gpt2")
lens = bl.BabelLens.from_pretrained(model)
splits = lens.splits(bl.Corpus.paper(*sys.argv[1:]))
prose, codec = splits["prose"], lens.codec(B)

draw = torch.randn(len(codec.mean), generator=torch.Generator().manual_seed(0))
dark = draw - draw.mean() - codec.write @ (codec.read @ draw)
dark *= codec.write.norm(dim=0).median() / dark.norm()
named = lens.lexicon.filter(boundary=B, named=True)
axes = {entry.id: codec.write[:, entry.index] for entry in named[:: len(named) // 2][:2]} | {
    "dark": dark
}
short = spread(prose.holdout, 4)[:, :32]

jobs = {"round_trip": partial(instruments.round_trip, lens, spread(prose.holdout, 4))}
for name, axis in axes.items():
    jobs[f"off_span {name}"] = partial(instruments.off_span, lens, B, axis, short, nulls=19)
    jobs[f"listeners {name}"] = partial(instruments.listeners, lens, B, 3 * axis, short)
for regime, split in splits.items():
    fit, test = spread(split.fit, 24)[:, :192], spread(split.holdout, 4)[:, :192]
    for b in lens.boundaries[:-1] if regime == "prose" else (2, 6, 10):
        jobs[f"seam {regime} b{b}"] = partial(instruments.seam, lens, b, fit, test)
fit = spread(prose.fit, 48)[:, :256]
jobs["dark_ladder"] = partial(instruments.dark_ladder, lens, B, fit, prose.holdout[:, :256])
jobs["narration"] = partial(
    instruments.narrate, lens, "The old captain knew the storm would sink his", B, fit
)

run_jobs(FROZEN / "compact/instruments.json", jobs, splits, codec="compact")
