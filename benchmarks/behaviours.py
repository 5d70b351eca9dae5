"""What GPT-2's full reading keeps: behaviours.py TABLE [ARGUMENT ...]

kept OUT             every family at every boundary, with and without the full reading; saved in OUT
unfitted             the same for the suite's test behaviours, which nothing was fitted on
together [DATA]      all boundaries replaced at once
cells BLOCKS [DATA]  the KL on the first blocks of each holdout, beside the floors
german               the KL on a paragraph of German
sae SAE OUT [DATA]   an SAE beside the codecs and PCA, with behaviours; saved as the file OUT
"""

import sys
from pathlib import Path

import suite
import torch

import babel_lens as bl
from babel_lens._jobs.storage import shipped

GERMAN = (
    "Am Montag hat der Stadtrat beschlossen, die alte Brücke über den Fluss im nächsten Jahr zu "
    "erneuern. Viele Anwohner freuen sich darüber, doch die Geschäfte in der Innenstadt fürchten, "
    "dass während der Bauarbeiten weniger Kunden kommen. Die Bürgermeisterin versprach, den "
    "Verkehr so kurz wie möglich umzuleiten."
)
torch.set_grad_enabled(False)
torch.manual_seed(0)


def gpt2_lens():
    return bl.BabelLens.from_pretrained(bl.load_model("gpt2"))


def some(part, count):
    """The first pairs of each family. They take turns among its templates."""
    pairs = bl.Pairs.builtin(part)
    return bl.Pairs(pair for family in pairs.families for pair in pairs[family][:count])


def show(header, rows):
    for cells in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(f"{c:.2f}" if isinstance(c, float) else str(c) for c in cells), "|")
    print(flush=True)


def every_family(lens, out):
    for name, full in [("full", True), ("channels", False)]:
        result = lens.kept(bl.Pairs.builtin("test"), full=full)
        result.save(Path(out) / f"kept-{name}.json")
        print(result)


def unfitted(lens):
    pairs = bl.Pairs(p for one in suite.behaviours("test").values() for p in one.unseen[:8])
    for full in (True, False):
        print(lens.kept(pairs, [4, 8, 10], full=full))


def together(lens, *data):
    meter = bl.Meter(lens.model, lens.splits(bl.Corpus.paper(*data))["prose"].holdout[::4, :128])
    for full in (False, True):
        print(meter.kl([hook for b in lens.boundaries for hook in lens.substitute(b, full=full)]))
        print(lens.kept(some("test", 6), full=full, together=True))


def cells(lens, blocks, *data):
    account = bl.Account.load(shipped("frozen") / "compact" / "account-paper.json")
    for regime, split in lens.splits(bl.Corpus.paper(*data)).items():
        meter = bl.Meter(lens.model, split.holdout[: int(blocks)])
        own = [cell for cell in account.cells if cell.regime == regime]
        prices = [meter.kl(lens.substitute(cell.boundary, full=True)) for cell in own]
        rows = {
            "full reading": [price.mean for price in prices],
            "lower floor": [min(map(cell.floor_of, cell.verdict)) for cell in own],
        }
        cells = [[name, *(f"{value:.3f}" for value in row)] for name, row in rows.items()]
        show([regime, *lens.boundaries], cells)


def german(lens):
    meter = bl.Meter(lens.model, GERMAN)
    rows = [
        [name, *(meter.kl(lens.substitute(b, full=full)).mean for b in lens.boundaries)]
        for name, full in [("channels", False), ("full reading", True)]
    ]
    show(["", *lens.boundaries], rows)


def sae(lens, folder, out, *data):
    lenses = {"compact": lens, "paper": bl.BabelLens.from_pretrained(lens.model, "paper")}
    result = bl.compare(lenses, folder, bl.Corpus.paper(*data), sample=128, pairs=some("test", 8))
    result.save(out)
    print(result)


if __name__ == "__main__":
    tables = {"kept": every_family, "unfitted": unfitted, "together": together}
    (tables | {"cells": cells, "german": german, "sae": sae})[sys.argv[1]](
        gpt2_lens(), *sys.argv[2:]
    )
