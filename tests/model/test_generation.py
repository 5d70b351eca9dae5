from unittest import mock

import numpy as np
import pytest
import torch
from conftest import BRIDGE, CONTEXT, D, left_padded, random_tokens, state_under, tiny_model
from transformers import DynamicCache

import babel_lens as bl
from babel_lens._model import LanguageModel, Runner, written_mask

PROMPTS = [random_tokens(1, width, seed=width)[0] for width in (4, 7)]
SOURCE = random_tokens(1, 11, seed=5)
VECTOR = 2 * torch.randn(D, generator=torch.Generator().manual_seed(0))
AXES = torch.randn(16, D, generator=torch.Generator().manual_seed(1))
NEW = 8

# Each takes a lens, the prompt's mask, and the first row's number.
EDITS = {
    "add": lambda lens, mask, row: bl.hooks.add(
        lens.model, 1, VECTOR, positions=[-1, 8], mask=mask
    ),
    "keep": lambda lens, mask, row: bl.hooks.keep(lens.model, 0, AXES, mask=mask),
    "ablate": lambda lens, mask, row: bl.hooks.ablate(lens.model, 2, AXES, mask=mask),
    "noise": lambda lens, mask, row: bl.hooks.noise(lens.model, 1, 5.0, seed=row, mask=mask),
    "steer": lambda lens, mask, row: lens.steer(["b1.0", "b2.1"], 9, mask=mask),
    "steer prompt": lambda lens, mask, row: lens.steer("b1.0", 9, positions="prompt", mask=mask),
    "steer generated": lambda lens, mask, row: lens.steer(
        "b3.0", 9, positions="generated", mask=mask
    ),
    "set": lambda lens, mask, row: lens.steer("b1.1", to=-9, positions=slice(3, 9), mask=mask),
    "scale": lambda lens, mask, row: lens.steer("b2.0", scale=20, mask=mask),
    "write": lambda lens, mask, row: lens.write(lens.read(SOURCE, 2), mask=mask),
    "transplant channels": lambda lens, mask, row: lens.transplant(
        SOURCE, 2, token_term=False, align="end", mask=mask, full=False
    ),
}
NEED_TOKENS = {
    "substitute": lambda lens, mask, row: (
        lens.substitute(3, mask=mask, full=False) + lens.substitute(1, mask=mask, full=False)
    ),
    "transplant": lambda lens, mask, row: lens.transplant(SOURCE, 2, mask=mask, full=False),
}


def own_generate(model, tokens, hooks, cache=True):
    """The ids from the host's own greedy `generate`, and the last state behind each new one."""
    seen = []
    look = [("blocks.2.hook_resid_post", lambda x, hook: seen.append(x[:, -1]))]
    with model.hooks(fwd_hooks=hooks + look):
        options = {"do_sample": False, "stop_at_eos": False, "verbose": False}
        ids = model.generate(tokens, max_new_tokens=NEW, use_past_kv_cache=cache, **options)
    return ids, torch.stack(seen)


@pytest.mark.parametrize("kind", EDITS | (NEED_TOKENS if BRIDGE else {}))
def test_cached_equals_uncached(lens, kind):
    tokens = PROMPTS[0][None]
    hooks = (EDITS | NEED_TOKENS)[kind](lens, torch.ones_like(tokens), 0)
    ids, states = own_generate(lens.model, tokens, hooks)
    for cache in (False, True):  # and a second run starts from the beginning
        again, their_states = own_generate(lens.model, tokens, hooks, cache)
        assert torch.equal(ids, again)
        assert torch.allclose(states, their_states, atol=1e-3)
    assert not torch.allclose(states, own_generate(lens.model, tokens, [])[1], atol=1e-2)
    assert torch.equal(ids, bl.generate(lens.model, tokens, hooks, max_new_tokens=NEW))
    untold = (EDITS | NEED_TOKENS)[kind](lens, None, 0)  # `generate` tells them the mask
    assert torch.equal(ids, bl.generate(lens.model, tokens, untold, max_new_tokens=NEW))


@pytest.mark.parametrize("kind", EDITS | NEED_TOKENS)
def test_padded_batch_equals_single_prompts(lens, kind):
    make, (tokens, mask) = (EDITS | NEED_TOKENS)[kind], left_padded(PROMPTS)
    batch = bl.generate(lens.model, tokens, make(lens, mask, 0), mask=mask, max_new_tokens=NEW)
    for row, prompt in enumerate(PROMPTS):
        single = bl.generate(
            lens.model, prompt, make(lens, torch.ones_like(prompt), row), max_new_tokens=NEW
        )
        assert torch.equal(batch[row, -NEW:], single[0, -NEW:])


