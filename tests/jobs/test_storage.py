"""We overwrite only what we wrote."""

import json
import shutil
from pathlib import Path

import plotly.graph_objects as go
import pytest

import babel_lens as bl
from babel_lens._jobs import storage

FIXTURES = Path(__file__).parents[1] / "fixtures"
ACCOUNT = bl.Account.load(FIXTURES / "format-1/account-own.json")
GLOSS = bl.Gloss.load(FIXTURES / "format-1/gloss.txt")
WRITERS = {
    "account": ACCOUNT.save,
    "speak": bl.SpeakTest.load(FIXTURES / "format-1/speak-own.json").save,
    "gloss": GLOSS.save,
    "report": lambda path: storage.save_page(path, "report", "<html>\n</html>"),
    "plot": lambda path: storage.save_page(path, "plot", "<html>\n</html>"),
}


def assert_refused(write, path):
    before = path.read_bytes()
    with pytest.raises(bl.BabelError, match="Choose another name"):
        write(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_is_replaced_only_by_its_own_kind(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path, write = tmp_path / "new/mine.html", WRITERS[kind]
    write("~/new/mine.html")
    for other in WRITERS.keys() - {kind}:
        assert_refused(WRITERS[other], path)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    write(path)
    assert b"\r" not in path.read_bytes()
    for theirs in (b"My notes", b"[1]", b'{"kind": "account"}', b"\xff\xfe", b"[" * 9999):
        path.write_bytes(theirs)
        assert_refused(write, path)


def test_a_newer_format_and_an_edited_page_stay(tmp_path):
    path = tmp_path / "mine.html"
    path.write_text(json.dumps({"format": 3, "kind": "account", "content": {}}))
    assert_refused(ACCOUNT.save, path)
    path.write_text(GLOSS.to_text().replace("gloss 1", "gloss 12"))
    assert_refused(GLOSS.save, path)
    path.unlink()
    WRITERS["report"](path)
    path.write_text(path.read_text().replace("<html>", "<html>My notes"))
    assert_refused(WRITERS["report"], path)


@pytest.mark.parametrize("release", ["7ef83c9", "9fe4d0b"])
def test_a_releases_pages_are_ours_and_the_users_own_plot_is_not(release, tmp_path):
    for name, kind, other in [("plot", "plot", "report"), ("report-start", "report", "plot")]:
        path = Path(shutil.copy(FIXTURES / f"release-{release}/{name}.html", tmp_path))
        assert_refused(WRITERS[other], path)
        WRITERS[kind](path)
    go.Figure().write_html(path, include_plotlyjs=False)
    assert_refused(WRITERS["plot"], path)


def test_a_lens_does_not_replace_the_users_file_of_the_same_name(lens, tmp_path):
    (tmp_path / "codec.safetensors").write_text("Another tool's")
    assert_refused(lambda path: lens.save(path.parent), tmp_path / "codec.safetensors")
    assert len(list(tmp_path.iterdir())) == 1
