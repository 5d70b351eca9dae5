"""A channel's entry: its label, its verdict, the evidence for both, and its card."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from plotly.subplots import make_subplots
from torch import Tensor

from babel_lens._display import plots, tables
from babel_lens._jobs import storage
from babel_lens._model import LanguageModel, Model, Runner
from babel_lens.codec.boundary import BoundaryCodec
from babel_lens.data.texts import Texts
from babel_lens.errors import BabelError
from babel_lens.lexicon.direction import MECHANICAL, Direction
from babel_lens.lexicon.evidence import (
    HASHED,
    LISTS,
    TESTS,
    Evidence,
    LexiconHeader,
    mechanical_label,
    paper_verdict,
)
from babel_lens.meter.readout import Shifts
from babel_lens.passages.passage import Passages, shipped, strongest

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens

DOSES = (-9, -6, -3, -1, 0, 1, 3, 6, 9)
TEXT = "When we arrived on Monday, the people there told us what had happened to the rest of them."


def dose_curve(
    model: Model,
    boundary: int,
    push: Tensor,
    token_ids: dict[str, list[int]],
    text: str | Tensor | None,
) -> dict[int, float]:
    """The mean logit of its promoted tokens minus its suppressed ones', by sigmas pushed."""
    tokens = LanguageModel(model).tokens(TEXT if text is None else text)
    if tokens.shape[1] < 2:
        raise BabelError("Position 0 is never pushed, so give at least two tokens.")
    shifts = Shifts(Runner(model), tokens)
    ends = (torch.tensor(token_ids[name]) for name in ("promotes", "suppresses"))
    last = shifts.run(boundary, torch.tensor(DOSES).to(push)[:, None] * push)[:, -1]
    response = last.mean(1) @ shifts.readout.contrast(*ends)
    return dict(zip(DOSES, (response - response[DOSES.index(0)]).tolist(), strict=True))


def card(
    title: str,
    tokens: dict[str, list[str]],
    shares: dict[str, float],
    score: float,
    null: Sequence[float],
    doses: dict[int, float] | None,
) -> plots.Figure:
    below = [{}, {}] if doses else [{"colspan": 2}, None]
    figure = make_subplots(
        2, 2, specs=[[{"colspan": 2}, None], below], vertical_spacing=0.16, horizontal_spacing=0.14
    )
    own, grey, *_ = plots.SERIES
    lists = {name: list(map(repr, words)) for name, words in tokens.items()}
    ticks = [[f"{name}: {' '.join(ts[:3])}", " ".join(ts[3:7])] for name, ts in lists.items()]
    figure.add_bar(
        x=list(shares.values()),
        y=list(map(plots.label, ticks)),
        hovertext=[plots.label(" ".join(words)) for words in lists.values()],
        hoverinfo="text",
        orientation="h",
        marker_color=own,
        showlegend=False,
    )
    figure.update_yaxes(autorange="reversed", type="category", tickfont_size=11, row=1)
    figure.update_xaxes(title="share of variance predicted", domain=[0.42, 1], row=1)

    spans = [(low, high) for low, high in pairwise(null[::5]) if high > low]
    figure.add_bar(
        x=[(low + high) / 2 for low, high in spans],
        y=[0.05 / (high - low) for low, high in spans],
        width=[high - low for low, high in spans],
        marker_color=grey,
        name="random directions",
        hovertemplate="a twentieth of them score about %{x:.2f}",
        row=2,
        col=1,
    )
    tallest = max((0.05 / (high - low) for low, high in spans), default=1)
    mark = {"mode": "lines", "line": {"color": own, "width": 3}, "name": "this channel"}
    figure.add_scatter(
        x=[score] * 2, y=[0, tallest], **mark, hovertemplate="score: %{x:.2f}", row=2, col=1
    )
    figure.update_xaxes(title="gloss's score on unseen text", row=2, col=1)
    figure.update_yaxes(title="density", row=2, col=1)
    if doses:
        curve = {"x": list(doses), "y": list(doses.values()), "line_color": own}
        hover = "sigmas: %{x}<br>logits: %{y:.2f}<extra></extra>"
        figure.add_scatter(**curve, showlegend=False, hovertemplate=hover, row=2, col=2)
        figure.update_xaxes(title="sigmas pushed", row=2, col=2)
        figure.update_yaxes(title="its tokens' logits", row=2, col=2)
    return plots.styled(figure, title, 640).update_layout(legend={"orientation": "h", "y": -0.14})


@dataclass(frozen=True)
class PushResult:
    """The battery in one regime. `value`, `p` and `stable` are by test; `echo` is the part of
    `value` that needs no computation."""

    value: dict[str, float]
    p: dict[str, float]
    stable: dict[str, bool]
    echo: dict[str, float]
    computed_p: float

    @classmethod
    def of(cls, row: dict[str, Any], regime: int) -> "PushResult":
        """From a channel's `row` of stored evidence, for the `regime` of that number."""
        value, p, stable, echo = (
            dict(zip(TESTS, row[f"push_{key}"][regime], strict=False))
            for key in ("value", "p", "stable", "echo")
        )
        return cls(value, p, stable, echo, row["push_computed_p"][regime])


@dataclass(frozen=True)
class Channel(Direction):
    """A channel or a task channel: the column `index` of a lens's maps at `boundary`."""

    boundary: int = field(repr=False)
    index: int = field(repr=False)

    def vector(self, lens: "BabelLens") -> Float[Tensor, "d_model"]:
        """What one sigma of this channel of the `lens` adds to the stream at its boundary."""
        return self._maps_in(lens).write[:, self.index].clone()

    def _maps_in(self, lens: "BabelLens | None") -> BoundaryCodec:
        if lens is None or not hasattr(lens, "codebook"):
            raise BabelError(f"Give the lens that {self.id} is from, not {type(lens).__name__}.")
        lens.codebook.entries(self)  # it refuses another lens's
        return lens.codebook.maps_with(self.boundary, [self.index])


