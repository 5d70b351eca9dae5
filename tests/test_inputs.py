"""Corpora and recipes, as users write them."""

import codecs
import json
import unicodedata

import pytest
import torch
from conftest import RECIPE, toy_text

import babel_lens as bl
from babel_lens.host import Host
from babel_lens.inputs.recipe import Recipe

TEXT = toy_text(0, 2000)


def splits_of(model, **regimes):
    return bl.Corpus.from_files(regimes).split(Host(model), Recipe.load(RECIPE).splits)


def saved(folder, name, data):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def test_splits_tile_the_text_in_order(model, tmp_path):
    splits = splits_of(model, mine=saved(tmp_path, "a.txt", TEXT))["mine"]
    together = torch.cat([splits.fit, splits.validation, splits.holdout]).flatten()
    assert torch.equal(together, Host(model).encode(TEXT)[: 62 * 32])
    assert len(splits.validation) == len(splits.holdout) == 6


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("bom.txt", codecs.BOM_UTF8 + TEXT.encode()),
        ("crlf.TXT", TEXT.replace("\n", "\r\n")),
        ("blank ends é.txt", f"\n\n{TEXT}\n\n"),
        ("accents.txt", unicodedata.normalize("NFD", TEXT)),
        ("records.jsonl", "\ufeff\r\n" + json.dumps({"id": 1, "text": TEXT}) + "\r\n\r\n"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_files_as_people_save_them_give_the_same_text(tmp_path, name, data):
    assert "café" in TEXT
    assert bl.Corpus.from_files({"x": saved(tmp_path, name, data)}).regimes["x"].text == TEXT


def test_a_folder_is_read_in_order_without_hidden_files(tmp_path):
    for name, text in {
        "b/2.txt": "two",
        "1.txt": "one",
        "._1.txt": "\0",
        "c.jsonl": '{"text": "three"}',
        "d.png": "no",
    }.items():
        saved(tmp_path, name, text)
    with pytest.warns(UserWarning, match="only 3 of the 4 files"):
        assert bl.Corpus.from_files({"x": tmp_path}).regimes["x"].text == "one\n\ntwo\n\nthree"


def test_other_mistakes_with_text_are_explained(model, tmp_path):
    with pytest.raises(bl.BabelError, match="half of a character"):
        splits_of(model, cut=saved(tmp_path, "cut.jsonl", '{"text": "w1 \\ud83d"}'))
    with pytest.raises(bl.BabelError, match="Give a Corpus"):
        bl.BabelLens.fit(model, "builtin")
    with pytest.raises(bl.BabelError, match="one path"):
        bl.Corpus.from_files({"x": ["a.txt", "b.txt"]})


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", "w1 w2", "'mine': it has 2 tokens, and the splits need 768"),
        ("a.txt", "", "it has 0 tokens"),
        ("a.txt", TEXT.encode("utf-16"), "UTF-8"),
        ("a.txt", TEXT.replace("é", "e").encode("utf-16-le"), "UTF-8"),
        ("a.txt", TEXT.encode("latin-1"), "UTF-8"),
        ("a.txt", TEXT + " w1 " + TEXT, "overlaps"),
        ("a.jsonl", '{"text": "w1"}\n{"body": "w2"}', "line 2"),
        ("a.jsonl", '{"text": 3}', "line 1"),
        ("a.pdf", TEXT, r"not a \.txt or \.jsonl"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_bad_text_is_explained(model, tmp_path, name, data, message):
    with pytest.raises(bl.BabelError, match=message):
        splits_of(model, mine=saved(tmp_path, name, data))


def test_missing_and_oversized_files_are_refused(tmp_path):
    with pytest.raises(bl.BabelError, match="There is no"):
        bl.Corpus.from_files({"x": tmp_path / "gone.txt"})
    with (tmp_path / "big.txt").open("wb") as file:
        file.truncate(60_000_000)
    with pytest.raises(bl.BabelError, match="limit is 50 MB"):
        bl.Corpus.from_files({"x": tmp_path})


def test_one_regimes_holdout_may_not_be_anothers_fit_text(model, tmp_path):
    longer = saved(tmp_path, "b.txt", TEXT + " " + toy_text(1, 2000))
    with pytest.raises(bl.BabelError, match="holdout split of 'a' overlaps the fit split of 'b'"):
        splits_of(model, a=saved(tmp_path, "a.txt", TEXT), b=longer)


def test_blocks_longer_than_the_context_are_refused(model, corpus):
    with pytest.raises(bl.BabelError, match="context of 64"):
        bl.BabelLens.fit(model, corpus)


def test_a_recipe_overrides_only_what_it_names(tmp_path):
    recipe = Recipe.load(
        saved(tmp_path, "my recipe.toml", "\ufeff[floors]\r\n\r\nanchor = 0.3\r\n")
    )
    assert recipe == Recipe.load({"floors": {"anchor": 0.3}}) != Recipe.load("compact")
    assert (recipe.floors.anchor, recipe.floors.draws) == (0.3, Recipe.load("compact").floors.draws)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[floors]\nanker = 1", "'floors.anker' is unknown.*anchor"),
        ("[flors]\nanchor = 1", "'flors' is unknown.*floors"),
        ("[floors]\nanchor = -1", "floors.anchor.*greater than 0"),
        ("[floors]\nanchor = nan", "floors.anchor"),
        ("[mix]\nothers = 0.9", "less than 1"),
        ("floors = 3", "floors"),
        ("basis.tokens = 1e12", "basis.tokens.*less than"),
        ("refine.steps = 1e12", "refine.steps.*less than"),
        ("refine = {steps = 100000, tokens = 100000}", "steps times tokens"),
        ("naming.gloss_nulls = 1e12", "gloss_nulls.*less than"),
        ("floors.draws = 1e12", "draws.*less than"),
        pytest.param("seed = " + "[" * 5000 + "]" * 5000, "nested too deeply", id="deep"),
        ("[floors\n", "not valid TOML.*line 1"),
    ],
)
def test_bad_recipes_are_explained(tmp_path, text, message):
    with pytest.raises(bl.BabelError, match=message):
        Recipe.load(saved(tmp_path, "bad.toml", text))
