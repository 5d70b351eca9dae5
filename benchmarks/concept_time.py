"""How long a concept takes on GPT-2: with the frozen lens, and with a Fisher matrix to measure."""

import time

import torch

import babel_lens as bl
from babel_lens.fit.gradients import ON_REQUEST, measure_fisher

EXAMPLES = ["What a lovely surprise!", "She gasped, and stared at it.", "I can hardly believe it."]

model = bl.load_model("gpt2")
lens = bl.BabelLens.from_pretrained(model)


def timed(what, function):
    wall, cpu = time.perf_counter(), time.process_time()
    result = function()
    print(f"{what}: {time.perf_counter() - wall:.1f} s ({time.process_time() - cpu:.1f} s of CPU)")
    return result


print(f"{torch.get_num_threads()} threads")
idea = timed("the first concept", lambda: bl.concept(lens, "volcanoes"))
timed("its first dose", idea.hooks)
timed("a second concept, from the bare model", lambda: bl.concept(model, "fashion"))
timed("a concept from examples", lambda: bl.concept(lens, examples=EXAMPLES))
# A bare GPT-2 is given the shipped matrices. This is what any other checkpoint adds, once.
timed("measuring a Fisher matrix", lambda: measure_fisher(model, [idea.boundary], ON_REQUEST))
