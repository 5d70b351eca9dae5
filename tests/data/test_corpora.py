"""Corpora, as users keep them."""

import bz2
import csv
import gzip
import io
import json
import random
import shutil
import tracemalloc
import unicodedata
from dataclasses import replace
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch
from conftest import RECIPE, WORDS, tiny_model, toy_text
from hypothesis import given, settings
from hypothesis import strategies as st

import babel_lens as bl
from babel_lens._jobs import storage
from babel_lens._jobs.job import start_job
from babel_lens._model import LanguageModel
from babel_lens.cli.common import corpus_of
from babel_lens.data import documents
from babel_lens.data.corpora import Text, check_corpus
from babel_lens.data.labels import read_labels
from babel_lens.data.recipe import Recipe, SplitSettings
from babel_lens.data.splits import apart_from
from babel_lens.data.texts import checked

SPLITS = Recipe.load(RECIPE).splits
DOCUMENTS = [toy_text(seed, 100) for seed in range(20)]
TEXT = "\n\n".join(DOCUMENTS)
CHATS = [
    [{"role": "user", "content": d}, {"role": "assistant", "content": "w1"}] for d in DOCUMENTS
]


def saved(folder, name, data):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def lines(texts=DOCUMENTS, column="text"):
    return "".join(json.dumps({"id": n, column: text}) + "\n" for n, text in enumerate(texts))


def table(header=("id", "text"), texts=DOCUMENTS, **options):
    file = io.StringIO()
    csv.writer(file, **options).writerows([header, *enumerate(texts)])
    return file.getvalue()


def only(corpus):
    (regime,) = corpus.regimes.values()
    return regime


def splits_of(model, **regimes):
    return bl.Corpus.from_files(regimes).split(LanguageModel(model), SPLITS)


def in_order(corpus, lm):
    return replace(only(corpus), is_spread=False).split(lm, SPLITS).hashes()


def short_id(value):
    return value if isinstance(value, str) and len(value) < 30 else ""


def test_splits_tile_the_text_in_order(model, tmp_path):
    splits = splits_of(model, mine=saved(tmp_path, "a.txt", TEXT))["mine"]
    together = torch.cat([splits.fit, splits.validation, splits.holdout]).flatten()
    assert torch.equal(together, LanguageModel(model).encode(TEXT)[: 62 * 32])
    assert len(splits.validation) == len(splits.holdout) == 6


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("bom.txt", "\ufeff" + TEXT),
        ("crlf.TXT", TEXT.replace("\n", "\r\n")),
        ("blank ends é.md", f"\n\n{TEXT}\n\n"),
        ("accents.py", unicodedata.normalize("NFD", TEXT)),
        ("no suffix", TEXT),
        ("packed.txt.bz2", bz2.compress(TEXT.encode())),
        ("gaps.jsonl", "\ufeff\r\n" + lines().replace("\n", "\r\n\r\n")),
        ("null.jsonl", lines([None, *DOCUMENTS, ""])),
        ("log.jsonl", '{"id": "x", "loss": NaN, "text": null}\n' + lines()),
        ("content.JSONL.GZ", gzip.compress(lines(column="Content").encode())),
        ("list.json", "\ufeff" + json.dumps([{"text": text} for text in DOCUMENTS], indent=1)),
        ("part [1].parquet", pd.DataFrame({"n": range(20), "text": DOCUMENTS}).to_parquet()),
        ("clean.csv", table()),
        ("typed.csv", table().replace(",", ", ")),
        ("tabs.tsv.gz", gzip.compress(table(delimiter="\t").encode())),
        ("crlf.csv", table(lineterminator="\n").replace("\n", "\r\n")),
        ("excel.CSV", "\ufeffText;\r\n;\r\n" + table(["ID", " TEXT"], delimiter=";") + ";\r\n"),
    ],
    ids=short_id,
)
@pytest.mark.filterwarnings("ignore:.*no text")
def test_files_as_people_save_them_give_the_same_text(tmp_path, name, data):
    assert "café" in TEXT
    assert only(bl.Corpus.from_files(saved(tmp_path, name, data))).text == TEXT


