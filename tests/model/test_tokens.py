"""Chats and spelling, against what Hugging Face's tokenizers give."""

from datetime import datetime
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from conftest import tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import babel_lens as bl
from babel_lens._maths.stats import derive_seed, whole_number
from babel_lens._model import LanguageModel

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
QUESTION = {"role": "user", "content": "The capital?"}
STARTED = {"role": "assistant", "content": "It is"}


def llama_2_tokenizer():
    """It marks a space, adds one at the start of a text, and falls back on bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "i", "s", "t", "▁i", "▁is", "▁it", "▁▁"]
    merges = [("▁", "i"), ("▁i", "s"), ("▁i", "t"), ("▁", "▁")]
    return transformers.LlamaTokenizer({piece: n for n, piece in enumerate(pieces)}, merges)


def byte_tokenizer():
    """As GPT-2's, with one token that is a space and part of a character."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġæ"]
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("Ġ", "æ")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@pytest.fixture(scope="module")
def roomy():
    return tiny_model("llama", vocab_size=300)


def reading(model, tokenizer, template=TEMPLATE):
    model.tokenizer, tokenizer.chat_template = tokenizer, template
    return LanguageModel(model)


def test_a_llama_2_token_keeps_its_space(roomy):
    lm = reading(roomy, llama_2_tokenizer())
    ids = lm.tokenizer("it is   42", add_special_tokens=False).input_ids
    assert lm.spell(ids) == [" it", " is", "  ", " ", "4", "2"]
    for cut in range(1, len(ids)):
        assert lm.tokenizer.decode(ids[:cut]) + lm.decode(ids[cut:]) == "it is   42"
    assert (lm.decode([1, *ids[:2]]), lm.decode([])) == ("<s> it is", "")
    assert lm.decode(torch.tensor([1, *ids[:2], 2]), special=False) == " it is"
    assert lm.spell([299]) == ["<299>"]


@pytest.mark.parametrize("tokenizer", [llama_2_tokenizer, byte_tokenizer])
def test_part_of_a_character_is_shown_as_marked_bytes(roomy, tokenizer):
    lm = reading(roomy, tokenizer())
    ids = lm.tokenizer("a 東京", add_special_tokens=False).input_ids
    marked = ["".join(f"<0x{byte:02X}>" for byte in word.encode()) for word in "東京"]
    assert "".join(lm.spell(ids)).lstrip() == f"a {marked[0]}{marked[1]}"
    assert lm.decode(ids).lstrip() == "a 東京" and lm.decode(ids[-3:]) == "京"
    assert lm.decode(ids[:-1]).lstrip() == f"a 東{marked[1][:-6]}"


def test_a_started_answer_goes_on_in_a_prompt_and_is_closed_in_a_corpus(roomy):
    lm = reading(roomy, byte_tokenizer())
    for chat, options in [
        ([QUESTION], {"add_generation_prompt": True}),
        ([QUESTION, STARTED], {"continue_final_message": True}),
    ]:
        expected = lm.tokenizer.apply_chat_template(chat, return_dict=False, **options)
        assert lm.tokens(chat).tolist() == [expected]
    assert lm.render([QUESTION, STARTED]).endswith("[assistant]It is")
    assert lm.render([QUESTION, STARTED | {"content": ""}]) == lm.render([QUESTION])
    assert lm.render([QUESTION, {"role": "assistant", "tool_calls": [{}]}]).endswith("</s>")
    assert lm.transcript([QUESTION, STARTED]).endswith("It is</s>")


def test_content_in_parts_is_its_text(roomy):
    lm = reading(roomy, byte_tokenizer())
    parts = [{"type": "text", "text": text} for text in ("The ", "capital?")]
    assert lm.render([QUESTION | {"content": parts}]) == "[user]The capital?</s>[assistant]"
    for content in ([{"type": "image"}], [{"type": "text"}], ["Hello"], None, 7):
        with pytest.raises(bl.BabelError, match="content must be a string"):
            lm.tokens([QUESTION | {"content": content}])


def test_a_corpus_is_the_same_on_every_day_and_a_prompt_has_the_date(roomy):
    lm, found = reading(roomy, byte_tokenizer(), "{{ strftime_now('%d %b') }}" + TEMPLATE), []
    for day in (1, 2):
        with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
            clock.now.return_value = datetime(2030, 1, day)
            found.append(lm.transcript([QUESTION, STARTED]))
            assert lm.render([QUESTION]).startswith(f"0{day} Jan")
    assert found[0] == found[1]


def test_numpys_integers_are_whole_numbers():
    for value in (4, np.int64(4), np.uint8(4), torch.tensor(4)):
        assert type(number := whole_number(value, "steps", most=4)) is int and number == 4
    for value in (True, np.True_, 4.0, "4", None, -1, 5, torch.tensor([1, 2])):
        with pytest.raises(bl.BabelError, match="steps must be a whole number from 0 to 4"):
            whole_number(value, "steps", most=4)
    assert derive_seed("fit", np.int64(6)) == derive_seed("fit", 6) != derive_seed("fit", 7)