@dataclass(frozen=True)
class Entry(Channel, tables.Shown):
    """One channel of a lexicon. Print it for its evidence, or pass it to `lens.steer`.

    `id` is such as "b6.17", and `label` sums up its `tokens`. `verdict` is "named" if those tokens
    predicted it on unseen text; `score` says how well.
    """

    score: float  # correlation of the gloss's prediction with the channel, on unseen text
    p: float = field(repr=False)
    q: float = field(repr=False)
    holm: bool = field(repr=False)  # named under Holm's correction within its boundary, too
    paper_named: bool = field(repr=False)  # by the paper's rule, on the battery alone
    detectable: float | None = field(repr=False)  # the smallest planted share of variance found
    tokens: dict[str, list[str]] = field(repr=False)
    token_ids: dict[str, list[int]] = field(repr=False)
    shares: dict[str, float] = field(repr=False)  # of the channel's variance, by list of tokens
    battery: dict[str, PushResult] = field(repr=False)
    evidence_hash: str = field(repr=False)
    null: tuple[float, ...] = field(default=(), repr=False)  # percentiles of the null's scores
    mechanical_label: str = field(default="", repr=False)  # stays a key under any other label

    def __hash__(self) -> int:
        return hash(self.evidence_hash)

    def examples(
        self, lens: "BabelLens | None" = None, texts: Texts | None = None, *, count: int = 5
    ) -> Passages:
        """The `count` passages of `texts` in which this channel of the `lens` is highest.

        Without `texts`, they are the few that ship with a frozen channel.
        """
        if not isinstance(count, int) or count < 1:
            raise BabelError(f"count must be a whole number from 1, not {count!r}.")
        if texts is None:
            if self.evidence_hash not in shipped():
                raise BabelError(f"No examples ship with {self.id}. Give the lens and some texts.")
            return Passages(self.id, self.label, shipped()[self.evidence_hash][:count])
        maps, index = self._maps_in(lens), self.index
        assert lens is not None
        lm = LanguageModel(lens.model)

        def values(row: Tensor) -> Tensor:
            state = lm.observe(lm.tokens(row), stop=self.boundary)[1][self.boundary]
            return maps.encode(state[0].to(maps.mean))[:, index]

        return Passages(self.id, self.label, strongest(lm, values, texts, count))

    def summary(self) -> dict[str, object]:
        return {"named": self.named}

    def plot(
        self, lens: "BabelLens | None" = None, text: str | Tensor | None = None
    ) -> plots.Figure:
        """Its evidence and its null; with the `lens`, also its dose curve, measured on `text`."""
        doses = None
        if lens is not None:
            push = self.vector(lens)
            doses = dose_curve(lens.model, self.boundary, push, self.token_ids, text)
        title = f"{self.id}, {self.label} ({self.label_source}): {self.verdict}, q = {self.q:.4f}"
        return card(title, self.tokens, self.shares, self.score, self.null, doses)

    def __rich__(self) -> tables.Group:
        lists = [[k, self.shares[k], " ".join(map(repr, v))] for k, v in self.tokens.items()]
        pushes = [
            [regime, test, r.value[test], r.echo.get(test, ""), r.p[test], "yes" * r.stable[test]]
            for regime, r in self.battery.items()
            for test in TESTS
        ]
        test = f"r = {self.score:.2f} on unseen text, p = {self.p:.4f}, q = {self.q:.4f}"
        return tables.stack(
            tables.visible(f"{self.id}  {self.label}  ({self.label_source})"),
            f"{self.verdict}: {test}",
            tables.table("", ["list", "variance", "tokens"], lists),
            tables.table("", ["regime", "test", "response", "echo", "p", "stable"], pushes),
        )


def entries_of(
    header: LexiconHeader, boundary: int, evidence: Evidence, spell: Callable[[int], str]
) -> Iterator[Entry]:
    columns = {name: getattr(evidence, name).tolist() for name in HASHED}
    null = tuple(evidence.null.tolist())
    paper_named = paper_verdict(evidence.push_stable).tolist()
    for index in range(len(evidence.p)):
        row = {name: column[index] for name, column in columns.items()}
        ids, shares = (dict(zip(LISTS, row[key], strict=True)) for key in ("tokens", "shares"))
        tokens = {name: list(map(spell, items)) for name, items in ids.items()}
        powered = round(row["detectable"], 6) <= header.power
        battery = {regime: PushResult.of(row, n) for n, regime in enumerate(header.regimes)}
        label = mechanical_label(tokens, shares, row["weights"] if header.short_labels else None)
        yield Entry(
            kind="channel",
            id=f"b{boundary}.{index}",
            label=label,
            label_source=MECHANICAL,
            verdict="named" if row["q"] <= header.q else "no gloss" if powered else "underpowered",
            score=row["score"],
            p=row["p"],
            q=row["q"],
            holm=row["holm"],
            paper_named=paper_named[index],
            detectable=round(row["detectable"], 6) if math.isfinite(row["detectable"]) else None,
            boundary=boundary,
            index=index,
            tokens=tokens,
            token_ids=ids,
            shares=shares,
            battery=battery,
            evidence_hash=storage.digest([header.codec_hash, boundary, index, row]),
            null=null,
            mechanical_label=label,
        )
