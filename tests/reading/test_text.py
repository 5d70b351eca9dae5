"""Strings, lists of them and chats."""

import pytest
import torch
from conftest import VOCAB, tiny_model

import babel_lens as bl
from babel_lens._model import LanguageModel

TEMPLATE = (
    "<s> {% for m in messages %}{{ 'w1' if m.role == 'user' else 'w2' }} {{ m.content }} </b> "
    "{% endfor %}{{ 'w2' if add_generation_prompt }}"
)
CHAT = [{"role": "user", "content": "ship café"}]
TEXTS = ["w3 w4 ship w5", "w6"]


@pytest.fixture(scope="module")
def chatty(folder):
    model = tiny_model()
    model.tokenizer.add_special_tokens({"additional_special_tokens": ["</b>"]})
    model.tokenizer.chat_template = TEMPLATE
    return bl.BabelLens.from_pretrained(model, folder)


def words(ids):
    return " ".join(VOCAB[token] for token in ids)


def test_a_prompt_never_gets_two_bos_and_a_chat_follows_its_template(chatty):
    for prompt in (CHAT, [CHAT], "w1 ship café </b> w2", "<s> w1 ship café </b> w2"):
        assert words(chatty.read(prompt, 1).tokens[0]) == "<s> w1 ship café </b> w2"
    answered = [*CHAT, {"role": "assistant", "content": "w9"}]
    assert words(chatty.read(answered, 1).tokens[0]).endswith("w2 w9")


def test_a_tokenizer_with_no_bos_adds_none():
    model = tiny_model()
    model.tokenizer.bos_token = None
    assert words(LanguageModel(model).tokens("w1 ship")[0]) == "w1 ship"


@pytest.mark.parametrize("prompts", [TEXTS, [CHAT, "w6"]])
def test_a_list_gives_what_its_members_give_alone(chatty, prompts):
    model, hooks = chatty.model, chatty.steer("b1.0", 9, positions=-1)
    reading, price = chatty.read(prompts, 2), bl.Meter(model, prompts).kl(hooks)
    written = bl.generate(model, prompts, hooks, max_new_tokens=5)
    for row, (prompt, real) in enumerate(zip(prompts, reading.mask, strict=True)):
        assert torch.allclose(reading.z[2][row, real], chatty.read(prompt, 2).z[2][0], atol=1e-3)
        alone = bl.Meter(model, prompt).kl(hooks).per_token[0]
        assert torch.allclose(price.per_token[row, real], alone, atol=1e-4)
        assert torch.equal(
            written[row, -5:], bl.generate(model, prompt, hooks, max_new_tokens=5)[0, -5:]
        )


def test_generation_can_stop_at_the_end_of_a_turn(chatty):
    model, end = chatty.model, VOCAB.index("</b>")
    push = torch.tensor([100.0, 0]).view(2, 1, 1) * model.W_U[:, end].detach()
    hooks = bl.hooks.add(model, 3, push, positions=7)
    ids = bl.generate(model, [CHAT, CHAT], hooks, max_new_tokens=5, stop_at_eos=True)[:, 6:]
    assert ids[0, 2:].tolist() == [end, 0, 0] and 0 not in ids[1]
    alone = bl.hooks.add(model, 3, push[:1], positions=7)
    assert bl.generate(model, CHAT, alone, max_new_tokens=5, stop_at_eos=True).shape == (1, 9)
    assert bl.generate(model, CHAT, alone, max_new_tokens=5, stop_at_eos=False).shape == (1, 11)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (CHAT, "no chat template"),
        ([{"text": "w1"}], "Expected a string"),
        ([3, 4], "Expected a string"),
        ([], "no tokens"),
        (["w1", ""], "empty"),
    ],
)
def test_bad_prompts_are_explained(lens, prompt, message):
    with pytest.raises(bl.BabelError, match=message):
        lens.read(prompt)


@pytest.mark.parametrize(
    ("slip", "advice"),
    [
        (lambda lens: bl.BabelLens(lens.model, "compact"), "from_pretrained"),
        (lambda lens: bl.load_model(lens.model), "needs no loading"),
        (lambda lens: bl.generate(lens, "w1"), "lens.model"),
        (lambda lens: bl.generate(lens.model, "w1", lens.lexicon[0]), "lens.steer"),
        (lambda lens: bl.Meter(lens.model, "w1").kl(lens), "lens.steer"),
    ],
)
def test_one_object_in_anothers_place_gets_advice(lens, slip, advice):
    with pytest.raises(bl.BabelError, match=advice):
        slip(lens)
