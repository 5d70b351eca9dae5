"""A channel's entry: its label, its verdict, the evidence for both, and its card."""

import math
from collections.abc import Iterator
from dataclasses import InitVar, dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from plotly.subplots import make_subplots
from torch import Tensor

from babel_lens._display import plots, tables
from babel_lens._jobs import storage
from babel_lens._maths.stats import whole_number
from babel_lens._model import LanguageModel, Runner
from babel_lens.codec.boundary import BoundaryCodec
from babel_lens.data.texts import Texts
from babel_lens.errors import BabelError, visible
from babel_lens.lexicon.direction import Direction, column_ids
from babel_lens.lexicon.evidence import (
    HASHED,
    LISTS,
    TESTS,
    Evidence,
    LexiconHeader,
    mechanical_label,
    paper_verdict,
)
from babel_lens.meter.pushes import Shifts
from babel_lens.passages import Passages, find_passages, shipped

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens

Origin = tuple[LanguageModel, BoundaryCodec]  # a channel's model, and the maps that hold it

DOSES = (-9, -6, -3, -1, 0, 1, 3, 6, 9)
TEXT = "When we arrived on Monday, the people there told us what had happened to the rest of them."


def _dose_curve(entry: "Entry", lens: "BabelLens", text: str | Tensor | None) -> dict[int, float]:
    """The mean logit of its promoted tokens minus its suppressed ones', by sigmas pushed."""
    push, runner = entry.vector(lens), Runner(lens.model)
    tokens = runner.lm.tokens(TEXT if text is None else text)
    if tokens.shape[1] < 2:
        raise BabelError("Position 0 is never pushed, so give at least two tokens.")
    shifts = Shifts(runner, tokens)
    ends = (torch.tensor(entry.token_ids[name]) for name in ("promotes", "suppresses"))
    last = shifts.run(entry.boundary, torch.tensor(DOSES).to(push)[:, None] * push)[:, -1]
    response = last.mean(1) @ shifts.readout.contrast(*ends)
    return dict(zip(DOSES, (response - response[DOSES.index(0)]).tolist(), strict=True))


def _card(entry: "Entry", doses: dict[int, float] | None) -> plots.Figure:
    below = [{}, {}] if doses else [{"colspan": 2}, None]
    figure = make_subplots(
        2, 2, specs=[[{"colspan": 2}, None], below], vertical_spacing=0.16, horizontal_spacing=0.14
    )
    own, grey, *_ = plots.SERIES
    left, right = ({"row": 2, "col": column} for column in (1, 2))
    lists = {name: list(map(repr, words)) for name, words in entry.tokens.items()}
    ticks = [[f"{name}: {' '.join(ts[:3])}", " ".join(ts[3:7])] for name, ts in lists.items()]
    figure.add_bar(
        x=list(entry.shares.values()),
        y=list(map(plots.label, ticks)),
        hovertext=[plots.label(" ".join(words)) for words in lists.values()],
        hoverinfo="text",
        orientation="h",
        marker_color=own,
        showlegend=False,
    )
    figure.update_yaxes(autorange="reversed", type="category", tickfont_size=11, row=1)
    figure.update_xaxes(title="share of variance predicted", domain=[0.42, 1], row=1)

    spans = [(low, high) for low, high in pairwise(entry.null[::5]) if high > low]
    densities = [0.05 / (high - low) for low, high in spans]
    figure.add_bar(
        x=[(low + high) / 2 for low, high in spans],
        y=densities,
        width=[high - low for low, high in spans],
        marker_color=grey,
        name="random directions",
        hovertemplate="a twentieth of them score about %{x:.2f}",
        **left,
    )
    tallest = max(densities, default=1)
    mark = {"mode": "lines", "line": {"color": own, "width": 3}, "name": "this channel"}
    hover = "score: %{x:.2f}"
    figure.add_scatter(x=[entry.score] * 2, y=[0, tallest], **mark, hovertemplate=hover, **left)
    figure.update_xaxes(title="description's score on unseen text", **left)
    figure.update_yaxes(title="density", **left)
    if doses:
        curve = {"x": list(doses), "y": list(doses.values()), "line_color": own}
        hover = "sigmas: %{x}<br>logits: %{y:.2f}<extra></extra>"
        figure.add_scatter(**curve, showlegend=False, hovertemplate=hover, **right)
        figure.update_xaxes(title="sigmas pushed", **right)
        figure.update_yaxes(title="its tokens' logits", **right)
    title = f"{entry.id}, {entry.caption}: {entry.verdict}, q = {entry.q:.4f}"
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
    origin: InitVar[Any] = field(default=None, kw_only=True)  # no field, so that the rest is data

    def __post_init__(self, origin: Origin | None) -> None:
        object.__setattr__(self, "origin", origin)

    def vector(self, lens: "BabelLens | None" = None) -> Float[Tensor, "d_model"]:
        """What one sigma of it adds to the stream. A `lens` must be one that has this channel."""
        lm, maps = self._origin_in(lens)
        return maps.write[:, self.index].to(lm.device, copy=True)

    def examples(
        self,
        lens: "BabelLens | None" = None,
        texts: Texts | None = None,
        *,
        count: int | None = None,
    ) -> Passages:
        """The `count` passages in which it is highest, of `texts` or else of the builtin text.

        By default there are five, or the three that ship with a frozen channel. A `lens` must be
        one that has this channel.
        """
        (lm, maps), title = self._origin_in(lens), f"{self.id}  {self.caption}"
        wanted = None if count is None else whole_number(count, "count", least=1)
        stock = shipped().get(self.evidence_hash, []) if isinstance(self, Entry) else []
        if texts is None and len(stock) >= (wanted or 1):
            return Passages(title, stock[:wanted])
        runner, read = Runner(lm.model), maps.read[self.index]
        return find_passages(
            runner, self.boundary, title, read=read, mean=maps.mean, text=texts, count=wanted or 5
        )

    def _origin_in(self, lens: "BabelLens | None") -> Origin:
        if lens is not None and not hasattr(lens, "codebook"):
            raise BabelError(f"Give the lens that {self.id} is from, not {type(lens).__name__}.")
        return vars(self if lens is None else lens.codebook.entries(self)[0])["origin"]


