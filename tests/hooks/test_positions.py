"""Hooks learn where they are from the model's own call."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from conftest import BRIDGE, LAYERS, D, left_padded, random_tokens, state_under, tiny_model
from hypothesis import given, settings
from hypothesis import strategies as st

import babel_lens as bl
from babel_lens._model import LanguageModel

VECTOR = 2 * torch.randn(D, generator=torch.Generator().manual_seed(0))
TOKENS = random_tokens(2, 10)
GREEDY = {"do_sample": False, "stop_at_eos": False, "verbose": False, "max_new_tokens": 6}


@torch.no_grad()
def in_passes(model, tokens, cuts, hooks, mask=None):
    """The logits of a hand-written cache loop, with the hooks attached anew for each pass."""
    if BRIDGE:
        from transformers import DynamicCache

        cache = {"past_key_values": DynamicCache()}
    else:
        from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

        cache = {
            "past_kv_cache": TransformerLensKeyValueCache.init_cache(model.cfg, "cpu", len(tokens))
        }
    logits = []
    for start, end in pairwise([0, *cuts, tokens.shape[1]]):
        own = {} if mask is None else {"attention_mask": mask[:, start * (not BRIDGE) : end]}
        logits.append(model.run_with_hooks(tokens[:, start:end], fwd_hooks=hooks, **cache, **own))
    return torch.cat(logits, 1)


places = st.integers(-10, 10)
ends = st.none() | places


@settings(max_examples=50)
@given(
    positions=places
    | st.lists(places, min_size=1, max_size=3)
    | st.builds(slice, ends, ends, st.integers(1, 3)),
    pads=st.sets(st.tuples(st.integers(0, 1), st.integers(0, 9)), max_size=7),
    cuts=st.sets(st.integers(1, 9), max_size=4),
    boundary=st.integers(0, LAYERS),
    told=st.booleans(),
)
def test_our_hooks_equal_a_plain_hook_on_the_whole_sequence(
    model, positions, pads, cuts, boundary, told
):
    mask, chosen = torch.ones_like(TOKENS), torch.zeros(2, 10, 1)
    for place in pads:
        mask[place] = 0
    listed = [positions] if isinstance(positions, int) else positions
    for row, real in enumerate(mask):
        columns = real.nonzero()[:, 0].tolist()
        if isinstance(listed, slice):
            chosen[row, columns[listed]] = 1
        else:
            chosen[row, [columns[p] for p in listed if -len(columns) <= p < len(columns)]] = 1
    plain = [(LanguageModel(model).site(boundary), lambda state, hook: state + chosen * VECTOR)]
    expected = model.run_with_hooks(TOKENS, fwd_hooks=plain, attention_mask=mask)
    # Where the run will end, no call can say: counting back from there takes the mask.
    numbers = [listed.start, listed.stop] if isinstance(listed, slice) else listed
    told |= bool(cuts) and any(number and number < 0 for number in numbers)
    hooks = bl.hooks.add(model, boundary, VECTOR, positions=positions, mask=mask if told else None)
    found = in_passes(model, TOKENS, sorted(cuts), hooks, mask if pads else None)
    assert torch.allclose(found[mask.bool()], expected[mask.bool()], atol=1e-3)


def test_counting_back_from_an_unknown_end_is_refused(model):
    with pytest.raises(bl.BabelError, match="prompt's end is unknown"):
        in_passes(model, TOKENS, [3], bl.hooks.add(model, 1, VECTOR, positions=-1))


@pytest.mark.parametrize("positions", [-1, slice(-2, None), "prompt", "generated"])
def test_a_generations_prompt_is_known_with_or_without_the_cache(model, positions):
    untold, told = (
        bl.hooks.add(model, 1, 3 * VECTOR, positions=positions, mask=mask)
        for mask in (None, torch.ones_like(TOKENS))
    )
    expected = bl.generate(model, TOKENS, told, max_new_tokens=6)
    assert not torch.equal(expected, model.generate(TOKENS, **GREEDY))
    with model.hooks(fwd_hooks=untold):
        model.generate(TOKENS[:, :4], **GREEDY)  # another run, which must leave no trace
        for cache in (False, True):
            assert torch.equal(model.generate(TOKENS, use_past_kv_cache=cache, **GREEDY), expected)


def edited_steps(model, boundary, **options):
    """Which passes of Hugging Face's own generation have their last token edited."""
    seen, site = [], LanguageModel(model).site(boundary)
    look = [(site, lambda state, hook: seen.append(state[0, -1]))]
    with model.hooks(fwd_hooks=look + bl.hooks.add(model, boundary, VECTOR, positions=5) + look):
        model.original_model.generate(
            TOKENS[:1, :4], min_new_tokens=4, max_new_tokens=4, pad_token_id=0, **options
        )
    return [not torch.equal(*pair) for pair in zip(seen[::2], seen[1::2], strict=True)]


@pytest.mark.skipif(not BRIDGE, reason="only the bridge has this family")
@pytest.mark.parametrize("boundary", range(4))
def test_positions_are_right_where_the_first_blocks_have_no_attention(boundary):
    assert edited_steps(tiny_model("LFM2"), boundary) == [False, False, True, False]


@pytest.mark.skipif(not BRIDGE, reason="only Hugging Face's generate drafts tokens")
def test_drafted_tokens_that_are_taken_back_change_nothing(model):
    def written(**options):
        with model.hooks(fwd_hooks=bl.hooks.add(model, 1, 3 * VECTOR, positions=slice(9, None))):
            return model.original_model.generate(
                TOKENS[:1, :4].repeat(1, 2), max_new_tokens=6, pad_token_id=0, **options
            )

    assert torch.equal(written(prompt_lookup_num_tokens=3), written())


