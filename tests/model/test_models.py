"""The right number on every family, or a clear refusal."""

from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from conftest import (
    BRIDGE,
    RECIPE,
    D,
    random_tokens,
    reference_kl,
    scramble,
    tiny_model,
    toy_tokenizer,
)
from families import FAMILIES, HOOKED, WINDOW, config_of
from torch.overrides import TorchFunctionMode

import babel_lens as bl
from babel_lens._model import LanguageModel, Runner
from babel_lens._model.checkpoints import official_name
from babel_lens.codebook import codebook_of
from babel_lens.data.corpora import Text
from babel_lens.meter.pushes import PushContexts, Pushes

NAMES = list(FAMILIES if BRIDGE else HOOKED)
TOKENS = random_tokens(4, WINDOW + 20)
MASK = torch.ones_like(TOKENS)
MASK[1, :5] = MASK[2, -7:] = MASK[3, 9:15] = 0
QUICK = RECIPE | {
    "splits": {"block": 40, "validation": 2, "holdout": 2},
    "floors": {"anchor": 0.02},
    "mix": {"sampled": 0, "builtin": 0},
    "basis": {"tokens": 1024},
    "refine": {"steps": 0},
    "ranks": {"step": 10, "first_margin": 1, "last_margin": 1},
    "naming": {"tokens": 1500, "gloss_nulls": 19, "push_nulls": 19, "sites": 2},
}
only_bridge = pytest.mark.skipif(not BRIDGE, reason="only the bridge has this family")


@pytest.fixture(scope="module")
def tales(corpus):
    return bl.Corpus("own", {"tales": corpus.regimes["tales"]})


def halve(activation, hook):
    return activation / 2


@pytest.mark.filterwarnings("error:.*does not match")
@pytest.mark.parametrize("family", NAMES)
def test_every_family_is_priced_fitted_named_read_written_and_steered(family, tales):
    model, real = tiny_model(family), MASK.bool()
    hooks, meter = bl.hooks.noise(model, 1, 4.0), bl.Meter(model, TOKENS, mask=MASK)
    for attached in ([], [("blocks.0.hook_mlp_out", halve)]):
        with model.hooks(fwd_hooks=attached):
            expected = reference_kl(model, TOKENS, hooks, attention_mask=MASK)[real]
            for one in (meter, bl.Meter(model, TOKENS, mask=MASK)):
                assert (one.kl(hooks).per_token[real] - expected).abs().max() < 5e-5
        assert expected.mean() > 1e-3

    bank = PushContexts(Runner(model), TOKENS[:2])
    unit = torch.nn.functional.normalize(torch.randn(3, D), dim=1)
    for snap in (False, True):
        pushes = Pushes(
            unit, torch.tensor([[2, 40, 40], [47, 0, 30]]), torch.full((2, 3), 3.0), snap
        )
        packed, plain = (torch.stack(run(1, pushes)) for run in (bank.run_packed, bank.run_plain))
        assert bank.can_pack and (packed - plain).abs().max() < 2e-4

    lens = bl.BabelLens.fit(model, tales, QUICK)
    assert len(lens.name(tales)) == sum(map(lens.rank, lens.boundaries))
    starts = lens.splits(tales)["tales"].fit[:, 0]
    assert (starts == 0).all() == family.startswith("Gemma")
    reading = lens.read(TOKENS, 2, mask=MASK)
    written, substituted = (
        meter.kl(h).per_token for h in (lens.write(reading), lens.substitute(2, full=False))
    )
    assert (written - substituted).abs().max() < 1e-4 and substituted.mean() < 0.05
    with model.hooks(fwd_hooks=lens.steer("b2.0", 3, positions=-1)):
        moved = lens.read(TOKENS, 2, mask=MASK).z[2] - reading.z[2]
    assert moved[[0, 1, 2, 3], [-1, -1, -8, -1], 0].tolist() == pytest.approx([3] * 4, abs=1e-2)
    assert moved[real].abs().sum() == pytest.approx(12, abs=0.1)


