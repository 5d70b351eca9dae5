"""SAE-Lens dictionaries: spliced, refused and compared."""

import warnings

import numpy as np
import pytest
import sae_lens
import torch
from conftest import RECIPE, D, random_tokens, reference_kl, state_under, tiny_model, tiny_sae
from sae_lens import StandardSAE, StandardSAEConfig
from sae_lens.evals import get_recons_loss
from sae_lens.saes.sae import SAEMetadata
from sae_lens.training.activation_scaler import ActivationScaler

import babel_lens as bl
from babel_lens._model import LanguageModel
from babel_lens.codebook import codebook_of
from babel_lens.data.recipe import Recipe
from babel_lens.extensions import NearestLatents, run
from babel_lens.sae.contest import Contest
from babel_lens.sae.splice import SplicedSae

TOKENS = torch.nn.functional.pad(random_tokens(3, 15), (1, 0))  # BOS is 0
CENTRED = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}


def their_kl(model, sae, tokens, ignore):
    with torch.no_grad():
        found = get_recons_loss(sae, model, ActivationScaler(), tokens, True, False, ignore)
    return found["kl_div_with_sae"]


@pytest.mark.parametrize("norm", ["none", "layer_norm", "constant_norm_rescale"])
@pytest.mark.parametrize("site", ["blocks.1.hook_resid_pre", "blocks.2.hook_resid_post"])
def test_our_kl_is_sae_lens_own(any_model, norm, site):
    sae, meter = tiny_sae(norm, hook_name=site, prepend_bos=True), bl.Meter(any_model, TOKENS)
    for special, ignore in [(False, [0]), (True, None)]:
        ours = meter.kl(bl.sae_hooks(any_model, sae, special_tokens=special)).per_token
        assert torch.allclose(ours, their_kl(any_model, sae, TOKENS, ignore), atol=1e-3)
        assert ours.mean() > 0.01 and (ours[:, 0].max() > 1e-3) == special


def sae_of(name, hook_name="blocks.1.hook_resid_pre", about=(), **settings):
    """Of any of SAE-Lens's classes, with every weight random and decoder rows of uneven length."""
    torch.manual_seed(0)
    about = SAEMetadata(hook_name=hook_name, **dict(about))
    sae = getattr(sae_lens, name)(
        getattr(sae_lens, f"{name}Config")(d_in=D, d_sae=64, metadata=about, **settings)
    )
    for weight in sae.parameters():
        weight.data.normal_(0, 0.15)
    sae.W_dec.data *= 0.3 + torch.rand(64, 1)
    return sae.eval()


TRANSCODING = {"d_out": D, "apply_b_dec_to_input": False}
KINDS = [
    ("StandardSAE", {}),
    ("StandardSAE", {"apply_b_dec_to_input": False, "normalize_activations": "layer_norm"}),
    ("GatedSAE", {"normalize_activations": "constant_norm_rescale"}),
    ("JumpReLUSAE", {}),
    ("TopKSAE", {"k": 8, "rescale_acts_by_decoder_norm": True}),
    ("AbsTopKSAE", {"k": 8, "rescale_acts_by_decoder_norm": True, "dtype": "float64"}),
    ("MatchingPursuitSAE", {"max_iterations": 6}),
    ("TopKTrainingSAE", {"k": 8, "use_sparse_activations": True}),
    ("JumpReLUTrainingSAE", {}),
]


