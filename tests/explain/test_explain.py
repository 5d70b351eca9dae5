import json
import shutil
from statistics import median
from unittest import mock

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from conftest import (
    BRIDGE,
    CONTEXT,
    LAYERS,
    RECIPE,
    VOCAB,
    D,
    left_padded,
    reference_kl,
    state_under,
    tiny_model,
    tiny_sae,
    toy_text,
)
from fake_gpu import FakeGpus, place
from typer.testing import CliRunner

import babel_lens as bl
from babel_lens._maths.algebra import random_axes
from babel_lens._model import LanguageModel, Runner
from babel_lens.cli import app
from babel_lens.codebook import codebook_of
from babel_lens.codec.boundary import substitute
from babel_lens.codec.words import WordReader
from babel_lens.explain import attribution, items, paths
from babel_lens.explain.widening import one_behaviour_each
from babel_lens.fit.gradients import measure_fisher

PROMPT, BASELINE = "w1 w2 <script> w4 w5 [red]", "w1 w2 w30 w4 w5 [red]"
IOI = "When Mary and John went to the store, {} gave a drink to"


@torch.no_grad()
def score(model, prompt, answer, against=None, hooks=()):
    """Straight from the model."""
    lm = LanguageModel(model)
    log_probs = model.run_with_hooks(lm.tokens(prompt), fwd_hooks=hooks)[0, -1].log_softmax(-1)
    ours, theirs = (float(log_probs[lm.encode(a)[0]]) if a else 0 for a in (answer, against))
    return ours - theirs


@pytest.fixture(scope="module")
def pairs(model):
    """Two families, each with the answers that the model prefers after one word or another."""
    rows = []
    for family, one, other in [("first", "w40", "w41"), ("<i>second</i>", "w50", "w51")]:
        for n in range(12):
            prompts = [f"w{n} {word} w{n + 60}" for word in (one, other)]
            rows.append((*prompts, family))
    lm, found = LanguageModel(model), []
    with torch.no_grad():
        logits = model(torch.cat([lm.tokens(p) for row in rows for p in row[:2]]))[:, -1]
    for (*prompts, family), a, b in zip(rows, logits[::2], logits[1::2], strict=True):
        lead = torch.minimum(a[:, None] - a, b - b[:, None])[2:, 2:]
        answers = divmod(int(lead.argmax()), len(lead))
        found.append((*prompts, *(f" {VOCAB[n + 2]}" for n in answers), family))
    return bl.Pairs(found)


@pytest.fixture(scope="module")
def wide(lens, pairs, corpus):
    wide = lens.widen(pairs, channels=4)
    wide.name_tasks(corpus, RECIPE)
    return wide


@pytest.fixture(scope="module")
def shipped(gpt2):
    return bl.BabelLens.from_pretrained(gpt2)


def test_the_fisher_matrix_tells_dear_pushes_from_cheap_ones(model, lens):
    tokens = torch.randint(2, 90, (8, 24), generator=torch.Generator().manual_seed(0))
    for fisher in (lens.fisher(2), measure_fisher(model, [2], 1024)[2]):
        axes = torch.linalg.eigh(fisher).eigenvectors
        cheap, dear = (
            reference_kl(model, tokens, bl.hooks.add(model, 2, axes[:, n] / 10)).mean()
            for n in (1, -1)
        )
        assert dear > 3 * cheap > 0


def test_an_older_folder_has_its_fisher_matrices_measured_and_can_keep_them(
    model, folder, tmp_path
):
    old = shutil.copytree(folder, tmp_path / "old", ignore=shutil.ignore_patterns("fisher.*"))
    lens = bl.BabelLens.from_pretrained(model, old)
    assert codebook_of(lens).fisher is None
    measured = lens.fisher(1)
    lens.save(old)
    assert torch.equal(codebook_of(bl.BabelLens.from_pretrained(model, old)).fisher[1], measured)


def test_planted_words_are_shown_and_those_of_a_rotated_vocabulary_are_not():
    torch.manual_seed(0)
    vocabulary, scales = F.normalize(torch.randn(3000, 200)), torch.rand(200) + 0.5
    ids = torch.randperm(3000)[:400].view(200, 2)
    vectors = torch.tensor([3.0, -2.0]) @ vocabulary[ids] + 0.1 * torch.randn(200, 200)
    found = WordReader(vocabulary, scales.diag()).read(vectors, strict=True)
    assert torch.equal(found.ids[:, :2], ids)
    assert found.shown[:, :2].all()
    assert found.shown[:, 2:].float().mean() < 0.02
    assert found.weights[:, :2].mean(0).tolist() == pytest.approx([3, -2], abs=0.1)
    rotated = WordReader(vocabulary @ random_axes(200, 200, "test"), scales.diag()).read(vectors)
    assert rotated.shown[:, 0].float().mean() < 0.1


