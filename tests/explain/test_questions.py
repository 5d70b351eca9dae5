"""The tokens that a question scores, against Hugging Face's tokenizer and the model's logits."""

from functools import cache

import numpy as np
import pytest
import torch
import transformers
from conftest import RECIPE, tiny_model
from hypothesis import given
from hypothesis import strategies as st

import babel_lens as bl
from babel_lens._model import LanguageModel, Runner
from babel_lens.explain.questions import Layout, ask, batches, partners, remarks

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
CHAT = [{"role": "user", "content": "it?"}]


@pytest.fixture(scope="module")
def llama():
    """With a Llama 2 tokenizer: it marks a space, starts a text with one, and splits digits."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "i", "s", "t", "▁i", "▁is", "▁it", "it"]
    merges = [("▁", "i"), ("▁i", "s"), ("▁i", "t"), ("i", "t")]
    model = tiny_model("llama", vocab_size=300)
    model.tokenizer = transformers.LlamaTokenizer({p: n for n, p in enumerate(pieces)}, merges)
    model.tokenizer.chat_template, model.tokenizer.pad_token = TEMPLATE, "<unk>"
    return LanguageModel(model)


def scores(lm, questions, tokens=1024):
    runner, found = Runner(lm.model), torch.zeros(len(questions))
    for batch in batches(lm, questions, tokens):
        found[batch.numbers] = batch.score(runner.head, runner.record(batch.tokens).states[-1])
    return found


@torch.no_grad()
def log_probs(lm, ids):
    return lm.model(torch.tensor([ids]))[0, -1].log_softmax(-1)


@pytest.mark.parametrize(
    ("prompt", "answer", "whole"),
    [
        (CHAT, "it", "[user]\nit?</s>[assistant]\nit"),
        (
            [*CHAT, {"role": "assistant", "content": "is"}],
            " it",
            "[user]\nit?</s>[assistant]\nis it",
        ),
        ("it is", " 42", "it is 4"),
        ("it is ", "42", "it is 4"),
        ("it is ", "it", "it is it"),
    ],
)
def test_the_token_that_is_scored_is_the_one_that_follows_in_the_text(llama, prompt, answer, whole):
    *before, token = llama.tokenizer(whole, add_special_tokens=False).input_ids
    (question,) = ask(llama, prompt, answer)
    assert (question.tokens[-len(before) :], question.answer) == (before, [token])
    assert len(question.tokens) - len(before) <= isinstance(prompt, str)  # at most a BOS
    expected = log_probs(llama, question.tokens)[token]
    assert torch.allclose(scores(llama, [question]), expected, atol=1e-4)


def test_an_ending_is_not_merged_into_its_word_or_given_a_space(llama):
    (question,) = ask(llama, "is i", "t", "s")
    assert llama.decode(question.tokens).endswith(" is i")
    assert llama.spell(question.answer + question.against) == ["t", "s"]


def test_answers_are_compared_where_they_first_differ(llama):
    (question,) = ask(llama, "it", " 421", " 43", "is")
    assert [llama.decode(ids[-3:]) for ids in (question.tokens, question.baseline)] == [
        " it 4",
        " is 4",
    ]
    assert llama.spell(question.answer + question.against) == ["2", "3"]
    assert "' 421' has several tokens, of which '2' is scored." in remarks(llama, question)
    assert not remarks(llama, *ask(llama, "it", " is", " it"))
    with pytest.raises(bl.BabelError, match="part ways"):
        ask(llama, "it", " 42", " 4")


def test_a_set_of_answers_is_scored_by_its_whole_probability(llama):
    later, earlier = ([f" {n}" for n in years] for years in (range(36, 60), range(10, 36)))
    (question,) = ask(llama, "it is", later, earlier)
    found = log_probs(llama, question.tokens).exp()
    # A 3 may begin either, so it tells nothing.
    ours, theirs = (found[[3 + ord(digit) for digit in digits]].sum() for digits in ("45", "12"))
    assert torch.allclose(scores(llama, [question]), (ours / theirs).log(), atol=1e-4)
    assert "left out" in remarks(llama, question)[0]


def test_an_answer_may_be_an_id_as_argmax_gives_it(llama):
    for answer in (torch.tensor(7), torch.tensor([7]), np.int64(7)):
        assert ask(llama, "it", answer)[0].answer == [7]
    for answer in (torch.tensor(7.5), [], True, [" it", ""]):
        with pytest.raises(bl.BabelError, match="a token id"):
            ask(llama, "it", answer)


@pytest.mark.parametrize("tokens", [1, 1024])
def test_pairs_of_any_length_get_their_own_scores_in_batches(llama, tokens):
    rows = [("it " * n + "is", CHAT, [" it", " is"] if n % 2 else " it", "s") for n in (3, 0, 2)]
    questions = ask(llama, bl.Pairs(rows))
    expected = [
        found[q.answer].logsumexp(0) - found[q.against][0]
        for q in questions
        for found in [log_probs(llama, q.tokens)]
    ]
    assert torch.allclose(scores(llama, questions, tokens), torch.stack(expected), atol=1e-4)
    with pytest.raises(bl.BabelError, match="their own answers"):
        ask(llama, bl.Pairs(rows), " it")


def test_a_token_is_paired_with_its_like_across_several_changes():
    prompt = [
        "<s>",
        "Then",
        "Mary",
        "and",
        "John",
        "went",
        ",",
        "and",
        "John",
        "gave",
        "a",
        "drink",
        "to",
    ]
    baseline = [
        "<s>",
        "Then",
        "Mary",
        "and",
        "John",
        "went",
        ",",
        "and",
        "Mary",
        "gave",
        "a",
        "big",
        "cold",
        "drink",
        "to",
    ]
    assert [baseline[n] for n in partners(prompt, baseline)][8:] == [
        "Mary",
        "gave",
        "a",
        "drink",
        "to",
    ]
    assert partners([0, 1, 2, 3, 4], [0, 3, 2, 1, 4]) == [0, 1, 2, 3, 4]
    assert partners([0, 1, 7, 8, 3, 4], [0, 1, 2, 3, 4]) == [0, 1, 2, 2, 3, 4]


@given(*[st.lists(st.integers(0, 2), max_size=7)] * 2)
def test_the_pairing_needs_the_fewest_edits(one, other):
    @cache
    def fewest(i, j):
        if not i or not j:
            return i + j
        replaced = fewest(i - 1, j - 1) + (one[i - 1] != other[j - 1])
        return min(replaced, fewest(i - 1, j) + 1, fewest(i, j - 1) + 1)

    ours, theirs = [8, *one, 9], [8, *other, 9]
    found = partners(ours, theirs)
    paired = {partner: token for token, partner in zip(ours, found, strict=True)}
    replaced = sum(theirs[partner] != token for partner, token in paired.items())
    assert found == sorted(found)
    assert replaced + len(ours) + len(theirs) - 2 * len(paired) == fewest(len(one), len(other))


def test_tokens_are_matched_by_index_or_else_by_role(model):
    texts = ["w1 {} w3 w4", "w2 {} w3 w5", "w1 w1 w1 {} w3 w3 w4"]
    rows = [(text.format("w8"), text.format("w9"), " w6", " w7") for text in texts]
    questions = ask(LanguageModel(model), bl.Pairs(rows))
    even, mixed = Layout.of(questions[:2]), Layout.of(questions)
    assert even.positions == [0, 1, 2, 3, 4]
    assert even.slots(questions[2]) == [0, 0, 0, 1, 2, 3, 3, 4]
    assert mixed.positions == ["start", "change 1", "after change 1", "last"]
    assert mixed.slots(questions[2]) == [0, 0, 0, 0, 1, 2, 2, 3]


def test_changes_that_only_some_pairs_have_join_the_last_that_all_have(model, lens):
    texts = ["w9 {0} w5 w6", "w9 {0} w5 w6 w7 {0} w8 w5"]
    pairs = bl.Pairs([(text.format("w1"), text.format("w2"), " w3", " w4") for text in texts])
    once, twice = ask(LanguageModel(model), pairs)
    mixed, own = Layout.of([once, twice]), Layout([*range(9)], twice.roles(1), 1)
    assert mixed.positions == ["start", "change 1", "after change 1", "last"]
    assert mixed.slots(twice) == [0, 0, 1, 2, 2, 2, 1, 2, 3]
    assert own.slots(once) == [0, 1, 6, 7, 8]
    why = lens.explain(pairs, boundary=0)  # here, only a changed token has any effect
    assert [effect != 0 for effect in why.by_position(0)] == [False, True, False, False]
    assert {node.position for node in bl.trace(model, pairs).nodes} <= set(mixed.positions)


def filled(*texts):
    return bl.Pairs([(text.format("w1"), text.format("w2"), " w3", " w4") for text in texts])


def test_a_cue_that_has_moved_is_matched_by_role_even_at_the_same_length(model):
    usual, other, moved = ask(
        LanguageModel(model), filled("w9 {} w5 w6", "w8 {} w5 w7", "w9 w5 {} w6")
    )
    assert Layout.of([usual, other]).slots(moved) == [0, 0, 1, 2, 4]
    blank = Layout.of(ask(LanguageModel(model), "w9 w1 w5 w6", " w3"))
    assert blank.slots(usual) == [0, 1, 2, 3, 4]  # it has no cue to go by
    first, last = Layout.of([moved, usual, other]), Layout.of([usual, other, moved])
    assert first.roles == last.roles and first.slots(moved) == [0, 1, 2, 3, 4]


def test_answers_that_one_token_cannot_tell_apart_are_refused(llama):
    with pytest.raises(bl.BabelError, match="' 4' is not yet told"):
        ask(llama, "it", [" 4", " is"], [" 5", " it"])
    with pytest.raises(bl.BabelError, match="bare space"):
        ask(llama, "it", [" 4", " is"])
    (question,) = ask(llama, "it", [" is4", " it"], [" 5", " it"])
    assert llama.spell(question.answer) == [" is"] and "' is4'" in remarks(llama, question)[0]


def test_a_pair_is_not_checked_by_its_copy_or_its_mirror(lens):
    texts = ["w9 {} w5", "w8 {} w6", "w7 {} w9", "w5 {} w8"]
    rows = [tuple(pair[:4]) for pair in filled(*texts)]

    def patched(rows):
        return lens.explain(bl.Pairs(rows), boundary=2).balances[2].patched

    assert patched(rows * 2) == pytest.approx(patched(rows), abs=1e-4)
    assert patched(rows[:1] * 2) == pytest.approx(patched(rows[:1]), abs=1e-4)
    mirrored = ask(lens.codebook.lm, bl.Pairs([rows[0], (*rows[0][1::-1], " w4", " w3")]))
    assert len({question.prompts for question in mirrored}) == 1


@torch.no_grad()
def test_items_at_an_inserted_word_are_checked_by_taking_them_out(corpus):
    model = tiny_model("llama")  # it has no position embedding, so only the new word differs
    lens = bl.BabelLens.fit(model, corpus, RECIPE, boundaries=0)
    prompt, baseline = "w9 w1 w5 w6", "w9 w5 w6"
    why = lens.explain(prompt, " w3", against=" w4", baseline=baseline, boundary=0)
    assert why.top(0)[0].position == 2
    tokens = torch.tensor([why.questions[0].tokens])
    clean, edited = (model.run_with_hooks(tokens, fwd_hooks=h)[0, -1] for h in ([], why.remove(0)))
    moved = clean - edited
    assert why.balances[0].patched == pytest.approx(float(moved[5] - moved[6]), abs=1e-4)
    with pytest.warns(UserWarning, match="baseline lacks"):
        why.restore(0, top=1)


@pytest.mark.parametrize("kind", ["circuit", "explanation"])
def test_hooks_refuse_their_own_tokens_cut_short_or_shifted(model, lens, kind):
    pairs = filled("w9 {} w5 w6")
    if kind == "circuit":
        hooks = bl.trace(model, pairs, rounds=0).ablate(top=5)
    else:
        hooks = lens.explain(pairs, boundary=1).remove(1)
    tokens = torch.tensor([ask(LanguageModel(model), pairs)[0].tokens])
    right = model.run_with_hooks(tokens, fwd_hooks=hooks)[0, -1]
    left, mask = (torch.nn.functional.pad(x, (2, 0)) for x in (tokens, torch.ones_like(tokens)))
    masked = model.run_with_hooks(left, attention_mask=mask, fwd_hooks=hooks)[0, -1]
    longer = model.run_with_hooks(tokens.repeat(1, 2), fwd_hooks=hooks)[0, tokens.shape[1] - 1]
    assert torch.allclose(masked, right, atol=1e-4) and torch.allclose(longer, right, atol=1e-4)
    for wrong in (left, tokens[:, 1:]):
        with pytest.raises(bl.BabelError, match="cut short"):
            model.run_with_hooks(wrong, fwd_hooks=hooks)


def test_an_explanations_hooks_may_run_on_other_text_or_a_start_that_goes_on(model, lens):
    hooks = lens.explain(filled("w9 {} w5 w6"), boundary=1).remove(1)
    other = torch.tensor([[0, 20, 21, 22]])
    assert not model.run_with_hooks(other, fwd_hooks=hooks).equal(model(other))
    assert bl.generate(model, "w9 w1", hooks, max_new_tokens=2).shape == (1, 5)