@pytest.mark.parametrize(
    ("name", "data", "texts"),
    [
        ("a.csv", "text\nNA\n007\ntext\nwell, then", ["NA", "007", "text", "well, then"]),
        ("a.csv", ",text\n0,First post\n1,Text\n2,Last post", ["First post", "Text", "Last post"]),
        ("a.csv", ",type,text\n0,quote,One\n1,text,Two\n2,link,Three", ["One", "Two", "Three"]),
        ("a.csv", 'id,text\n1,"Media:\n\nsound, text, film"', ["Media:", "sound, text, film"]),
        ("a.csv", "Posts, by me\n\ntext\nOne", ["One"]),
        ("a.csv", "type,text,by\nquote,One,\ntext,Two,me", ["One", "Two"]),
        (
            "a.tsv",
            'id\ttext\n1\t"Stop, he said\n2\tSecond\n3\tIt is 5" long',
            ['"Stop, he said', "Second", 'It is 5" long'],
        ),
        ("a.csv", table(texts=["long " * 40_000 + "end"]), ["long " * 40_000 + "end"]),
    ],
    ids=short_id,
)
def test_each_row_under_the_header_is_a_document(tmp_path, name, data, texts):
    assert only(bl.Corpus.from_files(saved(tmp_path, name, data))).text == "\n\n".join(texts)


@settings(max_examples=40)
@given(
    st.lists(st.text('ab ,;"\n\t|', min_size=1).map("<{}>".format), min_size=1, unique=True),
    st.sampled_from(",;\t|"),
    st.booleans(),
)
def test_what_pandas_writes_is_read_whole_or_refused(tmp_path_factory, texts, separator, index):
    path = tmp_path_factory.getbasetemp() / "pandas.csv"
    pd.DataFrame({"text": texts}).to_csv(path, sep=separator, index=index)
    try:
        assert only(bl.Corpus.from_files(path)).text == "\n\n".join(texts)
    except bl.BabelError as error:
        assert separator == "\t" and "its quote may be text" in str(error)


def test_rows_with_no_text_are_counted(tmp_path):
    with pytest.warns(UserWarning, match="skipped 2 row"):
        bl.Corpus.from_files(saved(tmp_path, "a.csv", "id,text\n1,\n\n2,One\nThree"))


def test_a_column_can_be_chosen(tmp_path):
    paths = [
        saved(tmp_path, "a.csv", table(["text", "Body"])),
        saved(tmp_path, "b.jsonl", lines("x")),
    ]
    corpus = corpus_of(list(map(str, paths)), None, ["body", "text"])
    assert {name: regime.text for name, regime in corpus.regimes.items()} == {"a": TEXT, "b": "x"}


@pytest.mark.filterwarnings("ignore:.*no text")
def test_python_gives_lists_datasets_and_frames():
    rows = datasets.Dataset.from_dict({"body": DOCUMENTS})
    for texts in (DOCUMENTS, iter(DOCUMENTS), rows, rows.to_iterable_dataset(), rows.to_pandas()):
        assert only(bl.Corpus.from_texts(texts, column="body")).text == TEXT
    assert list(bl.Corpus.from_texts({"a": ["x"], "b": ["y"]}).regimes) == ["a", "b"]
    assert only(bl.Corpus.from_texts(pd.DataFrame({"text": [None, *DOCUMENTS]}))).text == TEXT


def test_chats_go_through_the_models_template(tmp_path):
    lm, cells = LanguageModel(tiny_model()), [json.dumps(chat) for chat in CHATS]
    by_pandas = pd.DataFrame({"talk": CHATS}).to_csv()
    corpora = [
        bl.Corpus.from_texts(CHATS),
        bl.Corpus.from_texts(datasets.Dataset.from_dict({"messages": CHATS}).to_pandas()),
        bl.Corpus.from_files(saved(tmp_path, "a.jsonl", lines(CHATS, "messages"))),
        bl.Corpus.from_files(saved(tmp_path, "a.csv", table(["id", "messages"], cells))),
        bl.Corpus.from_files(saved(tmp_path, "b.csv", by_pandas), column="talk"),
    ]
    with pytest.raises(bl.BabelError, match="no chat template"):
        corpora[0].split(lm, SPLITS)
    lm.tokenizer.chat_template = "{% for m in messages %}<s> {{ m.content }} {% endfor %}"
    expected = Text("".join(f"<s> {text} <s> w1 " for text in DOCUMENTS)).split(lm, SPLITS)
    assert all(in_order(c, lm) == expected.hashes() for c in corpora)