@pytest.mark.skipif(not BRIDGE, reason="the table is of the bridge")
def test_the_docs_list_these_families():
    rows = [
        f"| {name} | {about} | {'a fused copy' if Runner(tiny_model(name)).replica else 'its own'} "
        f"| {'yes' * (name in HOOKED)} |".replace("  ", " ")
        for name, (_, _, about) in FAMILIES.items()
    ]
    assert "\n".join(rows) in (Path(__file__).parents[2] / "docs/models.md").read_text("utf-8")


@pytest.mark.parametrize("family", ["GPT-2", "Gemma 2"])
def test_the_heads_gradients_are_autograds(family):
    head, (clean, edited) = Runner(tiny_model(family)).head, 2 * torch.randn(2, 5, D)
    edited, tokens = edited.requires_grad_(), torch.arange(5)
    log_clean, log_edited = (head.logits(z).log_softmax(-1) for z in (clean, edited))
    kl, own = (log_clean.exp() * (log_clean - log_edited)).sum(), log_edited.diagonal()
    expected, *slopes = (
        torch.autograd.grad(x, edited, retain_graph=True)[0] for x in (kl, *log_edited[0])
    )
    chosen, each = head.scored(head.forecast(clean), edited, tokens[:, None])
    for ours, plain in [(chosen.sum(), own.sum()), (each.sum(), kl)]:
        both = [torch.autograd.grad(x, edited, retain_graph=True)[0] for x in (ours, plain)]
        assert torch.allclose(ours, plain, atol=1e-3) and torch.allclose(*both, atol=1e-4)
    with torch.no_grad():
        assert torch.allclose(head.kl_slope(head.target(clean), edited), expected, atol=1e-4)
        slopes = torch.stack(slopes)[:, 0]
        fisher = slopes.T * log_edited[0].exp() @ slopes
        drawn = head.random_slope(edited[:1].expand(20_000, -1), torch.Generator().manual_seed(0))
        assert (drawn.T @ drawn / len(drawn) - fisher).norm() < 0.05 * fisher.norm()
        assert torch.allclose(head.log_prob(edited, tokens), own, atol=1e-4)


def test_the_battery_and_the_speak_test_work_under_a_soft_cap(tales):
    recipe = QUICK | {"refine": {"steps": 2, "tokens": 256}, "mix": RECIPE["mix"]}
    recipe |= {
        "splits": {"block": 32, "validation": 3, "holdout": 3},
        "naming": RECIPE["naming"] | {"push_nulls": 19},
    }
    lens = bl.BabelLens.fit(tiny_model("Gemma 2"), tales, recipe)
    assert any(
        result.stable["vocabulary"] for e in lens.name(tales) for result in e.battery.values()
    )
    found = lens.speak(tales).summary()
    assert found["closure"] > 0.8 and found["steering"] > 0
    words = tales.regimes["tales"].text.split()  # its fit text, cut at other places between BOSs
    with pytest.raises(bl.BabelError, match="was fitted on"):
        lens.account(bl.Corpus("own", {"again": Text(" ".join(words[5:1600]))}))


def test_a_recipe_says_whether_blocks_start_with_bos(tales):
    for family, bos in [("GPT-2", True), ("Gemma 2", False)]:
        lens = bl.BabelLens.fit(
            tiny_model(family), tales, QUICK | {"splits": QUICK["splits"] | {"bos": bos}}
        )
        rows = lens.splits(tales)["tales"].holdout
        assert rows.shape == (2, 40) and (rows == 0).sum(0).tolist() == [2 * bos] + [0] * 39


class Largest(TorchFunctionMode):
    size = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize("fast", [True, False])
def test_a_large_capped_vocabulary_is_priced_a_few_tokens_at_a_time(fast):
    model, tokens = tiny_model("Gemma 2", vocab_size=131_072), random_tokens(4, 64)
    with Largest() as largest:
        assert bl.Meter(model, tokens, fast=fast).kl(bl.hooks.noise(model, 1, 4.0)).mean > 1e-3
    assert largest.size <= 131_072 * tokens.numel() / 4


