"""Figures. They are returned, never shown."""

import html
from typing import TYPE_CHECKING

import numpy as np
import plotly.graph_objects as go

from babel_lens.tables import visible

if TYPE_CHECKING:
    from babel_lens.account import Account


def label(text: str) -> str:
    """Plotly reads labels as HTML."""
    return html.escape(visible(text), quote=False)


def account_heatmap(account: "Account") -> go.Figure:
    regimes = list(account.holdout_shape)
    grid = [[cell for cell in account.cells if cell.regime == regime] for regime in regimes]
    share = np.array([[cell.kl.mean / cell.floor.relative.mean for cell in row] for row in grid])
    hover = [
        [
            f"{label(cell.regime)}, boundary {cell.boundary}, rank {cell.rank}<br>KL {cell.kl}"
            f"<br>floor {cell.floor.relative}<br>legacy floor {cell.floor.legacy}"
            f"<br>PCA {cell.pca.mean:.3f}, random {cell.random.mean:.3f}"
            for cell in row
        ]
        for row in grid
    ]
    heatmap = go.Heatmap(
        z=share,
        x=[f"{cell.boundary}<br>({cell.rank})" for cell in grid[0]],
        y=[label(regime) for regime in regimes],
        text=[[f"{cell.kl.mean:.3f}" for cell in row] for row in grid],
        texttemplate="%{text}",
        hovertext=hover,
        hoverinfo="text",
        colorscale="RdBu_r",
        zmin=0,
        zmax=2,
        xgap=2,
        ygap=2,
        colorbar={"title": "KL / floor"},
    )
    title = (
        f"{label(account.provenance.model)}: KL in nats. "
        f"{account.passed()} of {len(account.cells)} cells are under their floor (blue)"
    )
    return go.Figure(heatmap).update_layout(
        title=title,
        template="simple_white",
        height=200 + 50 * len(regimes),
        xaxis={"title": "boundary (rank)", "type": "category"},
        yaxis={"autorange": "reversed", "type": "category"},
    )
