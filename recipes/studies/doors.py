"""How wide are GPT-2's doors on held-out prose, and would scoring on the fit text narrow them?"""

from functools import partial

from gpt2_setup import model, prose, record
from study import spread

from babel_lens import instruments

PAPER = {"attention": 128, "mlp": 240, "union": 385, "front": 13}
fit, test = spread(prose.fit, 64)[:, :256], spread(prose.validation, 6)[:, :256]

jobs = {}
for group, rank in PAPER.items():
    door = partial(instruments.door, model, group, ranks=[rank], steps=32)
    jobs[group] = partial(door, fit, test)
    # Every step on the same 512 tokens, which are then scored too.
    jobs[f"{group}, in sample"] = partial(door, fit[::32], test, search=False)
record("doors", jobs)