def test_a_rotated_vocabulary_is_seldom_shown_however_uneven_the_metric():
    torch.manual_seed(0)
    fisher = torch.arange(1.0, 201).pow(-1.5).diag()
    reader = WordReader(F.normalize(torch.randn(3000, 200)), fisher / fisher.diagonal().mean())
    assert reader.read(torch.randn(400, 200)).shown.any(1).float().mean() < 0.1


def test_words_get_their_least_squares_weights_even_if_some_are_the_same():
    torch.manual_seed(0)
    vocabulary, vector = F.normalize(torch.randn(5, 30)), torch.randn(30)
    reader = WordReader(vocabulary.repeat(4, 1), torch.eye(30))
    expected = vector @ vocabulary.pinverse() @ vocabulary
    assert torch.allclose(reader.write(reader.read(vector)), expected, atol=1e-4)
    assert not reader.read(torch.zeros(30)).weights.any()


def test_the_rotation_finds_the_axes_that_each_serve_one_behaviour():
    truth = random_axes(4, 4, "test")
    shares = torch.tensor([[0.5, 0.2, 0, 0], [0, 0, 0.4, -0.3]])
    rotation, _ = one_behaviour_each(truth.T @ shares.diag_embed() @ truth)
    assert (truth @ rotation).abs().amax(1).min() > 0.99 > truth.abs().amax(1).max()


def test_a_full_reading_costs_less_and_leaves_the_channels_alone(model, lens, wide, corpus):
    tokens = lens.splits(corpus)["tales"].holdout
    meter, b = bl.Meter(model, tokens), 2
    costs = [
        meter.kl(one.substitute(b, full=f)).mean for one, f in [(lens, 0), (lens, 1), (wide, 1)]
    ]
    assert costs[0] > 1.2 * max(costs[1:]) > 0
    assert meter.kl(wide.substitute(b, full=False)).mean == costs[0]
    state = state_under(model, tokens, b, wide.substitute(b, full=True))
    assert torch.allclose(lens.codec(b).encode(state), lens.read(tokens, b).z[b], atol=1e-3)
    reading = wide.read(tokens, b, full=True)
    numbers = reading.columns(b).shape[-1] + reading.words[b].weights.shape[-1]
    assert wide.rank(b, full=True) == numbers > wide.rank(b) == lens.rank(b)


def test_a_full_reading_goes_through_text_and_back(model, lens, wide):
    reading, tokens = wide.read(PROMPT, 2, full=True), LanguageModel(model).tokens(PROMPT)
    again = bl.Gloss.from_text(reading.to_text(decimals=5))
    written, rebuilt, plain = (
        state_under(model, tokens, 2, hooks)
        for hooks in (
            wide.write(again),
            wide.substitute(2, full=True),
            wide.substitute(2, full=False),
        )
    )
    assert torch.allclose(written, rebuilt, atol=1e-3)
    assert not torch.allclose(written, plain, atol=1e-2)
    assert "task channel" in str(reading)
    assert "words" in json.dumps(reading.to_dict())
    with pytest.raises(bl.BabelError, match="another lexicon"):
        lens.write(again)


def test_a_full_transplant_moves_all_that_a_full_reading_holds(model, wide):
    source, target = (LanguageModel(model).tokens(text) for text in (PROMPT, BASELINE))
    theirs, ours = (
        state_under(model, t, 2, wide.substitute(2, full=True)) for t in (source, target)
    )
    plain, full = (
        state_under(model, target, 2, wide.transplant(source, 2, full=flag))
        - state_under(model, target, 2)
        for flag in (False, True)
    )
    assert torch.allclose(full, LanguageModel(model).centre(theirs - ours), atol=1e-3)
    assert not torch.allclose(full, plain, atol=1e-2)


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
def test_torch_func_sees_through_a_full_reading(model, wide, transform):
    tokens = LanguageModel(model).tokens(PROMPT)
    hooks = wide.substitute(1, full=True) + wide.transplant(BASELINE, 2, full=True)

    def logits(push):
        first = [("blocks.0.hook_resid_pre", lambda state, hook: state + push)]
        return model.run_with_hooks(tokens, fwd_hooks=first + hooks)[0, -1, :3]

    pushes = torch.stack([torch.zeros(D), torch.linspace(-1, 1, D)])
    expected = torch.autograd.functional.jacobian(logits, pushes[0])
    assert expected.norm() > 0.1
    assert torch.allclose(transform(logits)(pushes[0]), expected, atol=1e-4)
    assert torch.allclose(torch.func.vmap(logits)(pushes)[1], logits(pushes[1]), atol=1e-4)


