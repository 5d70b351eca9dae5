"""Files written by released versions must open whole. Add to these fixtures; never rewrite them."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import D

import babel_lens as bl
from babel_lens._jobs import storage
from babel_lens._maths.stats import derive_seed
from babel_lens.codec.codec import load_codec
from babel_lens.data.recipe import Recipe
from babel_lens.lexicon.named import load_named
from babel_lens.paper.codec import PaperCodec

FORMAT_1 = Path(__file__).parent / "fixtures/format-1"


SPELLER = SimpleNamespace(spell=lambda ids: [f"<{token}>" for token in ids])


def holds(now, stored):
    """Whether all that was stored is there, beside any keys that have come since."""
    if isinstance(stored, dict):
        return all(holds(now[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(now) == len(stored) and all(map(holds, now, stored))
    return now == stored


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("account-own.json", bl.Account),
        ("speak-own.json", bl.SpeakTest),
        ("paper/account-own.json", bl.Account),
        ("paper/compare-own.json", bl.Comparison),
        ("paper/findings.json", bl.extensions.Findings),
    ],
)
def test_results_open_whole_and_save_whole(name, kind, tmp_path):
    path = Path(shutil.copy(FORMAT_1 / name, tmp_path))
    stored = json.loads(path.read_text())
    kind.load(path).save(path)
    assert holds(json.loads(path.read_text()), stored | {"format": 2})


def test_codec_lexicon_labels_and_gloss_still_belong_together():
    codec = load_codec(FORMAT_1)
    named = load_named(SPELLER, codec, FORMAT_1)
    lexicon = named.lexicon
    assert (
        codec.hash
        == named.header.codec_hash
        == bl.Account.load(FORMAT_1 / "account-own.json").codec_hash
    )
    assert (lexicon["b1.0"].label, lexicon["b1.0"].label_source) == ("boats", "user")
    gloss = bl.Gloss.load(FORMAT_1 / "gloss.txt")
    assert gloss.lexicon_hash == named.hash and gloss.z[1].shape == (
        1,
        3,
        codec.boundaries[1].rank,
    )


def test_a_paper_codec_opens_with_every_grain_and_its_lexicon():
    folder = FORMAT_1 / "paper"
    codec, account = load_codec(folder, PaperCodec), bl.Account.load(folder / "account-own.json")
    paper, stored = codec.construction, json.loads((folder / "codec.json").read_text())["content"]
    assert codec.hash == load_named(SPELLER, codec, folder).header.codec_hash == account.codec_hash
    assert storage.plain(paper.layout) == stored["layout"]
    assert [paper.maps(2, grain).rank for grain in ("core", "span", "fold+rung")] == [2, 19, 25]
    assert paper.rung(2)(torch.ones(2 * D)).any()
    recipe = codec.header.provenance.recipe
    assert Recipe.load(recipe).record() == recipe


def test_recipes_keep_their_meaning():
    stored = load_codec(FORMAT_1).header.provenance.recipe
    assert Recipe.load(stored).record() == stored == Recipe.load(FORMAT_1 / "recipe.toml").record()


def test_seeds_follow_from_their_labels_alone():
    assert derive_seed(0, "floor", 6, 0) == 2374415616
