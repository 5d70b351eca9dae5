"""The shipped text, and the builtin corpus that a model's own samples extend."""

from collections import Counter

import pytest
import torch
from conftest import VOCAB, tiny_model, toy_text

import babel_lens as bl
import babel_lens.data.texts as sampling
from babel_lens._model import LanguageModel
from babel_lens.data.corpora import BuiltinText, Text
from babel_lens.data.recipe import Recipe, SplitSettings
from babel_lens.data.texts import HERE, shipped_documents, shipped_requests

SPLITS = SplitSettings(block=32, validation=4, holdout=4)
PROSE = BuiltinText(toy_text(0, 1500))
# The system prompt is <script>, and a reply stands between [red] and </b>.
TEMPLATE = (
    "<script> {% for m in messages %}{% if m.role == 'user' %}{{ m.content }} [red] "
    "{% else %}{{ m.content }} </b> {% endif %}{% endfor %}"
)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path)
    monkeypatch.setattr(sampling, "shipped_requests", lambda: [f"w{n} w1" for n in range(90)])
    return tmp_path / "babel-lens/samples"


def chat_model(seed=0):
    lm = LanguageModel(tiny_model(seed=seed))
    lm.tokenizer.chat_template = TEMPLATE
    return lm


def test_every_stretch_of_the_shipped_text_has_every_genre():
    texts, genres = shipped_documents(), [p.read_text("utf-8") for p in HERE.glob("english/*")]
    assert len(set(texts)) == len(texts) and len(set(shipped_requests())) == 160
    assert Counter(" ".join(texts).split()) == Counter(" ".join(genres).split())
    for start in range(0, len(texts) - 60, 60):
        assert all(any(text in genre for text in texts[start : start + 60]) for genre in genres)


def test_samples_extend_the_fit_split_and_the_holdout_stays_the_shipped_text(model):
    lm, large = LanguageModel(model), SplitSettings(block=32, validation=11, holdout=12)
    ours, plain = PROSE.split(lm, large), Text(PROSE.text).split(lm, large)
    assert len(ours.fit) > 1.1 * len(plain.fit)
    assert len(BuiltinText("w1 w2").split(lm, large).fit) >= 23
    assert ours.hashes()["holdout"] == plain.hashes()["holdout"]
    is_shipped = [row in plain.fit.tolist() for row in ours.fit.tolist()]
    assert sum(is_shipped) == len(plain.fit) and len(set(is_shipped[-8:])) == 2


def test_a_chat_models_text_is_its_replies_under_one_system_prompt(monkeypatch):
    lm, (system, turn) = chat_model(), map(VOCAB.index, ["<script>", "[red]"])
    monkeypatch.setitem(sampling.SETTINGS, "top_k", 1)
    asked, answered = sampling.own_chats(lm, 1)[0]
    ids = lm.tokenizer.encode("<script> w0 w1 [red]", add_special_tokens=False)
    for _ in range(5):
        ids.append(int(lm.model(torch.tensor([ids]))[0, -1].argmax()))
    assert asked["content"] == "w0 w1" and answered["role"] == "assistant"
    assert answered["content"].split()[:5] == [VOCAB[token] for token in ids[4:]]

    monkeypatch.setattr(sampling, "_written", lambda runner, rows, seed: ["w5 w6 w7"] * len(rows))
    splits = BuiltinText("w9 " * 999).split(chat_model(seed=1), SPLITS)
    assert (splits.fit == system).sum() == 1
    assert all(turn in row for row in [*splits.validation, *splits.holdout])


def test_samples_are_seeded_cached_and_blind_to_hooks(cache, monkeypatch):
    first = sampling.own_chats(chat_model(), 40)
    assert first[:8] == sampling.own_chats(chat_model(), 8) != sampling.own_chats(chat_model(1), 8)
    for path in cache.rglob("*.json"):
        path.unlink()
    torch.manual_seed(5)
    with (lm := chat_model()).model.hooks(fwd_hooks=[(lm.site(1), lambda x, hook: -x)]):
        assert sampling.own_chats(lm, 40) == first
    monkeypatch.setattr(sampling, "generate", lambda *_, **__: pytest.fail("It wrote again."))
    assert sampling.own_chats(chat_model(), 40) == first


@pytest.mark.gpt2
def test_the_shipped_text_is_enough_for_the_frozen_codecs_splits(gpt2, cache):
    prose = bl.Corpus.builtin().regimes["prose"]
    splits = prose.split(LanguageModel(gpt2), Recipe.load("compact").splits)
    assert 30_000 < splits.fit.numel() < 40_000 and not list(cache.rglob("*.json"))