def test_kept_is_what_the_model_does_under_the_hooks(model, lens, pairs):
    uneven = [pair._replace(prompt=f"{pair.prompt} {pair.prompt}") for pair in pairs[:6]]
    swapped = pairs[0]._replace(answer=pairs[0].other_answer, other_answer=pairs[0].answer)
    given = bl.Pairs([*pairs["first"], *uneven, swapped])
    clean, edited = (
        torch.tensor(
            [[score(model, text, *pair[2:4], hooks) for text in pair[:2]] for pair in given]
        )
        for hooks in ([], lens.substitute(2, full=False))
    )
    right, kept = (clean[:, 0] > 0) & (clean[:, 1] < 0), lens.kept(given, 2, full=False)
    share = kept.share("first", 2)
    assert share.mean == pytest.approx(
        float(edited[right].diff().sum() / clean[right].diff().sum()), abs=1e-3
    )
    assert share.low < share.mean < share.high
    assert kept.left_out == {"first": int((~right).sum())} and not right[-1]
    with pytest.raises(bl.BabelError, match="none of these pairs"):
        lens.kept(bl.Pairs([swapped]), full=False)


def test_task_channels_win_back_their_own_pairs_better_than_another_pairs_do(model, lens, pairs):
    def missed(pair, wide):
        hooks = substitute(
            LanguageModel(model), 2, codebook_of(wide).widened(2)
        )  # with no words to help
        edited, clean = ([score(model, t, *pair[2:4], h) for t in pair[:2]] for h in (hooks, []))
        return abs(edited[0] - edited[1] - clean[0] + clean[1])

    pairs = pairs[::2]  # an even number, so that none meets its own channels in reverse
    wides = [lens.widen(bl.Pairs([pair]), channels=4) for pair in pairs]
    # The fit is to first order, which a random model is far from on a few pairs.
    own, others = (median(map(missed, pairs, order)) for order in (wides, wides[::-1]))
    assert own < 0.6 * others


def test_kept_sets_other_methods_beside_the_lens(wide, paper_lens, pairs, corpus, tmp_path):
    beside = {"PCA": corpus, "<b>paper</b>": paper_lens, "SAE": tiny_sae()}
    kept = wide.kept(pairs, [1, 2], full=True, beside=beside)
    assert [row.boundary for row in kept.rows] == [1, 2, 1, 2, 1, 2, 1]
    assert kept.share("first", 1).mean == pytest.approx(1, abs=0.1)
    assert abs(kept.share("first", 1, "SAE").mean - 1) > 0.1
    kept.save(tmp_path / "kept.json")
    assert bl.Kept.load(tmp_path / "kept.json") == kept
    together = wide.kept(pairs, together=True, full=False)
    assert together.share("first", None) != wide.kept(pairs, LAYERS, full=False).share(
        "first", LAYERS
    )
    for figure in (kept.plot(), kept.plot("first"), together.plot()):
        assert "<i>" not in str(figure.to_dict()) and "<b>" not in str(figure.to_dict())
    page = wide.report(tmp_path / "report.html", kept).read_text(encoding="utf-8")
    assert "&lt;i&gt;second" in page and "<i>second" not in page


@pytest.mark.parametrize("named", [True, False])
def test_a_task_channel_steers_and_moves_alone(named, model, lens, wide, pairs):
    wide = wide if named else lens.widen(pairs, channels=4)
    key = wide.tasks["b2.t1"] if named else "b2.t1"

    def values(text, hooks=()):
        with model.hooks(fwd_hooks=list(hooks)):
            reading = wide.read(text, 2, full=True)
        return torch.cat([reading.z[2], reading.tasks[2]], -1)[0, 1:]

    clean, column = values(PROMPT), wide.rank(2) + 1
    for hooks, wanted in [
        (wide.steer(key, 3), clean[:, column] + 3),
        (wide.steer(key, to=2), 2),
        (wide.transplant(BASELINE, 2, channels=key, full=False), values(BASELINE)[:, column]),
    ]:
        expected = clean.clone()
        expected[:, column] = wanted
        assert not torch.allclose(expected, clean, atol=0.1)
        assert torch.allclose(values(PROMPT, hooks), expected, atol=1e-2)
    hooks = wide.steer(key, nats=0.01, text=PROMPT)
    assert bl.Meter(model, PROMPT).kl(hooks).mean == pytest.approx(0.01, rel=0.1)
    with pytest.raises(bl.BabelError, match=r"no task channel 'b2\.t9': boundary 2 has 4"):
        wide.steer("b2.t9", 1)


def test_task_channels_are_saved_with_their_labels(model, lens, wide, pairs, tmp_path):
    wide.tasks.relabel({"b2.t0": "mine"})
    wider = wide.widen(pairs["first"], channels=2)
    for one in (wide, wider):
        one.save(tmp_path)
    again = bl.BabelLens.from_pretrained(model, tmp_path)
    assert again.tasks["mine"].id == "b2.t0"
    assert torch.equal(*(one.read(PROMPT, 2, full=True).tasks[2] for one in (again, wider)))
    assert bl.verify(tmp_path, model=model).passed
    with pytest.raises(bl.BabelError, match="other task channels"):
        lens.widen(pairs["first"]).save(tmp_path)
    with pytest.raises(bl.BabelError, match="widen"):
        _ = lens.tasks


