"""Recipes and labels, as users write them."""

import pytest

import babel_lens as bl
from babel_lens.data.labels import read_labels
from babel_lens.data.recipe import Recipe
from babel_lens.data.texts import checked

LABELS = {"b1.0": "ships, boats", "b2.t3": "café"}


def saved(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return folder / name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "# id\tlabel\nb1.0 ships, boats\n\n b2.t3\t\tcafé \nb1.1\n"),
        ("a.txt", "b1.0\tships, boats\tsure\nb2.t3\tcafé\tunsure"),
        ("a.csv", '"b1.0","ships, boats",sure\n,,\nb1.1,,unsure\nB2.T3, café,\n'),
        ("a.tsv", "b1.0\tships, boats\nb1.1\t\tunsure\nb2.t3\tcafé"),
        ("a.csv", 'id,label\nb1.0,"ships, boats"\nb1.1,\nb2.t3,café'),
        ("A.CSV", "\ufeffMine;;\r\n;;\r\nLabel;r;Channel\r\nships, boats;0,3;b1.0\r\ncafé;;b2.t3"),
    ],
)
def test_labels_are_the_same_however_they_were_saved(tmp_path, name, text):
    assert read_labels(saved(tmp_path, name, text)) == LABELS


@pytest.mark.parametrize(
    "text", ["b1.0 one\nb1.0 two", "b1.0 one\n1.1 two", "id,label\n,lost", "\nkey,word\nb1.0,one"]
)
def test_a_bad_line_of_labels_is_named(tmp_path, text):
    with pytest.raises(bl.BabelError, match="line 2: expected a new channel id"):
        read_labels(saved(tmp_path, "a.csv", text))


def test_a_sheet_with_no_labels_says_so(tmp_path):
    with pytest.warns(UserWarning, match="holds no labels"):
        assert read_labels(saved(tmp_path, "a.csv", "id,label\nb1.0,")) == {}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffw10 w11\r\n\r\n w12, café \r\n"),
        ("a.csv", "\ufeffMy examples;\r\n\r\nID;Text\r\n1;w10 w11\r\n;\r\n2;w12, café\r\n"),
        ("a.jsonl", '{"text": "w10 w11"}\n\n{"text": "w12, café"}'),
    ],
)
def test_a_concepts_examples_may_be_in_a_file(tmp_path, name, text):
    assert checked(saved(tmp_path, name, text), "examples") == ["w10 w11", "w12, café"]


def test_a_file_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "big.toml").open("wb") as file:
        file.truncate(60_000_000)
    with pytest.raises(bl.BabelError, match="limit is 50 MB"):
        Recipe.load(tmp_path / "big.toml")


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
        ("[Floors]\nanchor = 1", "'Floors' is unknown.*floors"),
        ("My recipe\n[floors]\nanchor = 1", "not valid TOML.*line 1"),
        ("[floors]\nanchor = 0,3", "not valid TOML.*line 2"),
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