def test_absolute_positions_need_no_mask(lens):
    tokens, hooks = PROMPTS[0][None], lens.steer("b3.0", 9, positions=6)
    plain = own_generate(lens.model, tokens, [])[1]
    for cache in (True, False):
        change = (own_generate(lens.model, tokens, hooks, cache)[1] - plain).norm(dim=-1)[:, 0]
        assert change[:3].max() < 1e-3 and change[3] > 1


def test_the_last_prompt_position_makes_the_first_new_token(lens):
    tokens, mask = PROMPTS[0][None], torch.ones(1, 4)
    plain = own_generate(lens.model, tokens, [])[1]
    last, later = (
        own_generate(lens.model, tokens, lens.steer("b3.0", 9, positions=p, mask=mask))[1]
        for p in (-1, "generated")
    )
    assert not torch.equal(last[0], plain[0])
    assert torch.equal(later[0], plain[0]) and not torch.equal(later[1], plain[1])


def test_a_list_attached_twice_keeps_its_place(lens):
    tokens, hooks = PROMPTS[0][None], lens.steer("b3.0", 4, positions=6)
    twice = own_generate(lens.model, tokens, hooks + hooks)[1]
    once = own_generate(lens.model, tokens, lens.steer("b3.0", 8, positions=6))[1]
    assert torch.allclose(twice, once, atol=1e-3)


@pytest.mark.skipif(not BRIDGE, reason="the hosts' caches differ")
def test_a_passing_hook_at_the_same_site_does_not_reset_the_place(model):
    tokens, cache = PROMPTS[1][None], DynamicCache()
    hooks = bl.hooks.add(model, 1, VECTOR, positions=6)
    look = [(hooks[0][0], lambda state, hook: None)]
    with model.hooks(fwd_hooks=hooks):
        whole = model(tokens)
        model(tokens[:, :6], past_key_values=cache, use_cache=True)
        step = model.run_with_hooks(tokens[:, 6:], fwd_hooks=look, past_key_values=cache)
    assert torch.allclose(step[0, -1], whole[0, -1], atol=1e-3)


def test_a_zero_edit_changes_nothing(lens):
    tokens, model = PROMPTS[1][None], lens.model
    hooks = lens.steer("b1.0", 0) + lens.steer("b2.0", scale=1) + bl.hooks.noise(model, 0, 0.0)
    assert torch.equal(own_generate(model, tokens, hooks)[1], own_generate(model, tokens, [])[1])


def test_missing_tokens_are_an_error_that_offers_a_way(lens):
    tokens, hooks = PROMPTS[0][None], lens.substitute(1, full=False)
    lens.model.run_with_hooks(tokens, fwd_hooks=hooks)  # must leave nothing stale behind
    with pytest.raises(bl.BabelError, match=r"use babel_lens\.generate"):
        own_generate(lens.model, tokens, hooks[1:] if BRIDGE else hooks)


def test_sampling_is_seeded(model):
    first, same, other = (
        bl.generate(model, PROMPTS[0], temperature=1, seed=seed) for seed in (1, 1, 2)
    )
    assert torch.equal(first, same) and not torch.equal(first, other)


def test_without_a_seed_sampling_follows_pytorchs_own_state(model):
    def sample(state, **seed):
        torch.manual_seed(state)
        return tuple(bl.generate(model, PROMPTS[0], temperature=1, **seed)[0].tolist())

    assert len({sample(1), sample(2), sample(3, seed=None)}) == 3
    assert sample(6) == sample(1, seed=6) == sample(2, seed=np.int64(6))
    after = torch.rand(1)
    assert after == torch.rand(1, generator=torch.manual_seed(2))  # a seed leaves that state alone
    with pytest.raises(bl.BabelError, match="seed must be a whole number"):
        sample(0, seed=1.5)


def test_the_fused_copy_writes_what_the_model_does(any_model):
    (tokens, mask), runner = left_padded(PROMPTS), Runner(any_model)
    hooks = bl.hooks.add(any_model, 1, VECTOR, positions=[-1, 8])
    hooks += bl.hooks.add(any_model, 3, VECTOR, positions="generated")
    settings = {"mask": mask, "max_new_tokens": NEW, "temperature": 0.5, "top_k": 9, "seed": 0}
    expected = bl.generate(any_model, tokens, hooks, **settings)
    assert not torch.equal(expected, bl.generate(any_model, tokens, **settings))
    assert runner.replica and runner.head
    with mock.patch.object(type(any_model.unembed), "forward", side_effect=AssertionError):
        assert torch.equal(bl.generate(runner, tokens, hooks, **settings), expected)


