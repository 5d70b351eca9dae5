"""The pages of a circuit and of an explanation, as a browser shows them."""

import json
import os
import random
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from unittest import mock

import pytest
import torch
from browsing import at_both_widths, is_in_view, page, tab, tab_to  # noqa: F401
from conftest import BRIDGE, toy_text

import babel_lens as bl
from babel_lens._display.pages import explanation_page, python
from babel_lens.circuits import drawing, tracing
from babel_lens.circuits.circuit import attached
from babel_lens.circuits.graph import Written
from babel_lens.circuits.telling import Step
from babel_lens.codebook import codebook_of
from babel_lens.explain.questions import Layout, Question
from babel_lens.passages import Passage, Passages

# ruff: noqa: F811 (the fixtures are imported)
pytestmark = pytest.mark.skipif(not BRIDGE, reason="the pages are the same on either host")

HOSTILE = '</script><img src=x onerror="alert(1)"><i>{{ 1 }}</i>'
TEXT = toy_text(0, 300).split("\n")
PROMPT, BASELINE = "w5 <script> w12 </b> w7", "w5 <script> w22 </b> w7"


def found(*_):
    return Passages("", [Passage(HOSTILE, "<i>", "\nend", 3.0, 0.75)], verdict="fits", chance=0.1)


@pytest.fixture(scope="module", autouse=True)
def less_detail():
    with mock.patch.multiple(tracing, PATCHED_NODES=2, PATCHED_EDGES=2):
        yield


@pytest.fixture(scope="module")
def pairs(model):
    """With the two answers that the changed word moves furthest apart."""
    prompts = [(PROMPT.replace("w5", w), BASELINE.replace("w5", w)) for w in ("w5", "w6", "w8")]
    logits = model(torch.tensor([[0, *model.tokenizer(p)["input_ids"]] for p in prompts[0]]))
    order = (logits[0, -1] - logits[1, -1])[2:].argsort() + 2
    answers = [f" {model.tokenizer.decode(order[n])}" for n in (-1, 0)]
    return bl.Pairs([(*both, *answers) for both in prompts])


@pytest.fixture(scope="module")
def circuit(model, pairs):
    return bl.trace(model, pairs, rounds=2)


@pytest.fixture(scope="module")
def circuit_file(circuit, tmp_path_factory):
    return circuit.report(tmp_path_factory.mktemp("pages") / "my circuit.html", text=TEXT)


@pytest.fixture(scope="module")
def why(lens, pairs):
    prompt, baseline, answer, against, _ = pairs[0]
    return lens.explain(prompt, answer, against=against, baseline=baseline, boundary=[1, 2])


def drawn(page):
    counted = page.locator("#graph [data-rank]:visible:not(.uncounted)")
    return sorted(counted.evaluate_all("all => all.map(one => Number(one.dataset.rank))"))


def panel(page):
    return page.inner_text(".panel:visible")


def rerun(code, model, name):
    with mock.patch.object(bl, "load_model", return_value=model, create=True) as load:
        exec(code, made := {})
    load.assert_called_once_with(model.cfg.model_name)
    return made[name]


@at_both_widths
def test_a_circuit_s_page_tells_the_finding_and_works_by_keyboard(circuit, circuit_file, page):
    page.goto(circuit_file.as_uri())
    assert circuit.answer[0] in page.inner_text("h1") and is_in_view(page, "#verdict")
    assert page.locator(".question mark").all_inner_texts() == ["w12", "w22"]
    assert page.locator(".question dd").first.locator(".token").all_inner_texts() == circuit.tokens
    verdict = page.inner_text("#verdict")
    assert f"{circuit.check.kept.mean:.2f}" in verdict and f"{circuit.gap.mean:.2f}" in verdict
    assert "same ones chose and checked" in page.inner_text("#limits")
    assert drawn(page) == list(range(circuit.size)) and page.locator("#graph path").count()

    tab_to(page, "#sizes :checked")
    page.keyboard.press("ArrowLeft")
    smaller = max(size for size in circuit.curve if size < circuit.size)
    assert drawn(page) == list(range(smaller))
    assert f"is {circuit.curve[smaller].mean:z.2f}" in page.inner_text("[role=status]")

    tab_to(page, "[data-rank='1']")
    page.keyboard.press("Enter")
    node = circuit.nodes[1]
    assert node.name in panel(page) and f"{node.effect.mean:+.2f}" in panel(page)
    assert is_in_view(page, "#node-1 > h3")
    edge = next(e for e in circuit.edges if node in (e.source, e.target))
    other = edge.source if edge.target == node else edge.target
    assert f"{edge.effect.mean:+.2f}" in panel(page)
    page.locator(".panel:visible button", has_text=other.name).first.press("Enter")
    assert panel(page).startswith(other.name)
    page.keyboard.press("Escape")
    assert not page.is_visible(".close")