@pytest.mark.parametrize(("name", "settings"), KINDS)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@torch.no_grad()
def test_each_kind_is_spliced_and_split_as_its_own_forward_pass_has_it(name, settings, family):
    model, sae = tiny_model(family), sae_of(name, **settings)
    lm, states = LanguageModel(model), state_under(model, TOKENS, 1)
    hooks, rebuilt = bl.sae_hooks(model, sae, special_tokens=True), sae(states).float()
    assert torch.allclose(state_under(model, TOKENS, 1, hooks), rebuilt, atol=1e-4)
    directions, amounts, vectors = SplicedSae(lm, sae).changes(states[:2], states[1:])
    assert torch.allclose(amounts @ vectors, lm.centre(rebuilt[:2] - rebuilt[1:]), atol=1e-4)
    assert len(directions) == len(vectors) and amounts.abs().amax((0, 1)).all()
    assert not SplicedSae(lm, sae).changes(states, states)[0]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Transcoder", TRANSCODING | {"about": {"hook_name_out": "x"}}, "transcoder.* x from"),
        ("SkipTranscoder", TRANSCODING, "transcoder"),
        ("JumpReLUTranscoder", TRANSCODING, "transcoder"),
        ("StandardSAE", {"about": {"hook_name_out": "blocks.1.hook_mlp_out"}}, "transcoder"),
        ("TemporalSAE", {"n_heads": 2, "bottleneck_factor": 4}, "temporal"),
        ("BatchTopKTrainingSAE", {"k": 8}, "BatchTopK"),
        ("MatryoshkaBatchTopKTrainingSAE", {"k": 8, "matryoshka_widths": [64]}, "BatchTopK"),
        ("StandardSAE", {"about": {"hook_head_index": 0}}, "head 0"),
        ("StandardSAE", {"normalize_activations": "covariance_whitening"}, "scale is unknown"),
    ],
)
def test_other_kinds_are_refused_by_name_wherever_an_sae_is_taken(
    lens, corpus, name, settings, message
):
    sae = sae_of(name, "blocks.1.hook_resid_mid", **settings)
    for call in [
        lambda: bl.sae_hooks(lens.model, sae),
        lambda: bl.compare(lens, sae, corpus),
        lambda: lens.explain("w1 w2", sae=sae),
        lambda: lens.kept(bl.Pairs([("w1", "w2", " w3", " w4")]), 1, beside={"SAE": sae}),
        lambda: run(lens, [NearestLatents(sae, corpus)], 1),
    ]:
        with pytest.raises(bl.BabelError, match=message):
            call()


@torch.no_grad()
def test_restoring_every_latent_adds_the_change_in_the_saes_own_reconstruction(lens):
    model, sae = lens.model, sae_of("TopKSAE", k=8, rescale_acts_by_decoder_norm=True)
    prompt, baseline = torch.tensor([[0, 5, 6, 7]]), torch.tensor([[0, 5, 9, 7]])
    hooks = lens.explain(prompt, baseline=baseline, sae=sae).restore(1, top=None)
    ours, theirs = (state_under(model, tokens, 1) for tokens in (prompt, baseline))
    added, expected = state_under(model, baseline, 1, hooks) - theirs, sae(ours) - sae(theirs)
    assert torch.allclose(added, expected - expected.mean(-1, keepdim=True), atol=1e-4)


def test_a_comparison_draws_negative_latents_and_pushes_what_the_decoder_writes(lens, corpus):
    sae = sae_of("AbsTopKSAE", k=8, rescale_acts_by_decoder_norm=True)
    sae.b_enc.data[5] = -99  # always on, and never positive
    contest = Contest({"codec": codebook_of(lens)}, sae, corpus, Recipe.load(RECIPE), 1, None)
    assert 5 in contest.trial.alive
    written = sae.decode(torch.eye(64)[5:6]) - sae.b_dec
    found = contest.trial.latents(torch.tensor([5]))
    assert torch.allclose(found.write, written - written.mean(), atol=1e-5)


