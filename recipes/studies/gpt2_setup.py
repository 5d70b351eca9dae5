"""What the studies of GPT-2 share: the model, its paper codec and the corpora.

Each script takes one argument, a folder with the corpus's two files, or none to use the hub.
"""

import sys
from collections.abc import Callable, Mapping

import torch
from study import FROZEN, run_jobs
from torch import Tensor

import babel_lens as bl

PERIOD = 64  # of the repetition regime

torch.set_grad_enabled(False)
torch.manual_seed(0)
model = bl.load_model("gpt2")
lens = bl.BabelLens.from_pretrained(model, "paper")
splits = lens.splits(bl.Corpus.paper(*sys.argv[1:]))
prose, code, repetition = splits.values()


def centre(vectors: Tensor) -> Tensor:
    """In the codec's coordinates: LayerNorm hides each vector's own mean from the model."""
    return vectors - vectors.mean(-1, keepdim=True)


def state(tokens: Tensor, boundary: int) -> Tensor:
    """The clean state at a boundary, a row at a time to keep attention's memory small."""
    return centre(torch.cat([model(row, stop_at_layer=boundary) for row in tokens.split(1)]))


def recorded(tokens: Tensor, names: list[str], boundary: int) -> dict[str, Tensor]:
    """What passes some hook points before a boundary."""
    seen: dict[str, list[Tensor]] = {name: [] for name in names}
    hooks = [(name, lambda x, hook, name=name: seen[name].append(x)) for name in names]
    for row in tokens.split(1):
        model.run_with_hooks(row, fwd_hooks=hooks, stop_at_layer=boundary)
    return {name: torch.cat(rows) for name, rows in seen.items()}


def darken(vectors: Tensor) -> Tensor:
    """What lies outside the span: the core, the doors and the corridor."""
    span = torch.cat([lens.axes(0, part) for part in ("core", "doors", "corridor")])
    return centre(vectors) - vectors @ span.T @ span


def copying(tokens: Tensor, hooks: bl.Hooks) -> Tensor:
    """The probability of each true next token, from the second period on."""
    last = model.run_with_hooks(tokens, fwd_hooks=hooks, stop_at_layer=model.cfg.n_layers)
    rows = zip(last[:, PERIOD:-1].split(1), tokens[:, PERIOD + 1 :, None].split(1), strict=True)
    chances = [model.unembed(model.ln_final(x)).softmax(-1).gather(-1, true) for x, true in rows]
    return torch.cat(chances)[..., 0]


def record(name: str, jobs: Mapping[str, Callable[[], object]], folder: str = "studies") -> None:
    """Run the jobs, and write frozen/<folder>/<name>.json."""
    run_jobs(FROZEN / folder / f"{name}.json", jobs, splits, codec="paper")