@pytest.mark.parametrize("baseline", [BASELINE, "w1 w2 w30 w31 w4 w5 [red]", "w9 [red]"])
@pytest.mark.parametrize("against", [" w8", None])
@pytest.mark.filterwarnings("ignore:Most of these items")
def test_effects_add_up_and_the_patch_is_a_real_one(model, wide, baseline, against):
    why = wide.explain(PROMPT, " w7", against=against, baseline=baseline)
    start = score(model, baseline, " w7", against)
    difference = score(model, PROMPT, " w7", against) - start
    for b, balance in why.balances.items():
        total = sum(item.effect for item in why.items if item.boundary == b)
        assert total + balance.error == pytest.approx(difference, abs=1e-3)
        assert abs(balance.error) <= 0.02 * max(abs(difference - balance.unpaired), 0.5) + 1e-4
        moves = [score(model, baseline, " w7", against, why.restore(b)) - start]
        if len(baseline) < len(PROMPT) / 2:  # it has no place for most items
            moves.append(difference + start - score(model, PROMPT, " w7", against, why.remove(b)))
        assert any(move == pytest.approx(balance.patched, abs=1e-3) for move in moves)
        assert score(model, baseline, " w7", against, why.restore(b, top=0)) == pytest.approx(start)
        assert "dark" not in {item.kind for item in why.top(b, None)}
    assert why.items == sorted(why.items, key=lambda item: -abs(item.effect))


def test_a_planted_cause_is_found_and_an_idle_token_is_not(model, lens):
    why = lens.explain(PROMPT, " w7", against=" w8", baseline=BASELINE, boundary=[0, LAYERS])
    first, last = why.by_position(0), why.by_position(LAYERS)
    assert [p for p, effect in enumerate(first) if abs(effect) > 1e-4] == [
        why.tokens.index("<script>")
    ]
    assert [p for p, effect in enumerate(last) if effect] == [len(last) - 1]


def test_a_planted_word_is_one_item_at_the_tokens_that_matter_most(model, lens):
    book, count = codebook_of(lens), items.WORDY_TOKENS + 2
    change = 3 * book.full(1).words.directions[7].expand(count, -1)
    slope = torch.arange(1.0, count + 1)[:, None] * change
    contrast = mock.MagicMock(runner=Runner(model), batch=[0], change=lambda b: change)
    contrast.integrals[1].slope, contrast.difference.return_value = slope, torch.zeros(count, D)
    parts = items.read_fully(book, contrast, 1)
    word = parts.amounts[:, [direction.id for direction in parts.directions].index("b1.w7")]
    assert word.tolist() == pytest.approx([0, 0, *[3] * items.WORDY_TOKENS], abs=1e-2)
    channels = parts.amounts[:, : lens.rank(1)].norm(dim=1)
    assert channels[2:].max() < 0.01 * channels[:2].min()


@pytest.mark.parametrize("b", [0, 1])
def test_each_effect_is_that_of_a_fine_integral_through_the_model(model, lens, b):
    lm, count = LanguageModel(model), 200
    prompt, baseline = lm.tokens(PROMPT), lm.tokens("w9 w8 w30 w7 w6 w11")
    end, start = (state_under(model, tokens, b) for tokens in (prompt, baseline))
    line = start.lerp(end, (torch.arange(count)[:, None, None] + 0.5) / count).requires_grad_()
    hooks = [(lm.site(b), lambda state, hook: line)]
    logits = model.run_with_hooks(prompt.expand(count, -1), fwd_hooks=hooks)[:, -1]
    slope = torch.autograd.grad(logits.log_softmax(-1)[:, VOCAB.index("w7")].mean(), line)[0].sum(0)
    maps = lens.codec(b)
    expected = (lm.centre(end - start)[0] @ maps.read.T) * (slope @ maps.write)
    why = lens.explain(prompt, " w7", baseline=baseline, boundary=b, full=False, steps=np.int64(2))
    misses = [i.effect - expected[i.position, int(i.id[3:].lstrip("c"))] for i in why.top(b, None)]
    assert torch.stack(misses).abs().max() < 0.02 * expected.abs().max()


def test_a_difference_that_is_nothing_gets_no_share(model, lens):
    start = score(model, PROMPT, " w7")
    others = {f"w{n} {PROMPT[3:]}" for n in range(20, 40)}
    others = sorted(others, key=lambda other: abs(score(model, other, " w7") - start))
    slight, clear = (
        lens.explain(PROMPT, " w7", baseline=other, boundary=1) for other in (others[0], "w9 w30")
    )
    assert 1e-4 < abs(slight.balances[1].difference) < 0.1
    assert slight.balances[1].closed is None and "too small" in slight.verdict
    assert clear.balances[1].closed and "too small" not in clear.verdict


