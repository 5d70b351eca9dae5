import pytest
import torch
from conftest import (
    BRIDGE,
    CONTEXT,
    FAMILIES,
    LAYERS,
    D,
    left_padded,
    random_tokens,
    reference_kl,
    tiny_model,
)

import babel_lens as bl
from babel_lens._model import LanguageModel, Runner, fused
from babel_lens.meter.meter import Gate

NEVER_FIRES = "blocks.1.attn.hook_result"  # the bridge refuses it itself


def halve(activation, hook):
    return activation / 2


def halve_in_place(activation, hook):
    activation /= 2


@pytest.mark.parametrize("processed", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_fast_paths_are_used_and_equal_the_model(family, processed):
    model, tokens = tiny_model(family, processed=processed), random_tokens()
    runner = Runner(model)
    assert runner.can_step(12) and runner.replica and runner.head
    meter = bl.Meter(model, tokens)
    for boundary in range(LAYERS + 1):
        hooks = bl.hooks.noise(model, boundary, 1.0)
        expected = reference_kl(model, tokens, hooks)
        assert expected.mean() > 1e-3
        assert (meter.kl(hooks).per_token - expected).abs().max() < 2e-5


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(
    "hooks",
    [
        [("blocks.1.hook_attn_out", halve)],
        [("blocks.1.attn.hook_pattern", halve), ("blocks.2.hook_resid_pre", halve)],
        [("blocks.0.hook_resid_post", halve_in_place), ("blocks.1.hook_mlp_out", halve)],
        [("hook_embed", halve)],
        [("ln_final.hook_normalized", halve)],
        [(lambda name: name.endswith("hook_mlp_out"), halve)],
    ],
)
def test_any_hook_list_is_priced(any_model, hooks, fast):
    tokens = random_tokens()
    meter, expected = bl.Meter(any_model, tokens, fast=fast), reference_kl(any_model, tokens, hooks)
    for _ in range(2):  # the first must not have spoilt the clean pass
        assert (meter.kl(hooks).per_token - expected).abs().max() < 5e-5


def test_a_hook_sees_the_whole_batch_once(model):
    tokens, shapes = random_tokens(40, CONTEXT), []
    bl.Meter(model, tokens).kl(
        [("blocks.1.hook_resid_pre", lambda x, hook: shapes.append(x.shape))]
    )
    assert shapes == [(40, CONTEXT, D)]


def test_blocks_before_the_first_edit_are_skipped(model, lens, monkeypatch):
    meter, run = bl.Meter(model, random_tokens()), []
    block = Runner.block
    monkeypatch.setattr(
        Runner, "block", lambda self, i, *rest: run.append(i) or block(self, i, *rest)
    )
    meter.kl(lens.substitute(2, full=False))
    assert run == [2]


def test_raw_and_processed_weights_cost_the_same(lens, folder):
    processed, tokens = tiny_model(processed=True), random_tokens()
    other = bl.BabelLens.from_pretrained(processed, folder)
    for b in lens.boundaries:
        raw = bl.Meter(lens.model, tokens).kl(lens.substitute(b, full=False)).mean
        assert bl.Meter(processed, tokens).kl(
            other.substitute(b, full=False)
        ).mean == pytest.approx(raw, abs=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_batch_equals_single_prompts(any_model, side):
    prompts = [random_tokens(1, width, seed=width)[0] for width in (5, 9, 12)]
    tokens, mask = left_padded(prompts)
    if side == "right":
        tokens, mask = (x.flip(1) for x in left_padded([p.flip(0) for p in prompts]))
    price = bl.Meter(any_model, tokens, mask=mask).kl(bl.hooks.noise(any_model, 1, 1.0, mask=mask))
    singles = [
        bl.Meter(any_model, prompt).kl(bl.hooks.noise(any_model, 1, 1.0, seed=row)).per_token[0]
        for row, prompt in enumerate(prompts)
    ]
    assert torch.allclose(price.per_token[mask.bool()], torch.cat(singles), atol=2e-5)
    assert price.mean == pytest.approx(float(torch.cat(singles).mean()), abs=1e-5)
    assert not price.per_token[~mask.bool()].any()


def test_interval_narrows_with_more_rows_and_one_row_has_none(model):
    hooks = bl.hooks.noise(model, 1, 1.0)
    one, few, many = (bl.Meter(model, random_tokens(rows)).kl(hooks) for rows in (1, 8, 200))
    assert one.low is None
    assert many.low < many.mean < many.high
    assert many.high - many.low < (few.high - few.low) / 2


def test_identity_gate_passes_and_can_fail(model, monkeypatch):
    meter = bl.Meter(model, random_tokens())
    assert all(meter.identity_gate(b).passed for b in range(LAYERS + 1))
    block = Runner.block
    monkeypatch.setattr(Runner, "block", lambda *args: block(*args) + 1e-3 * torch.randn(D))
    assert not meter.identity_gate(0).passed
    assert not Gate(kl=0, logit_change=1e-3).passed


def test_a_wrong_fast_path_steps_aside(monkeypatch):
    model = tiny_model()
    monkeypatch.setitem(fused.ACTIVATIONS, "gelu_new", "swish")  # it runs, and is a little wrong
    tokens, hooks = random_tokens(), bl.hooks.noise(model, 0, 1.0)
    with pytest.warns(UserWarning, match="fused copy does not match"):
        price = bl.Meter(model, tokens).kl(hooks)
    assert (price.per_token - reference_kl(model, tokens, hooks)).abs().max() < 2e-5


def test_the_users_own_hooks_count_on_both_sides_and_stay(model):
    tokens, hooks = random_tokens(), bl.hooks.noise(model, 2, 1.0)
    made_before = bl.Meter(model, tokens)
    with model.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", halve)]):
        expected = reference_kl(model, tokens, hooks)
        for meter in (made_before, bl.Meter(model, tokens)):
            assert (meter.kl(hooks).per_token - expected).abs().max() < 2e-5
        assert Runner(model).attached
    assert not Runner(model).attached


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ([("blocks.9.hook_resid_pre", halve)], "never fire"),
        ([(lambda name: False, halve)], "never fire"),
        ([(NEVER_FIRES, halve)], "never fired|Cannot add hook"),
        ([("blocks.1.hook_resid_pre", lambda x, hook: x * torch.nan)], "Non-finite .* blocks.1"),
        ([("blocks.1.hook_resid_pre", lambda x, hook: x[:1])], "same shape"),
        (("blocks.1.hook_resid_pre", halve), "list of"),
    ],
)
def test_bad_hooks_are_named(model, hooks, message):
    with pytest.raises(ValueError, match=message):
        bl.Meter(model, random_tokens()).kl(hooks)
    assert not Runner(model).attached


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (random_tokens(1, CONTEXT + 1), "context of 64"),
        ("w1 " * 10**6, "context of 64"),
        ("", "empty"),
        (torch.tensor([[1, 5000]]), "ids must lie"),
        (torch.zeros(2, 3), "integer"),
    ],
    ids=["long ids", "long text", "empty", "unknown id", "floats"],
)
def test_bad_tokens_are_refused(model, tokens, message):
    with pytest.raises(bl.BabelError, match=message):
        bl.Meter(model, tokens)