def test_a_folder_is_read_in_order_and_names_what_it_left_out(tmp_path):
    files = {"a.txt": TEXT, "b/b.csv": "text\ntwo", "c.md": "three", "._1.txt": "\0"}
    files["d.parquet"] = pd.DataFrame({"text": ["four"]}).to_parquet()
    for name, data in (files | {"e.pyc": b"\xff", "f.json": '{"a": 1}'}).items():
        saved(tmp_path, name, data)
    with pytest.warns(UserWarning, match=r"(?s)Left out 2 .*e\.pyc.*f\.json"):
        assert only(bl.Corpus.from_files(tmp_path)).text == f"{TEXT}\n\ntwo\n\nthree\n\nfour"


def test_a_files_name_cannot_drive_the_terminal(tmp_path):
    saved(tmp_path, "a\x1b[2J.txt", b"\xff")
    with pytest.raises(bl.BabelError, match=r"a\\x1b\[2J\.txt is not UTF-8"):
        bl.Corpus.from_files(tmp_path)
    with pytest.raises(bl.BabelError, match=r"no .*b\\x1b\[2J\.csv"):
        bl.Pairs.load(tmp_path / "b\x1b[2J.csv")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("place", ["lens", "."])
def test_a_lens_among_the_texts_is_not_read(folder, tmp_path, place):
    shutil.copytree(folder, tmp_path / place, dirs_exist_ok=True)
    storage.save_page(tmp_path / place / "report.html", "report", "<p>ours</p>")
    storage.save_page(tmp_path / "why.html", "explanation", "<p>ours</p>")
    saved(tmp_path / place, "mine.html", "<p>theirs</p>")
    assert only(bl.Corpus.from_files(tmp_path)).text == "<p>theirs</p>"


def test_the_steps_of_a_killed_job_among_the_texts_are_not_read(tmp_path):
    with pytest.raises(KeyboardInterrupt), start_job("fit", [], tmp_path / "lens") as job:
        job.journal.about([1]).steps("size", float, [lambda: 1.0], "")
        raise KeyboardInterrupt
    assert list(tmp_path.glob("lens/partial/*/size-0"))
    saved(tmp_path, "partial/draft.txt", "theirs")
    assert only(bl.Corpus.from_files(tmp_path)).text == "theirs"


