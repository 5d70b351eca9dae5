"""Tracing, against a planted circuit and against patches written with plain hooks."""

import json
import random
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from conftest import BRIDGE, LAYERS, D, left_padded, tiny_model
from fake_gpu import FakeGpus
from fake_gpu import place as put_on
from families import FAMILIES, HOOKED
from scipy.stats import sem, t

import babel_lens as bl
from babel_lens._model import Runner
from babel_lens.circuits import graph, ranking, tracing
from babel_lens.circuits.runs import faithfulness
from babel_lens.errors import BabelError
from babel_lens.explain.questions import Batch, ask

PLANTED = {(0, None, 2), (1, 2, 5), (2, None, 5)}


def cued(count, seed=0, between=(2,), cues=("w1", "w2")):
    rng = random.Random(seed)

    def pair(n):
        first, *rest = (f"w{w}" for w in rng.sample(range(30, 90), 2 + between[n % len(between)]))
        step = -1 if n % 2 else 1
        prompts = [" ".join([first, cue, *rest]) for cue in cues]
        return *prompts[::step], *(" w3", " w4")[::step]

    return bl.Pairs(map(pair, range(count)))


@torch.no_grad()
def plant():
    """MLP 0 reads the cue, head 1.2 moves it to the end, and MLP 2 turns it into the answer.

    Each has a direction of its own. All other parts read everything, and write elsewhere.
    """
    model = tiny_model()
    axes = torch.eye(D)[0:8:2] - torch.eye(D)[1:8:2]
    for name, weight in model.named_parameters():
        if weight.ndim == 1 or ".b_" in name:
            weight.fill_("ln" in name and name.endswith(("w", "weight")))
    for writer in (model.W_E, model.W_pos, model.W_U.T):
        writer[:, :8] = 0
    cue, answer = (model.tokenizer.convert_tokens_to_ids(w) for w in ("w1", "w3"))
    model.W_E[cue : cue + 2, :8] = torch.stack([axes[0], -axes[0]])[:, :8]
    model.W_U.T[answer : answer + 2] = torch.stack([axes[3], -axes[3]])
    for block in model.blocks:
        for writer in (block.attn.W_O, block.mlp.W_out):
            writer[..., :8] = 0
            writer *= 0.2
    for block, read, write in [(0, axes[0], axes[1]), (2, axes[2], axes[3])]:
        mlp = model.blocks[block].mlp  # gelu(x) - gelu(-x) = x
        mlp.W_in.T[:2], mlp.W_out[:2] = torch.stack([read, -read]), torch.stack([write, -write]) / 5
    attention = model.blocks[1].attn
    attention.W_Q[2], attention.W_V[2, :, 0], attention.W_O[2, 0] = 0, axes[1], axes[2]
    return model


@pytest.fixture(scope="module", autouse=True)
def less_detail():
    """On a tiny model, the time goes on each node that is described."""
    with mock.patch.multiple(tracing, WIRED=8, PATCHED_NODES=3, PATCHED_EDGES=2):
        yield


@pytest.fixture(scope="module")
def planted():
    return plant()


@pytest.fixture(scope="module")
def circuit(planted):
    return bl.trace(planted, cued(18), rounds=10)


def place(node):
    return node.block, node.head, node.position


def ids(model, text):
    return torch.tensor([0, *model.tokenizer(text)["input_ids"]])


@torch.no_grad()
def scores(model, pairs, hooks=(), side=0):
    tokens, mask = left_padded([ids(model, pair[side]) for pair in pairs])
    logits = model.run_with_hooks(tokens, attention_mask=mask, fwd_hooks=list(hooks))[:, -1]
    ours, theirs = ([int(ids(model, pair[n])[1]) for pair in pairs] for n in (2, 3))
    return logits[range(len(pairs)), ours] - logits[range(len(pairs)), theirs]


def seen_in(model, pairs, names, hooks=(), side=0):
    seen = {}
    notes = [(name, lambda x, hook, name=name: seen.update({name: x.clone()})) for name in names]
    scores(model, pairs, [*hooks, *notes], side)
    return seen


def output(block, head):
    return f"blocks.{block}." + ("hook_mlp_out" if head is None else "attn.hook_z")


