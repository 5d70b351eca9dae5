import json
from unittest import mock

import pytest
import torch
from conftest import random_tokens, tiny_model, toy_text

import babel_lens as bl
from babel_lens._model import Runner
from babel_lens.steer import examples
from babel_lens.steer.making import Maker
from babel_lens.steer.side_by_side import continue_both

TEMPLATE = (
    "{% for m in messages %}{{ 'w0' if m.role == 'user' else 'w1' }} {{ m.content }} <s> "
    "{% endfor %}{% if add_generation_prompt %}w1 {% endif %}"
)
REQUESTS = toy_text(1, words=80).split("\n")
PLAIN = [line[:15].rsplit(maxsplit=1)[0] for line in toy_text(2, words=80).split("\n")]
SHIPS = [f"ship {reply}" for reply in PLAIN]


def chat(request, reply=None):
    turns = {"user": request, "assistant": reply}
    return [{"role": role, "content": text} for role, text in turns.items() if text]


@pytest.fixture(scope="module")
def talker():
    model = tiny_model("llama")
    model.tokenizer.chat_template = TEMPLATE
    with mock.patch("babel_lens.steer.lessons.OPENINGS", toy_text(9, words=320).split("\n")):
        yield model


@pytest.fixture(scope="module")
def ships(talker):
    ours, theirs = (list(map(chat, REQUESTS, side)) for side in (SHIPS, PLAIN))
    return bl.concept(talker, "ships", examples=ours, against=theirs[::-1])


@torch.no_grad()
def chance_of(model, word, hooks):
    """As the first word of a reply, to requests that no example has."""
    rows = Runner(model).lm.tokens([chat(line) for line in toy_text(7, words=120).split("\n")])
    probs = model.run_with_hooks(rows, fwd_hooks=hooks)[:, -1].softmax(-1)
    return float(probs[:, model.tokenizer.convert_tokens_to_ids(word)].mean())


def test_pairs_of_chats_teach_a_behaviour_in_both_directions(talker, ships):
    more, less = (one.hooks(0.3, text=random_tokens()) for one in (ships, -ships))
    plain = chance_of(talker, "ship", [])
    assert chance_of(talker, "ship", more) > 3 * max(plain, chance_of(talker, "ship", less))
    firsts = [reply.split()[0] for reply in PLAIN[:3]]
    before, after = (sum(chance_of(talker, w, hooks) for w in firsts) for hooks in ([], less))
    assert after > before
    seen = ships.validation
    assert (seen.count, seen.preferred) == (2, 2) and seen.gain > 0
    assert "2 of 2 pairs" in str(seen)


def test_pairs_that_are_set_aside_choose_the_boundary_and_are_not_trained_on(talker, ships):
    misleading = [PLAIN[n] if n % 4 == 3 else SHIPS[n] for n in range(8)]
    partners = [SHIPS[n] if n % 4 == 3 else PLAIN[n] for n in range(8)]
    fooled = bl.concept(talker, examples=misleading, against=partners, requests=REQUESTS)
    assert fooled.boundary == ships.boundary and torch.allclose(fooled.vector, ships.vector)
    assert fooled.validation.preferred == 0
    with mock.patch("babel_lens.steer.making.DEPTHS", (0, 0.4, 1)):
        wide = bl.concept(talker, examples=SHIPS, against=PLAIN, requests=REQUESTS)
    tried = wide.validation.tried
    assert list(tried) == [0, 1, 3] and tried[wide.boundary] == max(tried.values())


def test_only_the_last_reply_counts_with_the_token_that_ends_it(talker):
    lm = Runner(talker).lm
    reply = examples.last_reply(lm, chat("w5", "w6") + chat("w7", "w8 w9"))
    assert lm.spell(reply.ids.tolist()) == ["w8", "w9", "<s>"]
    assert lm.spell(reply.lead.tolist())[-4:] == ["w0", "w7", "<s>", "w1"]


def test_chats_are_detected_by_their_replies(ships):
    shown, asked = ships.detect([chat("w3 w4", "ship w5 w6"), chat("ship w4", "w7 w5 w6")])
    assert shown.score > asked.score
    assert shown.score == pytest.approx(float(shown.scores[-4:].mean()))
    assert ships.detect(chat("w3 w4")).tokens == ["w0", "w3", "w4", "<s>", "w1"]


def test_a_behaviour_is_stored_with_both_directions_and_without_its_examples(ships, tmp_path):
    ships.save(tmp_path / "ships.json")
    again = bl.Concept.load(tmp_path / "ships.json", ships.model)
    assert torch.equal(again.opposite, ships.opposite) and again.validation == ships.validation
    assert torch.equal(again.reader, ships.reader)
    assert PLAIN[0] not in (tmp_path / "ships.json").read_text()


