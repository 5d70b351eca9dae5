"""How long a concept takes on GPT-2: with the frozen lens, and with a Fisher matrix to measure."""

import time

import torch

import babel_lens as bl
from babel_lens.fitting.fisher import ON_REQUEST, measure_fisher

model = bl.load_model("gpt2")
lens = bl.BabelLens.from_pretrained(model)


def timed(what, function):
    start = time.perf_counter()
    result = function()
    print(f"{what}: {time.perf_counter() - start:.1f} s")
    return result


print(f"{torch.get_num_threads()} threads")
idea = timed("the first concept", lambda: bl.concept(lens, "volcanoes"))
timed("its first dose", idea.hooks)
timed("a second concept", lambda: bl.concept(lens, "fashion"))
# A bare GPT-2 is given the shipped matrices. This is what any other checkpoint adds, once.
timed("measuring a Fisher matrix", lambda: measure_fisher(model, [idea.boundary], ON_REQUEST))