def test_every_topic_of_a_folder_is_in_each_split(model, tmp_path):
    for topic in range(4):
        words = random.Random(topic).choices(WORDS[20 * topic : 20 * topic + 20], k=640)
        saved(tmp_path, f"{topic}.txt", " ".join(words))
    splits = splits_of(model, mine=tmp_path)["mine"]
    for blocks in (splits.fit, splits.validation, splits.holdout):
        assert set(((blocks - 2) // 20).flatten().tolist()) == {0, 1, 2, 3}


@settings(max_examples=100)
@given(st.integers(1, 20), st.integers(1, 20), st.integers(0, 40))
def test_spread_splits_use_each_token_once_and_nest_across_recipes(validation, holdout, spare):
    regime = only(bl.Corpus.from_texts(["a", "b"]))
    stream = torch.arange(2 * (validation + holdout) * 32 + spare)
    ours = regime.cut(stream, SplitSettings(block=32, validation=validation, holdout=holdout))
    assert (len(ours.validation), len(ours.holdout)) == (validation, holdout)
    used = torch.cat([ours.fit, ours.validation, ours.holdout])
    assert used.unique().numel() == used.numel() == len(stream) // 32 * 32
    smaller = regime.cut(stream, SplitSettings(block=16, validation=1, holdout=-(-holdout // 2)))
    assert torch.isin(smaller.holdout, ours.holdout).all()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    saved(tmp_path, "a.txt", "b1.0 one")
    saved(tmp_path, "a.toml", "seed = 7")
    (pairs := bl.Pairs([("a", "b", " c", " d")])).save("~/a.csv")
    assert (tmp_path / "a.csv").exists() and bl.Pairs.load("~/a.csv") == pairs
    assert [only(bl.Corpus.from_files("~/a.txt")).text] == checked(Path("~/a.txt"), "examples")
    assert read_labels("~/a.txt")["b1.0"].label == "one" and Recipe.load("~/a.toml").seed == 7


def test_a_dot_in_a_hub_datasets_config_is_no_suffix(monkeypatch):
    def load_dataset(name, config, **options):
        return {"train": [{"text": f"{name} {config}"}]}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    corpus = bl.Corpus.from_files("wikimedia/wikipedia:20231101.en")
    assert corpus.regimes["wikipedia"].text == "wikimedia/wikipedia 20231101.en"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", "w1 w2", "'mine': it has 2 tokens, and the splits need 768"),
        ("a.txt", "", "holds no text"),
        ("a.txt", TEXT.encode("utf-16"), "UTF-8"),
        ("a.txt", TEXT.replace("é", "e").encode("utf-16-le"), "UTF-8"),
        ("a.csv", table().encode("latin-1"), "UTF-8"),
        ("a.pdf", b"%PDF-1.7\n\xe2\xe3", "not UTF-8 text"),
        ("a.txt", " w1 ".join([TEXT.replace("\n", " ")] * 2), "overlaps.*which includes"),
        ("a.jsonl", '{"text": "w1"}\n{"id": 1, "body": "w2"}', r"line 2 .* \['id', 'body'\]"),
        ("a.jsonl", '{"text": 3}', "line 1: expected text"),
        ("a.jsonl", '{"text": "w1 \\ud83d"}', "half of a character"),
        ("a.jsonl.gz", gzip.compress(lines().encode())[:99], "Could not read"),
        ("a.csv", table(["id", "body"]), "id,body.*--column"),
        ("a.csv", "id,text\n1,well, then", "line 2"),
        ("a.csv", "1,text,First post\n2,link,Second post\n3,quote,Third", "header"),
        ("a.csv", "a,link,First post\nb,text,Second post\nc,quote,Third", "header"),
        ("a.csv", "First post\nText\nLast post", "header"),
        ("a.csv", "Text\nid,text\n1,First post", "line 1 and line 2 could each be the header"),
        ("a.csv", "text,Text\nFirst,Second", "each column once"),
        ("a.csv", 'id,text\n1,"Stop, he said\n2,Second', "line 2: unexpected end"),
        ("a.tsv", 'id\ttext\n1\t"Stop\n2\tIt is 5"', "line 2: its quote may be text"),
        ("a.csv", 'messages\n"[{""a"":' + "[" * 5000 + '"', "line 2: the list .* is not JSON"),
        ("a.parquet", "w1", "Could not read"),
    ],
    ids=short_id,
)
def test_bad_text_is_explained(model, tmp_path, name, data, message):
    with pytest.raises(bl.BabelError, match=message):
        splits_of(model, mine=saved(tmp_path, name, data))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: corpus_of(["news="], None), "empty"),
        (lambda: corpus_of([""], None), "empty"),
        (lambda: corpus_of(["gone/news.md"], None), "There is no gone"),
        (lambda: corpus_of(["a/news.txt", "b/news.txt"], None), "one name"),
        (lambda: corpus_of(["builtin", "news.txt"], None), "go alone"),
        (lambda: bl.Corpus.from_files({"x": ["a.txt", "b.txt"]}), "one path"),
        (lambda: bl.Corpus.from_texts("news.txt"), "use from_files"),
        (lambda: bl.Corpus.from_texts({"a": ["x"], "b": ["x"]}), "only repeats"),
        (lambda: check_corpus("builtin", SPLITS), "Give a Corpus"),
        (lambda: check_corpus(bl.Corpus.from_texts(["w1"]), SPLITS), "2 bytes.*768 tokens"),
    ],
)
def test_mistakes_are_explained_with_no_model(call, message):
    with pytest.raises(bl.BabelError, match=message):
        call()


def test_one_regimes_holdout_may_not_be_anothers_fit_text(model, tmp_path):
    longer = saved(tmp_path, "b.txt", TEXT + " " + toy_text(99, 2000))
    with pytest.raises(bl.BabelError, match="holdout split of 'a' overlaps the fit split of 'b'"):
        splits_of(model, a=saved(tmp_path, "a.txt", TEXT), b=longer)


def test_fit_refuses_the_overlap_that_account_would(model):
    words = TEXT.split()[: 62 * 32]
    words[-50:-18] = words[32:64]  # a fit block, across two blocks of the holdout
    with pytest.raises(bl.BabelError, match=f"overlaps the fit split.*{' '.join(words[32:36])}"):
        bl.BabelLens.fit(model, bl.Corpus.from_texts([" ".join(words)]), RECIPE)


def test_blocks_longer_than_the_context_are_refused(model, corpus):
    with pytest.raises(bl.BabelError, match="context of 64"):
        bl.BabelLens.fit(model, corpus)


