"""A meter, old or new, prices the model as it is now."""

import gc
import weakref

import pytest
import torch
import transformers
from conftest import BRIDGE, CONTEXT, VOCAB, D, random_tokens, reference_kl, scramble, tiny_model
from families import config_of

import babel_lens as bl
from babel_lens._model import Runner
from babel_lens._model.blocks import Snapshot

TOKENS = random_tokens(2, CONTEXT)
HOOKS = [("blocks.0.hook_resid_pre", lambda state, hook: state / 2)]
only_bridge = pytest.mark.skipif(not BRIDGE, reason="it changes Hugging Face's model")


def follows(model, change):
    """The old meter and a new one give the model's own price, which has moved."""
    old = bl.Meter(model, TOKENS)
    before = old.kl(HOOKS).per_token
    change()
    expected = reference_kl(model, TOKENS, HOOKS)
    assert (expected - before).abs().max() > 1e-3
    for meter in (old, bl.Meter(model, TOKENS)):
        assert (meter.kl(HOOKS).per_token - expected).abs().max() < 5e-5


def with_adapter():
    """A Llama with an unmerged LoRA, and its peft model."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    size = {"hidden_size": D, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = config_of("Llama 2", vocab_size=len(VOCAB), **size)
    source = scramble(transformers.AutoModelForCausalLM.from_config(config))
    settings = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(source, settings)
    layers = [m for m in source.modules() if isinstance(m, peft.tuners.lora.LoraLayer)]
    bridge = build_bridge_from_module(
        adapted.base_model.model, "LlamaForCausalLM", hf_config=config
    )
    return bridge.eval(), layers


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.blocks[1].mlp.W_in.data.neg_(),
        lambda m: m.blocks[1].mlp.W_in.data.mul_(2),
        lambda m: m.blocks[1].mlp.b_in.data.add_(1),
        lambda m: m.W_E.data[TOKENS[1, 40]].neg_(),
        lambda m: m.W_U.data[:, 7].mul_(2),
        lambda m: m.W_pos.data[-1].neg_(),
    ],
    ids=["sign", "scale", "bias", "one token", "one logit", "last position"],
)
def test_a_change_to_the_weights_is_followed(change):
    model = tiny_model()
    follows(model, lambda: change(model))


def test_a_neuron_that_fires_on_one_token_is_followed():
    model = tiny_model()
    mlp, at = model.blocks[1].mlp, "blocks.1.mlp.hook_pre"
    mlp.W_in.data[:, 0] *= 1000
    top = model.run_with_cache(TOKENS, names_filter=at)[1][at][..., 0].flatten().topk(2).values
    mlp.b_in.data[0] -= top[1] + 10
    follows(model, lambda: mlp.W_out.data[0].neg_())


@only_bridge
def test_a_setting_is_followed():
    model = tiny_model("Mistral")
    follows(model, lambda: setattr(model.original_model.config, "sliding_window", 40))
    follows(model, lambda: setattr(model.blocks[1].ln1.original_component, "variance_epsilon", 1.0))


@only_bridge
@pytest.mark.filterwarnings("error:.*does not match")
def test_an_adapter_is_followed():
    model, layers = with_adapter()
    for layer in layers:
        layer.enable_adapters(False)
    follows(model, lambda: [layer.enable_adapters(True) for layer in layers])
    follows(model, lambda: layers[0].scaling.update(default=8))


@pytest.mark.parametrize("part", ["blocks.1", "blocks.1.mlp", "unembed"])
def test_a_pytorch_hook_that_acts_only_late_is_followed(part):
    model, scale = tiny_model(), torch.ones(CONTEXT, 1)

    def late(module, inputs, output):
        return output * scale[: output.shape[1]]

    with model.get_submodule(part).register_forward_hook(late):
        follows(model, lambda: scale[-4:].fill_(3))
        if part != "unembed":  # the package's own loops step through the blocks
            price = bl.Meter(Runner(model), TOKENS).kl(HOOKS).per_token
            assert (price - reference_kl(model, TOKENS, HOOKS)).abs().max() < 5e-5
    assert Runner(model).replica


def test_a_new_forward_that_acts_only_late_is_followed():
    model = tiny_model()
    mlp = model.blocks[1].mlp
    own = mlp.forward

    def late(state, *more, **named):
        return own(state, *more, **named) * (torch.arange(state.shape[1]) < 60)[:, None]

    follows(model, lambda: vars(mlp).update(forward=late))


def test_what_is_known_is_kept_until_the_model_changes_and_lets_the_model_go():
    model = tiny_model()
    first = Runner(model)
    assert first.once("answer", lambda: 1) == 1
    with model.hooks(fwd_hooks=HOOKS):
        model.run_with_cache(TOKENS)
        assert first.renewed() is first and first.replica is Runner(model).replica
    model.W_E.data[50, 0] += 0.01
    assert Runner(model).once("answer", lambda: 2) == 2
    gone = weakref.ref(model)
    del model, first
    gc.collect()
    assert gone() is None


@pytest.mark.filterwarnings("error:.*does not match")
@pytest.mark.parametrize("family", ["GPT-2", "Llama 2", "Qwen3"])
def test_a_model_in_float64_gives_the_result_in_float32(family):
    model = tiny_model(family)
    expected, old = reference_kl(model, TOKENS, HOOKS), bl.Meter(model, TOKENS)
    model.to(torch.float64)
    for meter in (old, bl.Meter(model, TOKENS, fast=False)):
        assert (meter.kl(HOOKS).per_token - expected).abs().max() < 5e-5


def test_a_lens_works_on_its_model_in_float64(lens, folder):
    double = bl.BabelLens.from_pretrained(tiny_model().to(torch.float64), folder)
    expected = reference_kl(lens.model, TOKENS, lens.substitute(2))
    found = reference_kl(double.model, TOKENS, double.substitute(2))
    assert (found - expected).abs().max() < 1e-4


def test_another_default_dtype_is_refused(lens, request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    for use in (lambda: bl.hooks.noise(lens.model, 1, 1.0), lambda: lens.read("w1 w2")):
        with pytest.raises(bl.BabelError, match=r"default is torch\.float64"):
            use()


def test_a_first_full_reading_checks_the_model_once_for_all_boundaries(model, folder, monkeypatch):
    lens, checks, check = bl.BabelLens.from_pretrained(model, folder), [], Snapshot.of
    monkeypatch.setattr(Snapshot, "of", lambda lm: checks.append(lm) or check(lm))
    assert len(lens.read("w1 w2", full=True).words) > len(checks) == 1