def test_without_a_baseline_every_boundary_explains_one_difference(model, lens):
    why = lens.explain(PROMPT, " w7")
    blank = [score(model, PROMPT, " w7", None, why.restore(b, top=0)) for b in why.balances]
    assert blank == pytest.approx([blank[0]] * len(blank), abs=1e-3)
    for b, balance in why.balances.items():
        assert balance.difference == pytest.approx(why.score - blank[0], abs=1e-3)
        assert sum(why.by_position(b)) == pytest.approx(balance.difference, rel=0.03, abs=0.02)


def test_the_packages_own_sentences_need_not_fit_the_context(lens, monkeypatch):
    monkeypatch.setattr(paths, "ORDINARY", ["w1 w2 w3 " * CONTEXT])
    assert lens.explain("w1 w2", boundary=1).top(1)


def contrasted(model, words, start=0):
    """A pair for each two words, with the answers whose order they change most."""
    lm, rows = LanguageModel(model), []
    for n, two in enumerate(words, start):
        prompts = [f"w{n} " * (1 + n % 2) + f"w{word} w{n + 3}" for word in two]
        with torch.no_grad():
            lead = (model(lm.tokens(prompts))[:, -1, 2:]).diff(dim=0)[0]
        rows.append((*prompts, *(f" {VOCAB[k + 2]}" for k in (lead.argmin(), lead.argmax()))))
    return bl.Pairs(rows)


@torch.no_grad()
def mean_score(model, pairs, side, hooks=()):
    tokens, mask = LanguageModel(model).batch([pair[side] for pair in pairs])
    logits = model.run_with_hooks(tokens, attention_mask=mask.long(), fwd_hooks=hooks)[:, -1]
    ids = torch.tensor([[VOCAB.index(answer.strip()) for answer in pair[2:4]] for pair in pairs])
    return -float(logits.gather(1, ids).diff().mean())


def test_a_direction_that_pairs_share_is_found_and_carries_over_to_other_pairs(model, lens):
    seen, unseen = (contrasted(model, [(40, 41), (41, 40)] * 4, start) for start in (0, 50))
    why = lens.explain(seen, boundary=[0, 1])
    best = why.top(0)[0]
    assert (best.kind, best.position) == ("question", "change 1")
    assert best.low < why.balances[0].difference < best.high
    end, start = mean_score(model, unseen, 0), mean_score(model, unseen, 1)
    restored = [mean_score(model, unseen, 1, why.restore(0, top, pairs=unseen)) for top in (0, 1)]
    assert restored == pytest.approx([start, end], abs=1e-3)
    assert mean_score(model, unseen, 0, why.remove(0, 1, pairs=unseen)) == pytest.approx(
        start, abs=1e-3
    )
    share = (mean_score(model, unseen, 1, why.restore(1, pairs=unseen)) - start) / (end - start)
    assert share == pytest.approx(1, abs=0.15)
    assert why.balances[1].closed == pytest.approx(1, abs=0.15)


def test_directions_get_no_credit_for_fitting_their_own_pairs(model, lens):
    """Each pair has its own two words, so no direction serves another pair but by chance."""
    seen, unseen = (
        contrasted(model, [(n, n + 1) for n in range(k, k + 8, 2)], k) for k in (40, 60)
    )
    why = lens.explain(seen, boundary=0)
    assert abs(why.balances[0].directions) < 0.35 * why.balances[0].difference
    assert why.top(0)[0].id == "token"
    restored = mean_score(model, unseen, 1, why.restore(0, None, pairs=unseen))
    assert restored == pytest.approx(mean_score(model, unseen, 0), abs=1e-3)


def test_a_pair_is_not_judged_by_directions_from_its_own_words(model, lens):
    pairs = contrasted(model, [(40, 41), (42, 43), (44, 45)] * 2)
    balance = lens.explain(pairs, boundary=0).balances[0]
    assert abs(balance.directions) < 0.35 * balance.difference


def test_a_streamed_data_set_gives_the_mean_and_interval_of_its_single_pairs(
    model, lens, monkeypatch
):
    pairs, options = (
        contrasted(model, [(40, 41)] * 10)[::2],
        {"boundary": 1, "full": False, "steps": 8},
    )
    monkeypatch.setattr(attribution, "SAMPLE", 2)
    monkeypatch.setattr(attribution, "BATCH_TOKENS", 10)
    why = lens.explain(pairs, **options)
    best, singles = why.top(1)[0], [lens.explain(pairs[n : n + 1], **options) for n in range(5)]
    effects = [
        i.effect
        for one in singles
        for i in one.top(1, None)
        if (i.id, i.position) == (best.id, best.position)
    ]
    assert best.effect == pytest.approx(np.mean(effects), abs=1e-3)
    interval = scipy.stats.ttest_1samp(effects, 0).confidence_interval()
    assert (best.low, best.high) == pytest.approx(interval, abs=1e-3)
    gap = mean_score(model, pairs, 0) - mean_score(model, pairs, 1)
    assert why.balances[1].difference == pytest.approx(gap, abs=1e-3)


