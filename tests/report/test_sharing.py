"""Lenses and corpora on the hub, and a lens as an SAE."""

import json
import socket

import datasets
import huggingface_hub
import pytest
import torch
from conftest import BRIDGE, RECIPE, random_tokens, state_under, tiny_model
from hub import Hub
from huggingface_hub.utils._http import default_client_factory

import babel_lens as bl
from babel_lens.cli.common import corpus_of, destination

TOKENS = random_tokens()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    stand_in = Hub()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda *_, **__: pytest.fail("It left the stand-in.")
    )
    settings = {"HF_HUB_CACHE": "cache", "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    huggingface_hub.set_client_factory(stand_in.client)
    yield stand_in
    huggingface_hub.set_client_factory(default_client_factory)


@pytest.fixture(scope="module")
def bare(model, corpus):
    """One boundary, neither priced nor named."""
    return bl.BabelLens.fit(model, corpus, RECIPE, boundaries=2)


def test_a_pushed_lens_comes_back_whole_and_has_a_card(hub, model, folder, corpus):
    lens = bl.BabelLens.from_pretrained(model, folder)
    lens.lexicon.relabel({"b1.0": "boats"})
    lens.push_to_hub("me/codec")
    again = bl.BabelLens.from_pretrained(model, "me/codec")
    assert again.read(TOKENS).to_text() == lens.read(TOKENS).to_text()
    assert again.lexicon["boats"].id == "b1.0" and hub.private["me/codec"]
    assert all(check.passed for check in bl.verify("me/codec", model=model, corpus=corpus).checks)
    assert str(destination("me/codec", None)) == "babel-me-codec"

    card = huggingface_hub.ModelCard(hub.files("me/codec")["README.md"].decode())
    assert card.data.library_name == "babel-lens" and '(model, "me/codec")' in card.text
    assert f"{bl.Account.load(folder / 'account-own.json').cells[1].kl.mean:.3f}" in card.text
    marked = [line for line in card.text.splitlines() if "<b>" in line]
    assert marked and all(line.startswith("    ") for line in marked)

    hub.is_down = True
    assert bl.BabelLens.from_pretrained(model, "me/codec").lexicon["boats"].id == "b1.0"


def test_a_later_push_replaces_the_codec_and_a_revision_finds_the_earlier(hub, model, lens, bare):
    first = lens.push_to_hub("me/codec", private=False)
    hub.commit("me/codec", hub.files("me/codec") | {"notes.json": b"{}"})
    bare.push_to_hub("me/codec")
    files = hub.files("me/codec")
    assert "notes.json" in files and "lexicon.json" not in files and not hub.private["me/codec"]
    assert b"not been priced" in files["README.md"] and b"not been named" in files["README.md"]
    assert bl.BabelLens.from_pretrained(model, "me/codec").boundaries == [2]
    for earlier in (
        bl.BabelLens.from_pretrained(model, "me/codec", revision=first),
        bl.BabelLens.from_pretrained(model, f"me/codec@{first}"),
    ):
        assert len(earlier.lexicon) == len(lens.lexicon)
    with pytest.raises(bl.BabelError, match="exists and is public"):
        lens.push_to_hub("me/codec", private=True)
    with pytest.raises(bl.BabelError, match="Revision Not Found"):
        bl.BabelLens.from_pretrained(model, "me/codec", revision="v9")
    with pytest.raises(bl.BabelError, match="another checkpoint"):
        bl.BabelLens.from_pretrained(tiny_model(seed=1), "me/codec")


def test_a_push_keeps_an_edited_card_and_leaves_the_users_own_files_behind(hub, bare, tmp_path):
    bare.save("mine")
    bl.Concept(bare.model, "secret", 1, torch.ones(bare.model.cfg.d_model)).save("mine/idea.json")
    bl.BabelLens.from_pretrained(bare.model, "mine").push_to_hub("me/codec")
    files = hub.files("me/codec")
    assert "idea.json" not in files
    hub.commit("me/codec", files | {"README.md": files["README.md"] + b"My notes"})
    bare.push_to_hub("me/codec")
    assert hub.files("me/codec")["README.md"].endswith(b"My notes")


def test_another_kind_of_repository_is_neither_overwritten_nor_downloaded(hub, model, bare):
    hub.commit("me/model", weights := {"model.safetensors": b"1", "README.md": b"Mine"})
    with pytest.raises(bl.BabelError, match="no codec's"):
        bare.push_to_hub("me/model")
    for name in ("me/model", "me/nothing"):
        with pytest.raises(bl.BabelError, match=f"no codec in {name}"):
            bl.BabelLens.from_pretrained(model, name)
    assert hub.files("me/model") == weights and not hub.fetched


def test_a_folder_here_comes_before_the_hub(hub, model, lens, bare):
    lens.push_to_hub("me/codec")
    bare.save("me/codec")
    assert bl.BabelLens.from_pretrained(model, "me/codec").boundaries == [2]
    with pytest.raises(bl.BabelError, match="Give a folder that `fit` wrote"):
        bl.BabelLens.from_pretrained(model, "me/codek")


def test_a_corpus_streams_from_the_hub(hub):
    rows = {split: json.dumps({"body": f"{split} text"}).encode() for split in ("test", "train")}
    hub.commit("me/texts", {f"{split}.jsonl": data for split, data in rows.items()})
    for source, text in {"me/texts": "train text", "me/texts::test": "test text"}.items():
        assert corpus_of([source], None, ["body"]).regimes["texts"].text == text
    with pytest.raises(bl.BabelError, match=r"Its columns are \['body'\]"):
        bl.Corpus.from_files("me/texts")
    with pytest.raises(bl.BabelError, match=r"no file me/nothing, and .* the hub"):
        bl.Corpus.from_files("me/nothing")


@pytest.mark.parametrize(("which", "b"), [("lens", 0), ("lens", 3), ("bare", 2), ("paper_lens", 1)])
def test_an_saes_latents_are_the_channels_even_after_saving(request, tmp_path, which, b):
    from sae_lens import SAE

    lens = request.getfixturevalue(which)
    lens.as_sae(b).save_model(tmp_path)
    sae, z = SAE.load_from_disk(tmp_path), lens.read(TOKENS, b).z[b]
    assert z.min() < -1
    for model in (lens.model, tiny_model(processed=True)):
        state = model.run_with_cache(TOKENS)[1][sae.cfg.metadata.hook_name]
        assert torch.allclose(sae.encode(state), z, atol=2e-3)
    assert torch.allclose(sae.encode(sae.decode(z)), z, atol=2e-3)


def test_the_sae_leaves_out_just_the_token_term(lens, model):
    maps, hooks = lens.codec(2), bl.sae_hooks(model, lens.as_sae(2))
    ours, theirs = (
        state_under(model, TOKENS, 2, h) for h in (lens.substitute(2, full=False), hooks)
    )
    guess = model.W_E[TOKENS]
    guess = (guess - guess.mean(-1, keepdim=True)) @ maps.token_weight.T + maps.token_bias
    dark, gap = guess - guess @ maps.read.T @ maps.write.T, ours - theirs
    assert torch.allclose(gap - gap.mean(-1, keepdim=True), dark, atol=1e-3) and dark.norm() > 1


@pytest.mark.skipif(not BRIDGE, reason="it attaches the SAE to a bridge")
def test_with_its_error_term_the_sae_changes_nothing_and_steers_as_the_lens_does(lens):
    from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge

    model, sae = SAETransformerBridge._from_bridge(tiny_model()), lens.as_sae(2)
    model.add_sae(sae, use_error_term=True)
    assert torch.allclose(model(TOKENS), lens.model(TOKENS), atol=1e-4)
    push = (model.get_sae_hook_name(sae), lambda z, hook: z + 3 * torch.eye(z.shape[-1])[1])
    hooks = lens.steer("b2.1", 3, positions=slice(None))
    expected = lens.model.run_with_hooks(TOKENS, fwd_hooks=hooks)
    assert torch.allclose(model.run_with_hooks(TOKENS, fwd_hooks=[push]), expected, atol=1e-4)
    assert not torch.allclose(expected, lens.model(TOKENS), atol=1e-2)
