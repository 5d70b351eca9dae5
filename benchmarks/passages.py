"""How often passages have a pair's phenomenon: passages.py TABLE [ARGUMENT ...]

score MODEL [PART]  the share of the top five that have it, in the builtin text and in Wikipedia's
none                the verdicts on GPT-2's indirect-object task, where none should fit
time                what the first passages and later ones cost on GPT-2, beside a forward pass

Wikipedia's text is wikitext-2-raw-test.txt, in the folder that BABEL_PAPER_DATA names.
"""

import os
import re
import sys
import tempfile
import time
import tomllib
from itertools import accumulate
from pathlib import Path

import huggingface_hub
import pandas as pd
import torch
from suite import CHOICE

import babel_lens as bl
from babel_lens._model import LanguageModel, Runner
from babel_lens.data.texts import padded, windows
from babel_lens.passages.passage import excerpt
from babel_lens.passages.states import default_text, states_of

PHENOMENA = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
DEPTHS = 1 / 2, 2 / 3
CHARACTERS, DRAWS = 220_000, 3000  # as many as the builtin text has; tokens that measure chance


def circuit_of(model, pair):
    text, _, last = pair.rpartition("<")
    answer, against = last.removesuffix(">").split("|")
    prompt, baseline = (CHOICE.sub(side, text) for side in (r"\1", r"\2"))
    return bl.trace(model, prompt, answer, against=against, baseline=baseline, rounds=0)


def wikipedia():
    """Its first paragraphs, without the spaces that the data set puts around punctuation."""
    raw = Path(os.environ["BABEL_PAPER_DATA"], "wikitext-2-raw-test.txt").read_text("utf-8")
    text = re.sub(r" @(.)@ | ([,.;:?!)%]|'s\b)|([($]) ", r"\1\2\3", raw)
    text = re.sub(r'" ([^"\n]*) "', r'"\1"', text)
    lines = [line.strip() for line in text.split("\n") if line.strip() and line[:2] != " ="]
    return lines[: sum(size <= CHARACTERS for size in accumulate(map(len, lines)))]


def random_tokens(lm, text):
    """The text up to each, as a passage would show it."""
    places = [
        (row, at)
        for row in map(torch.Tensor.tolist, windows(lm, text))
        for at in range(1, len(row))
    ]
    drawn = torch.randperm(len(places), generator=torch.Generator().manual_seed(0))[:DRAWS]
    return ["".join(excerpt(lm, *places[n])[:2]) for n in drawn]


def score(name, part="test", sources="builtin,Wikipedia"):
    model, rows = bl.load_model(name), []
    lm, phenomena = LanguageModel(model), PHENOMENA[part]
    circuits = {
        n: [circuit_of(model, pair) for pair in one["pairs"]] for n, one in phenomena.items()
    }
    for source in sources.split(","):
        text = None if source == "builtin" else wikipedia()
        anywhere = random_tokens(lm, text or default_text(lm))
        for phenomenon, own in circuits.items():
            rule = re.compile(phenomena[phenomenon]["rule"], re.IGNORECASE)
            chance = sum(bool(rule.search(one)) for one in anywhere) / len(anywhere)
            # Each pair is asked at one depth, so that a phenomenon is asked at both.
            for circuit, depth in zip(own, DEPTHS, strict=True):
                found = circuit.passages(round(depth * lm.n_layers), text=text)
                hits = sum(bool(rule.search(one.before + one.token)) for one in found)
                rows.append((source, phenomenon, hits / 5, len(found) / 5, chance))
        table = pd.DataFrame(rows, columns=["text", "phenomenon", "share", "shown", "chance"])
        means = (
            table[table.text == source].groupby("phenomenon", sort=False).mean(numeric_only=True)
        )
        print(f"{name}, {source} text\n{means.round(2)}\n{means.mean().round(3)}\n", flush=True)


def none():
    model = bl.load_model("gpt2")
    for pair in PHENOMENA["none"]["indirect object"]["pairs"]:
        circuit = circuit_of(model, pair)
        print(pair, {b: circuit.passages(b).verdict for b in range(4, 11)}, flush=True)


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def timing():
    """The plain pass is given its rows in order of length, so it wastes little on padding."""
    model = bl.load_model("gpt2")
    lm, circuit = LanguageModel(model), circuit_of(model, PHENOMENA["test"]["negation"]["pairs"][0])
    rows = sorted(windows(lm, default_text(lm)), key=len)
    batches = [padded(rows[n : n + 12])[0] for n in range(0, len(rows), 12)]
    with torch.no_grad():
        plain = sum(seconds(lambda tokens=tokens: model(tokens)) for tokens in batches)
    with tempfile.TemporaryDirectory() as empty:
        huggingface_hub.constants.HF_ASSETS_CACHE = empty
        taken = {"first": seconds(lambda: circuit.passages(8))}
        taken["the same boundary"] = seconds(lambda: circuit.passages(8))
        taken["another boundary"] = seconds(lambda: circuit.passages(4))
        runner = Runner(bl.load_model("gpt2"))
        taken["from disk, states alone"] = seconds(lambda: states_of(runner, 6, None))
    print(f"one forward pass: {plain:.1f} s. These include the passages' test:")
    for what, time_taken in taken.items():
        print(f"{what}: {time_taken:.2f} s, {time_taken / plain:.3f} passes")


if __name__ == "__main__":
    {"score": score, "none": none, "time": timing}[sys.argv[1]](*sys.argv[2:])
