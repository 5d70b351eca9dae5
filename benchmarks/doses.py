"""What the default dose costs on a model's own steered text: doses.py OUT MODEL

The prompts and the seeds are not those on which a dose is set. Each push is kept in the folder OUT.
"""

import random
import sys
from functools import partial
from pathlib import Path

import torch
from steering_sampler import Sampler, keeper, per_token

import babel_lens as bl
from babel_lens._maths.stats import generator

CONCEPTS = "weddings", "chess", "Japan", "sleep"
OTHERS = 6  # GPT-2's named channels, drawn at random; for any other model, random directions
PROMPTS = [
    *("Yesterday I went to the", "The first thing to know is", "My neighbour told me about"),
    *("It all started when the", "Here is what we found:", "She looked up and saw"),
    *("In the end, they", "I have been thinking about"),
]
REQUESTS = [
    *("Tell me a story.", "Give me some advice.", "How do I make tea?", "Who wrote Hamlet?"),
    *("Write a Python function that adds two numbers.", "Why is the sea salty?"),
    *("Draft a short note to thank a neighbour.", "What should I see in London?"),
]

out, name = sys.argv[1:]
kept, model = keeper(Path(out) / Path(name).name), bl.load_model(name)
sampler = Sampler(model)
lm = sampler.lm
prompts = [[{"role": "user", "content": r}] for r in REQUESTS] if lm.has_turns else PROMPTS
pushes = {phrase: lambda phrase=phrase: bl.concept(model, phrase).hooks() for phrase in CONCEPTS}
if name == "gpt2":
    lens = bl.BabelLens.from_pretrained(model)
    for entry in random.Random(0).sample([entry for entry in lens.lexicon if entry.named], OTHERS):
        pushes[entry.id] = partial(lens.steer, entry.id, nats=0.5)
for number in range(len(CONCEPTS) + OTHERS - len(pushes)):
    boundary = round((number + 1) / (OTHERS + 1) * lm.n_layers)
    vector = torch.randn(lm.d_model, generator=generator("dose", number))
    pushes[f"random {number}"] = bl.Concept(model, "random", boundary, vector).hooks


def paid(make_hooks) -> float:
    ((site, hook),) = make_hooks()
    boundary = list(map(lm.site, lm.boundaries)).index(site)
    push = hook(torch.zeros(1, 2, lm.d_model), hook=None)[:, 1]
    return per_token(sampler(2 * prompts, boundary, push, 32)[0], "kl")


costs = {key: round(kept(key, partial(paid, make)), 2) for key, make in pushes.items()}
print(name, costs, f"\n{sum(abs(c / 0.5 - 1) <= 0.25 for c in costs.values())} are within 25%")
