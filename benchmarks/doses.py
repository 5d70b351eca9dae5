"""What a dose of 0.3 nats, set on the package's neutral text, costs on the paper's holdouts.

python benchmarks/doses.py DATA
"""

import sys

import babel_lens as bl

NATS = 0.3

model = bl.load_model("gpt2")
lens = bl.BabelLens.from_pretrained(model)
splits = lens.splits(bl.Corpus.paper(sys.argv[1]))
prose, code = splits["prose"].holdout, splits["code"].holdout
texts = {
    "prose, 16 tokens": prose[:, 256:272],
    "prose, 32": prose[:12, 128:160],
    "prose, 128": prose[12:15, :128],
    "prose, 512": prose[15:],
    "code, 64": code[:3, :64],
}
meters = [bl.Meter(model, rows) for rows in texts.values()]
pushes = {name: bl.concept(lens, name).hooks(NATS) for name in ("weddings", "the law")}
pushes["channel b6.112"] = lens.steer("b6.112", nats=NATS)

print(f"| Push | {' | '.join(texts)} |\n|{' --- |' * (1 + len(texts))}")
for name, hooks in pushes.items():
    print(f"| {name} | {' | '.join(f'{meter.kl(hooks).mean:.2f}' for meter in meters)} |")
