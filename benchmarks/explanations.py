"""What GPT-2's top 20 items close of a gap, as 1 - |1 - share|: explanations.py TABLE PART

pairs PART   found from 8 pairs of each behaviour of the suite, and restored to 16 others
single PART  found from one pair and restored to itself, for three pairs of each behaviour

PART is "tuning" or "test". No task channel was fitted on either.
"""

import sys

import suite
import torch
from behaviours import gpt2_lens, show

from babel_lens._model import Runner
from babel_lens.explain.questions import ask_pairs, batches

BOUNDARIES = [4, 8, 10]


def from_pairs(lens, behaviour):
    why, runner = lens.explain(behaviour.seen, boundary=BOUNDARIES), Runner(lens.model)
    (batch,) = batches(runner.lm, ask_pairs(runner.lm, behaviour.unseen))
    recording = runner.record(batch.baseline.tokens)

    def on_baselines(hooks):
        return batch.baseline.score(runner.head, runner.resume(recording, hooks)).sum()

    start = on_baselines([])
    gap = batch.score(runner.head, runner.record(batch.tokens).states[-1]).sum() - start
    moved = [on_baselines(why.restore(b, pairs=behaviour.unseen)) - start for b in BOUNDARIES]
    return [*(torch.stack(moved) / gap).tolist(), *(why.balances[b].closed for b in BOUNDARIES)]


def from_one_pair(lens, behaviour):
    found = [lens.explain(behaviour.seen[n : n + 1], boundary=BOUNDARIES) for n in range(3)]
    gap = sum(why.balances[BOUNDARIES[0]].difference for why in found)
    return [sum(why.balances[b].patched for why in found) / gap for b in BOUNDARIES]


def main(table, part):
    lens, measure = gpt2_lens(), {"pairs": from_pairs, "single": from_one_pair}[table]
    shares = {name: measure(lens, behaviour) for name, behaviour in suite.behaviours(part).items()}
    closed = 1 - (1 - torch.tensor(list(shares.values()))).abs()
    own = [f"{b}, by its own check" for b in BOUNDARIES] * (table == "pairs")
    rows = [[name, *row] for name, row in shares.items()]
    show(["share", *BOUNDARIES, *own], [*rows, ["mean closed", *closed.mean(0).tolist()]])


if __name__ == "__main__":
    main(*sys.argv[1:])
