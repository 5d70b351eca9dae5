"""Files written by released versions must open whole. Add to these fixtures; never rewrite them."""

import json
from pathlib import Path

import pytest

import babel_lens as bl
from babel_lens import storage
from babel_lens.codec import Codec
from babel_lens.lexicon.lexicon import Lexicon
from babel_lens.recipe import Recipe

FORMAT_1 = Path(__file__).parent / "fixtures/format-1"


class Speller:
    def spell(self, ids):
        return [f"<{token}>" for token in ids]


@pytest.mark.parametrize(
    ("name", "kind"), [("account-own.json", bl.Account), ("speak-own.json", bl.SpeakTest)]
)
def test_results_open_whole(name, kind):
    assert (
        storage.plain(kind.load(FORMAT_1 / name))
        == json.loads((FORMAT_1 / name).read_text())["content"]
    )


def test_codec_lexicon_labels_and_gloss_still_belong_together():
    codec, lexicon = Codec.load(FORMAT_1), Lexicon._load(Speller(), FORMAT_1)
    assert (
        codec.hash
        == lexicon._header.codec_hash
        == bl.Account.load(FORMAT_1 / "account-own.json").codec_hash
    )
    assert (lexicon["b1.0"].label, lexicon["b1.0"].label_source) == ("boats", "user")
    gloss = bl.Gloss.load(FORMAT_1 / "gloss.txt")
    assert gloss.lexicon_hash == lexicon._hash and gloss.z[1].shape == (
        1,
        3,
        codec.boundaries[1].rank,
    )


def test_recipes_keep_their_meaning():
    stored = Codec.load(FORMAT_1).header.provenance.recipe
    assert Recipe.load(stored).record() == stored == Recipe.load(FORMAT_1 / "recipe.toml").record()
