"""The account: each cell's price beside its floors and baselines."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rich.console import Group
from rich.text import Text

from babel_lens import storage, tables
from babel_lens.baselines import principal_axes, random_axes
from babel_lens.codec import Codec, Provenance
from babel_lens.corpora import Corpus, splits_of, token_hash
from babel_lens.edits import substitute
from babel_lens.errors import BabelError
from babel_lens.floors import Floor, NoiseSize, measure_floors
from babel_lens.hooks import keep
from babel_lens.host import Runner
from babel_lens.journal import Journal
from babel_lens.meter import Gate, Meter
from babel_lens.progress import track
from babel_lens.recipe import Recipe
from babel_lens.stats import Estimate

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

FloorKind = Literal["relative", "legacy"]
Verdict = Literal["pass", "fail", "no verdict"]


@dataclass(frozen=True)
class Cell:
    """One boundary in one regime. Every KL is in nats, on the holdout."""

    regime: str
    boundary: int
    rank: int
    kl: Estimate
    floor: Floor
    verdict: dict[FloorKind, Verdict]
    gate: Gate
    pca: Estimate
    random: Estimate
    first_block_kl: float  # for `verify` to replay

    def floor_of(self, kind: FloorKind) -> float:
        return getattr(self.floor, _known(kind)).mean


@dataclass(frozen=True)
class Account(tables.Shown):
    provenance: Provenance
    codec_hash: str
    d_model: int
    parameters: int
    holdout_shape: dict[str, tuple[int, int]]
    noise: list[NoiseSize]
    cells: list[Cell]

    @classmethod
    def load(cls, path: storage.Folder) -> "Account":
        return storage.read_json(Path(path), "account", cls)

    @property
    def mean_rank(self) -> float:
        return sum(cell.rank for cell in self.cells) / len(self.cells)

    def passed(self, floor: FloorKind = "relative") -> int:
        return sum(cell.verdict[_known(floor)] == "pass" for cell in self.cells)

    def unexplained_nats(self, floor: FloorKind = "relative") -> float:
        """The sum over cells of the KL above the floor."""
        return sum(max(0, cell.kl.mean - cell.floor_of(floor)) for cell in self.cells)

    def summary(self) -> dict[str, object]:
        figures: dict[str, object] = {"cells": len(self.cells), "mean_rank": self.mean_rank}
        for kind in KINDS:
            figures[f"passed_{kind}"] = self.passed(kind)
            figures[f"unexplained_nats_{kind}"] = self.unexplained_nats(kind)
        return figures

    def plot(self) -> "Figure":
        from babel_lens.plots import account_heatmap

        return account_heatmap(self)

    def __rich__(self) -> Group:
        columns = ["regime", "b", "rank", "KL [95%]", "floor", "legacy", "verdict", "PCA", "random"]
        rows = [
            [
                cell.regime,
                cell.boundary,
                cell.rank,
                cell.kl,
                cell.floor.relative.mean,
                cell.floor.legacy.mean,
                "/".join(dict.fromkeys(cell.verdict[kind] for kind in KINDS)),
                cell.pca.mean,
                cell.random.mean,
            ]
            for cell in self.cells
        ]
        notes = [
            f"{self.passed(kind)} of {len(self.cells)} cells pass the {name} floor, "
            f"with {self.unexplained_nats(kind):.3f} nats unexplained."
            for kind, name in zip(KINDS, ["norm-relative", "legacy"], strict=True)
        ]
        notes += [
            f"The codec uses {self.mean_rank:.0f} of {self.d_model} coordinates per token on "
            f"average, the token's identity, and {self.parameters:,} parameters.",
            "KL is in nats, with the state at boundary b replaced by its reconstruction.",
            "A floor is what standard noise costs there. PCA and random have the same rank.",
        ]
        title = f"{self.provenance.model} on the {self.provenance.corpus} corpus"
        return Group(tables.table(title, columns, rows), Text("\n".join(notes)))


KINDS: tuple[FloorKind, FloorKind] = ("relative", "legacy")


def _known(kind: FloorKind) -> FloorKind:
    if kind not in KINDS:
        raise BabelError(f"There is no floor {kind!r}. Choose 'relative' or 'legacy'.")
    return kind


def judge(kl: float, floor: Floor, gate: Gate) -> dict[FloorKind, Verdict]:
    if not gate.passed:
        return dict.fromkeys(KINDS, "no verdict")
    return {kind: "pass" if kl <= getattr(floor, kind).mean else "fail" for kind in KINDS}


def draw_up(runner: Runner, codec: Codec, corpus: Corpus, out: Path | None) -> Account:
    """Price every cell, under the splits and floors of the codec's own recipe."""
    host, recipe = runner.host, Recipe.load(codec.header.provenance.recipe)
    splits = splits_of(corpus, host, recipe.splits)
    provenance = Provenance.of(host, recipe, corpus.name, splits)
    holdouts = codec.unseen_holdouts(splits)
    path = out / f"account-{corpus.name}.json" if out else None
    if path and path.exists():
        finished = Account.load(path)
        provenance.require_same(finished.provenance, path)
        if finished.codec_hash != codec.hash:
            raise BabelError(f"{path} is about another codec. Choose a new folder.")
        return finished

    hashes = [token_hash(blocks) for blocks in holdouts.values()]
    floor_steps = Journal(
        out, "floors", (codec.header.fingerprint, hashes, recipe.floors, recipe.seed)
    )
    floors = measure_floors(runner, holdouts, recipe.floors, recipe.seed, floor_steps)
    steps = Journal(out, "account", (codec.hash, provenance.splits))
    pca = steps.tensors("pca", partial(principal_axes, runner, splits))

    def price(regime: str, meter: Meter, gate_meter: Meter, b: int) -> Cell:
        rank, floor = codec.boundaries[b].rank, floors.regimes[regime][b]
        kl, gate = meter.kl(substitute(host, b, codec.boundaries[b])), gate_meter.identity_gate(b)
        baselines = [
            pca["axes"][b, :rank],
            random_axes(rank, host.d_model, recipe.seed, "baseline", b),
        ]
        kept = [
            meter.kl(keep(host.model, b, axes, mean=pca["mean"][b])).estimate for axes in baselines
        ]
        verdict, first = judge(kl.mean, floor, gate), float(kl.per_token[0].mean())
        return Cell(regime, b, rank, kl.estimate, floor, verdict, gate, kept[0], kept[1], first)

    cells = []
    for number, (regime, blocks) in enumerate(holdouts.items()):
        meters = Meter(runner, blocks), Meter(runner, blocks[:1])
        for b in track(host.boundaries, f"account, {regime}"):
            cells.append(steps.step(f"cell-{number}-{b}", Cell, partial(price, regime, *meters, b)))
        del meters  # one regime's clean states at a time
    account = Account(
        provenance=provenance,
        codec_hash=codec.hash,
        d_model=host.d_model,
        parameters=sum(part.parameters for part in codec.boundaries),
        holdout_shape={name: (len(b), b.shape[1]) for name, b in holdouts.items()},
        noise=floors.sizes,
        cells=cells,
    )
    if path:
        storage.publish(path, "account", account)
        steps.close()
        floor_steps.close()
    return account
