"""The figures of docs/explaining.md, one table at a time: explaining.py TABLE [ARGUMENT ...]

kept OUT             every family at every boundary, with and without the full reading; saved in OUT
left-out             each family, with task channels that were fitted without it
together [DATA]      all boundaries replaced at once
cells BLOCKS [DATA]  the full reading's KL on the first blocks of each holdout, beside the floors
restore [SAE ...]    what a patch of the top items closes, and what other patches do
saes FOLDER [DATA]   train_sae.py's SAEs beside the codecs and PCA, on prose and on behaviours
circuit              where the cause of the indirect object is, boundary by boundary
german               the KL on a paragraph of German
model NAME           an explanation on another model, from a small fit of its own
"""

import sys
from itertools import chain
from pathlib import Path

import torch

import babel_lens as bl
from babel_lens.bound.codec import bound_of
from babel_lens.explain import attribution, kept, paths, widening
from babel_lens.explain.explanation import TOP
from babel_lens.explain.ledger import Ledger
from babel_lens.explain.parts import Name, Parts
from babel_lens.hooks.sae import Splice
from babel_lens.jobs.storage import shipped
from babel_lens.maths.stats import block_mean

torch.set_grad_enabled(False)
torch.manual_seed(0)
model = bl.load_model("gpt2")
lens, TEST = bl.BabelLens.from_pretrained(model), bl.Pairs.builtin("test")
bound = bound_of(lens)
GERMAN = (
    "Am Montag hat der Stadtrat beschlossen, die alte Brücke über den Fluss im nächsten Jahr zu "
    "erneuern. Viele Anwohner freuen sich darüber, doch die Geschäfte in der Innenstadt fürchten, "
    "dass während der Bauarbeiten weniger Kunden kommen. Die Bürgermeisterin versprach, den "
    "Verkehr so kurz wie möglich umzuleiten."
)


def some(count):
    return bl.Pairs(pair for family in TEST.families for pair in TEST[family][:count])


def show(header, rows):
    for cells in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(f"{c:.2f}" if isinstance(c, float) else str(c) for c in cells), "|")
    print(flush=True)


def show_kept(result):
    rows = [
        [row.method, row.boundary, row.rank, *(share.mean for share in row.shares.values())]
        for row in result.rows
    ]
    show(["", "b", "numbers", *result.rows[0].shares], rows)


def every_family(out):
    for name, full in [("full", True), ("channels", False)]:
        result = lens.kept(TEST, full=full)
        result.save(Path(out) / f"kept-{name}.json")
        show_kept(result)


def left_out():
    contrasts, rows = widening.contrasts_of(bound, bl.Pairs.builtin("fit")), []
    for family in TEST.families:
        without = widening.with_channels(bound, contrasts.without(family), 16, True, "", [8, 10])
        result = kept.measure_kept(without, TEST[family][:12], [8, 10], True, False, None)
        rows.append([family, *(result.share(family, b).mean for b in (8, 10))])
    show(["left out", "b8", "b10"], rows)


def together(*data):
    meter = bl.Meter(model, lens.splits(bl.Corpus.paper(*data))["prose"].holdout[::4, :128])
    for full in (False, True):
        print(meter.kl([h for b in lens.boundaries for h in lens.substitute(b, full=full)]))
        show_kept(lens.kept(some(8), full=full, together=True))


def cells(blocks, *data):
    account = bl.Account.load(shipped("frozen") / "compact" / "account-paper.json")
    for regime, split in lens.splits(bl.Corpus.paper(*data)).items():
        meter = bl.Meter(model, split.holdout[: int(blocks)])
        own = [cell for cell in account.cells if cell.regime == regime]
        rows = {
            "full": [meter.kl(lens.substitute(c.boundary, full=True)).mean for c in own],
            "channels, first block": [cell.first_block_kl for cell in own],
            "lower floor": [min(map(cell.floor_of, cell.verdict)) for cell in own],
        }
        cells = [[name, *(f"{value:.3f}" for value in row)] for name, row in rows.items()]
        show([regime, *(cell.boundary for cell in own)], cells)


def beside_saes(folder, *data):
    saes, corpus = {b: Path(folder) / f"b{b}" for b in (6, 10)}, bl.Corpus.paper(*data)
    rows = lens.splits(corpus)["prose"].holdout[:, :127]
    meter = bl.Meter(
        model, torch.nn.functional.pad(rows, (1, 0), value=model.tokenizer.bos_token_id)
    )
    for b, sae in saes.items():
        print(b, "SAE", meter.kl(bl.sae_hooks(model, sae)))
        for full in (False, True):
            hooks = lens.substitute(b, full=full, positions=slice(1, None))
            print(b, "full" if full else "channels", meter.kl(hooks), flush=True)
    others = {"channels": lens, "paper": bl.BabelLens.from_pretrained(model, "paper")}
    others |= {"PCA": bl.Corpus("prose", {"prose": corpus.regimes["prose"]})}
    others |= {f"SAE {b}": sae for b, sae in saes.items()}
    show_kept(lens.kept(some(12), list(saes), full=True, beside=others))