@pytest.mark.parametrize(("name", "write"), [("a.jsonl", lines), ("a.txt", "\n\n".join)])
def test_a_document_that_recurs_in_the_holdout_is_dropped_and_counted(model, tmp_path, name, write):
    with pytest.warns(UserWarning, match="ropped 1 repeated"):
        corpus = bl.Corpus.from_files(saved(tmp_path, name, write([*DOCUMENTS, DOCUMENTS[3]])))
        found = in_order(corpus, lm := LanguageModel(model))
    assert found == Text(TEXT).split(lm, SPLITS).hashes()


def short_documents_four_times():
    short = [toy_text(seed, 20).replace("\n", " ") for seed in range(100)]
    return random.Random(0).sample(4 * short, 400)


@pytest.mark.parametrize(("name", "write"), [("a.jsonl", lines), ("a.txt", "\n".join)])
def test_short_repeats_do_not_leak_into_the_holdout(model, tmp_path, name, write):
    texts = short_documents_four_times()
    with pytest.warns(UserWarning, match="ropped 300 repeated"):
        ours = splits_of(model, x=saved(tmp_path, name, write(texts)))["x"]
    leaky = Text(" ".join(texts)).split(LanguageModel(model), SPLITS)
    assert [len(apart_from([s.fit], s.holdout, 8)) for s in (ours, leaky)] == [6, 0]


@pytest.mark.filterwarnings("ignore:.*ropped")
@pytest.mark.parametrize(
    "then",
    [[DOCUMENTS[0], *DOCUMENTS], DOCUMENTS, [*DOCUMENTS, "w1 w2 " * 16]],
    ids=["with its repeats", "without its other files", "with its end held out"],
)
def test_a_stored_codec_keeps_its_splits(model, tmp_path, then):
    before, out = bl.Corpus("own", {"a": Text("\n\n".join(then))}), tmp_path / "old"
    recipe = RECIPE | {"refine": {"steps": 0}, "mix": {"sampled": 0, "builtin": 0}}
    lens = bl.BabelLens.fit(model, before, recipe, out=out, boundaries=1)
    lens.account(before, out=out)
    saved(tmp_path, "a/1.jsonl", lines([DOCUMENTS[0], *DOCUMENTS]))
    saved(tmp_path, "a/2.md", "w1 w2 " * 16)
    now, stored = bl.Corpus.from_files(tmp_path / "a"), lens.splits(before)["a"].hashes()
    assert only(now).split(LanguageModel(model), SPLITS).hashes() != stored
    assert lens.splits(now)["a"].hashes() == stored
    assert lens.splits(bl.Corpus.from_files({"b": tmp_path / "a"}))["b"].hashes() == stored
    bl.BabelLens.fit(model, now, recipe, out=out, boundaries=1)
    assert all(check.passed for check in bl.verify(out, model=model, corpus=now).checks)


@pytest.fixture
def small_limits(monkeypatch):
    for name, size in {"WHOLE": 50_000, "SAMPLE": 20_000, "PIECE": 500, "STREAM": 200_000}.items():
        monkeypatch.setattr(documents, name, size)


@pytest.mark.filterwarnings("ignore:.*a sample")
@pytest.mark.parametrize(("name", "write"), [("a.jsonl", lines), ("a.txt", "\n".join)])
def test_a_large_corpus_is_sampled_by_seed_in_bounded_memory(small_limits, tmp_path, name, write):
    peaks = []
    for count in (1_000, 6_000):
        path = saved(tmp_path, name, write([f"line {n:>90}" for n in range(count)]))
        tracemalloc.start()
        text = only(bl.Corpus.from_files(path)).text
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0] and 19_000 < len(text) < 21_000
    numbers = [int(word) for word in text.split() if word.isdigit()]
    assert min(numbers) < 1_200 and max(numbers) > 4_800
    same, other = (only(bl.Corpus.from_files(path, seed=seed)).text for seed in (0, 1))
    assert same == text != other


def test_an_endless_stream_is_cut_off(small_limits):
    with pytest.warns(UserWarning, match="a sample"):
        corpus = bl.Corpus.from_texts(iter(lambda: str(random.random()), None))
    assert len(only(corpus).text) < 25_000


def test_a_corpus_is_tokenised_once_and_its_splits_cannot_be_spoilt(lens, text_files, monkeypatch):
    corpus = bl.Corpus.from_files(text_files)
    first, *_ = lens.splits(corpus).values()
    kept = first.fit.clone()
    first.fit.zero_()
    monkeypatch.setattr(LanguageModel, "encode", lambda *_: pytest.fail("It was tokenised again."))
    assert torch.equal(next(iter(lens.splits(corpus).values())).fit, kept)
