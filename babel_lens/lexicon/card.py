"""A channel's card: its tokens, its score among random directions', and its dose curve."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from plotly.subplots import make_subplots
from torch import Tensor

from babel_lens.display import plots
from babel_lens.errors import BabelError
from babel_lens.host import Host, Model, Runner
from babel_lens.measure.shifts import Shifts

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
    tokens = Host(model).tokens(TEXT if text is None else text)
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
