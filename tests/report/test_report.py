"""The report, as a browser shows it, offline and with markup in its labels."""

import shutil
from dataclasses import replace

import pytest
from browsing import at_both_widths, is_in_view, page, tab, tab_to  # noqa: F401
from conftest import BRIDGE, RECIPE

import babel_lens as bl
from babel_lens.account import judge
from babel_lens.codebook import codebook_of
from babel_lens.data.texts import shipped_documents
from babel_lens.report.channels import DOCUMENTS
from babel_lens.report.page import write_account

# ruff: noqa: F811 (the fixtures are imported)
pytestmark = pytest.mark.skipif(not BRIDGE, reason="the page is the same on either host")

HOSTILE = "<script>alert(1)</script></b>=1+1 [red]$x$\nend"
SHOWN = "<script>alert(1)</script></b>=1+1 [red]$x$\\nend"
LABELS = {"b1.0": HOSTILE, "b2.1": "Café boats", "b2.2": "a ship", "b3.1": "ships and other boats"}
PROMPT = "w1 <script> </b> ship w12 w20"


@pytest.fixture(scope="module")
def labelled(model, folder, corpus, tmp_path_factory):
    out = shutil.copytree(folder, tmp_path_factory.mktemp("report") / "codec")
    lens = bl.BabelLens.from_pretrained(model, out)
    lens.lexicon.relabel(LABELS, source="<i>me</i>")
    lens.speak(corpus, out=out)
    return lens


@pytest.fixture(scope="module")
def kept(labelled):
    pairs = [("w1 w2", "w3 w4", f" w{n}", f" w{n + 1}", "<b>kind</b>") for n in range(30)]
    return labelled.kept(bl.Pairs(pairs), full=False)


@pytest.fixture(scope="module")
def report(labelled, kept):
    path = codebook_of(labelled).home / "my report.html"
    return labelled.report(path, kept, prompt=PROMPT, channel="b1.0").as_uri()


def listed(page):
    return page.locator("#channels details").evaluate_all("rows => rows.map(row => row.id)")


def listed_in_full(page):
    if page.is_visible("#more"):
        page.click("#more")
    return listed(page)


def verdicts(page):
    return page.locator("#verdicts .verdict").all_inner_texts()


def sources(page):
    """Of each figure."""
    return page.locator("figcaption small").all_text_contents()


def assert_ranked_as_in_python(page, lens, query):
    scores = lens.lexicon.search(query).scores
    page.fill("#search", query)
    found = [id for id in listed_in_full(page) if ".t" not in id]
    assert set(found) == set(scores)
    # The page's embeddings are rounded to a byte, so near ties may change places.
    assert [scores[id] for id in found] == pytest.approx(list(scores.values()), abs=0.005)


def test_a_report_refuses_what_is_not_its_own(labelled, kept, paper_lens, tmp_path):
    for arguments, options, message in [
        (("report.html", kept), {}, "only this lens's own"),
        (("report.html", "account"), {}, "only this lens's own"),
        (("codec.json",), {}, r"ends in \.html"),
        (("report.html",), {"prompt": ["w1", "w2"]}, "one string"),
        (("report.html",), {"prompt": "w1 w2", "channel": "b9.9"}, "b9.9|boundary 9"),
    ]:
        with pytest.raises(bl.BabelError, match=message):
            paper_lens.report(tmp_path / arguments[0], *arguments[1:], **options)
    assert not list(tmp_path.iterdir())


def test_channels_can_be_filtered_sorted_and_all_listed(labelled, report, page):
    lexicon = labelled.lexicon
    page.goto(report)
    by_score = [entry.id for entry in sorted(lexicon, key=lambda entry: -round(entry.score, 4))]
    assert listed(page) == by_score[:25] and listed_in_full(page) == by_score
    page.select_option("[name=order]", "channel")
    page.select_option("[name=boundary]", "2")
    assert listed_in_full(page) == [entry.id for entry in lexicon.filter(boundary=2)]
    page.select_option("[name=verdict]", "named")
    named = [entry.id for entry in lexicon.filter(boundary=2, named=True)]
    assert listed(page) == named and 0 < len(named) < labelled.rank(2)
    page.fill("#search", "B1.1")  # not b1.10, and whatever the filters say
    assert listed(page) == ["b1.1"] and "b1.10" in lexicon


def test_a_search_ranks_as_in_python_and_marks_its_matches(labelled, report, page):
    page.goto(report)
    for query in ("w12", "w12 w20", "the boat", "“ship”,", "·ship", "zeppelin", "ship"):
        assert_ranked_as_in_python(page, labelled, query)
    assert page.inner_text("[id='b3.1'] .label mark") == "ships"
    assert set(page.locator("#channels mark.token").all_inner_texts()) == {"ship"}
    for query, found in [
        ("CAFÉ boats", "b2.1"),
        ("b3 boats", "b3.1"),
        ('"b2.2".', "b2.2"),
        ("red", "b1.0"),
    ]:
        page.fill("#search", query)
        assert listed(page)[0] == found
    assert page.inner_text("#channels .label") == SHOWN
    page.fill("#search", "zeppelin")
    assert not listed(page) and "No channel fits" in page.inner_text("#count")
    page.fill("#search", "b1.c2")
    assert not listed(page) and "has not been named" in page.inner_text("#count")