def setting(block, head, position, values):
    def hook(x, hook):
        x, at = x.clone(), (slice(None), position, slice(None) if head is None else head)
        x[at] = values[output(block, head)][at]
        return x

    return output(block, head), hook


def held(model, pairs, places):
    values = seen_in(model, pairs, {output(*one[:2]) for one in places}, side=1)
    return [setting(*one, values) for one in places]


def test_a_planted_circuit_is_found_with_its_edges(circuit):
    assert circuit.verdict == "found"
    assert {place(node) for node in circuit.top()} == PLANTED
    assert {(e.source.name, e.target.name, e.into) for e in circuit.edges[:2]} == {
        ("MLP 0", "head 1.2", "v"),
        ("head 1.2", "MLP 2", "mlp"),
    }
    check = circuit.check
    assert (check.unseen, check.pairs) == (True, 6)
    assert min(check.kept.mean, check.lost.mean) > 0.9
    assert max(check.random_kept, check.random_lost, circuit.curve[2].mean) < 0.4
    assert circuit.faithfulness().mean == pytest.approx(check.kept.mean, abs=1e-4)


def test_the_verdict_comes_first_and_then_the_steps_in_order(circuit):
    text = " ".join(str(circuit).split())
    assert text.startswith("A circuit of 3 nodes holds this behaviour")
    assert "6 pairs that did not choose them" in text
    assert f"[[{circuit.tokens[2]}]]" in text and f"[[{circuit.baseline_tokens[2]}]]" in text
    assert [step.nodes[0].name for step in circuit.steps] == ["MLP 0", "head 1.2", "MLP 2"]
    _, moves, answers = (step.sentence for step in circuit.steps)
    assert "reads step 1 through its values" in moves and "directly" not in moves
    assert "reads step 2" in answers and "raises the score directly" in answers


def test_shuffled_answers_give_no_circuit(planted):
    rows, rng = cued(18), random.Random(0)
    none = bl.trace(planted, bl.Pairs([*row[:2], *rng.sample(row[2:4], 2)] for row in rows))
    assert (none.verdict, none.top(), none.steps, none.check) == ("no behaviour", [], [], None)
    assert str(none).startswith("No circuit: ")
    assert none.plot().data and len(none.to_frame())
    with pytest.raises(BabelError, match="No circuit was found"):
        none.keep()


def test_a_circuit_that_fails_on_unseen_pairs_is_not_called_found(planted):
    """The pairs that are set aside have their cue at another position."""
    rows = [list(row[:4]) for row in cued(12)]
    for number in tracing._split(ask(Runner(planted).lm, bl.Pairs(rows)))[1]:
        for side in (0, 1):
            first, cue, second, *rest = rows[number][side].split()
            rows[number][side] = " ".join([first, second, cue, *rest])
    spread = bl.trace(planted, bl.Pairs(rows), rounds=5)
    assert {place(node) for node in spread.top()} == PLANTED
    assert spread.verdict == "no small circuit" and spread.check.kept.mean < 0.1
    assert str(spread).startswith("No small circuit")


def test_the_gates_the_size_and_the_check_each_have_pairs_of_their_own(planted):
    tracer = tracing.Tracer(Runner(planted), ask(Runner(planted).lm, cued(18)))
    parts = [[q for runs in part for q in runs.batch.questions] for part in tracer.parts]
    gated, sizing = ({*map(tracer.questions.index, part)} for part in parts)
    assert [len(gated), len(sizing), len(tracer.unseen)] == [8, 4, 6]
    assert gated == set(tracer.gated) and len({*gated, *sizing, *tracer.unseen}) == 18


@torch.no_grad()
def test_gates_find_what_the_effects_ranked_too_low(planted):
    tracer = tracing.Tracer(Runner(planted), ask(Runner(planted).lm, cued(8)))
    order = tracer.rank()[0]
    buried = torch.cat([order[1:15], order[:1], order[15:]])
    assert order[0] in tracer.refine(buried, 20)[:5]


