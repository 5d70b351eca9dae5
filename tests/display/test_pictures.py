"""Every result's table and figure, with text that looks like markup."""

import json
import shutil
from dataclasses import replace

import pandas as pd
import pytest
import torch
from conftest import D, left_padded, random_tokens

import babel_lens as bl
from babel_lens import instruments
from babel_lens.codebook import codebook_of
from babel_lens.extensions import Finding, run

HOSTILE = "<script>alert(1)</script></b>=1+1 [red]$x$\nend"


@pytest.fixture(scope="module")
def labelled(model, folder, corpus, tmp_path_factory):
    out = shutil.copytree(folder, tmp_path_factory.mktemp("report") / "codec")
    lens = bl.BabelLens.from_pretrained(model, out)
    lens.lexicon.relabel({"b1.0": HOSTILE, "b2.1": "Café boats"})
    lens.speak(corpus, out=out)
    return lens


@pytest.fixture(scope="module")
def results(labelled, paper_lens, paper_folder, comparison, corpus):
    lens, model = labelled, labelled.model
    fit, test, push = random_tokens(16, 16, 1), random_tokens(4, 16), lens.codec(1).write[:, 0]
    return [
        lens.account(corpus, out=codebook_of(lens).home),
        bl.Account.load(paper_folder / "account-own.json"),
        lens.speak(corpus, out=codebook_of(lens).home),
        lens.read("w1 <script> </b> =1+1 [red] ship ship"),
        lens.lexicon,
        lens.lexicon.overview(),
        lens.lexicon["b1.0"],
        comparison,
        run(lens, {HOSTILE: lambda bench: [Finding(HOSTILE, 1, [0, 2])]}),
        bl.verify(codebook_of(lens).home, model=model),
        instruments.battery(model, 1, torch.randn(2, D), test, nulls=19),
        instruments.dark_ladder(lens, 1, fit, test),
        instruments.door(model, "front", fit, test, steps=1),
        instruments.listeners(lens, 1, push, test, nulls=19),
        instruments.narrate(lens, test[:1], 1, fit, steps=4, ahead=1),
        instruments.off_span(lens, 1, push, test, nulls=2),
        instruments.seam(lens, 1, fit, test),
        instruments.students(paper_lens, 2, fit, test, steps=1),
    ]


def test_every_result_has_a_table_json_and_a_figure_with_titles(results):
    for result in results:
        assert "<script>" not in result._repr_html_() and len(str(result).splitlines()) > 1
        assert json.loads(json.dumps(result.to_dict()))
        frame = result.to_frame()
        assert frame.shape[1] > 1 and frame.map(pd.api.types.is_scalar).all(axis=None)
        figure = result.plot()
        assert figure.data and figure.layout.title.text and figure.layout.xaxis.title.text
        assert all(trace.hovertemplate or trace.hoverinfo == "text" for trace in figure.data)
        assert not any(tag in str(figure.to_dict()) for tag in ("<script>", "</b>", "<b>", "$"))


def test_figures_hold_the_results_numbers(results, labelled):
    account, paper, speak, *_ = results
    assert account.plot().data[0].z[0][2] == account.cells[2].kl.mean / account.cells[2].floor_of(
        "relative"
    )
    assert sorted(account.plot("ranks").data[2].y) == sorted(c.pca.mean for c in account.cells[:4])
    assert paper.plot("grains").data[0].text[0][1] == f"{paper.grains[1].ladder['mean']:.2f}"
    for kind, tokens in [("ranks", 6 * 32), ("grains", 2 * 32)]:
        source = replace(paper, ladder_blocks=2).plot(kind).layout.title.subtitle.text
        assert f"on {tokens} held-out" in source.replace("<br>", " ")
    assert list(speak.plot("edits").data[0].z[0]) == speak.edits[0].row
    dose = labelled.lexicon["b1.0"].plot(labelled, random_tokens()).data[-1]
    assert dose.y[dose.x.index(-3)] < dose.y[dose.x.index(0)] == 0 < dose.y[dose.x.index(3)]
    price = bl.Meter(labelled.model, random_tokens()).kl(labelled.steer("b1.0", 3, positions=5))
    assert max(price.plot().data[0].y[:5]) < 1e-5 < price.plot().data[0].y[5]
    with pytest.raises(bl.BabelError, match="no plot 'grains'"):
        account.plot("grains")


def test_a_reading_leads_with_what_is_particular_to_each_token(labelled):
    z = torch.zeros(1, 6, labelled.rank(2))
    z[..., 0], z[0, 2, 2], z[0, 4, 1], z[0, 5, 3] = 9, 3, -4, 1.9
    gloss = replace(labelled.read(random_tokens(1, 6), 2), z={2: z})
    cells, table = gloss.plot().data[0], str(gloss)
    assert list(cells.z[0]) == [9, 3, 9, -4, 9]  # what all share leads only where it is alone
    assert "less: Café" in cells.text[0][3] and "b2.0  +9.0 sigmas" in cells.hovertext[0][3]
    ids = [word for word in table.split() if word.startswith("b2.")]
    assert ids == ["b2.0", "b2.2", "b2.0", "b2.0", "b2.1", "b2.0", "b2.0"]
    assert "less: Café boats" in table
    # Programs read the data, which lists the highest channels as it always has.
    active = [token["boundaries"][0]["active"] for token in gloss.to_dict()["tokens"]]
    assert [[c["z"] for c in active[position]] for position in (2, 4)] == [[9, 3], [9]]
    bare = bl.Gloss.from_text(gloss.to_text()).plot()
    assert list(bare.data[0].text[0][1:3]) == ["b2.2", "b2.0"] and "?" not in bare.layout.title.text


def test_a_reading_is_drawn_alike_with_padding_and_with_one_token(lens):
    short, long = random_tokens(1, 5)[0], random_tokens(1, 9, 1)[0]
    tokens, mask = left_padded([short, long])
    padded, alone = lens.read(tokens, [1, 3], mask=mask), lens.read(short, [1, 3])
    drawn = [torch.tensor(gloss.plot().data[0].z) for gloss in (padded, alone)]
    assert torch.allclose(*drawn, atol=1e-3) and drawn[0].any()
    assert len(lens.read(short[:2], 1).plot().data[0].z[0]) == 1