def channels_of(
    lm: LanguageModel, boundary: int, maps: BoundaryCodec, families: list[str], named: bool = True
) -> list[Channel]:
    """One for each column of `maps`, without labels. The last serve those `families`."""
    rank = maps.rank - len(families)
    served = [""] * rank + families
    return [
        Channel(kind, key, "", boundary, n, serves=served[n], origin=(lm, maps))
        for n, (kind, key) in enumerate(column_ids(boundary, rank, len(families), named))
    ]


@dataclass(frozen=True)
class Entry(Channel, tables.Shown):
    """One channel of a lexicon. Print it for its evidence, or pass it to `lens.steer`.

    `id` is such as "b6.17", and `label` sums up its `tokens`. `verdict` is "named" if those tokens
    predicted it on unseen text; `score` says how well.
    """

    score: float  # correlation of its tokens' prediction with the channel, on unseen text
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
    axes_hash: str = field(repr=False)  # of what its id means, which a later naming keeps
    null: tuple[float, ...] = field(default=(), repr=False)  # percentiles of the null's scores
    mechanical_label: str = field(default="", repr=False)  # stays a key under any other label
    label_time: float = field(default=0, repr=False)  # when the label was written, if known

    def __hash__(self) -> int:
        return hash(self.evidence_hash)

    def summary(self) -> dict[str, object]:
        return {"named": self.named}

    def plot(
        self, lens: "BabelLens | None" = None, text: str | Tensor | None = None
    ) -> plots.Figure:
        """Its evidence and its null; with the `lens`, also its dose curve, measured on `text`."""
        return _card(self, None if lens is None else _dose_curve(self, lens, text))

    def __rich__(self) -> tables.Group:
        lists = [[k, self.shares[k], " ".join(map(repr, v))] for k, v in self.tokens.items()]
        pushes = [
            [regime, test, r.value[test], r.echo.get(test, ""), r.p[test], "yes" * r.stable[test]]
            for regime, r in self.battery.items()
            for test in TESTS
        ]
        test = f"r = {self.score:.2f} on unseen text, p = {self.p:.4f}, q = {self.q:.4f}"
        source = f"  ({self.label_source})" if self.meaning else ""
        return tables.stack(
            visible(f"{self.id}  {self.caption}{source}"),
            f"{self.verdict}: {test}",
            tables.table("", ["list", "variance", "tokens"], lists),
            tables.table("", ["regime", "test", "response", "echo", "p", "stable"], pushes),
        )


def entries_of(
    channels: list[Channel], header: LexiconHeader, evidence: Evidence, spelt: dict[int, str]
) -> Iterator[Entry]:
    """The first of one boundary's `channels`, as many as there is `evidence` for."""
    columns = {name: getattr(evidence, name).tolist() for name in HASHED}
    null, paper_named = tuple(evidence.null.tolist()), paper_verdict(evidence.push_stable).tolist()
    mixing = storage.sha256(evidence.mixing.numpy().tobytes())
    for number, channel in enumerate(channels[: len(evidence.p)]):
        row = {name: column[number] for name, column in columns.items()}
        ids, shares = (dict(zip(LISTS, row[key], strict=True)) for key in ("tokens", "shares"))
        tokens = {name: [spelt[token] for token in items] for name, items in ids.items()}
        label = mechanical_label(tokens, shares, row["weights"], header.faint)
        failed = "no gloss" if round(row["detectable"], 6) <= header.power else "underpowered"
        verdict = "named" if row["q"] <= header.q else failed
        described: dict[str, Any] = vars(channel) | {"label": label, "verdict": verdict}
        # Naming rescales a task channel, which leaves the signs of its vector as they were.
        axes = (channel.vector() > 0).tolist() if channel.kind == "task" else mixing
        yield Entry(
            **described,
            **{key: row[key] for key in ("score", "p", "q", "holm")},
            paper_named=paper_named[number],
            detectable=round(row["detectable"], 6) if math.isfinite(row["detectable"]) else None,
            tokens=tokens,
            token_ids=ids,
            shares=shares,
            battery={regime: PushResult.of(row, n) for n, regime in enumerate(header.regimes)},
            evidence_hash=storage.digest([header.codec_hash, channel.boundary, number, row]),
            axes_hash=f"x{storage.digest([header.codec_hash, axes])}",  # never read as a number
            null=null,
            mechanical_label=label,
        )