def test_a_compiled_model_is_priced_as_the_model_inside(model):
    hooks = bl.hooks.noise(model, 1, 4.0)
    price = bl.Meter(torch.compile(model, backend="eager"), TOKENS).kl(hooks)
    assert (price.per_token - reference_kl(model, TOKENS, hooks)).abs().max() < 5e-5


@only_bridge
@pytest.mark.filterwarnings("error:.*does not match")
def test_an_unlisted_family_is_asked_too():
    model = tiny_model("Granite")
    hooks = bl.hooks.noise(model, 1, 4.0)
    assert Runner(model).known_head and Runner(model).replica is None
    assert (
        bl.Meter(model, TOKENS).kl(hooks).per_token - reference_kl(model, TOKENS, hooks)
    ).abs().max() < 5e-5
    assert torch.allclose(
        LanguageModel(model).embed(TOKENS), LanguageModel(model).observe(TOKENS)[0]
    )


@only_bridge
def test_an_unknown_head_is_priced_by_the_model_and_refused_by_fit_at_once(tales, tmp_path):
    model = tiny_model()
    model.original_model.lm_head.register_forward_hook(lambda _, __, logits: logits.sin() * 3)
    hooks = bl.hooks.noise(model, 1, 1.0)
    with pytest.warns(UserWarning, match="The head does not match .* as long"):
        price = bl.Meter(model, TOKENS).kl(hooks)
    assert (price.per_token - reference_kl(model, TOKENS, hooks)).abs().max() < 5e-5
    with pytest.raises(bl.BabelError, match="does more to its last state"):
        bl.BabelLens.fit(model, tales, QUICK, out=tmp_path)
    assert not list(tmp_path.iterdir())


@only_bridge
def test_a_model_with_no_plain_stream_is_refused_at_once(tales):
    model = tiny_model("OPT-350m")
    for use in (lambda: bl.Meter(model, TOKENS), lambda: bl.BabelLens.fit(model, tales, QUICK)):
        with pytest.raises(bl.BabelError, match="no single residual stream"):
            use()


@only_bridge
def test_blocks_that_share_their_keys_are_priced_whole_and_not_fitted(tales):
    model = tiny_model("Gemma 4")
    with pytest.warns(UserWarning, match="one block at a time"):
        meter = bl.Meter(model, TOKENS)
    for boundary in (1, 2):  # the first edit leaves other keys behind for the last block
        hooks = bl.hooks.noise(model, boundary, 4.0)
        assert (meter.kl(hooks).per_token - reference_kl(model, TOKENS, hooks)).abs().max() < 5e-5
    with pytest.raises(bl.BabelError, match="one at a time"):
        bl.BabelLens.fit(model, tales, QUICK)


@only_bridge
def test_latent_attention_is_fitted_and_told_from_another_checkpoint(tales, tmp_path):
    bl.BabelLens.fit(tiny_model("DeepSeek-V3"), tales, QUICK, boundaries=2, out=tmp_path)
    assert bl.BabelLens.from_pretrained(tiny_model("DeepSeek-V3"), tmp_path).boundaries == [2]
    with pytest.raises(bl.BabelError, match="another checkpoint"):
        bl.BabelLens.from_pretrained(tiny_model("DeepSeek-V3", seed=1), tmp_path)


@only_bridge
def test_fit_says_at_its_start_that_naming_will_be_slow(tales):
    with pytest.warns(UserWarning, match="Packing pushes .* naming 10 times as long"):
        bl.BabelLens.fit(tiny_model("MPT"), tales, QUICK)


@only_bridge
def test_dropout_is_refused(folder):
    lens = bl.BabelLens.from_pretrained(tiny_model(), folder)
    lens.model.train()
    for use in (lens.read, partial(bl.generate, lens.model), partial(bl.Meter, lens.model)):
        with pytest.raises(bl.BabelError, match=r"model\.eval\(\)"):
            use("w1 w2")


