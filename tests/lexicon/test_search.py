import json
import re
import warnings

import pytest
import torch
from conftest import BRIDGE, state_under, toy_text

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


def test_a_search_without_a_good_match_says_so(lens):
    with pytest.warns(UserWarning, match="bl.concept"):
        found = lens.lexicon.search("<script>[red] zebra")
    assert not found.good and "<script>[red] zebra" in str(found)
    assert "<script>" not in found._repr_html_()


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
    assert found[0].sigmas == pytest.approx(float(z.max()), abs=1e-4)
    assert found[0].token == " ".join(texts).split()[z.argmax()]
    assert [p.sigmas for p in found] == sorted((p.sigmas for p in found), reverse=True)
    assert len(found) == 4 and f"[[{found[0].token}]]" in str(found)
    json.dumps(found.to_dict())


def test_examples_read_text_that_is_longer_than_the_context(lens):
    entry = lens.lexicon["b0.0"]
    (best,) = entry.examples(lens, toy_text(6, words=400), count=1)
    (dull,) = entry.examples(lens, "w1 " * 200, count=1)
    (found,) = entry.examples(lens, "w1 " * 200 + best.token, count=1)
    assert found.token == best.token != dull.token
    for texts, message in [([], "at least one"), ([" "], "no text"), (None, "No examples ship")]:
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
    for word in ("computer", "anger"):
        with pytest.warns(UserWarning, match="No channel matches"):
            assert lexicon.search(word)