def test_one_pair_and_sets_of_answers(planted):
    prompt, baseline = "w40 w1 w41 w42 w43", "w40 w2 w41 w42 w43"
    one = bl.trace(planted, prompt, ["w3", "w5"], against="w4", baseline=baseline, rounds=5)
    assert {place(node) for node in one.top(3)} == PLANTED
    assert one.nodes[0].effect.low is None and not one.check.unseen
    assert "in this one pair" in one.headline[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_precisions_and_inference_mode(dtype):
    model = plant().to(dtype)
    with torch.inference_mode():
        found = bl.trace(model, cued(2), rounds=2)
        lost = scores(model, cued(2), found.ablate()) - scores(model, cued(2), side=1)
    assert {place(node) for node in found.top(3)} == PLANTED
    assert lost.abs().max() < 0.05 * found.gap.mean


def test_it_stays_on_the_models_device():
    model = put_on(plant(), "mps:0")
    model.cfg.device = "mps:0"
    with FakeGpus():
        found = bl.trace(model, cued(1), rounds=1)
        tokens = torch.tensor([found.questions[0].tokens]).to("mps:0")
        assert model.run_with_hooks(tokens, fwd_hooks=found.keep()).device.type == "mps"
    assert {place(node) for node in found.top(3)} == PLANTED


@pytest.mark.skipif(not BRIDGE, reason="a HookedTransformer has no latent attention")
def test_heads_whose_values_are_wider_than_the_host_thinks():
    model, pairs = tiny_model("DeepSeek-V3"), cued(1)
    model.cfg.default_prepend_bos = True
    found = bl.trace(model, pairs, rounds=0)
    node = next(node for node in found.nodes if node.patched and node.head is not None)
    lost = scores(model, pairs) - scores(model, pairs, found.ablate([node]))
    assert float(lost) == pytest.approx(node.effect.mean, abs=1e-4)


def test_a_token_of_a_chats_reply(planted, monkeypatch):
    template = "<s>{% for m in messages %} w9 {{ m.content }}{% endfor %}"
    monkeypatch.setattr(planted.tokenizer, "chat_template", template)
    prompt, baseline = (
        [{"role": "user", "content": cue}, {"role": "assistant", "content": "w41 w42"}]
        for cue in ("w1", "w2")
    )
    found = bl.trace(planted, prompt, " w3", against=" w4", baseline=baseline, rounds=0)
    assert {place(node) for node in found.top(3)} == PLANTED


def test_prompts_of_unequal_length_are_matched_by_role(planted, circuit):
    mixed = cued(6, between=(1, 3, 4), cues=("w1", "w7 w2"))
    found = bl.trace(planted, mixed, rounds=5)
    roles = {(0, None, "change 1"), (1, 2, "last"), (2, None, "last")}
    assert {place(node) for node in found.top(3)} == roles
    longer = cued(5, seed=1, between=(1, 5, 3))
    gap = scores(planted, longer) - (base := scores(planted, longer, side=1))
    for one in (found, circuit):
        kept = scores(planted, longer, one.keep(top=3, pairs=longer)) - base
        share = float(kept.sum() / gap.sum())
        assert share > 0.9
        assert one.faithfulness(longer, top=3).mean == pytest.approx(1 - abs(1 - share), abs=1e-4)
        lost = scores(planted, longer, one.ablate(top=1, pairs=longer)) - base
        assert lost.sum() / gap.sum() < 0.1


def real_edge(model, pairs, edge):
    """The score lost when the source's change is taken from that one input."""
    (block, head, position), source = place(edge.target), place(edge.source)
    site = f"blocks.{source[0]}.hook_{'mlp' if source[1] is None else 'attn'}_out"
    change = seen_in(model, pairs, [site], held(model, pairs, [source]))[site]
    change = change - seen_in(model, pairs, [site])[site]
    hooks = [(f"blocks.{block}.hook_resid_pre", lambda x, hook: x + change)]
    if head is None:
        site = f"blocks.{block}.hook_attn_out"
        own = seen_in(model, pairs, [site])[site]
        hooks.append((site, lambda x, hook: own))
    else:
        site = f"blocks.{block}.attn.hook_{edge.into}"
        moved = seen_in(model, pairs, [site], hooks)[site]
        hooks = [(site, lambda x, hook: moved)]
    values = seen_in(model, pairs, [output(block, head)], hooks)
    patched = scores(model, pairs, [setting(block, head, position, values)])
    return float((scores(model, pairs) - patched).mean())


@pytest.mark.parametrize("family", FAMILIES if BRIDGE else HOOKED)
def test_every_family_agrees_with_plain_hooks(family):
    """The cues nearly coincide, so the model is all but linear between them."""
    model, pairs = tiny_model(family), cued(1, between=(1,))
    cue, model.cfg.default_prepend_bos = int(ids(model, "w1")[1]), True
    model.W_E.data[cue + 1] = model.W_E.data[cue].lerp(model.W_E.data[cue + 1], 0.02)
    with mock.patch.multiple(tracing, PATCHED_NODES=0, PATCHED_EDGES=0):
        circuit = bl.trace(model, pairs, rounds=0)
    clean, nodes = scores(model, pairs), circuit.nodes
    close = {"rel": 0.06, "abs": 0.004 * abs(nodes[0].effect.mean)}
    for node in (next(n for n in nodes if (n.head is None) == kind) for kind in (True, False)):
        lost = clean - scores(model, pairs, held(model, pairs, [place(node)]))
        assert node.effect.mean == pytest.approx(float(lost.mean()), **close)
    for edge in {edge.into: edge for edge in reversed(circuit.edges)}.values():
        assert edge.effect.mean == pytest.approx(real_edge(model, pairs, edge), **close)
    others = [(b, h, p) for b in range(LAYERS) for h in [*range(4), None] for p in range(5)]
    others = [one for one in others if one not in map(place, nodes[:6])]
    expected = scores(model, pairs, held(model, pairs, others))
    assert scores(model, pairs, circuit.keep(top=6)) == pytest.approx(expected, abs=1e-5)
    node = next(n for n in nodes if n.head is not None)
    name = f"blocks.{node.block}.attn.hook_pattern"
    pattern = seen_in(model, pairs, [name])[name][circuit.example, node.head, node.position]
    assert node.attends.index == 1 + pattern[1:].argmax()
    assert node.attends.weight == pytest.approx(float(pattern[1:].max()), abs=1e-4)
    assert not any(weight.grad is not None for weight in model.parameters())


@pytest.mark.parametrize("family", ["gpt2", "neox", "capped"])
def test_doubtful_estimates_are_replaced_by_real_patches(family):
    model, pairs = tiny_model(family), cued(2)
    model.cfg.default_prepend_bos = True
    with mock.patch.object(tracing, "PATCHED_EDGES", 16):
        circuit = bl.trace(model, pairs, rounds=0)
    for node in {node.head is None: node for node in circuit.nodes if node.patched}.values():
        lost = scores(model, pairs) - scores(model, pairs, held(model, pairs, [place(node)]))
        assert node.effect.mean == pytest.approx(float(lost.mean()), abs=1e-4)
    patched = {edge.into: edge for edge in circuit.edges if edge.patched}
    assert len(patched) > 1
    for edge in patched.values():
        assert edge.effect.mean == pytest.approx(real_edge(model, pairs, edge), abs=1e-4)


def test_a_parallel_block_has_no_edge_from_its_heads_to_its_mlp(monkeypatch):
    monkeypatch.setattr(tracing, "WIRED", 16)
    for family, expected in [("neox", False), ("gpt2", True)]:
        edges = bl.trace(tiny_model(family), cued(1), rounds=0).edges
        assert any(e.source.block == e.target.block for e in edges) == expected


def test_hooks_take_any_nodes_and_any_padding(planted, circuit):
    pairs = cued(18)
    expected = scores(planted, pairs, held(planted, pairs, [(1, 2, p) for p in range(6)]))
    for nodes in ([(1, 2, None)], [(np.int64(1), 2, p) for p in (-1, 4, 3, "change 1")]):
        assert scores(planted, pairs, circuit.ablate(nodes)) == pytest.approx(expected, abs=1e-4)
    assert circuit.ablate([]) == []
    mixed = cued(3, between=(1, 4, 2))
    rows, hooks = [ids(planted, pair.prompt) for pair in mixed], circuit.keep(top=3, pairs=mixed)
    tokens = torch.nn.utils.rnn.pad_sequence(rows, True)
    logits = planted.run_with_hooks(tokens, fwd_hooks=hooks)[range(3), [len(r) - 1 for r in rows]]
    right = (logits[:, 5] - logits[:, 6]).detach() * torch.tensor([1, -1, 1])
    assert right == pytest.approx(scores(planted, mixed, hooks), abs=1e-4)
    with pytest.raises(BabelError, match="cut short"):
        planted.run_with_hooks(tokens[:, 1:], fwd_hooks=hooks)
    with pytest.raises(BabelError, match="made for 3 rows"):
        planted.run_with_hooks(tokens[:2], fwd_hooks=hooks)


def test_many_pairs_are_streamed_and_give_students_intervals(planted):
    pairs, alive, most, start = cued(60), weakref.WeakSet(), [], tracing.Runs.__init__

    def counted(runs, *arguments):
        start(runs, *arguments)
        alive.add(runs)
        most.append(len(alive))

    with (
        mock.patch.multiple(tracing, BATCH_TOKENS=30, POOL=6, SIZES=(3,)),
        mock.patch.object(tracing.Runs, "__init__", counted),
    ):
        found = bl.trace(planted, pairs, rounds=0)
    assert len(most) > 15 and max(most) <= 5
    gaps = (scores(planted, pairs) - scores(planted, pairs, side=1)).numpy()
    expected = t.interval(0.95, 59, gaps.mean(), sem(gaps))
    assert (found.gap.low, found.gap.high) == pytest.approx(expected, abs=1e-4)
    seen = bl.Pairs(pair for n, pair in enumerate(pairs) if n not in found.unseen)
    batch = Batch(ask(lm := Runner(planted).lm, seen), list(range(len(seen))), lm.device)
    with torch.no_grad():
        whole = ranking.effects(tracing.Runs(Runner(planted), batch, found.layout))[1].mean(0)
    for node in (node for node in found.nodes if not node.patched):
        expected = whole[node.position, node.block, -1 if node.head is None else node.head]
        assert node.effect.mean == pytest.approx(float(expected), abs=1e-4)


def test_a_pair_and_its_mirror_are_never_split(planted):
    rows = [one for row in cued(12) for one in (row[:4], (row[1], row[0], row[3], row[2]))]
    seen, unseen = tracing._split(ask(Runner(planted).lm, bl.Pairs(rows)))
    assert len(unseen) == 8 and not {n // 2 for n in seen} & {n // 2 for n in unseen}


@pytest.mark.parametrize(
    ("share", "expected"),
    [
        ((0.7, 0.6, 0.8), (0.7, 0.6, 0.8)),
        ((1.3, 1.2, 1.4), (0.7, 0.6, 0.8)),
        ((1, 0.9, 1.2), (1, 0.8, 1)),
    ],
)
def test_overshooting_counts_as_falling_short(share, expected):
    assert tuple(vars(faithfulness(bl.Estimate(*share))).values()) == pytest.approx(expected)


@torch.no_grad()
def test_a_word_must_be_both_written_and_read(model):
    runner, noise = Runner(model), torch.randn(100, D, generator=torch.Generator().manual_seed(0))
    word = graph.token_directions(runner)[40].expand(100, -1)
    assert graph.words(runner, word, -word)[0] == ["w38"]
    for writes, slopes in [(word, noise), (noise, word), (-word, word)]:
        assert sum(map(bool, graph.words(runner, writes, slopes))) <= 2


def test_a_lens_adds_channels_and_changes_nothing_else(model, lens):
    bare, read = (bl.trace(source, cued(2), rounds=0) for source in (model, lens))
    assert read.nodes == bare.nodes and not any(node.channels for node in bare.nodes)
    written = [(node, one) for node in read.nodes for one in node.channels]
    assert written and all(one.id.startswith(f"b{node.block + 1}.") for node, one in written)
    assert any(read.to_frame()["channels"])
    node, one = next((node, one) for node, one in written if node.head is None)
    site, pairs = output(node.block, None), cued(2)
    change = seen_in(model, pairs, [site])[site] - seen_in(model, pairs, [site], side=1)[site]
    change, book = change[read.example, node.position], lens.codebook
    index = [channel.id for channel in book.channels(node.block + 1, True)].index(one.id)
    amount = book.widened(node.block + 1).read[index] @ (change - change.mean())
    assert one.amount == pytest.approx(float(amount), rel=1e-3)


def test_it_saves_loads_and_is_scored_on_a_fine_tune(planted, circuit, tmp_path):
    circuit.save(path := tmp_path / "circuit.json")
    again = bl.Circuit.load(path, planted)
    assert json.dumps(again.to_dict()) == json.dumps(circuit.to_dict())
    tuned = plant()
    with torch.no_grad():  # another head takes over
        tuned.blocks[0].mlp.W_out.mul_(1.2)
        attention = tuned.blocks[1].attn
        for weight in (attention.W_Q, attention.W_K, attention.W_V, attention.W_O):
            weight[[0, 2]] = weight[[2, 0]]
    moved, unseen = bl.Circuit.load(path, tuned), cued(4, seed=2)
    assert moved.faithfulness(unseen).mean < 0.1 < 0.9 < again.faithfulness(unseen).mean
    assert moved.faithfulness(unseen, nodes=[*moved.top(), (1, 0, -1)]).mean > 0.9
    assert "weights that were traced" in moved.headline[-1] not in again.headline


def test_passages_carry_what_the_prompts_do(circuit):
    rng = random.Random(0)
    words = [f"w{n}" for n in [1, 2, *range(30, 60)]]
    text = [" ".join(rng.choices(words, k=12)) for _ in range(150)]
    cue = circuit.tokens[2]
    for found in (
        circuit.passages(1, position=2, count=3, text=text),
        circuit.passages((0, None, 2), count=3, text=text),
    ):
        assert [passage.token.strip() for passage in found] == [cue] * 3
    with pytest.raises(BabelError, match="the same up to"):
        circuit.passages(3, position=1, text=text)


def test_frames_and_plots(circuit):
    assert circuit.to_frame()["effect_mean"].tolist() == [n.effect.mean for n in circuit.nodes]
    assert circuit.to_frame("edges")["into"].tolist() == [edge.into for edge in circuit.edges]
    assert len(circuit.plot().data[-1].x) == 3 and len(circuit.plot(top=9).data[-1].x) == 9
    assert list(circuit.plot("sizes").data[0].x) == list(circuit.curve)


def test_tokens_stay_text(planted):
    prompt, baseline = "w9 w1 [red] <script>", "w9 w2 [red] <script>"
    found = bl.trace(planted, prompt, "w3", against="w4", baseline=baseline, rounds=0)
    assert "[red]" in str(found)
    assert "<script>" not in str(found.plot().to_dict())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c, m: bl.trace(m, "w1 w2", "w3"), "Give baseline="),
        (lambda c, m: bl.trace(m, cued(2), rounds=-1), "rounds must be"),
        (lambda c, m: c.keep(5), "give top="),
        (lambda c, m: c.keep(c.top(), top=2), "not both"),
        (lambda c, m: c.top(-1), "top must be"),
        (lambda c, m: c.ablate([(3, 0, 1)]), "A block must be"),
        (lambda c, m: c.ablate([(0, 4, 1)]), "A head must be"),
        (lambda c, m: c.ablate([(0, 0, 6)]), "A position must be"),
        (lambda c, m: c.ablate([(0, 0, "verb")]), "no role"),
        (lambda c, m: c.faithfulness([("w1", "w2", "w3", "w4")]), "Give Pairs"),
        (lambda c, m: c.to_frame("heads"), "no frame"),
    ],
)
def test_bad_input_is_named(planted, circuit, call, message):
    with pytest.raises(BabelError, match=message):
        call(circuit, planted)


@pytest.mark.skipif(not BRIDGE, reason="only the bridge's tiny models take another size")
def test_models_that_do_not_suit_are_refused(circuit):
    with pytest.raises(BabelError, match="heads and an MLP in every block"):
        bl.trace(tiny_model("LFM2"), cued(1))
    with pytest.raises(BabelError, match="3 blocks of 4 heads"):
        circuit.on(tiny_model(num_hidden_layers=2))
