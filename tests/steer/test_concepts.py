import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from conftest import (
    BRIDGE,
    RECIPE,
    D,
    left_padded,
    random_tokens,
    reference_kl,
    state_under,
    tiny_model,
    toy_text,
)

import babel_lens as bl
from babel_lens import cli
from babel_lens._model import Runner
from babel_lens.data.texts import OPENINGS
from babel_lens.steer import lessons
from babel_lens.steer.lessons import phrase_target

TEXT = random_tokens(8, 16)
FIXTURE = Path(__file__).parents[1] / "fixtures/format-1/concept.json"


@pytest.fixture(scope="module", autouse=True)
def toy_openings():
    """English is all one unknown token to the tiny models."""
    with mock.patch("babel_lens.steer.lessons.OPENINGS", toy_text(9, words=320).split("\n")):
        yield


@pytest.fixture(scope="module")
def idea(lens):
    return bl.concept(lens, "w10 w11")


@torch.no_grad()
def mass(model, ids, hooks):
    return model.run_with_hooks(TEXT, fwd_hooks=hooks)[:, 1:].softmax(-1)[..., ids].sum(-1).mean()


def test_a_bare_model_gets_more_of_the_tokens_than_random_pushes_of_the_same_cost(any_model):
    idea = bl.concept(any_model, "w10 w11")
    ids = phrase_target(Runner(any_model), "w10 w11", None).ids[:10]
    noise = torch.randn(4, D, generator=torch.Generator().manual_seed(0))
    randoms = [bl.Concept(any_model, "noise", idea.boundary, vector) for vector in noise]
    ours, opposite, *others = (
        mass(any_model, ids, one.hooks(0.1, text=TEXT)) for one in [idea, -idea, *randoms]
    )
    assert ours > max(others) and opposite < mass(any_model, ids, []) < ours
    assert all(weight.grad is None for weight in any_model.parameters())


