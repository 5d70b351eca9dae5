"""What a dose of 0.3 nats costs GPT-2 on text that it was not set on: doses.py DATA

None of these pushes or texts had a part in choosing the neutral text or the shape of a dose.
"""

import random
import sys
from functools import partial

import torch

import babel_lens as bl
from babel_lens.data.corpora import spread

NATS = 0.3
TOKENS = 1536  # of each text
CONCEPTS = "dogs", "money", "chess", "Japan", "sleep", "elections"
CHANNELS = 3


def rows(blocks, length, start=0):
    return spread(blocks, TOKENS // length)[:, start : start + length]


model = bl.load_model("gpt2")
lens = bl.BabelLens.from_pretrained(model)
paper, builtin = lens.splits(bl.Corpus.paper(sys.argv[1])), lens.splits(bl.Corpus.builtin())
starts = torch.full((TOKENS // 48, 1), model.tokenizer.bos_token_id)
texts = {
    "its own samples, 48": bl.generate(model, starts, max_new_tokens=47, temperature=0.8),
    **{f"Wikipedia, {n}": rows(paper["prose"].fit, n) for n in (32, 128, 512)},
    "a manual, 64": rows(builtin["prose"].fit, 64),
    "code, 64": rows(builtin["code"].fit, 64),
}
other_code = rows(builtin["code"].fit, 64, start=256)
meters = [bl.Meter(model, text) for text in texts.values()]
pushes = {name: bl.concept(lens, name).hooks for name in CONCEPTS}
for entry in random.Random(0).sample([entry for entry in lens.lexicon if entry.named], CHANNELS):
    pushes[f"channel {entry.id}"] = partial(lens.steer, entry.id)

print(f"| Push | {' | '.join(texts)} | code, 64, with `text` |\n|{' --- |' * (2 + len(texts))}")
for name, push in pushes.items():
    hooks = push(nats=NATS)
    costs = [
        *(meter.kl(hooks) for meter in meters),
        meters[-1].kl(push(nats=NATS, text=other_code)),
    ]
    print(f"| {name} | {' | '.join(f'{cost.mean:.2f}' for cost in costs)} |")
