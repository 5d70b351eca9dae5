"""Pages that open offline, made from a result's plain data. All share the design in templates/."""

import html
import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from babel_lens._display import visible
from babel_lens._jobs import storage
from babel_lens._jobs.storage import plain

Data = dict[str, Any]  # what a result's `to_dict` gives

AROUND = 20  # tokens that are shown on each side of a change, and at a prompt's end
MOST_CODE = 150_000  # characters of pairs that a page's Python spells out
COLUMNS, SLIGHT = 10, 0.02  # tokens in an explanation's grid, and the least share of the strongest
QUOTED = re.compile(r"""(?<!\w)('(?:[^'\\]|\\.)+'|"(?:[^"\\]|\\.)+")(?!\w)""")  # as repr writes
TOLD = 3  # items with passages at the best boundary, and other boundaries with one


def render(template: Path | str, **values: object) -> str:
    """One of the templates here by its name, or by its path one that builds on them."""
    folders = [Path(__file__).parent / "templates"]
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader([(folders[0] / template).parent, *folders]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: visible(value) if type(value) is str else value,
        trim_blocks=True,
    )
    pages.globals |= {"stretches": _stretches, "columns_of": _grid, "quotes": QUOTED.split}
    return pages.get_template(Path(template).name).render(values)


def inline(page: str) -> str:
    """For a notebook. In a frame, a page's styles, ids and script cannot meet any other's."""
    style = "width: 100%; height: 760px; border: 1px solid #d9dce1; resize: vertical"
    frame = f'title="babel-lens" sandbox="allow-scripts" style="{style}"'
    return f'<iframe {frame} srcdoc="{html.escape(page)}"></iframe>'


def explanation_page(why: Data, find: Callable[[int, int], object] | None = None) -> str:
    """`find` gives the passages of an item, from its boundary and its rank there."""
    others = [one for one in why["boundaries"] if one["boundary"] != why["best"]]
    for one in why["boundaries"] if find else []:
        is_told = one in others[:: -(-len(others) // TOLD) or 1]
        count = TOLD if one["boundary"] == why["best"] else int(is_told)
        for rank, item in enumerate(one["items"][:count] if one["share"] else []):
            item["passages"] = plain(find and find(one["boundary"], rank))
    options = [f"{name}={value!r}" for name, value in why["options"].items() if name != "sae"]
    setup = [f"lens = bl.BabelLens.from_pretrained(model, {why['lens'] or 'FOLDER'!r})"]
    if site := why["options"].get("sae"):
        setup, options = [*setup, f"sae = ...  # the SAE that reads {site}"], [*options, "sae=sae"]
    code = python(why["model"], setup, "why = lens.explain(", why["given"], options)
    return render("explanation.html", why=why, code=code)


def python(
    model: str, setup: list[str], call: str, given: list[list[Any]], options: list[str]
) -> list[str]:
    """The lines that make a result again. Each of `given` is a question as it was asked."""

    def spelt(prompt: Any) -> str:
        is_ids = isinstance(prompt, list) and not isinstance(prompt[0], dict)
        return f"torch.tensor({prompt!r})" if is_ids else repr(prompt)

    (prompt, baseline, answer, against), *more = given
    if more:
        rows, asked = repr(list(map(tuple, given))), ["pairs"]
        too_many = f'.load("pairs.jsonl")  # {len(given):,} pairs, too many to list here'
        inputs = ["pairs = bl.Pairs" + (f"({rows})" if len(rows) <= MOST_CODE else too_many)]
    else:
        inputs = [f"prompt = {spelt(prompt)}", *[f"baseline = {spelt(baseline)}"] * bool(baseline)]
        asked = ["prompt", repr(answer), *[f"against={against!r}"] * (against is not None)]
        asked += ["baseline=baseline"] * bool(baseline)
    imports = ["import torch"] * any(" = torch." in line[:20] for line in inputs)
    start = [*imports, "import babel_lens as bl", "", f"model = bl.load_model({model!r})"]
    return [*start, *setup, *inputs, f"{call}{', '.join(asked + options)})"]


def _stretches(changed: Sequence[bool]) -> list[tuple[bool, list[int]]]:
    """A prompt's indices in runs, each with whether it is long and far from any change."""
    marks = [*changed[:-1], True]
    runs = groupby(range(len(marks)), lambda n: any(marks[max(0, n - AROUND) : n + AROUND]))
    return [(not near and len(run) > AROUND, run) for near, some in runs for run in [list(some)]]


def _grid(why: Data) -> tuple[list[int], float]:
    """The positions that matter most to an explanation, and the largest effect of any."""
    effects = zip(*(one["by_position"] for one in why["boundaries"]), strict=True)
    sizes = [max(map(abs, column)) for column in effects]
    strongest = sorted(range(len(sizes)), key=lambda n: -sizes[n])[:COLUMNS]
    return sorted(n for n in strongest if sizes[n] >= SLIGHT * max(sizes)), max(sizes) or 1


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