def test_hooks_add_the_push_at_the_chosen_real_tokens(model, idea):
    tokens, mask = left_padded([TEXT[0, :3], TEXT[1, :5]])
    for positions, expected in [
        (None, [[0, 0, 0, 1, 1], [0, 1, 1, 1, 1]]),
        (0, [[0, 0, 1, 0, 0], [1, 0, 0, 0, 0]]),
    ]:
        clean, pushed = (
            state_under(model, tokens, idea.boundary, hooks, attention_mask=mask)
            for hooks in ([], idea.hooks(0.1, positions=positions, mask=mask))
        )
        sizes = (pushed - clean).norm(dim=-1, keepdim=True) / idea.vector.norm()
        assert (sizes[..., 0] > 0.1).tolist() == expected
        assert torch.allclose(pushed - clean, sizes * idea.vector, atol=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_echo_makes_a_model_slower_to_copy_in_both_directions(model, monkeypatch, sign):
    rows = torch.cat([lessons.openings(Runner(model).lm, n) for n in range(lessons.BATCHES)])
    text = torch.cat([rows, rows[:, lessons.ECHO]], 1)

    def copying(weight):
        monkeypatch.setattr(lessons, "ECHO_WEIGHT", weight)
        hooks = (sign * bl.concept(model, "w10 w11")).hooks(0.3, text=TEXT)
        log_probs = model.run_with_hooks(text, fwd_hooks=hooks)[:, :-1].log_softmax(-1)
        return log_probs.gather(2, text[:, 1:, None])[:, -3:].mean()

    assert copying(20) < copying(0)


@pytest.mark.parametrize("named", [True, False])
def test_a_lens_of_one_boundary_steers_there_and_elsewhere(model, corpus, named):
    part = bl.BabelLens.fit(model, corpus, RECIPE, boundaries=1)
    if named:
        part.name(corpus, RECIPE)
    here, elsewhere = (bl.concept(part, "w10 w11", boundary=b) for b in (1, 2))
    assert bool(here.portrait.channels) == named and not elsewhere.portrait.channels
    assert torch.allclose(elsewhere.vector, bl.concept(model, "w10 w11", boundary=2).vector)
    for hooks in (here.hooks(0.1, text=TEXT), part.steer("b1.0", nats=0.1, text=TEXT)):
        assert reference_kl(model, TEXT, hooks).mean() == pytest.approx(0.1, rel=0.05)
    if not named:
        with pytest.raises(bl.BabelError, match="no names yet"):
            part.lexicon.search("w10")


def test_examples_raise_their_own_tokens_and_not_those_that_they_are_told_from(model):
    ours, theirs = ["w10 w11 w12 w13 w14 w10"], ["w20 w21 w22 w23 w24 w20"]
    with torch.inference_mode():
        idea = bl.concept(model, examples=ours, against=theirs, boundary=2)
    reverse = bl.concept(model, "reverse", examples=theirs, against=ours, boundary=2)
    assert (idea.boundary, reverse.name) == (2, "reverse")
    ids = Runner(model).lm.encode(ours[0])
    raised, *others = (mass(model, ids, c.hooks(0.1, text=TEXT)) for c in (idea, reverse, -idea))
    assert raised > max(mass(model, ids, []), *others)
    assert idea.validation is None
    for one, own in [(idea, "w10"), (reverse, "w20")]:
        assert {"w10", "w20"} & set(one.portrait.tokens[:5]) == {own}


def test_concepts_add_negate_and_take_weights(lens, idea):
    other = bl.concept(lens, "w20")
    difference = 2 * idea - other
    assert torch.allclose(difference.vector, 2 * idea.vector + other.opposite)
    assert torch.allclose((-difference).vector, 2 * idea.opposite + other.vector)
    assert torch.equal((-1 * -idea).vector, idea.vector)
    assert torch.equal((-bl.Concept(lens, "mine", 1, idea.vector)).vector, -idea.vector)
    assert torch.equal(sum([idea, other]).vector, idea.vector + other.vector)
    assert torch.equal((idea + -other).vector, (idea - other).vector)
    with pytest.raises(bl.BabelError, match="moves nothing"):
        idea - idea
    with pytest.raises(bl.BabelError, match="same boundary"):
        bl.Concept(lens, "earlier", 1, idea.vector) + bl.Concept(lens, "later", 3, idea.vector)
    with pytest.raises(bl.BabelError, match="different checkpoints"):
        idea + bl.Concept(tiny_model(seed=1), "foreign", idea.boundary, idea.vector)


def test_a_concept_that_chose_its_boundary_is_made_again_at_anothers(lens):
    free, pinned = bl.concept(lens, "w10"), bl.concept(lens, "w20", boundary=1)
    there = bl.concept(lens, "w10", boundary=1)
    assert free.boundary == 2
    for total in (pinned + 2 * free, 2 * free + pinned):
        assert total.boundary == 1 and torch.allclose(
            total.vector, pinned.vector + 2 * there.vector
        )
    assert torch.allclose((-free + pinned).vector, there.opposite + pinned.vector)


def test_it_opens_on_the_same_weights_only(idea, tmp_path):
    idea.save(tmp_path / "my idea.json")
    again = bl.Concept.load(tmp_path / "my idea.json", tiny_model(processed=True))
    assert (again.name, again.boundary) == (idea.name, idea.boundary)
    assert torch.equal(again.vector, idea.vector)
    assert torch.cosine_similarity(again.opposite, idea.opposite, 0) > 0.9
    (-idea).save(tmp_path / "away.json")
    away = bl.Concept.load(tmp_path / "away.json", idea.model)
    assert torch.equal(away.opposite, idea.vector) and torch.equal(away.reader, -idea.reader)
    with pytest.raises(bl.BabelError, match="another checkpoint"):
        bl.Concept.load(tmp_path / "my idea.json", tiny_model(seed=1))


def test_a_portrait_finds_a_planted_channel_and_keeps_text_as_text(lens):
    entry = lens.lexicon["b2.3"]
    planted = bl.Concept(lens, "<script>[red]", 2, 4 * entry.vector(lens))
    assert planted.portrait.channels[0].id == entry.id
    assert planted.portrait.sigmas[:2] == pytest.approx([4, 0], abs=0.01)
    curve = planted.curve()
    assert curve.nats == sorted(curve.nats) and curve.probability[-1] > curve.probability[0]
    for shown in (planted, curve, planted.detect("w1 <script>")):
        assert "<script>[red]" in str(shown) and "<script>" not in shown._repr_html_()
        assert "<script>" not in shown.plot().layout.title.text
        json.dumps(shown.to_dict())


def test_detection_finds_the_token_at_which_it_was_planted(model, idea):
    tokens = TEXT[:1]
    clean = idea.detect(tokens).scores
    with model.hooks(fwd_hooks=bl.hooks.add(model, idea.boundary, 50 * idea.reader, positions=5)):
        planted = idea.detect(tokens).scores
    assert planted.argmax() == 5 and clean.argmax() != 5


def test_a_list_is_detected_as_its_texts_are_alone_and_passages_show_the_concept(model):
    idea = bl.concept(model, examples=["w10 w11 w12 w13", "w14 w12 w10"], against=["w40 w50 w60"])
    texts = ["w11 w14 w13", "w31 w45 w52 w77 w3"]
    about, other = idea.detect(texts)
    assert about.score > other.score + 1
    assert torch.allclose(about.scores, idea.detect(texts[0]).scores, atol=1e-4)
    assert about.score == pytest.approx(float(about.scores[1:].mean()))
    (best,) = idea.passages(1, text=texts)
    assert best.token.strip() == about.tokens[about.scores.argmax()]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lens: bl.concept(lens), "Give a phrase"),
        (lambda lens: bl.concept(lens, " "), "no text"),
        (lambda lens: bl.concept(lens, ["w1"]), "Give a phrase"),
        (lambda lens: bl.concept(lens, "something"), "moves nothing"),
        (lambda lens: bl.concept(lens, examples=["w1 w2"], against=["w1 w2"]), "moves nothing"),
        (lambda lens: bl.concept(lens, examples=[]), "at least one"),
        (lambda lens: bl.concept(lens, "w1 " * 100), "too long"),
        (lambda lens: bl.concept(lens, "w1", boundary=9), "no boundary 9"),
        (lambda lens: bl.concept("gpt2", "w1"), "TransformerLens model"),
        (lambda lens: bl.concept(lens, "be w1", instruction=True), "no chat template"),
        (lambda lens: lens.steer("b1.0", nats=-1), "from 0 up"),
        (lambda lens: lens.steer("b1.0", nats=float("nan")), "from 0 up"),
        (lambda lens: lens.steer("b1.0", nats=1000, text=TEXT), "No size"),
        (lambda lens: lens.steer("b1.0", 3, nats=0.1), "in place of"),
        (lambda lens: lens.steer("b1.0", 3, text="w1"), "only with nats"),
    ],
)
def test_bad_input_is_explained(lens, call, message):
    with pytest.raises(bl.BabelError, match=message):
        call(lens)


