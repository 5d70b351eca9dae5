"""Seconds to trace 8 pairs on GPT-2, beside TransformerLens's attribution_patch."""

import time
from statistics import median

import suite
import torch
from transformer_lens.tools.analysis.attribution_patching import attribution_patch

import babel_lens as bl
from babel_lens._model import Runner
from babel_lens.circuits.tracing import Tracer
from babel_lens.explain.questions import ask_pairs

BEHAVIOURS = ("negative polarity", "than or as", "plural by example")  # each has one length


def seconds(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def theirs(model, pairs):
    rows = (model.to_tokens([pair[side] for pair in pairs]) for side in (0, 1))
    attribution_patch(model, *rows, lambda logits: logits[0, -1, 0] - logits[0, -1, 1])


@torch.no_grad()
def ranking(model, pairs):
    runner = Runner(model)
    Tracer(runner, ask_pairs(runner.lm, pairs)).rank()


def main():
    model, behaviours = bl.load_model("gpt2"), suite.behaviours("test")
    every = [behaviours[name].seen for name in BEHAVIOURS]
    theirs(model, every[0][:1])
    print(f"first trace, which also copies the weights: {seconds(bl.trace, model, every[0]):.1f} s")
    calls = {"attribution_patch": theirs, "ranking alone": ranking, "trace": bl.trace}
    times = [{name: seconds(call, model, pairs) for name, call in calls.items()} for pairs in every]
    for name in calls:
        ratio = median(row[name] / row["attribution_patch"] for row in times)
        print(f"{name}: {median(row[name] for row in times):.1f} s, {ratio:.2f} times as long")


if __name__ == "__main__":
    main()
