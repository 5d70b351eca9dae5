import json
import re
import warnings

import numpy as np
import pytest
import torch
from conftest import BRIDGE, state_under, tiny_model, toy_text

import babel_lens as bl
from babel_lens.passages.passage import shipped


@pytest.fixture
def own(model, folder):
    return bl.BabelLens.from_pretrained(model, folder)


def test_a_phrase_finds_its_label_and_a_part_of_it_scores_less(own):
    own.lexicon.relabel({"b1.0": "a verb in the past-tense", "b1.1": "the past", "b1.2": "boats"})
    with warnings.catch_warnings(action="error"):
        found = own.lexicon.search("Past Tense")
    assert [entry.id for entry in found] == ["b1.0", "b1.1"]
    assert found.good and found.scores["b1.0"] > found.scores["b1.1"]
    assert "match" in str(found) and "bl.concept" not in str(found)
    assert found[:1].to_dict()["scores"] == {"b1.0": found.scores["b1.0"]}


def test_a_plural_is_found_but_his_is_no_plural_of_hi(own):
    own.lexicon.relabel({"b1.0": "his", "b1.1": "boats"})
    assert own.lexicon.search("boat")[0].id == "b1.1" and not own.lexicon.search("hi")


def test_a_search_says_that_no_channel_fits_and_refuses_a_long_query(lens):
    found = lens.lexicon.search("<b>[red]x zebra")
    assert not found and not found.good and "No channel fits '<b>[red]x zebra'" in str(found)
    assert "<b>" not in found._repr_html_() and found.to_frame().empty
    with pytest.raises(bl.BabelError, match="No channel fits"):
        found[0]
    long = " ".join(f"word{n}" for n in range(1000))
    with pytest.raises(bl.BabelError, match="up to 200 characters"):
        lens.lexicon.search(long)
    with pytest.raises(bl.BabelError, match="no channel") as error:
        lens.lexicon[long]
    assert len(str(error.value)) < 500


def test_a_label_that_failed_its_test_is_never_printed_but_the_users_own_is(own):
    failed = own.lexicon.filter(boundary=1, named=False)[0]
    tokens = torch.arange(2, 60)
    gloss = own.read(tokens, 1)
    gloss.z[1][0, 5, failed.index] = 9
    for shown in (failed, own.lexicon.filter(named=False), gloss):
        assert failed.label not in str(shown).replace("\n", "")
    assert "(unread)" in str(failed) and failed.label not in gloss.to_text()
    assert failed.label not in {*gloss.to_frame()["label"], failed.plot().layout.title.text}
    own.lexicon.relabel({failed.id: "a summary"}, source="model-labelled")
    assert "a summary" not in str(own.lexicon[failed.id]) and not own.lexicon.search("summary")
    own.lexicon.relabel({failed.id: "mine"})
    assert "mine" in str(own.lexicon[failed.id]) and "mine" in own.read(tokens, 1).to_text()


def test_a_printed_reading_has_every_strong_channel_with_a_meaning(own):
    own.lexicon.relabel(lambda entry: f"about {entry.id}." if entry.index < 5 else None)
    gloss = own.read("w1 w2 w3 w4", [1, 2])
    gloss.z[1].zero_(), gloss.z[2].zero_()
    gloss.z[1][0, :, :4] = 5  # the neighbours share them, so they set no token apart
    gloss.z[1][0, 2, 5:] = 9
    gloss.z[1][0, :, 4] = 1
    lines = str(gloss).splitlines()
    assert [sum(f"about b1.{n}." in line for line in lines) for n in range(5)] == [4, 4, 4, 4, 0]


def test_a_mechanical_label_stays_a_key(own):
    before = own.lexicon["b1.0"].label
    own.lexicon.relabel({"b1.0": "boats"})
    assert own.lexicon[before].label == "boats"


def test_a_channels_vector_is_what_one_sigma_adds(lens):
    entry, tokens = lens.lexicon["b2.1"], torch.tensor([[3, 4]])
    pushed, clean = (state_under(lens.model, tokens, 2, h) for h in (lens.steer(entry, 1), []))
    assert torch.allclose((pushed - clean)[0, 1], entry.vector(lens), atol=1e-5)


def test_examples_are_where_a_reading_is_highest(lens):
    entry, texts = lens.lexicon["b1.0"], toy_text(5, words=30).split("\n")
    found = entry.examples(lens, texts, count=4)
    rows = torch.tensor([lens.model.tokenizer.encode(f"<s> {text}") for text in texts])
    z = lens.read(rows, 1).z[1][:, 1:, 0]
    assert found[0].sigmas == pytest.approx(float(z.max()), abs=1e-2)
    assert found[0].token == " ".join(texts).split()[z.argmax()]
    assert [p.sigmas for p in found] == sorted((p.sigmas for p in found), reverse=True)
    assert len(found) == 4 and f"[[{found[0].token}]]" in str(found)
    json.dumps(found.to_dict())


def test_any_channel_has_examples_with_nothing_given(folder, monkeypatch):
    model = tiny_model()  # the shared one remembers the usual text
    lens = bl.BabelLens.from_pretrained(model, folder)
    texts = toy_text(5, words=60).split("\n")
    monkeypatch.setattr("babel_lens.passages.states.default_text", lambda lm: texts)
    rows = torch.tensor([model.tokenizer.encode(f"<s> {text}") for text in texts])
    bare = bl.BabelLens(model, lens.codebook.codec)
    failed = lens.lexicon.filter(boundary=1, named=False)[0]
    for owner, channel in [(lens, failed), (bare, *bare.codebook.entries("b1.c0"))]:
        z = owner.read(rows, 1).z[1][:, 1:, channel.index]
        (best,) = channel.examples(count=np.int64(1))
        assert best.sigmas == pytest.approx(float(z.max()), abs=1e-2)


def test_examples_read_text_that_is_longer_than_the_context(lens):
    entry = lens.lexicon["b0.0"]
    (best,) = entry.examples(lens, toy_text(6, words=400), count=1)
    (dull,) = entry.examples(lens, "w1 " * 200, count=1)
    (found,) = entry.examples(lens, "w1 " * 200 + best.token, count=1)
    assert found.token == best.token != dull.token
    for texts, message in [([], "at least one"), ([" "], "no text")]:
        with pytest.raises(bl.BabelError, match=message):
            entry.examples(lens, texts)


def test_no_shipped_example_holds_an_address_or_a_full_name():
    texts = [f"{p.before}{p.token}{p.after}" for some in shipped().values() for p in some]
    personal = re.compile(r"\w@\w+\.\w|mailto|https?:|[A-Z][a-z]+ [A-Z][a-z]")
    assert personal.search("ask Ada Lovelace") and len(texts) > 4000
    assert not list(filter(personal.search, texts))


@pytest.mark.gpt2
@pytest.mark.skipif(not BRIDGE, reason="the host makes no difference here")
def test_the_frozen_lexicon_is_labelled_and_admits_what_it_lacks(gpt2):
    lexicon = bl.BabelLens.from_pretrained(gpt2).lexicon
    named = lexicon.filter(named=True)
    assert sum(entry.label_source == "mechanical" for entry in named) < 0.02 * len(named)
    assert "past" in lexicon.search("past tense")[0].label
    assert lexicon.search("artillery")[0].id == "b6.112"
    assert all(passage.sigmas >= 2 for passage in lexicon["b6.112"].examples())
    assert not any(map(lexicon.search, ["football", "computer"]))
    assert not any(re.search(r"\(b\d+\)$", entry.label) for entry in lexicon)