def test_a_card_has_the_evidence_and_examples_and_no_label_that_failed(labelled, report, page):
    entry = labelled.lexicon["b1.0"]
    page.goto(f"{report}#b1.0")
    card = page.inner_text(".card")
    chips = [one.locator(".token").all_inner_texts() for one in page.locator(".card dd").all()]
    assert chips == list(entry.tokens.values())
    figures = f"{entry.score:.2f}", f"to {entry.null[95]:.2f}", f"q is {entry.q:.4f}", "<i>me</i>"
    assert all(figure in card for figure in figures)

    unread = next(entry for entry in labelled.lexicon if not entry.meaning)
    page.goto(f"{report}#{unread.id}")
    assert page.inner_text("[open] .label") == "(unread)" and unread.label not in page.content()
    best = unread.examples(texts=shipped_documents()[:DOCUMENTS])[0]
    example = page.inner_text(".card li")  # of tokens that tie, either may come first
    assert best.token in example and f"{best.sigmas:.1f} sigmas" in example


@at_both_widths
def test_a_token_leads_to_its_cards_and_back_keeps_the_place(labelled, report, page):
    page.goto(report)
    page.fill("#search", "b1")
    page.select_option("[name=order]", "channel")
    tab_to(page, "[id='b1.1'] summary")
    page.keyboard.press("Enter")
    page.click("[id='b1.3'] summary")
    assert page.url.endswith("#b1.3")
    before = listed(page)

    def assert_as_left(top):
        page.wait_for_function("top => Math.abs(scrollY - top) < 2", arg=top)
        assert page.input_value("#search") == "b1" and listed(page) == before
        assert page.locator("[open] > summary .id").all_inner_texts() == ["b1.1", "b1.3"]
        assert page.is_visible("#token-5") and page.locator("[open] .card").count() == 2

    page.locator("#reading button", has_text="w12").press("Enter")
    z = labelled.read(PROMPT, 2).z[2][0, 5]
    link = page.locator(f"#token-5 a[href='#b2.{z.argmax()}']")  # the list does not hold it
    link.focus()
    top = page.evaluate("scrollY")
    link.press("Enter")
    page.wait_for_selector(card := f"[id='b2.{z.argmax()}'][open]")
    assert is_in_view(page, card)
    page.go_back()
    assert_as_left(top)
    page.goto("about:blank")
    page.go_back()
    assert_as_left(top)