def test_a_step_s_passages_are_those_of_its_leading_node(circuit, page, tmp_path):
    def passages(self, node, text):
        return Passages("", [Passage(f"{text[0]} for {node}", "<i>", "", 3.0, 0.75)], chance=0.1)

    with mock.patch.object(bl.Circuit, "passages", passages):
        page.goto(circuit.report(tmp_path / "c.html", text=[HOSTILE]).as_uri())
    assert len(circuit.steps) > 1
    for step in circuit.steps:
        page.locator(f"[data-rank='{circuit.nodes.index(step.nodes[0])}']").press("Enter")
        assert f"{HOSTILE} for {step.nodes[0]}<i> (0.75)" in panel(page)


@at_both_widths
def test_a_deep_model_s_circuit_on_a_long_chat_is_small_and_readable(circuit, page):
    """The real circuit, spread over 30 blocks and 3,000 tokens, and full of markup."""
    rng, count = random.Random(0), 3000
    cells = [(b, h, p) for b in range(30) for h in (None, 0, 11) for p in range(1500, count, 50)]
    texts = {"token": HOSTILE, "words": [HOSTILE], "attends": None}
    channel = Written("channel", "b1.0", HOSTILE, verdict="named", effect=circuit.gap, amount=1)
    nodes = [
        replace(circuit.nodes[0], **texts, block=b, head=h, position=p, channels=[channel])
        for b, h, p in rng.sample(cells, 200)
    ]
    links = (rng.sample(nodes[:50], 2) for _ in range(500))
    chat = [{"role": "user", "content": HOSTILE * 300}]
    other = [int(n == 1500) for n in range(count)]
    deep = replace(
        circuit,
        tokens=["<i>word"] * count,
        baseline_tokens=["<i>word"] * count,
        nodes=nodes,
        edges=[replace(circuit.edges[0], source=a, target=b) for a, b in links],
        curve=dict.fromkeys([10, 50, 200], circuit.check.kept),
        layout=Layout(list(range(count)), ["start"] * count, 1),
        questions=[Question([0] * count, other, [2], [3], given=[chat, chat, "a", "b"])] * 1000,
        answer=[HOSTILE],
        model_name=HOSTILE,
        shape=[count, 30, 13],
        size=50,
    )
    steps = [Step([node], node.effect.mean, f"At {HOSTILE!r}") for node in nodes[:8]]
    with mock.patch.object(bl.Circuit, "steps", steps):
        html = drawing.page(attached(deep, circuit._model), found)
    assert len(html.encode()) < 1_000_000
    page.set_content(html)
    assert drawn(page) == list(range(50)) and page.locator(".question .token").count() < 200
    assert panel(page).count(HOSTILE) == 2 and "1,000 pairs, too many" in page.inner_text("#code")
    boxes = page.locator("#graph button:visible").evaluate_all(
        "all => all.map(one => one.getBoundingClientRect().toJSON())"
    )
    assert all(box["width"] >= 24 and box["height"] >= 24 for box in boxes)
    for a, b in combinations(boxes, 2):
        assert abs(a["y"] - b["y"]) >= 24 or a["right"] <= b["left"] or b["right"] <= a["left"]


def test_no_circuit_has_a_page_that_says_so(model, pairs, page, tmp_path):
    backwards = bl.Pairs([(p.other_prompt, p.prompt, p.answer, p.other_answer) for p in pairs])
    page.goto(bl.trace(model, backwards).report(tmp_path / "none.html").as_uri())
    assert "does not have this behaviour" in page.inner_text("#verdict")
    assert not page.locator("#graph, #steps").count() and "noise" in page.inner_text("#limits")


@at_both_widths
def test_an_explanation_s_page_tells_the_finding_and_works_by_keyboard(why, page, tmp_path):
    page.goto(why.report(tmp_path / "why.html", text=TEXT).as_uri())
    assert why.answer in page.inner_text("h1") and is_in_view(page, "#verdict")
    assert f"{why.balances[1].difference:+.2f}" in page.inner_text("#verdict")
    assert page.locator(".question mark").all_inner_texts() == ["w12", "w22"]
    for boundary in (2, 1):
        tab_to(page, f"[aria-controls=boundary-{boundary}]")
        page.keyboard.press("Space")
        effects = page.locator(".panel:visible summary b").all_inner_texts()
        assert effects == [f"{item.effect:+z.2f}" for item in why.top(boundary)]
        row = page.inner_text(f"tr:has([aria-controls=boundary-{boundary}])")
        assert f"{why.by_position(boundary)[3]:+.2f}" in row
        assert page.locator(".panel:visible details[open] :is(li, p)").count() > 1
        assert "For its passages" not in panel(page)


def test_markup_in_an_explanation_s_labels_and_passages_stays_text(why, page):
    data = why.to_dict() | {"notes": [HOSTILE], "lens": HOSTILE}
    for boundary in data["boundaries"]:
        boundary["items"][0]["phrase"] = "<i>label</i>"
    page.set_content(explanation_page(data, found))
    assert "<i>label</i>" in panel(page) and f"{HOSTILE}<i>↵ end" in panel(page)