def test_broken_weights_are_refused():
    broken = tiny_model()
    with torch.no_grad():
        broken.blocks[1].mlp.W_out[0, 0] = torch.inf
    with pytest.raises(bl.BabelError, match="Non-finite"):
        bl.Meter(broken, random_tokens())


def test_a_hook_that_writes_in_place_does_not_spoil_the_meter(model):
    def scribble(activation, hook):
        activation[..., 0] += 1

    meter = bl.Meter(model, random_tokens())
    site = "blocks.1.ln1.hook_in" if BRIDGE else "blocks.1.hook_attn_out"
    assert meter.kl([(site, scribble)]).mean > 1e-3
    assert meter.identity_gate(1).passed


def test_stretched_rotations_are_not_copied():
    model = tiny_model("llama")
    assert Runner(model).replica
    if BRIDGE:
        model.original_model.config.rope_parameters["rope_type"] = "llama3"
    else:
        model.cfg.use_NTK_by_parts_rope = True
    assert fused.replicate(LanguageModel(model), torch.float32) is None


def test_a_broken_hook_point_fails_the_identity_gate():
    model = tiny_model()
    meter, point = bl.Meter(model, random_tokens()), model.hook_dict["blocks.1.hook_resid_pre"]
    point.register_forward_hook(
        lambda point, _, state: state.roll(1, -1) if point.fwd_hooks else state
    )
    assert meter.identity_gate(2).passed and not meter.identity_gate(1).passed