@pytest.mark.gpt2
def test_our_kl_is_sae_lens_own_on_gpt2(gpt2, tmp_path):
    about = SAEMetadata(model_name="gpt2-small", hook_name="blocks.6.hook_resid_pre")
    sae = StandardSAE(StandardSAEConfig(768, 1536, metadata=about))
    sae.W_dec.data = torch.cat([torch.eye(768), -torch.eye(768)])
    sae.W_enc.data, sae.b_enc.data = sae.W_dec.data.T.contiguous(), torch.full((1536,), -1.0)
    sae.save_model(tmp_path)
    tokens = gpt2.to_tokens("The old captain knew the storm would sink his ship before dawn.")
    ours = bl.Meter(gpt2, tokens).kl(bl.sae_hooks(gpt2, tmp_path))
    assert torch.allclose(ours.per_token, their_kl(gpt2, sae, tokens, [50256]), atol=1e-3)
    assert ours.mean > 0.05


def test_coordinates_are_converted_exactly_or_refused(model):
    processed, sae = tiny_model(processed=True), tiny_sae(**CENTRED)
    theirs = their_kl(processed, sae, TOKENS, [0])
    assert not torch.allclose(their_kl(model, sae, TOKENS, [0]), theirs, atol=1e-3)
    for one in (model, processed):
        assert torch.allclose(
            bl.Meter(one, TOKENS).kl(bl.sae_hooks(one, sae)).per_token, theirs, atol=1e-3
        )
    with pytest.raises(bl.BabelError, match="raw stream"):
        bl.sae_hooks(processed, tiny_sae())
    blind = tiny_sae("layer_norm")  # it removes the mean itself
    ours = bl.Meter(processed, TOKENS).kl(bl.sae_hooks(processed, blind)).per_token
    assert torch.allclose(ours, their_kl(model, blind, TOKENS, [0]), atol=1e-3)


def test_an_sae_inside_a_block_edits_the_stream_and_not_only_the_mlp(model):
    sae, seen = tiny_sae(hook_name="blocks.1.hook_resid_mid"), []
    note = [("blocks.1.hook_resid_mid", lambda x, hook: seen.append(x))]
    model.run_with_hooks(TOKENS, fwd_hooks=note)
    hooks = bl.sae_hooks(model, sae, special_tokens=True)
    mlp = [("blocks.1.hook_mlp_out", lambda x, hook: 0 * x)]
    assert torch.allclose(state_under(model, TOKENS, 2, hooks + mlp), sae(seen[0]), atol=1e-4)
    price = bl.Meter(model, TOKENS).kl(hooks).mean
    assert price == pytest.approx(reference_kl(model, TOKENS, hooks).mean().item(), abs=1e-4)
    with pytest.raises(bl.BabelError, match=r"hook_resid_mid, which .* lacks"):
        bl.sae_hooks(tiny_model("neox"), sae)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_name": "EleutherAI/pythia-70m-deduped"}, "for EleutherAI/pythia-70m-deduped"),
        ({"hook_name": "blocks.1.hook_mlp_out"}, "blocks.1.hook_mlp_out.*not the residual"),
        ({"hook_name": "blocks.7.hook_resid_pre"}, "blocks.7"),
        ({"norm": "expected_average_only_in"}, "scale is unknown"),
    ],
)
def test_an_sae_for_something_else_is_refused_by_name(model, options, message):
    with pytest.raises(bl.BabelError, match=message):
        bl.sae_hooks(model, tiny_sae(**options))


def test_what_is_no_sae_is_explained(model, tmp_path):
    for source, message in [("nowhere", "no folder"), (tmp_path, "Could not load"), (3, "Give an")]:
        with pytest.raises(bl.BabelError, match=message):
            bl.sae_hooks(model, source)


def test_a_release_is_asked_of_sae_lens_by_its_two_names(model, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "sae_lens.SAE.from_pretrained", lambda *names, device: asked.append(names) or tiny_sae()
    )
    assert bl.sae_hooks(model, "some-release:layer_1/width_64")
    assert asked == [("some-release", "layer_1/width_64")]