@pytest.mark.parametrize("question", ["one", "blank", "pairs"])
def test_an_explanation_is_the_same_from_its_file(model, wide, pairs, question, tmp_path):
    asked = {"one": {"prompt": PROMPT, "baseline": "w9 [red]"}, "blank": {"prompt": PROMPT}}
    why = wide.explain(**asked.get(question, {"prompt": pairs[:3]}), boundary=[1, 2])
    if question == "pairs":
        str(why)  # which looks for passages, and the file must keep what it found
        assert any(item["passages"] for item in why.to_dict()["boundaries"][0]["items"])
    why.save(path := tmp_path / "why.json")
    again = bl.Explanation.load(path, model)
    assert (again.to_dict(), again.items) == (why.to_dict(), why.items)
    tokens = torch.tensor([asked.tokens for asked in why.questions])
    states = [state_under(model, tokens, 2, one.remove(2, None)) for one in (why, again)]
    assert torch.equal(*states) and not torch.allclose(states[0], state_under(model, tokens, 2))
    path.write_text(path.read_text().replace('"tensors": "', '"tensors": "AAAA'))
    with pytest.raises(bl.BabelError, match="damaged"):
        bl.Explanation.load(path, wide)


def test_a_direction_is_told_by_passages_with_the_word_that_it_carries(model, lens):
    why = lens.explain(contrasted(model, [(40, 41)] * 4), boundary=0)
    found = why.passages(why.top(0)[0], text=toy_text(0, 1500))
    assert found.verdict == "fits"
    assert found[0].token == "w40" and "w40" not in [passage.token for passage in found.opposite]
    assert not why.passages(why.top(0)[0], text="w1 " * 40)
    with pytest.raises(bl.BabelError, match="items"):
        why.passages("b0.q0")


@pytest.mark.parametrize("baseline", [BASELINE, None])
def test_a_channels_passages_lie_along_that_channel(lens, baseline):
    why = lens.explain(PROMPT, " w7", baseline=baseline, boundary=1, full=False)
    text = toy_text(0, 1500)
    item, found = next((i, f) for i in why.top(1) if (f := why.passages(i, text=text)))
    along = lens.lexicon[item.id].examples(lens, text, count=20)
    high, low = ({*map(str, found)} & {*map(str, side)} for side in (along, along.opposite))
    assert (bool(high), bool(low)) == (item.change > 0, item.change < 0)


def test_a_label_that_failed_its_test_is_nowhere_shown(lens):
    why = lens.explain(PROMPT, " w7", baseline=BASELINE, boundary=1)
    failed = {entry.id: entry.label for entry in lens.lexicon if not entry.meaning}
    unread = [item for item in why.top(1) if item.id in failed]
    shown = (
        str(why) + json.dumps(why.to_dict()) + str(why.plot().to_dict()) + why.to_frame().to_csv()
    )
    assert unread and all(item.label == "(unread)" for item in unread)
    assert not any(failed[item.id] in shown for item in unread)


def test_a_frame_has_every_item_with_an_id(lens):
    why = lens.explain(PROMPT, " w7", baseline="w9 [red]")
    frame = why.to_frame()
    assert list(zip(frame.id, frame.effect, strict=True)) == [(i.id, i.effect) for i in why.items]
    assert frame.notna().all(axis=None) and {"word", "dark"} < set(frame.kind)


def test_a_float64_model_is_explained_as_a_float32_one(lens, folder, pairs):
    double = bl.BabelLens.from_pretrained(tiny_model().to(torch.float64), folder)
    for question in (PROMPT, pairs[:3]):
        found, expected = (one.explain(question, boundary=1) for one in (double, lens))
        assert found.by_position(1) == pytest.approx(expected.by_position(1), abs=1e-2)


def test_widening_reads_each_pair_a_fixed_number_of_times(lens, pairs):
    with mock.patch.object(bl.Pairs, "families", new_callable=mock.PropertyMock) as families:
        families.return_value = ["first", "<i>second</i>"]
        assert lens.widen(pairs, channels=np.int64(4)).rank(1, full=True) > lens.rank(1)
    assert families.call_count == 1


def test_without_a_baseline_the_models_own_answer_is_explained(model, wide):
    why, tokens = wide.explain(PROMPT), LanguageModel(model).tokens(PROMPT)
    assert why.answer == VOCAB[int(model(tokens)[0, -1].argmax())]
    balance = why.balances[2]
    average, removed = (
        score(model, PROMPT, why.answer, None, h) for h in (why.restore(2, 0), why.remove(2))
    )
    assert why.score - average == pytest.approx(balance.difference, abs=1e-3)
    assert why.score - removed == pytest.approx(balance.patched, abs=1e-3)
    assert removed < why.score - 0.5
    padded, mask = left_padded([tokens[0], tokens[0].repeat(2)])
    logits = model.run_with_hooks(padded, attention_mask=mask, fwd_hooks=why.remove(2, mask=mask))
    assert float(logits[0, -1].log_softmax(-1)[VOCAB.index(why.answer)].detach()) == pytest.approx(
        removed, abs=1e-3
    )


