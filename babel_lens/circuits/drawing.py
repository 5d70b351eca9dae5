"""A circuit drawn in three ways: as a figure, as a page, and as a graph for Neuronpedia."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from itertools import groupby
from statistics import fmean
from typing import TYPE_CHECKING

from babel_lens._display import plots
from babel_lens._display.pages import Data, python, render
from babel_lens._jobs.storage import plain
from babel_lens.circuits.graph import INTO, Edge, Node, depth
from babel_lens.circuits.telling import INPUTS
from babel_lens.explain.questions import Position
from babel_lens.passages import Passages

if TYPE_CHECKING:
    from babel_lens.circuits.circuit import Circuit

BANDS = 3  # of depth, in each of which a column's nodes of one kind that are in no step share a box
GENERATOR = {"name": "babel-lens"}


def _ranks(circuit: "Circuit", count: int) -> dict[Node, int]:
    """The first `count` nodes and those of the steps, each with its rank."""
    drawn = set(circuit.top(count)).union(*(step.nodes for step in circuit.steps))
    return {node: rank for rank, node in enumerate(circuit.nodes) if node in drawn}


def _among(nodes: Collection[Node], edges: list[Edge]) -> list[Edge]:
    return [edge for edge in edges if edge.source in nodes and edge.target in nodes]


def _tokens(circuit: "Circuit", nodes: Iterable[Node]) -> dict[Position, str]:
    """The positions of some nodes, in order, each with the example's text there."""
    tokens = {node.position: node.token for node in nodes}
    return {at: tokens[at] for at in circuit.layout.positions if at in tokens}


def picture(circuit: "Circuit", nodes: list[Node], title: str) -> plots.Figure:
    """Positions run across and blocks upwards. An MLP is a square, above its block's heads."""
    tokens, levels = _tokens(circuit, nodes), defaultdict(list)
    for node in sorted(nodes, key=lambda node: node.head or 0):
        levels[list(tokens).index(node.position), depth(node)].append(node)
    places = {
        node: (x + 0.9 * ((n + 1) / (len(level) + 1) - 0.5), y)
        for (x, y), level in levels.items()
        for n, node in enumerate(level)
    }
    figure, colours = plots.Figure(), dict(zip(INTO, plots.SERIES[::2], strict=True))
    shown = _among(places, circuit.edges)[: 2 * len(nodes)]
    for number, edge in enumerate(shown):
        x, y = zip(places[edge.source], places[edge.target], strict=True)
        width = 0.3 + 5 * abs(edge.effect.mean / shown[0].effect.mean)
        figure.add_scatter(
            x=x,
            y=y,
            mode="lines",
            line={"color": colours[edge.into], "width": width},
            opacity=0.5,
            name=f"into {INPUTS[edge.into]}",
            legendgroup=edge.into,
            showlegend=all(other.into != edge.into for other in shown[:number]),
            hoverinfo="skip",
        )
    largest = max((abs(node.effect.mean) for node in nodes), default=0) or 1
    figure.add_scatter(
        x=[places[node][0] for node in nodes],
        y=[places[node][1] for node in nodes],
        mode="markers+text",
        text=["" if node.head is None else node.name.split()[1] for node in nodes],
        textposition="top center",
        textfont_size=9,
        hovertext=[plots.label([str(n), f"effect {n.effect}", *map(repr, n.words)]) for n in nodes],
        hoverinfo="text",
        marker={
            "size": [6 + 16 * (abs(node.effect.mean) / largest) ** 0.5 for node in nodes],
            "color": [plots.MORE if node.effect.mean > 0 else plots.LESS for node in nodes],
            "symbol": ["square" if node.head is None else "circle" for node in nodes],
            "opacity": 1,
        },
        showlegend=False,
    )
    ticks = [plots.label([repr(token), str(position)]) for position, token in tokens.items()]
    figure.update_xaxes(title="token", tickvals=list(range(len(ticks))), ticktext=ticks)
    return plots.styled(figure.update_yaxes(title="block", dtick=1), title, height=640)


