"""Results as DataFrames: one value in each cell, and the result's own numbers."""

import pytest
import torch
from conftest import RECIPE, REGIMES, WORDS, left_padded, random_tokens

import babel_lens as bl

PAIRS = bl.Pairs((f"w1 {a}", f"w1 {b}", " w2", " w3") for a in WORDS[:8] for b in WORDS[10:14])


def test_an_account_has_a_row_for_each_cell(folder):
    account = bl.Account.load(folder / "account-own.json")
    frame = account.to_frame().set_index(["regime", "boundary"])
    assert len(frame) == len(account.cells) == 4 * len(REGIMES)
    for cell in account.cells:
        row = frame.loc[cell.regime, cell.boundary]
        assert (row.kl_mean, row.kl_high, row["rank"]) == (cell.kl.mean, cell.kl.high, cell.rank)


def test_a_reading_has_a_row_for_each_real_token_and_channel(lens):
    tokens, mask = left_padded([random_tokens(1, 3)[0], random_tokens(1, 5, 1)[0]])
    wide = lens.widen(PAIRS, channels=2)
    gloss = wide.read(tokens, [1, 2], mask=mask, full=True)
    frame = gloss.to_frame()
    assert (frame.kind == "channel").sum() == 8 * (lens.rank(1) + lens.rank(2))
    here = frame.query("row == 0 and position == 1 and boundary == 2").set_index("id")
    values = {kind: torch.tensor(part.value.tolist()) for kind, part in here.groupby("kind")}
    assert torch.equal(values["channel"], gloss.z[2][0, 3])
    assert torch.equal(values["task"], gloss.tasks[2][0, 3])
    assert torch.equal(values["word"], gloss.words[2].weights[0, 3])
    assert here.label["b2.1"] == lens.lexicon["b2.1"].label
    assert set(here.token) == {lens.model.tokenizer.decode(tokens[0, 3])}
    assert len(bl.Gloss.from_text(gloss.to_text(decimals=6)).to_frame()) == len(frame)


def test_a_search_keeps_its_columns_when_it_finds_nothing(lens):
    found = lens.lexicon.search(lens.lexicon["b1.0"].tokens["on"][0])
    frame = found.to_frame()
    assert dict(zip(frame.id, frame.match, strict=True)) == found.scores and len(frame)
    assert list(found[:0].to_frame()) == list(frame)


def test_labels_go_through_a_spreadsheet_and_back(model, folder, tmp_path):
    lexicon = bl.BabelLens.from_pretrained(model, folder).lexicon
    frame = lexicon.to_frame()
    frame.loc[frame.id == "b1.0", "label"] = 'boats; "ships"'
    frame.to_csv(tmp_path / "labels.csv", sep=";", decimal=",", encoding="utf-8-sig")
    lexicon.relabel(tmp_path / "labels.csv")
    changed = {entry.id: entry.label for entry in lexicon if entry.label_source == "user"}
    assert changed == {"b1.0": 'boats; "ships"'}


def test_pairs_go_through_a_frame_and_back():
    assert bl.Pairs(PAIRS.to_frame()) == PAIRS


@pytest.mark.parametrize("is_named", [True, False])
def test_explanations_behaviours_and_concepts(lens, model, corpus, is_named):
    lens = lens if is_named else bl.BabelLens.fit(model, corpus, RECIPE, boundaries=1)
    why = lens.explain("w1 w2 w3", baseline="w1 w7 w3", boundary=1)
    frame = why.to_frame()
    assert list(frame.effect) == [item.effect for item in why.items]
    assert set(frame.token[frame.position == 2]) == {"w2"}

    kept = lens.kept(PAIRS, 1, full=False)
    assert list(kept.to_frame().share_mean) == [row.shares["pairs"].mean for row in kept.rows]

    idea = bl.concept(lens, examples=["w10 w11 w12 w13"] * 2, boundary=1)
    assert list(idea.to_frame().query("kind == 'token'").label) == idea.portrait.tokens
    found, curve = idea.detect("w1 w10 w2"), idea.curve()
    assert list(found.to_frame().score) == found.scores.tolist()
    assert list(curve.to_frame().nats) == curve.nats

    read = lens.read("w1 w2", 1).to_frame().dropna(subset="label")
    named = {e.id: e.label for e in lens.lexicon.filter(boundary=1, named=True)} if is_named else {}
    assert dict(zip(read.id, read.label, strict=True)) == named