def test_inference_mode_and_autocast_change_nothing(tales):
    model, recipe = tiny_model(), QUICK | {"refine": {"steps": 2, "tokens": 128}}
    with torch.inference_mode(), torch.autocast("cpu"):
        lens = bl.BabelLens.fit(model, tales, recipe)
        price = bl.Meter(model, TOKENS).kl(lens.substitute(1, full=False))
        made_there = tiny_model()
    assert (
        codebook_of(lens).codec.hash
        == codebook_of(bl.BabelLens.fit(model, tales, recipe)).codec.hash
    )
    assert (
        price.per_token - reference_kl(model, TOKENS, lens.substitute(1, full=False))
    ).abs().max() < 5e-5
    with pytest.raises(bl.BabelError, match="inference_mode"):
        bl.BabelLens.fit(made_there, tales, recipe)


@pytest.mark.parametrize("family", ["GPT-2", "Gemma 2"])
def test_half_precision_is_measured_with_its_rounding_beside_each_price(family, tales):
    exact, half = tiny_model(family), tiny_model(family).to(torch.bfloat16)
    true, price = (bl.Meter(m, TOKENS).kl(bl.hooks.noise(m, 1, 4.0)) for m in (exact, half))
    assert true.rounding is None and 0 < price.rounding < 0.1 * price.mean
    assert price.mean == pytest.approx(true.mean, rel=0.05) and "rounding" in str(price)
    lens = bl.BabelLens.fit(half, tales, QUICK | {"refine": {"steps": 2, "tokens": 128}})
    account = lens.account(tales)
    assert account.passed() >= 3 and account.rounding > 0 and "half precision" in str(account)
    assert len(lens.name(tales)) and bl.BabelLens(exact, codebook_of(lens).codec).rank(
        1
    ) == lens.rank(1)
    with pytest.raises(bl.BabelError, match="swamps a floor of 1e-05"):
        bl.BabelLens.fit(half, tales, QUICK | {"floors": {"anchor": 1e-5}})


def test_rounding_that_swamps_the_usual_floor_is_refused():
    model = tiny_model()
    model.W_U.data += 400 * torch.randn(D, 1)  # all logits share it, as in pythia-70m
    assert bl.Meter(model, TOKENS).rounding is None
    with pytest.raises(bl.BabelError, match=r"rounding .* swamps .* float32"):
        bl.Meter(model.to(torch.bfloat16), TOKENS)


@pytest.mark.parametrize("family", ["GPT-2", "Llama 2"])
def test_a_local_folder_loads_whatever_it_is_called(family, tmp_path, monkeypatch):
    size = {"hidden_size": D, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 100}
    source = scramble(
        transformers.AutoModelForCausalLM.from_config(config_of(family, **size))
    ).eval()
    for part in (source, toy_tokenizer()):
        part.save_pretrained(tmp_path / "my llama")
    monkeypatch.setenv("HOME", str(tmp_path))
    model = bl.load_model("~/my llama")
    assert LanguageModel(model).name == "my llama"
    assert torch.allclose(model(TOKENS), source(TOKENS).logits, atol=1e-4)


def test_a_name_as_a_hooked_transformer_records_it_is_understood():
    assert official_name("Llama-3.2-1B") == "meta-llama/Llama-3.2-1B"
    assert official_name("someone/else") == "someone/else"


@only_bridge
def test_a_full_hub_name_is_loaded_as_it_was_typed():
    with mock.patch("transformer_lens.model_bridge.TransformerBridge.boot_transformers") as boot:
        for name in ("EleutherAI/gpt-neo-125m", "pythia-70m"):  # the host's list has 125M
            bl.load_model(name)
    loaded = [call.args[0] for call in boot.call_args_list]
    assert loaded == ["EleutherAI/gpt-neo-125m", "EleutherAI/pythia-70m"]
