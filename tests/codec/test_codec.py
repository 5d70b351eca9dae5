"""The codec's mathematics, and its files."""

import json
import shutil
from dataclasses import replace
from functools import reduce
from operator import getitem

import pytest
import torch
from conftest import LAYERS, RECIPE, D, random_tokens, tiny_model
from hypothesis import given, settings
from hypothesis import strategies as st

import babel_lens as bl
from babel_lens._jobs import storage
from babel_lens._jobs.folder import publish, read_manifest
from babel_lens.codebook import codebook_of
from babel_lens.codec.boundary import BoundaryCodec
from babel_lens.codec.codec import Codec, load_codec, model_of


def random_codec(seed, rank):
    torch.manual_seed(seed)
    basis = torch.linalg.qr(torch.randn(D, D)).Q * (torch.rand(D) + 0.5) + 0.02 * torch.randn(D, D)
    return BoundaryCodec(
        torch.randn(D),
        basis[:rank],
        basis.inverse()[:, :rank],
        torch.randn(D, D) / D,
        torch.randn(D),
    )


codecs = st.builds(random_codec, st.integers(0, 999), st.integers(1, D))


@given(codecs)
def test_decoding_inverts_encoding_whatever_the_token(codec):
    coordinates = torch.randn(5, codec.rank)
    assert torch.allclose(
        codec.encode(codec.decode(coordinates, torch.randn(5, D))), coordinates, atol=1e-4
    )


@given(codecs)
def test_rotation_changes_the_coordinates_and_not_the_reconstruction(codec):
    mixing = 2 * torch.linalg.qr(torch.randn(codec.rank, codec.rank)).Q
    centre, state, embedding = torch.randn(codec.rank), torch.randn(5, D), torch.randn(5, D)
    rotated = codec.rotate(mixing, centre)
    assert torch.allclose(
        rotated.encode(state), (codec.encode(state) - centre) @ mixing.T, atol=1e-4
    )
    assert torch.allclose(
        rotated.reconstruct(state, embedding), codec.reconstruct(state, embedding), atol=1e-4
    )


def test_a_write_map_that_is_no_inverse_is_refused():
    codec = random_codec(0, 4)
    with pytest.raises(bl.BabelError, match="not the inverse"):
        replace(codec, write=codec.write * 1.01)


@settings(max_examples=5)
@given(parts=st.lists(codecs, min_size=LAYERS + 1, max_size=LAYERS + 1))
def test_saving_and_loading_is_exact(lens, tmp_path_factory, parts):
    out = tmp_path_factory.mktemp("saved")
    codec = Codec(codebook_of(lens).codec.header, dict(enumerate(parts)))
    bl.BabelLens(lens.model, codec).save(out)
    assert (load_codec(out).hash, load_codec(out).header) == (codec.hash, codec.header)


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "a copy")


@pytest.mark.parametrize(
    "name",
    ["codec.json", "codec.safetensors", "lexicon.json", "lexicon.safetensors", "labels.json"],
)
def test_a_truncated_file_is_named(model, copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-9])
    with pytest.raises(bl.BabelError, match=f"{name} is damaged"):
        bl.BabelLens.from_pretrained(model, copy)
    assert [check.what for check in bl.verify(copy, model=model).checks if not check.passed] == [
        name
    ]


def test_a_newer_format_and_a_missing_codec_are_explained(model, copy, tmp_path):
    document = json.loads((copy / "codec.json").read_text())
    (copy / "codec.json").write_text(json.dumps(document | {"format": 3}))
    with pytest.raises(bl.BabelError, match=r"format 3.*Upgrade"):
        bl.BabelLens.from_pretrained(model, copy)
    with pytest.raises(bl.BabelError, match="There is no codec"):
        bl.BabelLens.from_pretrained(model, tmp_path)


def test_another_checkpoint_is_refused_even_with_the_same_embedding(folder):
    tuned = tiny_model()
    with torch.no_grad():
        tuned.blocks[2].mlp.W_out.mul_(1.01)
    for other in (tuned, tiny_model(seed=1), tiny_model("llama")):
        with pytest.raises(bl.BabelError, match="another checkpoint"):
            bl.BabelLens.from_pretrained(other, folder)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    storage.write_bytes(tmp_path / "a", b"old")
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        storage.write_bytes(tmp_path / "a", b"new")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("a", b"old")]


def test_verify_replays_figures_and_catches_a_false_one(model, corpus, copy):
    assert all(check.passed for check in bl.verify(copy, model=model, corpus=corpus).checks)
    assert [check.passed for check in bl.verify(copy, model=model).checks].count(None) == 2
    account = bl.Account.load(copy / "account-own.json")
    account.cells[1] = replace(
        account.cells[1], first_block_kl=account.cells[1].first_block_kl + 0.01
    )
    publish(copy, {"account-own.json": storage.stored_form(account)})
    assert not bl.verify(copy, model=model, corpus=corpus).passed


def test_verify_fails_a_file_that_is_not_in_the_manifest(model, copy):
    manifest = read_manifest(copy)
    del manifest["lexicon.safetensors"]
    storage.write_json(copy / "manifest.json", "manifest", manifest)
    assert not bl.verify(copy, model=model).passed


def test_a_folder_with_a_frozen_codecs_name_is_not_guessed_at(lens, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lens.save("compact")
    with pytest.raises(bl.BabelError, match=r"Write '\./compact'"):
        bl.BabelLens.from_pretrained(lens.model, "compact")
    assert bl.BabelLens.from_pretrained(lens.model, "./compact").rank(1) == lens.rank(1)


def test_a_saved_lens_reads_the_same(lens, tmp_path):
    lens.save(tmp_path)
    again = bl.BabelLens.from_pretrained(lens.model, tmp_path)
    assert again.read(random_tokens()).to_text(decimals=5) == lens.read(random_tokens()).to_text(
        decimals=5
    )


def test_a_folder_with_windows_line_endings_verifies(model, copy):
    for path in copy.glob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert bl.verify(copy, model=model).passed


def test_saving_takes_the_folders_results_along(lens, folder, tmp_path):
    lens.save(tmp_path)
    assert "account-own.json" in read_manifest(tmp_path)
    assert read_manifest(tmp_path) == read_manifest(folder)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("codec.json", ["ranks"]),
        ("codec.json", ["header", "validation_kl"]),
        ("codec.json", ["header", "identity", "outputs", 0]),
        ("lexicon.json", ["header", "axes_recovered"]),
        ("lexicon.json", ["header", "regimes"]),
    ],
)
@pytest.mark.parametrize("change", [list.pop, lambda items: items.append(items[0])])
def test_a_list_of_another_length_is_named(model, copy, name, keys, change):
    document = json.loads((copy / name).read_text())
    change(reduce(getitem, keys, document["content"]))
    (copy / name).write_text(json.dumps(document))
    with pytest.raises(bl.BabelError, match=f"{name} is damaged"):
        bl.BabelLens.from_pretrained(model, copy)


def test_a_local_models_path_stays_out_of_the_folder_and_is_still_found(corpus, tmp_path):
    model, out = tiny_model(), tmp_path / "codec"
    model.cfg.model_name = str(tmp_path / "private" / "my-model")
    lens = bl.BabelLens.fit(model, corpus, RECIPE, out=out, boundaries=3)
    lens.account(corpus, out=out)
    lens.report(out / "report.html")
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in out.iterdir())
    assert load_codec(out).header.provenance.model == "my-model"
    assert model_of(load_codec(out)) == model.cfg.model_name