def page(circuit: "Circuit", find: Callable[[Node], Passages] | None = None) -> str:
    """With the passages that `find` gives for the leading node of each step."""
    ranks = _ranks(circuit, max(circuit.curve, default=0))
    leads = [step.nodes[0] for step in circuit.steps]
    passages = {node: find(node) for node in leads} if find else {}
    # A step's position has its own column, and those between share one, however long the prompt.
    tokens, main = _tokens(circuit, ranks), {node.position for node in leads}
    columns = [list(run) for _, run in groupby(tokens, lambda at: at if at in main else None)]
    given = plain([question.given for question in circuit.questions])
    options = [f"rounds={circuit.rounds}"]
    return render(
        "circuit.html",
        circuit=circuit,
        ranks=ranks,
        edges=_among(ranks, circuit.edges),
        tokens=tokens,
        columns=columns,
        boxes=_boxes(circuit, ranks, columns),
        passages=passages,
        first=min((ranks[node] for node in passages if len(passages[node]) > 1), default=0),
        code=python(circuit.model_name, [], "circuit = bl.trace(model, ", given, options),
    )


def _boxes(circuit: "Circuit", nodes: Iterable[Node], columns: list[list[Position]]) -> list[Data]:
    """Like nodes: those of each step, and then the rest by column, kind and depth."""
    column = {position: n for n, positions in enumerate(columns) for position in positions}
    steps, rest = [step.nodes for step in circuit.steps], defaultdict(list)
    for node in nodes:
        if not any(node in step for step in steps):
            band = BANDS * node.block // circuit.shape[1]
            rest[column[node.position], node.head is None, band].append(node)

    def box(like: list[Node], step: int | None) -> Data:
        weights = [abs(node.effect.mean) + 1e-9 for node in like]
        block = round(fmean([node.block for node in like], weights))
        place = {"block": block, "depth": fmean(map(depth, like), weights)}
        return {"nodes": like, "step": step, "column": column[like[0].position], **place}

    numbered = [box(like, number) for number, like in enumerate(steps, 1)]
    return numbered + [box(like, None) for like in rest.values()]


def neuronpedia_graph(circuit: "Circuit", slug: str) -> Data:
    """The circuit's nodes and one for the answer. The format has one link for any two nodes."""
    tokens, (_, blocks, units) = circuit.tokens, circuit.shape
    slots = circuit.layout.slots(circuit.questions[circuit.example])

    def vertex(name: str, layer: int, number: int, index: int, kind: str, label: str) -> Data:
        place = {"layer": str(layer), "feature": number, "ctx_idx": index}
        return {"node_id": name, "jsNodeId": name, **place, "feature_type": kind, "clerp": label}

    ids, vertices, links = {}, [], defaultdict[tuple[str, str], float](float)
    for node in _ranks(circuit, circuit.size):
        slot = circuit.layout.positions.index(node.position)
        index = max(0, sum(at <= slot for at in slots) - 1)
        unit, kind = (units - 1, "mlp") if node.head is None else (node.head, "attention")
        ids[node] = f"{node.block}_{unit}_{slot}"
        vertices.append(vertex(ids[node], node.block, unit, index, kind, node.name))
        if node.direct and node.direct.mean:
            links[ids[node], "answer"] = node.direct.mean
    for edge in _among(ids, circuit.edges):
        links[ids[edge.source], ids[edge.target]] += edge.effect.mean
    answer = vertex("answer", blocks, 0, len(tokens) - 1, "logit", f'Output "{circuit.answer[0]}"')
    groups = [[f"step {n}", *map(ids.get, step.nodes)] for n, step in enumerate(circuit.steps, 1)]
    info = {"description": " ".join(circuit.headline), "generator": GENERATOR}
    about = {"slug": slug, "scan": circuit.model_name.rpartition("/")[2], "info": info}
    return {
        "metadata": about | {"prompt_tokens": tokens, "prompt": "".join(tokens)},
        "qParams": {"pinnedIds": [*ids.values(), "answer"], "supernodes": groups},
        "nodes": [*vertices, answer],
        "links": [{"source": a, "target": b, "weight": w} for (a, b), w in links.items()],
    }