@pytest.mark.skipif(not BRIDGE, reason="only the bridge has this family")
def test_a_cache_that_does_not_count_its_tokens_is_refused():
    model = tiny_model("Mamba")
    with pytest.raises(bl.BabelError, match="use_cache=False"):
        edited_steps(model, 1)
    assert edited_steps(model, 1, use_cache=False) == [False, False, True, False]


def test_a_one_token_prompt_does_not_continue_the_run_before_it(lens):
    clean = lens.model(TOKENS[:, :1])
    with lens.model.hooks(fwd_hooks=lens.steer("b1.0", 9)):
        lens.model(TOKENS)
        assert torch.equal(lens.model(TOKENS[:, :1]), clean)


@pytest.mark.parametrize("run", ["generate", "forward"])
def test_the_hosts_own_padding_of_strings_is_seen(run):
    model, moved, site = tiny_model(), [], "blocks.1.hook_resid_pre"
    model.cfg.tokenizer_prepends_bos = model.cfg.default_prepend_bos = False
    look = [(site, lambda state, hook: moved.append(state))]
    with model.hooks(fwd_hooks=look + bl.hooks.add(model, 1, VECTOR, positions=[0, -1]) + look):
        getattr(model, run)(["w1 w2", "w1 w2 w3 w4 w5"], **GREEDY if run == "generate" else {})
    edited = [row.nonzero()[:, 0].tolist() for row in (moved[1] != moved[0]).any(-1)]
    assert edited == [[3, 4] if run == "generate" else [0, 1], [0, 4]]


@pytest.mark.skipif(not BRIDGE, reason="only Hugging Face's generate has beams")
@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 3}]
)
def test_beams_and_several_samples_get_their_prompts_mask_and_values(model, options):
    (tokens, mask), each = (
        left_padded([TOKENS[0, :3], TOKENS[1, :6]]),
        torch.stack([VECTOR, -VECTOR])[:, None],
    )

    def plain(state, hook):
        last = (torch.arange(state.shape[1]) == 5)[:, None]
        return state + 3 * last * each.repeat_interleave(3, 0)

    def written(hooks):
        torch.manual_seed(0)
        with model.hooks(fwd_hooks=hooks):
            return model.original_model.generate(
                tokens, attention_mask=mask, max_new_tokens=4, pad_token_id=0, **options
            )

    expected = written([("blocks.1.hook_resid_pre", plain)])
    assert not torch.equal(expected, written([]))
    for told in (mask, None):
        assert torch.equal(
            written(bl.hooks.add(model, 1, 3 * each, positions=-1, mask=told)), expected
        )


def test_a_padded_batchs_gloss_goes_through_text_and_back(lens):
    tokens, mask = left_padded([TOKENS[0, :3], TOKENS[1, :6]])
    reading = lens.read(tokens, 1, mask=mask)
    direct, parsed = (
        state_under(lens.model, tokens, 1, lens.write(one), attention_mask=mask)
        for one in (reading, bl.Gloss.from_text(reading.to_text(decimals=5)))
    )
    expected = state_under(
        lens.model, tokens, 1, lens.substitute(1, full=False), attention_mask=mask
    )
    assert torch.allclose(direct, expected, atol=1e-3) and torch.allclose(
        parsed, expected, atol=1e-3
    )


def test_a_strength_can_be_trained_like_a_plain_hooks(lens):
    def losses(make):
        strength, found = torch.ones(1, requires_grad=True), []
        hooks, optimiser = make(strength), torch.optim.SGD([strength], 0.5)
        for _ in range(3):
            found.append(lens.model.run_with_hooks(TOKENS, fwd_hooks=hooks)[..., 5].mean())
            (strength.grad,) = torch.autograd.grad(found[-1], strength)
            optimiser.step()
        return torch.stack(found).tolist()

    push = (torch.arange(10) > 0)[:, None] * lens.codec(1).write[:, 0]
    plain = losses(lambda s: [("blocks.1.hook_resid_pre", lambda state, hook: state + s * push)])
    assert losses(lambda s: lens.steer("b1.0", s)) == pytest.approx(plain, abs=1e-5)
    assert plain[2] < plain[1] < plain[0]


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
def test_torch_func_sees_through_the_hooks(lens, transform):
    model = lens.model
    hooks = (
        lens.substitute(1, full=False)
        + bl.hooks.ablate(model, 2, VECTOR)
        + lens.steer("b2.0", scale=2)
    )

    def logits(push):
        first = [("blocks.0.hook_resid_pre", lambda state, hook: state + push)]
        return model.run_with_hooks(TOKENS[:1, :3], fwd_hooks=first + hooks)[0, -1, :3]

    expected = torch.autograd.functional.jacobian(logits, torch.zeros(D))
    assert expected.norm() > 0.1 and torch.allclose(
        transform(logits)(torch.zeros(D)), expected, atol=1e-4
    )


@pytest.mark.skipif(not BRIDGE, reason="only the bridge takes this option")
def test_hooks_take_a_row_with_no_batch_dimension(lens):
    run = partial(
        lens.model.run_with_hooks,
        TOKENS[:1],
        fwd_hooks=lens.substitute(1, full=False) + lens.steer("b2.0", 3),
    )
    assert torch.allclose(run(remove_batch_dim=True), run(), atol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_a_hook_that_never_fires_in_a_generation_is_an_error(model):
    with pytest.raises(ValueError, match=r"never fired|Cannot add hook"):
        bl.generate(model, TOKENS, [("blocks.1.attn.hook_result", lambda x, hook: 0 * x)])