def test_context_bos_and_the_error_term_are_honoured(model):
    meter, sae = (
        bl.Meter(model, TOKENS),
        tiny_sae(context_size=8, prepend_bos=True, seqpos_slice=(3, None)),
    )
    with pytest.raises(bl.BabelError, match="8 tokens of context"):
        meter.kl(bl.sae_hooks(model, sae))
    sae.use_error_term, hooks = True, bl.sae_hooks(model, sae, positions=slice(0, 8))
    with warnings.catch_warnings(action="error"):
        cost = meter.kl(hooks).per_token
    assert cost[:, :3].max() < 1e-5 < cost[:, 3].min() and sae.use_error_term
    with pytest.warns(UserWarning, match="BOS"):
        bl.Meter(model, TOKENS[:, 1:]).kl(hooks)


def test_a_comparison_prices_and_tests_every_contender(comparison, lens):
    sae, compact, paper, *pca = comparison.contenders
    assert (
        sae.active["tales"] == pytest.approx(8, abs=0.1) and sae.parameters == 2 * 64 * D + 64 + D
    )
    assert compact.active["tales"] == lens.rank(1) and {8, lens.rank(1)} <= {
        c.active["tales"] for c in pca
    }
    assert compact.kl["tales"].mean < comparison.floors["tales"] < sae.kl["tales"].mean
    assert all(c.tested.summary()["tested"] for c in (sae, compact, paper))
    assert compact.tested.summary()["steer"] > 0
    assert any(win.startswith("fewer active numbers than compact") for win in comparison.sae_wins())
    assert not any("lower KL than compact" in win for win in comparison.sae_wins())
    assert comparison.dark.energy < 0.5
    # Both regimes are the same toy language, so the same noise must cost about the anchor.
    assert comparison.floors["tales"] == 0.1 != comparison.floors["<b>news</b>"]
    assert comparison.floors["<b>news</b>"] == pytest.approx(0.1, rel=0.35)


def test_untrained_latents_are_not_named_and_planted_ones_are(comparison, lens, corpus):
    assert comparison.contenders[0].tested.summary()["named"] <= 2
    sae, topics = (
        tiny_sae(latents=4, k=4, **CENTRED),
        LanguageModel(lens.model).centre(lens.model.W_E),
    )
    axes = torch.nn.functional.normalize(topics[10:30].detach().view(4, 5, D).mean(1), dim=1)
    sae.W_enc.data, sae.W_dec.data = axes.T, axes
    sae.b_enc.data = -4 - axes @ lens.codec(1).mean
    assert bl.compare(lens, sae, corpus, RECIPE).contenders[0].tested.summary()["named"] >= 3


def test_axes_are_not_named_for_what_they_all_share(lens, corpus):
    torch.manual_seed(0)
    topic = LanguageModel(lens.model).centre(lens.model.W_E).detach()[10:15].mean(0)
    others = torch.nn.functional.normalize(torch.randn(16, D), dim=1) * topic.norm()
    contest = Contest(
        {"codec": codebook_of(lens)}, tiny_sae(), corpus, Recipe.load(RECIPE), 16, None
    )
    ids = list(map(str, range(16)))
    alike, apart = topic + 0.1 * others, torch.cat([topic[None], others[1:]])
    assert contest.tested_linear(ids, alike, others).summary()["named"] == 0
    assert "0" in [c.id for c in contest.tested_linear(ids, apart, others).channels if c.named]


def test_a_perfect_dictionary_wins_on_kl_and_carries_the_dark_part(lens, corpus, tmp_path):
    sae = tiny_sae(k=D, context_size=16, prepend_bos=True)
    sae.W_dec.data = torch.cat([torch.eye(D), -torch.eye(D)])
    sae.W_enc.data = sae.W_dec.data.T.clone()
    result = bl.compare(lens, sae, corpus, sample=np.int64(0), out=tmp_path)
    assert result.dark.energy > 0.999 and result.sae_wins()[0].startswith("lower KL than codec")
    assert result.tokens["tales"] == 6 * 15
    assert bl.Comparison.load(tmp_path / "compare-own.json") == result
    sae.cfg.k -= 1
    with pytest.raises(bl.BabelError, match="other inputs"):
        bl.compare(lens, sae, corpus, sample=0, out=tmp_path)
    inside = bl.compare(lens, tiny_sae(hook_name="blocks.1.hook_resid_mid"), corpus)
    assert inside.boundary == 2 and inside.dark is None and "inside a block" in str(inside)


