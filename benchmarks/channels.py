"""Packed pushes against a pass per push, the time to read, and what steering adds to generation."""

import statistics
import time

import torch

import babel_lens as bl
from babel_lens._model import Runner
from babel_lens.meter.pushes import PushContexts, Pushes

torch.set_grad_enabled(False)
torch.manual_seed(0)
model = bl.load_model("gpt2")
lens = bl.BabelLens.from_pretrained(model)
SENTENCE = "The old captain knew the storm would sink his"


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


print(f"read, all boundaries, first call: {seconds(lambda: str(lens.read(SENTENCE))):.2f} s")

for length in (512, 128):
    bank, count = PushContexts(Runner(model), torch.randint(50256, (1, length))), 1024
    unit = torch.nn.functional.normalize(torch.randn(count, 768), dim=1)
    pushes = Pushes(unit, torch.randint(1, length, (1, count)), torch.full((1, count), 5.0))
    packed, plain = (run(6, pushes[:4])[-1] for run in (bank.run, bank.run_plain))
    error = ((packed - plain).norm(dim=-1) / plain.norm(dim=-1)).max()
    fast = count / min(
        seconds(lambda bank=bank, pushes=pushes: bank.run(6, pushes)) for _ in range(3)
    )
    slow = 4 / seconds(lambda bank=bank, pushes=pushes: bank.run_plain(6, pushes[:4]))
    print(
        f"pushes at b6, context {length}: {fast:.0f}/s packed, "
        f"{slow:.2f}/s with a pass each, {fast / slow:.0f}x, error {error:.0e}"
    )

hooks = {"plain": [], "add": lens.steer("b6.0", 3), "set": lens.steer("b6.0", to=3)}
times = {name: [] for name in hooks}
for _ in range(7):
    for name, used in hooks.items():
        times[name].append(
            seconds(lambda used=used: bl.generate(model, SENTENCE, used, max_new_tokens=30))
        )
base = statistics.median(times["plain"])
for name, taken in times.items():
    median = statistics.median(taken)
    print(f"30 tokens, {name}: {median:.3f} s ({median / base - 1:+.1%})")