def test_the_lines_of_python_on_a_page_make_the_result_again(
    model, lens, circuit, circuit_file, why, page, monkeypatch
):
    page.goto(circuit_file.as_uri())
    again = rerun(page.inner_text("#code"), model, "circuit")
    assert again.top() == circuit.top() and again.gap == circuit.gap
    monkeypatch.chdir(codebook_of(lens).home.parent)
    page.set_content(explanation_page(why.to_dict()))
    assert rerun(page.inner_text("#code"), model, "why").balances == why.balances


def test_the_lines_of_python_spell_out_ids_sets_and_any_text(model):
    given = [[0, 5, 6], 'it\'s "a"\n\\ \u2028 é', ["a", "b"], None]
    lines = python(model.cfg.model_name, [], "made = (lambda *a, **k: (a, k))(", [given], [])
    (prompt, answer), options = rerun("\n".join(lines), model, "made")
    assert prompt.tolist() == given[0] and (answer, options) == (given[2], {"baseline": given[1]})


@pytest.mark.parametrize("prompt", [["w1 w2"], [[{"role": "user", "content": "w1"}]]])
def test_the_lines_of_python_keep_a_list_of_one_prompt_as_it_was_given(model, prompt):
    lines = python(model.cfg.model_name, [], "made = (", [[prompt, None, "a", None]], [])
    assert rerun("\n".join(lines), model, "made") == (prompt, "a")


def test_two_results_in_a_notebook_do_not_clash_and_look_for_no_passages(circuit, why, page):
    with mock.patch.object(bl.Circuit, "passages", side_effect=AssertionError):
        outputs = [result._repr_html_() for result in (circuit, circuit, why)]
    page.set_content("<h1>A notebook</h1>" + "".join(outputs))
    first, second, third = page.frames[1:]
    before = panel(second)
    first.click("[data-rank='1']")
    assert panel(first) != before == panel(second) and "Boundary" in panel(third)
    assert page.evaluate("[document.styleSheets.length, typeof pick]") == [0, "undefined"]


def test_a_page_or_a_graph_replaces_only_its_own_kind(circuit, why, tmp_path):
    for write, name in [(circuit.report, "a.html"), (why.report, "b.html")]:
        (tmp_path / name).write_text("mine")
        with pytest.raises(bl.BabelError, match=name):
            write(tmp_path / name)
        with pytest.raises(bl.BabelError, match=r"ends in \.html"):
            write(tmp_path / "page.txt")
    circuit.save(saved := tmp_path / "circuit.json")
    with pytest.raises(bl.BabelError, match=r"circuit\.json"):
        circuit.to_neuronpedia(saved)
    assert circuit.to_neuronpedia(circuit.to_neuronpedia(tmp_path / "graph.json")).exists()
    assert (tmp_path / "a.html").read_text() == "mine"


@pytest.fixture(scope="module")
def graph(circuit, tmp_path_factory):
    return json.loads(circuit.to_neuronpedia(tmp_path_factory.mktemp("g") / "my.json").read_text())


def test_the_graph_has_the_circuit_in_the_fields_that_neuronpedia_requires(circuit, graph):
    """They are those of version 1.0.0 of its graph-schema.json."""
    required = [
        ([graph], {"metadata": dict, "qParams": dict, "nodes": list, "links": list}),
        ([graph["metadata"]], {"slug": str, "scan": str, "prompt": str, "prompt_tokens": list}),
        (graph["nodes"], dict.fromkeys(["node_id", "jsNodeId", "feature_type", "clerp"], str)),
        (graph["nodes"], {"feature": int, "layer": str, "ctx_idx": int}),
        (graph["links"], {"source": str, "target": str, "weight": float}),
    ]
    for records, fields in required:
        assert records and all(
            type(one[k]) is kind for one in records for k, kind in fields.items()
        )
    ids = {(one["clerp"], one["ctx_idx"]): one["node_id"] for one in graph["nodes"]}
    weights = {(link["source"], link["target"]): link["weight"] for link in graph["links"]}
    assert len({*ids.values()}) == len(graph["nodes"]) and set().union(*weights) <= {*ids.values()}
    own = {node: ids[node.name, node.position] for node in circuit.top()}
    first = next(edge for edge in circuit.edges if {edge.source, edge.target} <= own.keys())
    alike = [e for e in circuit.edges if (e.source, e.target) == (first.source, first.target)]
    total = sum(edge.effect.mean for edge in alike)
    assert weights[own[first.source], own[first.target]] == pytest.approx(total)


@pytest.mark.skipif("NEURONPEDIA_SCHEMA" not in os.environ, reason="needs its graph-schema.json")
def test_the_graph_passes_neuronpedia_s_own_schema(graph):
    """NEURONPEDIA_SCHEMA is a copy of apps/webapp/app/api/graph/graph-schema.json, from
    github.com/hijohnnylin/neuronpedia."""
    import jsonschema

    schema = json.loads(Path(os.environ["NEURONPEDIA_SCHEMA"]).read_text("utf-8"))
    jsonschema.validate(graph, schema)
    assert not jsonschema.Draft7Validator(schema).is_valid(graph | {"nodes": [{}]})