@pytest.mark.parametrize("norm", ["none", "layer_norm"])
def test_an_sae_takes_the_lenss_place_with_its_error_as_the_dark_term(model, lens, norm):
    sae, lm = tiny_sae(norm), LanguageModel(model)
    why = lens.explain(PROMPT, " w7", baseline=BASELINE, sae=sae)
    ours, theirs = (lm.tokens(text) for text in (PROMPT, BASELINE))
    moved = state_under(model, theirs, 1, why.restore(1, None)) - state_under(model, theirs, 1)
    expected = state_under(model, ours, 1, bl.sae_hooks(model, sae)) - state_under(
        model, theirs, 1, bl.sae_hooks(model, sae)
    )
    assert torch.allclose(moved, lm.centre(expected), atol=1e-3)
    assert why.top(1)[0].kind == "latent"
    with pytest.raises(bl.BabelError, match="no other boundary"):
        lens.explain(PROMPT, sae=sae, boundary=2)


@pytest.mark.parametrize("family", ["neox", "Gemma 2"])
def test_other_families_are_explained_from_their_own_unnamed_fits(family, corpus):
    model = tiny_model(family)
    lens = bl.BabelLens.fit(
        model, corpus, RECIPE | {"refine": {"steps": 0}, "mix": {"sampled": 0, "builtin": 0}}
    )
    why = lens.explain(PROMPT, " w7", baseline=BASELINE)
    start = score(model, BASELINE, " w7")
    assert why.balances[1].difference == pytest.approx(
        score(model, PROMPT, " w7") - start, abs=1e-3
    )
    assert why.balances[1].patched == pytest.approx(
        score(model, BASELINE, " w7", None, why.restore(1)) - start, abs=1e-3
    )


def test_a_lens_that_grows_a_boundary_at_a_time_explains_with_what_it_has(
    model, corpus, lens, pairs, tmp_path
):
    first = bl.BabelLens.fit(model, corpus, RECIPE, out=tmp_path, boundaries=2).widen(pairs)
    assert first.rank(2, full=True) == lens.widen(pairs).rank(2, full=True)
    first.name(corpus, out=tmp_path)
    first.save(tmp_path)
    grown = bl.BabelLens.fit(model, corpus, RECIPE, out=tmp_path, boundaries=[1, 2])
    why = grown.explain(PROMPT, " w7", baseline=BASELINE)
    kinds = [{item.kind for item in why.top(b, None)} for b in why.balances]
    assert ["task" in own for own in kinds] == [False, True]
    assert {item.label for item in why.top(1, None) if item.kind == "channel"} == {"(unread)"}
    before = first.explain(PROMPT, " w7", baseline=BASELINE)
    assert [item.label for item in why.top(2)] == [item.label for item in before.top(2)]
    assert "(unread)" in str(why) and why.plot() and str(grown.read(PROMPT, full=True))
    assert [row.boundary for row in grown.kept(pairs, full=True, together=True).rows] == [None]
    assert grown.widen(pairs).read(PROMPT, full=True).tasks[1].shape[-1] > 0
    found = bl.compare(grown, tiny_sae(), corpus, RECIPE, sample=4, pairs=pairs)
    assert found.nearest is None and found.kept.share("first", 1, "codec").mean > 0

    for call in [
        lambda: first.explain(PROMPT, boundary=1),
        lambda: first.kept(pairs, 1, full=False),
        lambda: lens.kept(pairs, 1, beside={"partial": first}, full=False),
        lambda: bl.compare({"whole": lens, "partial": first}, tiny_sae(), corpus, RECIPE),
    ]:
        with pytest.raises(bl.BabelError, match="no boundary 1"):
            call()


def test_users_text_stays_text_in_the_table_the_picture_and_the_page(wide, tmp_path):
    why = wide.explain(PROMPT, " </b>", baseline=BASELINE)
    assert "[red]" in str(why) and "<script>" in str(why)
    assert "w4 w5 [red]" in why.plot().layout.title.subtitle.text.replace("<br>", " ")
    assert "<script>" not in str(why.plot().to_dict())
    page = why.report(tmp_path / "why.html", text=toy_text(0, 200)).read_text("utf-8")
    assert "&lt;/b&gt;" in page and "w2 <script>" not in page and why.top(2)[0].id in page
    assert (
        json.loads(json.dumps(why.to_dict()))["boundaries"][2]["items"][0]["effect"]
        == why.top(2)[0].effect
    )


@pytest.mark.parametrize(
    "options",
    [
        {"answer": ""},
        {"answer": 10**6},
        {"answer": " w1", "against": " w1"},
        {"baseline": PROMPT},
        {"boundary": 9},
        {"boundary": []},
        {"steps": 0},
        {"sae": 3},
    ],
)
def test_a_bad_question_is_refused(lens, options):
    with pytest.raises(bl.BabelError):
        lens.explain(PROMPT, **options)


