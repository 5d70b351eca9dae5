"""Passages lie along their direction, read well, and are shown only if a patch bears them out."""

import random
import re
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from conftest import WORDS, D, state_under, tiny_model
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import babel_lens as bl
from babel_lens._jobs import storage
from babel_lens._model import LanguageModel, Runner
from babel_lens.data.texts import windows
from babel_lens.passages import Passages, PassageTest, find_passages, finding
from babel_lens.passages.passage import excerpt

TOPIC, OTHERS = WORDS[40:46], WORDS[46:92]
PLANTED = torch.tensor([1.0, -1.0]).repeat(D // 2) / D**0.5


def sentences(words, count=150, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(words, k=rng.randint(8, 30))) for _ in range(count)]


@pytest.fixture(scope="module")
def runner():
    """w40 to w45 are w60 to w65 plus one direction, by which every contrast here is scored."""
    model = tiny_model(seed=3)
    for weight in (model.W_E.data, model.W_pos.data):
        weight -= (weight @ PLANTED)[:, None] * PLANTED
    topic, twins = (LanguageModel(model).encode(" ".join(w)) for w in (TOPIC, WORDS[60:66]))
    model.W_E.data[topic] = model.W_E.data[twins] + 4 * PLANTED
    return Runner(model)


def contrast_of(runner, prompts, baselines):
    ours, theirs = (runner.lm.tokens(side) for side in (prompts, baselines))
    change = state_under(runner.lm.model, ours, 0) - state_under(runner.lm.model, theirs, 0)
    last = torch.full([len(ours)], ours.shape[1] - 1)
    return PassageTest(theirs, last, change[:, -1], lambda final: final[:, -1] @ PLANTED)


def asked(runner, text, prompts=("w1 w40",), baselines=("w1 w60",), **options):
    contrast = contrast_of(runner, list(prompts), list(baselines))
    return find_passages(runner, 0, "topic", test=contrast, text=text, **options)


WITH_TOPIC = sentences(OTHERS) + [f"w50 w7{n} {word} w61" for n in range(2) for word in TOPIC]


def test_passages_that_carry_the_change_fit(runner):
    found = asked(runner, WITH_TOPIC)
    assert found.verdict == "fits" and len(found) == 5
    assert {passage.token.strip() for passage in found} <= set(TOPIC)
    assert len({passage.token for passage in found}) > 2
    assert all(passage.effect > found.chance > 0 for passage in [*found, *found.opposite])
    assert [p.sigmas for p in found] == sorted((p.sigmas for p in found), reverse=True)


@pytest.mark.parametrize("text", [sentences(OTHERS), sentences(OTHERS, seed=1), "w1 " * 40, "w1"])
def test_no_passage_fits_in_a_text_that_lacks_the_change(runner, text):
    found = asked(runner, text)
    assert (found.verdict, list(found), found.opposite) == ("no passage fits", [], [])
    assert "no passage fits" in str(found) and found.brief() == "no passage fits"
    assert list(found.to_frame().columns) == ["before", "token", "after", "sigmas", "effect"]


def test_the_gradient_alone_makes_no_passage_fit(runner):
    """These changes do nothing, but some passages lie along them and along the gradient too."""
    contrast, rng = contrast_of(runner, ["w1 w40"], ["w1 w60"]), torch.Generator().manual_seed(0)
    state = state_under(runner.lm.model, contrast.baselines, 0)
    shift = torch.zeros(1, 1, D, requires_grad=True)
    (slope,) = torch.autograd.grad(finding._scores(runner, 0, contrast, state, shift).sum(), shift)
    changes, unit = 0.02 * torch.randn(8, 1, D, generator=rng), slope[0, 0] / slope.norm()
    idle = [replace(contrast, change=x - (x @ unit)[:, None] * unit) for x in changes]

    def fitting():
        return sum(bool(find_passages(runner, 0, "", test=c, text=WITH_TOPIC)) for c in idle)

    assert fitting() <= 1
    with mock.patch.multiple(finding, IDLE=-1, ALIKE=-1):
        assert fitting() >= 7