@pytest.mark.parametrize("planted", [True, False])
def test_the_nearest_latent_names_a_channel_only_if_its_gloss_predicts_it(
    model, folder, corpus, planted
):
    lens = bl.BabelLens.from_pretrained(model, folder)
    entry = max(lens.lexicon.filter(boundary=1), key=lambda entry: entry.score)
    lens.lexicon.filter = lambda **_: [entry]  # as if it were the only one with no gloss
    codec, sae = lens.codec(1), tiny_sae(latents=8, k=8, **CENTRED)
    copied = [index for index in range(codec.rank) if index != entry.index][:8]
    copied[5] = entry.index if planted else copied[5]
    sae.W_enc.data = LanguageModel(model).centre(codec.read[copied]).T
    sae.b_enc.data = -codec.read[copied] @ codec.mean
    (found,) = run(lens, [NearestLatents(sae, corpus, RECIPE)], 1).results
    assert found.notes["nearest latents"].startswith("5 ") or not planted
    assert found.p <= 0.05 if planted else found.p > 0.5


@pytest.mark.parametrize("splits", [{"block": 16, "holdout": 1}, {"block": 64, "holdout": 3}])
def test_no_lens_is_scored_on_its_fit_text_whatever_its_blocks(corpus, model, splits):
    def fitted(splits):
        quick = {"refine": {"steps": 0}, "mix": {"sampled": 0, "builtin": 0}}
        one = bl.Corpus("own", {"tales": corpus.regimes["tales"]})
        return bl.BabelLens.fit(model, one, RECIPE | quick | {"splits": splits | {"validation": 1}})

    lenses = {"long holdout": fitted({"block": 32, "holdout": 12}), "other": fitted(splits)}
    with pytest.raises(bl.BabelError, match="was fitted on"):
        bl.compare(lenses, tiny_sae(), corpus, sample=0)


def test_an_sae_is_spliced_at_its_own_site(model):
    sae, site = tiny_sae(hook_name="blocks.1.hook_resid_post"), "blocks.1.hook_resid_post"
    hooks, expected = (
        bl.sae_hooks(model, sae, special_tokens=True),
        sae(state_under(model, TOKENS, 2)),
    )
    with model.hooks(fwd_hooks=hooks):
        assert torch.allclose(model.run_with_cache(TOKENS)[1][site], expected, atol=1e-4)
    assert torch.allclose(
        model.run_with_hooks(TOKENS, fwd_hooks=hooks, stop_at_layer=2), expected, atol=1e-4
    )


def test_special_tokens_are_spared_where_the_embedding_is_normed():
    model = tiny_model("BLOOM")
    price = bl.Meter(model, TOKENS).kl(bl.sae_hooks(model, tiny_sae())).per_token
    assert price[:, 0].max() < 1e-5 < price[:, 1].min()


def test_a_raw_stream_sae_is_refused_on_processed_half_precision_weights():
    assert bl.sae_hooks(tiny_model().to(torch.bfloat16), tiny_sae())
    with pytest.raises(bl.BabelError, match="raw stream"):
        bl.sae_hooks(tiny_model(processed=True).to(torch.bfloat16), tiny_sae())


def test_aliases_and_hugging_faces_site_names_are_understood():
    model = tiny_model("llama")
    model.cfg.model_name = "mistralai/Mistral-7B-v0.1"
    hooks = bl.sae_hooks(model, tiny_sae(model_name="mistral-7b", hook_name="model.layers.1"))
    assert hooks[-1][0] == "blocks.1.hook_resid_post"
