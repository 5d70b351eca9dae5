"""How faithful traced circuits are on unseen pairs, beside TransformerLens's attribution_patch.

python benchmarks/tracing.py [MODEL] [test | tuning | a file of agreement pairs] [alone]

With `alone`, it leaves out attribution_patch and the correlations with real patches.
"""

import sys
from collections import Counter
from itertools import product

import pandas as pd
import suite
import torch
from scipy.stats import spearmanr
from transformer_lens.tools.analysis.attribution_patching import attribution_patch

import babel_lens as bl
from babel_lens._model import Runner
from babel_lens.circuits.runs import Runs, faithfulness, shares
from babel_lens.explain.questions import Batch, ask_pairs

SIZES = (20, 50)
COLUMNS = {"prompt": "clean_prefix", "other_prompt": "patch_prefix"}
COLUMNS |= {"answer": "clean_answer", "other_answer": "patch_answer"}


def cell(circuit, node):
    unit = circuit.shape[2] - 1 if node.head is None else node.head
    return circuit.layout.positions.index(node.position), node.block, unit


def attributed(model, circuit, at_baseline):
    """It takes one metric, so it gets a pair at a time. It refuses those of unequal length."""
    effects = Counter()
    for q in (q for q in circuit.questions if len(q.tokens) == len(q.baseline)):
        rows, slots = (
            [torch.tensor([q.tokens]), torch.tensor([q.baseline])],
            circuit.layout.slots(q),
        )

        def metric(logits, q=q):
            return (logits[0, -1, q.answer[0]] - logits[0, -1, q.against[0]]) * (
                2 * at_baseline - 1
            )

        found = attribution_patch(model, *(rows if at_baseline else rows[::-1]), metric)
        for node, effect in found.node_scores.items():
            if node.kind != "embed":
                unit = circuit.shape[2] - 1 if node.head is None else node.head
                effects[slots[node.position], node.layer, unit] += effect
    return effects


def rivals(model, circuit):
    """The rankings of attribution_patch in each direction, by size and by signed value."""
    for side in ("baseline", "prompt"):
        effects = attributed(model, circuit, side == "baseline")
        yield f"{side}, size", sorted(effects, key=lambda one: -abs(effects[one]))
        yield f"{side}, sign", sorted(effects, key=lambda one: -effects[one])


def runs_of(runner, circuit, pairs):
    batch = Batch(ask_pairs(runner.lm, pairs), list(range(len(pairs))), runner.lm.device)
    return Runs(runner, batch, circuit.layout)


def correlations(runs, circuit):
    """With real patches: of the top 50 as reported, and of those among them that are estimates."""

    def patch(one):
        if one.patched:
            return one.effect.mean
        if hasattr(one, "into"):
            ends = cell(circuit, one.source), cell(circuit, one.target)
            return float(runs.edge_patch(*ends, one.into).mean())
        return float(runs.node_patch(cell(circuit, one)).mean())

    for name, top in [("nodes", circuit.top(50)), ("edges", circuit.edges[:50])]:
        rows = [(one.effect.mean, patch(one), one.patched) for one in top]
        yield f"rho {name}", spearmanr([row[:2] for row in rows]).statistic
        yield f"rho {name}, estimates", spearmanr([row[:2] for row in rows if not row[2]]).statistic


def measure(runner, behaviour, alone):
    circuit = bl.trace(runner.lm.model, behaviour.seen)
    ours = [cell(circuit, node) for node in circuit.nodes]
    orders = {"trace": ours} | ({} if alone else dict(rivals(runner.lm.model, circuit)))
    chosen = {f"{name} {size}": orders[name][:size] for name, size in product(orders, SIZES)}
    chosen["at its own size"] = ours[: circuit.size]
    gates = torch.zeros(len(chosen), *circuit.shape)
    for grid, cells in zip(gates, chosen.values(), strict=True):
        for one in cells:
            grid[one] = 1
    with torch.no_grad():
        found = shares([runs_of(runner, circuit, behaviour.unseen)], gates)
        row = {name: faithfulness(share).mean for name, share in zip(chosen, found, strict=True)}
        row |= {} if alone else correlations(runs_of(runner, circuit, behaviour.seen), circuit)
    return row | {"size": float(circuit.size), "verdict": circuit.verdict}


def main(name="gpt2", part="test", alone=""):
    if part in suite.SUITE:
        behaviours = suite.behaviours(part)
    else:
        pairs = bl.Pairs.load(part, columns=COLUMNS)
        behaviours = {"agreement": suite.Behaviour(pairs[:8], pairs[8:72])}
    runner, rows = Runner(bl.load_model(name)), {}
    for title, behaviour in behaviours.items():
        rows[title] = measure(runner, behaviour, alone)
        print(title, rows[title], file=sys.stderr, flush=True)
    table = pd.DataFrame.from_dict(rows, orient="index")
    table.loc["mean"] = table.mean(numeric_only=True)
    print(table.round(3).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