@pytest.mark.skipif(not BRIDGE, reason="Hugging Face's model is the bridge's")
def test_every_end_token_of_the_generation_settings_ends_a_row():
    model, tokens = tiny_model("llama"), PROMPTS[1][None]
    free = bl.generate(model, tokens, max_new_tokens=20)
    model.original_model.generation_config.eos_token_id = [1, int(free[0, 9])]
    expected = model.original_model.generate(tokens, max_new_tokens=20, do_sample=False)
    assert expected.shape[1] <= 10
    assert torch.equal(bl.generate(model, tokens, max_new_tokens=20, stop_at_eos=True), expected)
    assert torch.equal(bl.generate(model, tokens, max_new_tokens=20), free)  # it has no turns


def test_a_chats_answer_ends_with_its_turn():
    model, chat = tiny_model("llama"), [{"role": "user", "content": "w3 w4"}]
    template = "{% for m in messages %}{{ m.content }} END {% endfor %}w5"
    model.tokenizer.chat_template = template.replace("END", "w6")
    free = bl.generate(model, chat, stop_at_eos=False)
    end = model.tokenizer.convert_ids_to_tokens(int(free[0, 6]))
    model.tokenizer.add_special_tokens({"additional_special_tokens": [end]})
    model.tokenizer.chat_template = template.replace(
        "END", f"{{{{ '{end}' if m.role == 'assistant' else 'w6' }}}}"
    )
    length = 4 + free[0, 4:].tolist().index(free[0, 6]) + 1
    assert torch.equal(bl.generate(model, chat), free[:, :length])
    assert torch.equal(bl.generate(model, chat, stop_at_eos=False), free)
    real = written_mask(LanguageModel(model), free, torch.ones(1, 4, dtype=torch.bool))
    assert torch.equal(real[0], torch.arange(free.shape[1]) < length)


def test_impossible_generations_are_refused(model):
    with pytest.raises(bl.BabelError, match="context"):
        bl.generate(model, PROMPTS[0], max_new_tokens=CONTEXT)
    with pytest.raises(bl.BabelError, match="pad on the left"):
        bl.generate(model, PROMPTS[0], mask=torch.tensor([1, 1, 1, 0]))


@pytest.mark.skipif(not BRIDGE, reason="only the bridge returns a cache")
def test_a_generations_cache_holds_the_states_that_made_its_text(model):
    tokens, site = PROMPTS[0][None], "blocks.2.hook_resid_post"

    def at_the_prompts_end(state, hook):
        return state + VECTOR * (torch.arange(state.shape[1]) == 3)[:, None]

    with model.hooks(fwd_hooks=bl.hooks.add(model, 1, VECTOR, positions=-1)):
        text, cache = model.generate(tokens, NEW, do_sample=False, return_cache=True, verbose=False)
    expected = state_under(model, text, 3, [("blocks.1.hook_resid_pre", at_the_prompts_end)])
    assert torch.allclose(cache[site], expected, atol=1e-4)


@pytest.mark.skipif(not BRIDGE, reason="Hugging Face's model is the bridge's")
def test_a_model_called_without_its_head_is_edited_past_its_padding(any_model):
    (tokens, mask), trunk = left_padded(PROMPTS), any_model.original_model.base_model
    positions = (mask.cumsum(1) - 1).clamp(min=0)

    def at_2(state, hook):
        return state + VECTOR * (torch.arange(state.shape[1]) == 2)[:, None]

    with any_model.hooks(fwd_hooks=[("blocks.1.hook_resid_pre", at_2)]):
        alone = trunk(PROMPTS[0][None])[0][0]
    with any_model.hooks(fwd_hooks=bl.hooks.add(any_model, 1, VECTOR, positions=[2])):
        for run in (trunk, trunk.forward):
            padded = run(tokens, attention_mask=mask, position_ids=positions)[0][0, -4:]
            assert torch.allclose(padded, alone, atol=1e-4)


def test_a_model_that_a_hook_runs_has_its_own_positions(model):
    other, tokens, seen = tiny_model(seed=1), PROMPTS[0][None], []
    hooks = bl.hooks.add(other, 1, VECTOR, positions=-1)

    def ask(state, hook):
        seen.append(state_under(other, tokens, 1, hooks))

    look = [("blocks.1.hook_resid_pre", ask)]
    bl.Meter(model, SOURCE).kl(look)
    bl.generate(model, SOURCE, bl.hooks.add(model, 0, VECTOR) + look, max_new_tokens=2)
    change = torch.cat(seen) - state_under(other, tokens, 1)
    assert len(seen) == 3 and torch.allclose(change, torch.eye(4)[:, 3:] * VECTOR, atol=1e-5)