def test_the_command_prints_the_explanation_and_writes_the_picture(
    model, lens, folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(bl, "load_model", lambda name, **_: model, raising=False)
    options = ["--baseline", BASELINE, "--boundary", "2", "--plot", str(tmp_path / "why.html")]
    result = CliRunner().invoke(
        app, ["explain", PROMPT, " w7", "--lens", str(folder), "--json", *options]
    )
    assert (
        json.loads(result.stdout)
        == lens.explain(PROMPT, " w7", baseline=BASELINE, boundary=2).to_dict()
    )
    assert (tmp_path / "why.html").exists()


@pytest.mark.gpt2
@pytest.mark.skipif(not BRIDGE, reason="the same on either host")
def test_gpt2_moves_the_cause_to_the_last_token_and_then_spells_the_name(shipped):
    why = shipped.explain(
        IOI.format("John"), " Mary", against=" John", baseline=IOI.format("Mary"), boundary=[6, 10]
    )
    early, late = (torch.tensor(why.by_position(b)) / why.balances[b].difference for b in (6, 10))
    assert early[10] > 0.8 and late[-1] > 0.8
    assert " Mary" in [item.label for item in why.top(10, 3)]
    assert " Mary" not in [item.label for item in why.top(6, None) if item.position == 14]


@pytest.mark.gpt2
@pytest.mark.skipif(not BRIDGE, reason="the same on either host")
def test_gpt2s_default_reading_keeps_behaviours_that_its_channels_lose(gpt2, shipped):
    lens, pairs = shipped, bl.Pairs.builtin()["pronoun gender"][:6]
    plain, full = (
        lens.kept(pairs, 8, **options).share("pronoun gender", 8)
        for options in ({"full": False}, {})
    )
    assert plain.mean < 0.7 and 0.85 < full.mean < 1.15
    prompt, baseline = IOI.format("John"), IOI.format("Mary")
    end, start, rebuilt, other, moved = (
        score(gpt2, text, " Mary", " John", hooks)
        for text, hooks in [
            *[(prompt, []), (baseline, [])],
            *[(prompt, lens.substitute(8)), (baseline, lens.substitute(8))],
            (baseline, lens.transplant(prompt, 8)),
        ]
    )
    shares = [(rebuilt - other) / (end - start), (moved - start) / (end - start)]
    assert shares == pytest.approx([0.97, 0.94], abs=0.03)
    assert max(lens.rank(b, full=True) - lens.rank(b) for b in lens.boundaries) <= 48


def test_a_comparison_takes_in_behaviours_and_the_full_reading(wide, corpus, pairs, tmp_path):
    sae = tiny_sae()
    found = bl.compare(wide, sae, corpus, RECIPE, sample=0, pairs=pairs, out=tmp_path)
    costs = {contender.name: contender.kl["tales"].mean for contender in found.contenders}
    assert costs["codec, full"] < costs["codec"]
    alone = wide.kept(pairs, 1, beside={"SAE": sae}, full=False)
    assert found.kept.share("first", 1, "SAE") == alone.share("first", 1, "SAE")
    assert bl.Comparison.load(tmp_path / "compare-own.json") == found
    assert "Kept" in str(found)


@pytest.mark.skipif(not BRIDGE, reason="our own code is the same on either host")
def test_every_call_keeps_to_its_device(wide, pairs, tmp_path):
    wide.save(tmp_path)
    model, sae = place(tiny_model(), "mps:0"), place(tiny_sae(), "mps:0")
    model.cfg.device = "mps:0"
    with FakeGpus():
        lens = bl.BabelLens.from_pretrained(model, tmp_path).widen(pairs[:4], channels=2)
        assert lens.kept(pairs[:4], 2, full=True).share("first", 2).mean == pytest.approx(
            1, abs=0.2
        )
        tokens = LanguageModel(model).tokens(PROMPT).repeat(30, 1)  # more than one chunk
        hooks = lens.write(lens.read(PROMPT, 3, full=True)) + lens.substitute(1, full=True)
        hooks += lens.transplant(BASELINE, 2, full=True)
        assert model.run_with_hooks(tokens, fwd_hooks=hooks).device.type == "mps"
        for options in [{}, {"baseline": "w9 [red]"}, {"baseline": BASELINE, "sae": sae}]:
            why = lens.explain(PROMPT, boundary=1, **options)
            assert why.items and why.plot() and why.restore(1)
        assert lens.explain(pairs[:3], boundary=1).restore(1, pairs=pairs[3:5])


def test_a_bfloat16_model_is_explained_in_inference_mode(lens, folder):
    short = bl.BabelLens.from_pretrained(tiny_model().to(torch.bfloat16), folder)
    with torch.inference_mode():
        found, exact = (one.explain(PROMPT, " w7", baseline=BASELINE) for one in (short, lens))
    assert found.by_position(1) == pytest.approx(exact.by_position(1), abs=0.05)