def scripted(monkeypatch, obeys):
    """A random model obeys nothing, so its replies are written for it."""

    def replies(runner, chats):
        told = "\n\n" in chats[0][-1]["content"]
        texts = [obeys(n) if told else PLAIN[n] for n in range(len(chats))]
        return [examples.last_reply(runner.lm, chat("w2", text)) for text in texts]

    monkeypatch.setattr(examples, "_own_replies", replies)
    monkeypatch.setattr(examples, "_choices", lambda runner, some: [None] * len(some))


def test_an_instructions_pairs_know_where_it_changed_the_models_choice(talker):
    pairs = examples.instructed_pairs(Runner(talker), "w10 w11", None, ["w3 w4", "w5 w6"])
    for told, _ in pairs:
        untold = talker(told.row[None, :-1])[0, len(told.lead) - 1 :].argmax(-1)
        assert torch.equal(told.rivals, untold)
    assert any((told.rivals != told.ids).any() for told, _ in pairs)


@pytest.mark.filterwarnings("error")
def test_an_instruction_is_learnt_from_the_models_replies_and_a_ban_from_its_reverse(
    talker, ships, monkeypatch
):
    scripted(monkeypatch, SHIPS.__getitem__)
    told = bl.concept(talker, "begin with ship", requests=REQUESTS)
    assert torch.allclose(told.vector, ships.vector)
    banned = bl.concept(talker, "Never begin with ship", requests=REQUESTS)
    assert torch.allclose(banned.vector, ships.opposite)
    assert bl.concept(talker, "begin w10 w11", instruction=False).validation is None


def test_an_instruction_that_the_model_ignores_is_said_to_be(talker, monkeypatch):
    scripted(monkeypatch, PLAIN.__getitem__)
    with pytest.raises(bl.BabelError, match="does not follow 'be brief' even when prompted"):
        bl.concept(talker, "be brief", requests=REQUESTS)
    scripted(monkeypatch, lambda n: PLAIN[n - 1])
    with pytest.warns(UserWarning, match="does not follow 'be brief' even when prompted") as said:
        bl.concept(talker, "be brief", requests=REQUESTS)
    assert said[0].filename == __file__


def test_a_ban_on_a_subject_is_its_negation(talker):
    banned, topic = (bl.concept(talker, words) for words in ("never mention w10.", "w10"))
    assert banned.name == "never mention w10." and torch.equal(banned.vector, topic.opposite)
    # To a random model, a phrase stands for other tokens than its own.
    tokens, ids = random_tokens(), topic.portrait.token_ids
    lure, ban = (one.hooks(0.3, text=tokens) for one in (topic, banned))
    lured, held = (talker.run_with_hooks(tokens, fwd_hooks=h) for h in (lure, lure + ban))
    assert held.softmax(-1)[..., ids].sum() < 0.9 * lured.softmax(-1)[..., ids].sum()


def test_a_chat_is_continued_side_by_side_at_the_dose_of_its_own_replies(talker):
    asked = chat("w3 w4 w5")
    idea = bl.concept(talker, examples=list(map(chat, REQUESTS[:2], SHIPS)))
    both = continue_both(talker, asked, idea.hooks(0.3, prompt=asked), 32, 0.7, 0)
    assert both.plain != both.steered and "<s>" not in both.plain + both.steered
    assert both.kl == pytest.approx(0.3, rel=0.5)
    assert json.loads(json.dumps(both.to_dict()))["prompt"] == asked


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"examples": [chat("w1")]}, "end with the assistant's reply"),
        ({"examples": [chat("w1", "w2"), "w3"]}, "all as texts, or all as chats"),
        ({"examples": [chat("w1", "w2")], "against": [chat("w1", "w2")]}, "moves nothing"),
        ({"examples": ["w1", "w2", "w3"], "requests": ["w4", "w5"]}, "one reply to each"),
        ({"phrase": "w1", "against": [chat("w1", "w2")]}, "other phrases"),
    ],
)
def test_bad_chats_are_explained(talker, given, message):
    with pytest.raises(bl.BabelError, match=message):
        bl.concept(talker, **given)


@pytest.mark.parametrize("first", ["w1 " * 50, " "])
def test_a_long_or_blank_text_does_not_shift_the_later_pairs(model, first, monkeypatch):
    monkeypatch.setattr(Maker, "_from_pairs", learn := mock.Mock(side_effect=StopIteration))
    with pytest.raises(StopIteration):
        bl.concept(model, examples=[first, "w3", "w5"], against=["w2", "w4", "w6"])
    spelt = [[model.tokenizer.decode(one.ids[0]) for one in p] for p in learn.call_args.args[1]]
    assert spelt == [["w1", "w2"]] * (2 if first.strip() else 0) + [["w3", "w4"], ["w5", "w6"]]


def test_a_sum_can_move_to_join_a_concept_at_a_given_boundary(model):
    a, b, c = (
        bl.concept(model, "w8"),
        bl.concept(model, "w13"),
        bl.concept(model, "w18", boundary=0),
    )
    assert a.boundary != 0 and torch.allclose((a + b + c).vector, (c + a + b).vector, atol=1e-5)
