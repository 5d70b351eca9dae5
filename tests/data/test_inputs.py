"""Labels, examples and recipes, as users write them."""

import csv

import pandas as pd
import pytest
from conftest import tiny_model

import babel_lens as bl
from babel_lens._model import LanguageModel
from babel_lens.data.labels import read_labels
from babel_lens.data.recipe import Recipe
from babel_lens.data.textfiles import write_table
from babel_lens.data.texts import checked, windows

LABELS = {"b1.0": "ships, boats", "b2.t3": "café"}


def saved(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return folder / name


def labels_in(source):
    return {key: row.label for key, row in read_labels(source).items()}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "# id\tlabel\nb1.0 ships, boats\n\n b2.t3\t\tcafé \nb1.1\n"),
        ("a.txt", "b1.0\tships, boats\tsure\nb2.t3\tcafé\tunsure"),
        ("a.csv", '"b1.0","ships, boats",sure\n,,\nb1.1,,unsure\nB2.T3, café,\n'),
        ("a.txt", 'b1.0 "ships, boats"\nb2.t3 ; café'),
        ("a.tsv", "b1.0\tships, boats\nb1.1\t\tunsure\nb2.t3\tcafé"),
        ("a.csv", 'id,label\nb1.0,"ships, boats"\nb1.1,\nb2.t3,café'),
        ("A.CSV", "\ufeffMine;;\r\n;;\r\nLabel;r;Channel\r\nships, boats;0,3;b1.0\r\ncafé;;b2.t3"),
    ],
)
def test_labels_are_the_same_however_they_were_saved(tmp_path, name, text):
    assert labels_in(saved(tmp_path, name, text)) == LABELS


@pytest.mark.parametrize(
    "text", ["b1.0 one\nb1.0 two", "b1.0 one\n1.1 two", "id,label\n,lost", "\nkey,word\nb1.0,one"]
)
def test_a_bad_line_of_labels_is_named(tmp_path, text):
    with pytest.raises(bl.BabelError, match="line 2: expected a new channel id"):
        labels_in(saved(tmp_path, "a.csv", text))


def test_a_label_that_may_have_been_cut_at_a_comma_is_refused(tmp_path):
    with pytest.raises(bl.BabelError, match="line 1: the ',' after 'ships'"):
        labels_in(saved(tmp_path, "a.csv", "b1.2,ships, boats"))


def test_quotes_inside_a_typed_label_stay(tmp_path):
    path = saved(tmp_path, "a.txt", 'b1.0 "a" or "an"\nb1.1 5" long')
    assert labels_in(path) == {"b1.0": '"a" or "an"', "b1.1": '5" long'}


def test_labels_may_be_in_a_dataframe():
    frame = pd.DataFrame({"ID": [*LABELS, "b1.1"], "Label": [*LABELS.values(), None], "p": 0.5})
    assert labels_in(frame) == labels_in(frame.set_index("ID")) == LABELS
    with pytest.raises(bl.BabelError, match=r"id and label, not \['p'\]"):
        labels_in(frame[["p"]])


def test_exported_labels_survive_a_spreadsheet_and_only_edits_count(tmp_path):
    labels = ["café", "=1+1", "-ing", "+ sign", "@ names", "'=quoted", 'a "b", c', "'tis"]
    frame = pd.DataFrame({"id": [f"b1.{n}" for n in range(8)], "label": labels, "score": -1.5})
    write_table(path := tmp_path / "a.csv", frame)
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")  # or Excel reads Windows-1252
    rows = list(csv.reader(path.read_text("utf-8-sig").splitlines()))
    assert not any(row[1][0] in "=+-@" for row in rows) and rows[1][2] == "-1.5"
    assert labels_in(path) == dict(zip(frame.id, labels, strict=True))
    write_table(path, frame.assign(exported_label=labels, label=["tea", *labels[1:]]))
    edited = {key: row.label for key, row in read_labels(path).items() if row.source is None}
    assert edited == {"b1.0": "tea"} and len(labels_in(path)) == 8


def test_a_sheet_with_no_labels_says_so(tmp_path):
    with pytest.warns(UserWarning, match="holds no labels"):
        assert labels_in(saved(tmp_path, "a.csv", "id,label\nb1.0,")) == {}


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


def test_examples_may_be_chats(tmp_path):
    chat = [{"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": "w3"}]
    pd.DataFrame({"messages": [chat]}).to_csv(tmp_path / "a.csv")
    assert checked(chat, "x") == checked([chat], "x") == checked(tmp_path / "a.csv", "x") == [chat]
    lm = LanguageModel(tiny_model())
    lm.tokenizer.chat_template = "{% for m in messages %}w8 {{ m.content }} w9 {% endfor %}"
    rows = [lm.tokenizer.decode(row) for row in windows(lm, [chat, "w4"], 5)]
    assert rows == ["w8 w1 w2 w9 w8", "w8 w3 w9", "<s> w4"]


@pytest.mark.parametrize("texts", [[], [" "], 3, [["w1"]], {"a": "w1"}, pd.DataFrame({"a": ["b"]})])
def test_what_is_no_text_is_refused(texts):
    with pytest.raises(bl.BabelError, match="examples"):
        checked(texts, "examples")


@pytest.mark.parametrize("load", [Recipe.load, bl.Pairs.load, read_labels])
def test_a_file_past_the_limit_is_refused(tmp_path, load):
    with (tmp_path / "big.jsonl").open("wb") as file:
        file.truncate(60_000_000)
    with pytest.raises(bl.BabelError, match="limit is 50 MB"):
        load(tmp_path / "big.jsonl")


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
