"""Set the frozen account beside the paper's figures, as Markdown tables."""

import json
from pathlib import Path

import babel_lens as bl

HERE = Path(__file__).parent


def row(*cells: object) -> None:
    print("|", " | ".join(f"{c:.3f}" if isinstance(c, float) else str(c) for c in cells), "|")


def header(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


paper = json.loads((HERE / "paper-figures.json").read_text())
account = bl.Account.load(HERE.parents[1] / "frozen/compact/account-paper.json")

header("boundary", "noise size", "paper", "ratio")
for boundary, (ours, theirs) in enumerate(zip(account.noise, paper["noise"], strict=True)):
    row(boundary, f"{ours.length:.2f}", f"{theirs:.2f}", ours.length / theirs)

header(
    "cell",
    "rank",
    "KL",
    "paper's KL",
    "floor",
    "paper's",
    "legacy floor",
    "paper's",
    "PCA",
    "random",
)
for cell in account.cells:
    theirs = {key: paper[key][cell.regime][cell.boundary] for key in ("kl", "relative", "legacy")}
    floors = cell.floor.relative, theirs["relative"], cell.floor.legacy, theirs["legacy"]
    name = f"{cell.regime} b{cell.boundary}"
    row(name, cell.rank, cell.kl, theirs["kl"], *floors, cell.pca.mean, cell.random.mean)

print(f"\n{account.summary()}")
for kind in ("relative", "legacy"):
    floors = [paper[kind][cell.regime][cell.boundary] for cell in account.cells]
    passed = sum(cell.kl.mean <= floor for cell, floor in zip(account.cells, floors, strict=True))
    ratios = [
        cell.floor_of(kind) / floor for cell, floor in zip(account.cells, floors, strict=True)
    ]
    print(
        f"{passed} pass the paper's {kind} floor; "
        f"ours is {min(ratios):.2f} to {max(ratios):.2f} times it"
    )
