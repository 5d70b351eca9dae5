"""What a dose of 0.3 nats costs GPT-2 on text that it was not set on.

python benchmarks/doses.py DATA
"""

import sys
from functools import partial

import babel_lens as bl
from babel_lens.inputs.neutral import ORDINARY

NATS = 0.3

model = bl.load_model("gpt2")
lens = bl.BabelLens.from_pretrained(model)
splits = lens.splits(bl.Corpus.paper(sys.argv[1]))
prose, code = splits["prose"].holdout, splits["code"].holdout
texts = {
    "everyday English, 40 tokens": [" ".join(ORDINARY[i : i + 2]) for i in range(0, 16, 2)],
    "prose, 16 tokens": prose[:, 256:272],
    "prose, 32": prose[:, 128:160],
    "prose, 128": prose[10:14, :128],
    "prose, 512": prose[14:],
    "code, 64": code[::2, :64],
}
other_code = splits["code"].validation[::2, :64]
meters = [bl.Meter(model, rows) for rows in texts.values()]
pushes = {name: bl.concept(lens, name).hooks for name in ("weddings", "the law")}
pushes["channel b6.112"] = partial(lens.steer, "b6.112")

print(f"| Push | {' | '.join(texts)} | code, 64, with `text=` |\n|{' --- |' * (2 + len(texts))}")
for name, push in pushes.items():
    hooks = push(nats=NATS)
    costs = [
        *(meter.kl(hooks) for meter in meters),
        meters[-1].kl(push(nats=NATS, text=other_code)),
    ]
    print(f"| {name} | {' | '.join(f'{cost.mean:.2f}' for cost in costs)} |")
