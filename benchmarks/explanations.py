"""How good explanations are: explanations.py TABLE [ARGUMENT ...]

restore PART [SAE ...]  what a patch of the top items closes, and what other patches do
circuit                 where the cause of the indirect object is, boundary by boundary
model NAME BOUNDARY ... explanations on another model, from a quick fit of those boundaries
"""

import sys
from collections import defaultdict
from itertools import chain

import torch
from behaviours import gpt2_lens, show, some

import babel_lens as bl
from babel_lens._maths.stats import block_mean
from babel_lens.codebook import codebook_of
from babel_lens.explain import attribution, paths
from babel_lens.explain.explanation import TOP
from babel_lens.explain.items import Ledger, Name, Parts
from babel_lens.sae.splice import SplicedSae

LATE = 8, 10, 11


def restore(part, *saes):
    book = codebook_of(gpt2_lens())
    splices = [SplicedSae(book.lm, sae) for sae in saes]
    boundaries = sorted({*LATE, *(splice.boundary for splice in splices)})
    closed = defaultdict(lambda: defaultdict(list))
    for prompt, baseline, answer, against, family in some(part, 6):
        contrast = attribution.contrast_of(book, prompt, answer, against, baseline, boundaries[0])
        if contrast.run.score > 0 > contrast.base.score:
            for key, share in patches(contrast, boundaries, splices):
                closed[key][family].append(share)
    rows = []
    for key, found in sorted(closed.items()):
        shares = torch.tensor([*chain(*found.values())])
        means = [sum(own) / len(own) for own in found.values()]
        rows.append(
            [*key, len(shares), block_mean(shares), float(shares.clamp(max=1).mean()), *means]
        )
    show(["", "boundary", "pairs", "closed", "capped at 1", *found], rows)


def patches(contrast, boundaries, splices):
    """The share of the gap that each choice of 20 items closes, at each boundary."""
    lines = {b: contrast.path(b) for b in boundaries}
    paths.integrate(contrast.run.tails, lines, steps=2)
    width = contrast.book.lm.d_model
    names = [Name("channel", "coordinate")] * width
    ledgers = {
        "full reading": [contrast.ledger(b, line, None, True) for b, line in lines.items()],
        "channels": [contrast.ledger(b, line, None, False) for b, line in lines.items()],
        "SAE": [contrast.ledger(s.boundary, lines[s.boundary], s, True) for s in splices],
        "raw coordinates": [
            Ledger(b, Parts(names, line.change, torch.eye(width)), line.change, line.slope)
            for b, line in lines.items()
        ],
    }
    chosen = {name: [(one, one.top(TOP)) for one in own] for name, own in ledgers.items() if own}
    every = [(one, one.top(None)) for one in ledgers["full reading"]]
    chosen["random items"] = [
        (one, items[torch.randperm(len(items))[:TOP]]) for one, items in every
    ]
    for name, picks in chosen.items():
        vectors = dict(sorted((one.boundary, one.vector(items)) for one, items in picks))
        for b, moved in zip(vectors, contrast.moved_by(vectors), strict=True):
            yield (name, b), moved / (contrast.run.score - contrast.base.score)


def explained(lens, pair, boundary=None):
    return lens.explain(
        pair.prompt,
        pair.answer,
        against=pair.other_answer,
        baseline=pair.other_prompt,
        boundary=boundary,
    )


def circuit():
    lens, boundaries, found = gpt2_lens(), range(5, 13), []
    for pair in bl.Pairs.builtin("test")["indirect object"][:12]:
        why = explained(lens, pair, boundaries)
        repeat = [a == b for a, b in zip(why.tokens, why.baseline, strict=True)].index(False)
        for b, balance in why.balances.items():
            effects, last = why.by_position(b), len(why.tokens) - 1
            words = {i.label: i.effect for i in why.top(b, None) if i.position == last}
            names = words.get(pair.answer, 0) + words.get(pair.other_answer, 0)
            shares = [x / balance.difference for x in (effects[repeat], effects[last], names)]
            found.append([*shares, pair.answer in words])
    means = torch.tensor(found).view(-1, len(boundaries), 4).mean(0).T.tolist()
    names = ["at the repeated name", "at the last token", "in the names as words", "answer shown"]
    show(["", *boundaries], [[name, *row] for name, row in zip(names, means, strict=True)])


def other_model(name, *boundaries):
    corpus, wanted = bl.Corpus.builtin(), list(map(int, boundaries))
    lens = bl.BabelLens.fit(bl.load_model(name), corpus, "quick", boundaries=wanted)
    found = [(pair, explained(lens, pair)) for pair in some("test", 4)]
    right = {p: why for p, why in found if why.balances[wanted[0]].difference > why.score > 0}
    stages = {"unnamed": list(right.values())}
    lens.name(corpus)
    for stage, one in [("named", lens), ("widened", lens.widen(some("fit", 12), channels=16))]:
        stages[stage] = [explained(one, pair) for pair in right]
    rows = []
    for b in wanted:
        balances = [[why.balances[b] for why in own] for own in stages.values()]
        error = sum(abs(one.error) / one.difference for one in balances[0]) / len(right)
        closed = [block_mean(torch.tensor([one.closed for one in own])) for own in balances]
        rows.append([name, b, lens.rank(b), len(right), f"{error:.1%}", *closed])
    show(["", "boundary", "channels", "pairs", "error", *stages], rows)


if __name__ == "__main__":
    {"restore": restore, "circuit": circuit, "model": other_model}[sys.argv[1]](*sys.argv[2:])
