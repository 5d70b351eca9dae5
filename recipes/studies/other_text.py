"""Price the frozen codec on text unlike its fit text: other_text.py NAME=PATH ...

Four blocks of 512 tokens are spread over each file.
"""

import sys
from pathlib import Path

import torch

import babel_lens as bl

model = bl.load_model("gpt2")
lens = bl.BabelLens.from_pretrained(model)
print("| text |", " | ".join(f"b{b}" for b in lens.boundaries), "|")
print("| --- " * (1 + len(lens.boundaries)) + "|")
for name, path in (argument.split("=", 1) for argument in sys.argv[1:]):
    ids = model.to_tokens(
        Path(path).read_text(encoding="utf-8"), prepend_bos=False, truncate=False
    )[0]
    blocks = ids.unfold(0, 512, 512)
    meter = bl.Meter(model, blocks[(2 * torch.arange(4) + 1) * len(blocks) // 8])
    prices = [f"{meter.kl(lens.substitute(b, full=False)).mean:.2f}" for b in lens.boundaries]
    print(f"| {name} |", " | ".join(prices), "|", flush=True)