def test_pairs_that_face_the_other_way_add_to_the_first(runner):
    def score(final):  # the second pair's answers have changed places too
        return final[:, -1] @ PLANTED * torch.tensor([1, -1]).repeat(len(final) // 2)

    pairs = replace(contrast_of(runner, ["w1 w40", "w2 w61"], ["w1 w60", "w2 w41"]), score=score)
    found = find_passages(runner, 0, "", test=pairs, text=WITH_TOPIC)
    assert len(found) == 5 and {passage.token.strip() for passage in found} <= set(TOPIC)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_direction_of_its_own_is_turned_towards_the_prompt(runner, sign):
    found = asked(runner, WITH_TOPIC, read=sign * PLANTED, count=np.int64(7))
    assert len(found) == 7 and {passage.token.strip() for passage in found} <= set(TOPIC)


def test_an_effect_is_that_of_a_patch_in_the_model_itself(runner):
    model, contrast = runner.lm.model, contrast_of(runner, ["w1 w2 w40"], ["w1 w2 w60"])
    shifts, baseline = torch.randn(3, 1, D), state_under(model, contrast.baselines, 1)
    contrast = replace(contrast, position=torch.tensor([2]))

    def add(shift, state, hook):
        return state + (torch.arange(4) == 2)[:, None] * shift

    hooks = [[("blocks.1.hook_resid_pre", partial(add, shift))] for shift in shifts]
    expected = [state_under(model, contrast.baselines, 3, one)[0, -1] @ PLANTED for one in hooks]
    found = finding._scores(runner, 1, contrast, baseline, shifts)
    assert torch.allclose(found, torch.stack(expected), atol=1e-4)


def test_it_works_where_gradients_are_off(runner):
    expected = asked(runner, WITH_TOPIC)
    with torch.inference_mode():
        assert asked(runner, WITH_TOPIC) == expected


def test_a_plain_direction_gives_the_highest_and_the_lowest_token(any_model):
    lm, texts, read = LanguageModel(any_model), sentences(WORDS[:92], 6), PLANTED
    rows = list(windows(lm, texts))
    values = torch.cat([state_under(any_model, row[None], 2)[0, 1:] @ read for row in rows])
    words = " ".join(texts).split()
    found = find_passages(Runner(any_model), 2, "", read=read, mean=torch.zeros(D), text=texts)
    assert found.verdict == "untested" and found[0].effect is None
    for passage, at in [(found[0], values.argmax()), (found.opposite[0], values.argmin())]:
        assert passage.token.strip() == words[at]
        assert passage.sigmas == pytest.approx(float(values[at]), abs=5e-3)


def test_copies_of_a_sentence_count_once(runner):
    copies = [f"w6{n} w70 w71 w40 w72 w73" for n in range(8)] + ["w50 w41 w51"] * 3
    found = find_passages(runner, 1, "", read=PLANTED, text=copies + sentences(OTHERS, 9))
    assert sorted(p.token.strip() for p in found if p.token.strip() in TOPIC) == ["w40", "w41"]


def test_a_result_is_plain_data_and_its_text_is_no_markup(runner):
    found = find_passages(runner, 1, "[red]", read=PLANTED, text="<script> [red] w40 </b>")
    assert TypeAdapter(Passages).validate_python(storage.plain(found)) == found
    assert "[red] w40" in str(found).replace("[[", "").replace("[red]w40", "[red] w40")
    assert "<script>" not in found._repr_html_()


@pytest.mark.parametrize("wrong", [{"count": 0}, {"count": 1.5}, {"text": " "}, {"text": [3]}])
def test_bad_input_is_named(runner, wrong):
    with pytest.raises(bl.BabelError, match=next(iter(wrong))):
        find_passages(runner, 1, "", read=PLANTED, **{"text": "w1 w2"} | wrong)


@pytest.fixture(scope="module")
def bytewise():
    """Each byte is a token, so every word and every character beyond ASCII has several."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    lm = LanguageModel(tiny_model())
    lm.model.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    return lm


@given(text=st.text("aé日😀 \n", min_size=1, max_size=30))
def test_an_excerpt_is_whole_characters_of_its_text(bytewise, text):
    row = [0, *bytewise.encode(text).tolist()]
    for at in range(1, len(row), 3):
        before, token, after = excerpt(bytewise, row, at)
        assert len(token) == 1 and before + token + after in text
        assert token == text.encode()[:at].decode(errors="ignore")[-1:] or not token.isascii()


def test_an_excerpt_is_whole_words(bytewise):
    text = "one of the cats sat on a mat by my old red door to see if it was to be let in"
    row = [0, *bytewise.encode(text).tolist()]
    for at in range(1, len(row)):
        assert set("".join(excerpt(bytewise, row, at)).split()) <= set(text.split())


@pytest.mark.gpt2
def test_gpt2_shows_women_for_a_girl_against_a_boy(gpt2):
    runner = Runner(gpt2)
    text = ["The train was late.", "He fed the goats and went to bed.", "Prices rose in May."]
    text += ["My brother thinks that it will rain.", "My sister said that the door was locked."]
    text += ["The court rejected the appeal.", "The woman smiled because the bus had come."]
    text += ["Add the flour and stir for two minutes.", "The queen (who was ill) has already left."]
    ours, theirs = (runner.lm.tokens(f"The {who} said that") for who in ("girl", "boy"))
    change = state_under(gpt2, ours, 8) - state_under(gpt2, theirs, 8)
    pronouns = runner.lm.encode(" she he")

    def score(final):
        return runner.head.logits(runner.head.norm(final[:, -1]))[:, pronouns].diff()[:, 0]

    contrast = PassageTest(theirs, torch.tensor([4]), change[:, -1], score)
    found = find_passages(runner, 8, "", test=contrast, text=text, count=2)
    assert found and all(
        re.search(r"(?i)\b(sister|woman|queen)\b", p.before + p.token) for p in found
    )
    assert found.opposite and all(passage.sigmas < 0 for passage in found.opposite)
