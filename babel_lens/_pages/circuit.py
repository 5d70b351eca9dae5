"""A circuit's page, and its graph in Neuronpedia's format."""

import json
from collections import defaultdict
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from statistics import fmean

from babel_lens._jobs import storage
from babel_lens._pages import Data, python, render

BANDS = 3  # of depth, in each of which a column's nodes of one kind that are in no step share a box
GENERATOR = {"name": "babel-lens"}


def circuit_page(circuit: Data, find: Callable[[int], object] | None = None) -> str:
    """`find` gives the passages of a node, from its rank."""
    nodes, edges, steps = _ranked(circuit, max(circuit["curve"], key=int, default=0))
    passages = {step[0]: storage.plain(find(step[0])) for step in steps} if find else {}
    columns = _columns(circuit, nodes, {nodes[step[0]]["position"] for step in steps})
    boxes = _boxes(nodes, steps, columns, circuit["shape"][1])
    given = [question["given"] for question in circuit["questions"]]
    options = [f"rounds={circuit['rounds']}"]
    code = python(circuit["model_name"], [], "circuit = bl.trace(model, ", given, options)
    first = min((n for n, found in passages.items() if len(found["passages"]) > 1), default=0)
    drawn = {"first": first, "nodes": nodes, "edges": edges, "columns": columns, "boxes": boxes}
    return render("circuit.html", circuit=circuit, passages=passages, code=code, **drawn)


def _ranked(circuit: Data, count: int | str) -> tuple[dict[int, Data], list[Data], list[list[int]]]:
    """The first nodes and those of the steps, by rank; and the edges and steps, in those ranks."""

    def place(node: Data) -> tuple[object, ...]:
        return node["block"], node["head"], node["position"]

    rank = {place(node): n for n, node in enumerate(circuit["nodes"])}
    steps = [[rank[place(node)] for node in step["nodes"]] for step in circuit["steps"]]
    nodes = {n: circuit["nodes"][n] for n in sorted({*range(int(count))}.union(*steps))}
    for node in nodes.values():
        block, head, _ = place(node)
        node["name"] = f"MLP {block}" if head is None else f"head {block}.{head}"
    edges = [
        e | {end: rank[place(e[end])] for end in ("source", "target")} for e in circuit["edges"]
    ]
    return nodes, [e for e in edges if e["source"] in nodes and e["target"] in nodes], steps


def _columns(circuit: Data, nodes: dict[int, Data], main: set[int | str]) -> list[Data]:
    """Each `main` position has its own, and those between share one, however long the prompt."""
    tokens = {node["position"]: node["token"] for node in nodes.values()}
    used = [position for position in circuit["layout"]["positions"] if position in tokens]
    runs = [list(run) for _, run in groupby(used, lambda p: p if p in main else None)]
    return [{"positions": run, "tokens": [tokens[p] for p in run]} for run in runs]


def _boxes(
    nodes: dict[int, Data], steps: list[list[int]], columns: list[Data], blocks: int
) -> list[Data]:
    """Like nodes: those of each step, and then the rest by column, kind and depth."""
    column = {position: n for n, one in enumerate(columns) for position in one["positions"]}
    rest = defaultdict(list)
    for rank in sorted(set(nodes).difference(*steps)):
        node = nodes[rank]
        band = BANDS * node["block"] // blocks
        rest[column[node["position"]], node["head"] is None, band].append(rank)

    def box(ranks: list[int], step: int | None) -> Data:
        weights = [abs(nodes[n]["effect"]["mean"]) + 1e-9 for n in ranks]
        lead, block = nodes[ranks[0]], fmean([nodes[n]["block"] for n in ranks], weights)
        place = {"block": round(block), "depth": block + (lead["head"] is None) / 2}
        return {"ranks": ranks, "step": step, "column": column[lead["position"]], **place}

    numbered = [box(ranks, number) for number, ranks in enumerate(steps, 1)]
    return numbered + [box(ranks, None) for ranks in rest.values()]


def save_graph(given: storage.Folder, circuit: Data) -> Path:
    """It replaces only a graph that we wrote."""
    mark = f'"generator": {json.dumps(GENERATOR)}'.encode()
    path = storage.replaceable(given, "graph from babel-lens", lambda data: mark in data)
    storage.write_bytes(path, json.dumps(_graph(circuit, path.stem)).encode())
    return path


def _graph(circuit: Data, slug: str) -> Data:
    """The circuit's nodes and one for the answer. The format has one link for any two nodes."""
    nodes, edges, steps = _ranked(circuit, circuit["size"])
    tokens, positions = circuit["tokens"], circuit["layout"]["positions"]

    def vertex(name: str, layer: int, number: int, index: int, kind: str, label: str) -> Data:
        place = {"layer": str(layer), "feature": number, "ctx_idx": index}
        return {"node_id": name, "jsNodeId": name, **place, "feature_type": kind, "clerp": label}

    vertices, links = {}, defaultdict[tuple[int, int], float](float)
    for rank, node in nodes.items():
        slot, is_mlp = positions.index(node["position"]), node["head"] is None
        index = max(0, sum(at <= slot for at in circuit["slots"]) - 1)
        unit, kind = (circuit["shape"][2] - 1, "mlp") if is_mlp else (node["head"], "attention")
        name = f"{node['block']}_{unit}_{slot}"
        vertices[rank] = vertex(name, node["block"], unit, index, kind, node["name"])
        if node["direct"] and node["direct"]["mean"]:
            links[rank, -1] = node["direct"]["mean"]
    for edge in edges:
        links[edge["source"], edge["target"]] += edge["effect"]["mean"]
    answer = f'Output "{circuit["answer"][0]}"'
    vertices[-1] = vertex("answer", circuit["shape"][1], 0, len(tokens) - 1, "logit", answer)
    ids = {rank: one["node_id"] for rank, one in vertices.items()}
    groups = [[f"step {n}", *map(ids.get, step)] for n, step in enumerate(steps, 1)]
    info = {"description": " ".join(circuit["headline"]), "generator": GENERATOR}
    about = {"slug": slug, "scan": circuit["model_name"].rpartition("/")[2], "info": info}
    return {
        "metadata": about | {"prompt_tokens": tokens, "prompt": "".join(tokens)},
        "qParams": {"pinnedIds": list(ids.values()), "supernodes": groups},
        "nodes": list(vertices.values()),
        "links": [{"source": ids[a], "target": ids[b], "weight": w} for (a, b), w in links.items()],
    }