def test_a_swipe_over_a_plot_scrolls_the_page(report, page):
    page.goto(report)
    page.locator("figure").first.scroll_into_view_if_needed()
    plot = page.locator(".js-plotly-plot .nsewdrag").first
    box, top = plot.bounding_box(), page.evaluate("scrollY")
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    touch = page.context.new_cdp_session(page).send
    for kind, dy in [("Start", 0), ("Move", 40), ("Move", 80), ("Move", 120), ("End", None)]:
        points = [] if dy is None else [{"x": x, "y": y - dy}]
        touch("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    page.wait_for_function("top => scrollY > top + 50", arg=top)


def test_a_report_shows_its_results_and_where_they_are_from(labelled, kept, report, page):
    page.goto(report)
    codec = f"Codec {codebook_of(labelled).codec.hash[:8]} of "
    assert len(found := sources(page)) == 6 and all(text.startswith(codec) for text in found)
    assert not any("&" in text for text in found)  # nothing is escaped twice
    assert f"on {sum(kept.counted.values())} pairs" in found[3]
    page.evaluate("dispatchEvent(new Event('beforeprint'))")  # draws those that are out of view
    page.wait_for_function("document.querySelectorAll('.cartesianlayer').length == 6")
    assert {"<b>news</b>", "<b>kind</b>"} <= set(page.locator(".ytick").all_text_contents())
    assert not page.locator(".modebar-btn").count()  # one of them would upload the figure
    why, text = labelled.explain(PROMPT, boundary=[1, 2]), page.inner_text("body")
    assert f"{why.top(2)[0].effect:+.2f}" in page.text_content("#boundary-2")
    assert f"channel b1.0, “{SHOWN}”" in text and PROMPT in page.inner_text("#samples")
    assert "q ≤ 0.05" in text and "499 random directions" in text and "19 random pushes" in text
    assert {"block", "lens", "standard noise", "corpus"} <= {*page.locator("dt").all_inner_texts()}
    assert "partial account" in page.inner_text("#limits")


def test_an_account_has_a_page_of_its_own(labelled, page, tmp_path):
    account = bl.Account.load(codebook_of(labelled).home / "account-own.json")
    page.goto(write_account(account, tmp_path / "account.html").as_uri())
    assert f"{account.passed()} of 8 cells" in page.inner_text("#verdict")
    assert len(sources(page)) == 2
    page.locator("figure").first.scroll_into_view_if_needed()
    page.wait_for_selector(".heatmaplayer image")


def test_a_failing_codec_says_so_at_the_top(labelled, page, tmp_path):
    home = codebook_of(labelled).home
    account, speak = (
        kind.load(home / f"{name}-own.json")
        for kind, name in [(bl.Account, "account"), (bl.SpeakTest, "speak")]
    )

    def priced_at(kl):
        return [replace(cell, verdict=judge(kl, cell.floor, cell.gate)) for cell in account.cells]

    mixed = replace(account, cells=priced_at(9)[:1] + priced_at(0)[1:])
    results = replace(account, cells=priced_at(0)), mixed, replace(speak, edits=[])
    page.goto(labelled.report(tmp_path / "report.html", *results).as_uri())
    assert verdicts(page)[:2] == ["passed", "failed"] and verdicts(page)[-1] == "failed"
    assert "7 of 8 cases" in page.inner_text("#verdicts") and len(sources(page)) == 6


def test_an_unnamed_codec_says_how_to_add_what_it_lacks(model, lens, page, tmp_path):
    bare = bl.BabelLens(model, codebook_of(lens).codec)
    page.goto(bare.report(tmp_path / "report.html").as_uri())
    text = page.inner_text("body")
    assert set(verdicts(page)) == {"not run"} and not page.locator("#search, #samples").count()
    assert not sources(page) and page.locator("#items td").count()  # it can still explain
    for advice in ("lens account", "lens name", "lens speak", "lens.kept(", "bl.concept("):
        assert advice in text


def test_a_report_of_one_boundary_keeps_its_results_as_the_codec_grows(
    model, corpus, page, tmp_path
):
    lens = bl.BabelLens.fit(model, corpus, RECIPE, out=tmp_path, boundaries=2)
    lens.account(corpus, out=tmp_path)
    lens.name(corpus, out=tmp_path)
    lens.speak(corpus, out=tmp_path)
    lens = bl.BabelLens.from_pretrained(model, tmp_path)
    lens.lexicon.relabel({"b2.0": HOSTILE})
    page.goto(lens.report(tmp_path / "one.html").as_uri() + "#b2.0")
    assert page.inner_text("[open] .label") == SHOWN and "at boundary 2;" in page.inner_text("p")
    assert page.locator("[name=boundary] option").all_inner_texts() == ["all", "2"]
    assert len(sources(page)) == 5 and page.locator("#samples tr").count() == 2
    before = verdicts(page)
    assert len(before) == 6 and "These boundaries" not in page.inner_text("#verdicts")

    lens = bl.BabelLens.fit(model, corpus, RECIPE, out=tmp_path, boundaries=[1, 3])
    lens.name(corpus, out=tmp_path, boundaries=3)
    page.goto(lens.report(tmp_path / "three.html").as_uri())
    summary = page.inner_text("#verdicts")
    assert verdicts(page) == before and "priced: 1, 3." in summary and "named: 1." in summary


def test_an_example_that_was_not_asked_for_never_stops_a_report(lens, tmp_path, monkeypatch):
    def written(**options):
        return lens.report(tmp_path / "report.html", **options).read_text("utf-8")

    with monkeypatch.context() as patch:
        patch.setattr("babel_lens.report.page.SMALL", 0)
        assert "only if asked" in written() and 'id="items"' in written(prompt="w1 w2")
    monkeypatch.setattr(lens.model, "tokenizer", None)
    assert "It could not be made." in written()
    with pytest.raises(bl.BabelError, match="tokenizer"):
        written(prompt="w1 w2")


def test_a_paper_codec_shows_its_grains(model, paper_folder, page, tmp_path):
    paper_lens = bl.BabelLens.from_pretrained(model, paper_folder)
    paper_lens.lexicon.relabel({"b1.0": HOSTILE})
    page.goto(paper_lens.report(tmp_path / "report.html").as_uri() + "#b1.0")
    assert len(sources(page)) == 3 and "each grain" in page.locator("figcaption").last.inner_text()
    assert page.inner_text("[open] .label") == SHOWN


def test_markup_stays_text_in_a_drawn_figure(labelled, page, tmp_path):
    labelled.lexicon["b1.0"].plot().write_html(tmp_path / "card.html")
    page.goto((tmp_path / "card.html").as_uri())
    assert SHOWN in page.locator(".gtitle").text_content()


@pytest.mark.gpt2
def test_the_frozen_report_has_a_worked_example_and_ranks_real_words(gpt2, page, tmp_path):
    lens = bl.BabelLens.from_pretrained(gpt2)
    page.goto(lens.report(tmp_path / "report.html").as_uri())
    assert "go on with ·ship?" in page.inner_text("body") and "·captain" in page.inner_text(
        "#items"
    )
    assert page.locator("#samples tr").count() == 2
    for query in ("past tense", "·storm"):
        assert_ranked_as_in_python(page, lens, query)
    page.click("#channels summary")
    assert "storm" in page.inner_text(".card li")
    page.fill("#search", (task := lens.tasks[0]).id)
    assert listed(page) == [task.id] and page.inner_text("#channels .label") == task.caption