def test_the_command_steers_by_a_phrase_or_doses_a_channel(model, folder, monkeypatch, capsys):
    monkeypatch.setattr(bl, "load_model", lambda name, **_: model, raising=False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["babel-lens", "steer", "w1", "--json", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code or json.loads(capsys.readouterr().out)

    bare = run("--model", "tiny", "--concept", "w10", "--concept", "w20")
    assert bare["concept"] == "w10 + w20" and bare["plain"] != bare["steered"]
    unmoved = run("--lens", str(folder), "--concept", "w10", "--nats", "0")
    assert unmoved["plain"] == unmoved["steered"]
    channel = run("--lens", str(folder), "--channel", "b1.0")
    assert channel["sigmas"] > 0 and channel["plain"] != channel["steered"]
    assert "either --concept" in run()


@pytest.mark.gpt2
@pytest.mark.skipif(not BRIDGE, reason="the host makes no difference here")
def test_gpt2_talks_about_volcanoes_and_a_stored_concept_keeps_it_off_them(gpt2, monkeypatch):
    monkeypatch.setattr("babel_lens.steer.lessons.OPENINGS", OPENINGS)
    idea, stored = bl.concept(gpt2, "volcanoes"), bl.Concept.load(FIXTURE, gpt2)
    assert (stored.name, stored.boundary) == ("volcanoes", 4)
    assert any("volcan" in token for token in stored.portrait.tokens[:5])

    def chance(prompt, one=None):
        hooks = (
            bl.hooks.add(gpt2, one.boundary, one.vector, positions=slice(1, None)) if one else []
        )
        logits = gpt2.run_with_hooks(prompt, fwd_hooks=hooks)[0, -1]
        return logits.softmax(-1)[gpt2.to_single_token(" volcano")]

    plain, leading = "We talked about the", "Lava and ash poured out of the erupting"
    assert chance(plain, idea) > 20 * chance(plain)
    assert chance(leading) > max(0.1, 4 * chance(leading, -stored))
    found = idea.detect("She sat at her desk and read about the eruption")
    assert found.scores[-1] > found.scores[:-1].max() + 2
