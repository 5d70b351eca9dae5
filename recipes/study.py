"""What the study scripts share: GPT-2, its paper codec, the corpora, and a place for results.

Each script takes one argument, a folder with the corpus's two files, or none to use the hub.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from babel_lens.corpora import spread
from babel_lens.journal import Journal
from babel_lens.progress import track
from babel_lens.stats import block_mean, p_value

import babel_lens as bl
from babel_lens import storage
from babel_lens.host import Runner
from babel_lens.instruments.common import next_token_probability, ridge, top_directions

__all__ = ["block_mean", "p_value", "ridge", "spread", "top_directions"]

FROZEN = Path(__file__).parent.parent / "frozen"
PERIOD = 64  # of the repetition regime

torch.set_grad_enabled(False)
torch.manual_seed(0)
model = bl.load_model("gpt2")
lens = bl.BabelLens.from_pretrained(model, "paper")
splits = lens.splits(bl.Corpus.paper(*sys.argv[1:]))
prose, code, repetition = splits.values()
runner = Runner(model)
centre = runner.host.centre


def states(tokens: torch.Tensor, boundary: int) -> list[torch.Tensor]:
    """The clean states up to a boundary."""
    return list(map(centre, runner.record(tokens, stop=boundary).states))


def darken(vectors: torch.Tensor) -> torch.Tensor:
    """What lies outside the span: the core, the doors and the corridor."""
    span = torch.cat([lens.axes(0, part) for part in ("core", "doors", "corridor")])
    return centre(vectors) - vectors @ span.T @ span


def copying(tokens: torch.Tensor, hooks: list) -> torch.Tensor:
    """The probability of each true next token, from the second period on."""
    return next_token_probability(runner, tokens, hooks)[:, PERIOD:]


def record(name: str, jobs: dict[str, Callable[[], Any]], folder: str = "studies") -> None:
    """Run the jobs, resuming after a kill, and write frozen/<folder>/<name>.json."""
    out = FROZEN / folder
    journal = Journal(out, name, lens._codec.hash)

    def as_data(job: Callable[[], Any]) -> Any:
        result = job()
        print(result)
        return result.to_dict() if hasattr(result, "to_dict") else result

    results = {
        key: journal.step(key, Any, lambda job=job: as_data(job))
        for key, job in track(jobs.items(), name)
    }
    provenance = {
        "splits": {regime: split.hashes() for regime, split in splits.items()},
        "versions": storage.versions(),
    }
    storage.publish(out / f"{name}.json", "instruments", provenance | {"results": results})
    journal.close()