def german():
    meter = bl.Meter(model, GERMAN)
    for full in (False, True):
        print("full" if full else "channels", meter.kl(lens.substitute(9, full=full)))


def restore(*saes):
    splices = [Splice(bound.host, sae) for sae in saes]
    boundaries, closed = sorted({8, 10, 11, *(splice.boundary for splice in splices)}), {}
    for family in TEST.families:
        for pair in TEST[family][:5]:
            contrast = attribution.contrast_of(
                bound, pair.prompt, pair.answer, pair.other_answer, pair.other_prompt, boundaries[0]
            )
            if contrast.run.score > 0 > contrast.base.score:
                for key, share in patches(contrast, boundaries, splices):
                    closed.setdefault(key, {}).setdefault(family, []).append(share)
    rows = [
        [*key, block_mean([*chain(*found.values())]), *(sum(v) / len(v) for v in found.values())]
        for key, found in sorted(closed.items())
    ]
    show(["", "b", "all", *next(iter(closed.values()))], rows)
    print(sum(map(len, next(iter(closed.values())).values())), "pairs")


def patches(contrast, boundaries, splices):
    """The share of the gap that each choice of 20 items closes, at each boundary."""
    lines = {b: contrast.path(b) for b in boundaries}
    paths.integrate(contrast.run.tails, lines, steps=2)
    axes = [Name("channel", "coordinate")] * model.cfg.d_model, torch.eye(model.cfg.d_model)
    ledgers = {
        "full reading": {b: contrast.ledger(b, path, None, True) for b, path in lines.items()},
        "channels": {b: contrast.ledger(b, path, None, False) for b, path in lines.items()},
        "SAE": {
            s.boundary: contrast.ledger(s.boundary, lines[s.boundary], s, True) for s in splices
        },
        "raw coordinates": {
            b: Ledger(b, Parts(axes[0], path.change, axes[1]), path.change, path.slope)
            for b, path in lines.items()
        },
    }
    chosen = {
        name: {b: own.vector(own.top(TOP)) for b, own in sorted(found.items())}
        for name, found in ledgers.items()
    }
    chosen["random items"] = {
        b: own.vector(own.top(None)[torch.randperm(len(own.top(None)))[:TOP]])
        for b, own in ledgers["full reading"].items()
    }
    for name, vectors in chosen.items():
        for b, moved in zip(vectors, contrast.moved_by(vectors), strict=True):
            yield (name, b), moved / (contrast.run.score - contrast.base.score)


def circuit():
    found = []
    for pair in TEST["indirect object"][:9]:
        why = lens.explain(
            pair.prompt,
            pair.answer,
            against=pair.other_answer,
            baseline=pair.other_prompt,
            boundary=range(5, 13),
        )
        repeat = [a == b for a, b in zip(why.tokens, why.baseline, strict=True)].index(False)
        for b, balance in why.balances.items():
            shares = torch.tensor(why.by_position(b))[[repeat, -1]] / balance.difference
            words = [i for i in why.top(b) if i.position == len(why.tokens) - 1]
            spelt = [item.effect for item in words if item.label in pair[2:4]]
            is_word = any(item.label == pair.answer for item in words)
            found.append([*shares.tolist(), sum(spelt) / balance.difference, is_word])
    means = torch.tensor(found).view(-1, 8, 4).mean(0).T.tolist()
    names = ["at the repeated name", "at the last token", "in the names as words", "answer shown"]
    show(["", *range(5, 13)], [[name, *row] for name, row in zip(names, means, strict=True)])


def other_model(name):
    """From a fit on the smallest budget, so its ranks are high and its channels have no names."""
    recipe = {
        "splits": {"block": 32, "validation": 2, "holdout": 2},
        "floors": {"tolerance": 0.5},
        "mix": {"sampled": 0, "builtin": 0},
        "basis": {"tokens": 2048, "ridge": 0.3},
        "refine": {"steps": 0},
        "ranks": {"step": 96},
    }
    corpus = bl.Corpus("prose", {"prose": bl.Corpus.builtin().regimes["prose"]})
    own = bl.BabelLens.fit(bl.load_model(name), corpus, recipe)
    prompt, baseline = "The capital of France is", "The capital of Italy is"
    print(own, own.explain(prompt, " Paris", against=" Rome", baseline=baseline), sep="\n")


TABLES = {"kept": every_family, "left-out": left_out, "together": together, "cells": cells}
TABLES |= {"restore": restore, "circuit": circuit, "german": german, "model": other_model}
TABLES |= {"saes": beside_saes}
if __name__ == "__main__":
    TABLES[sys.argv[1]](*sys.argv[2:])
