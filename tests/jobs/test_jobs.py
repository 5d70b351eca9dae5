"""The five long jobs, when they are killed, rerun, run twice at once, or find damaged steps."""

import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from conftest import BRIDGE, RECIPE, tiny_model, tiny_sae, toy_text
from kills import Kill, kill_after

import babel_lens as bl
from babel_lens._jobs import job as jobs
from babel_lens._jobs.folder import read_manifest
from babel_lens.codec.codec import load_codec
from babel_lens.data.corpora import Text

pytestmark = pytest.mark.skipif(not BRIDGE, reason="files and locks are the same on either host")

SMALL = RECIPE | {
    "splits": {"block": 32, "validation": 3, "holdout": 3},
    "floors": {"tolerance": 0.3, "anchor": 0.3},
    "mix": {"sampled": 0, "builtin": 0},
    "refine": {"steps": 0},
    "naming": {"tokens": 3000, "gloss_nulls": 99, "push_nulls": 19, "sites": 2},
    "speak": {"channels": 1, "nulls": 19, "sampled_channels": 0},
}
JOBS = {  # each takes a model, a folder with a named codec, a corpus, and where to write
    "fit": lambda model, home, text, out: bl.BabelLens.fit(model, text, SMALL, out=out),
    "account": lambda model, home, text, out: opened(model, home).account(text, out=out),
    "name": lambda model, home, text, out: unnamed(model, home).name(text, out=out),
    "speak": lambda model, home, text, out: opened(model, home).speak(text, out=out),
    "compare": lambda model, home, text, out: bl.compare(
        opened(model, home), SAE, text, SMALL, sample=0, out=out
    ),
}
SAE, opened = tiny_sae(), bl.BabelLens.from_pretrained


def unnamed(model, folder):
    return bl.BabelLens(model, load_codec(folder))


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def reversed_regimes(corpus):
    return replace(corpus, regimes=dict(reversed(corpus.regimes.items())))


@pytest.fixture(scope="module", autouse=True)
def frequent_sums():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("babel_lens._jobs.job.SAVE_EVERY", 3)
        yield


@pytest.fixture(scope="module")
def home(model, corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("home")
    lens = bl.BabelLens.fit(model, corpus, SMALL, out=out)
    lens.name(corpus, out=out)
    for text in (corpus, reversed_regimes(corpus)):
        lens.account(text, out=out)
    return out


@pytest.fixture(scope="module", params=JOBS)
def job(request, model, home):
    return partial(JOBS[request.param], model, home)


@pytest.fixture(scope="module")
def clean(job, corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("clean")
    job(corpus, out)
    assert set(contents(out)) == {"manifest.json", *read_manifest(out)}
    return out


def test_a_job_killed_at_random_moments_ends_as_a_clean_run(job, corpus, clean, tmp_path):
    rng, kills = random.Random(0), 0
    while kill_after(count := rng.randint(3, 24), partial(job, corpus, tmp_path)) == count:
        kills += 1
        assert kills < 40, "no progress between kills"
    assert kills and contents(tmp_path) == contents(clean)


def test_a_kill_during_publication_is_repaired(model, home, corpus, tmp_path):
    lens = opened(model, home)
    steps = kill_after(999, partial(lens.save, tmp_path / "clean"))
    for count in range(0, steps, 3):
        kill_after(count, partial(lens.save, out := tmp_path / str(count)))
        if (out / "manifest.json").exists() or (out / "lexicon.json").exists():
            lens.name(corpus, out=out)  # any job finishes what was committed
        else:
            lens.save(out)
        assert contents(out) == contents(tmp_path / "clean")


def test_a_rerun_tidies_and_restores_what_a_result_lacks(job, corpus, clean, tmp_path, monkeypatch):
    out = shutil.copytree(clean, tmp_path / "out")
    monkeypatch.setattr(
        "babel_lens._jobs.job.Journal._keep", lambda *_: pytest.fail("work was started")
    )
    (out / "labels.json").unlink(missing_ok=True)
    (out / "partial" / "staged").mkdir(parents=True)
    job(corpus, out)
    assert contents(out) == contents(clean)
    (out / "manifest.json").unlink()
    job(corpus, out)
    assert contents(out) == contents(clean)


def test_a_read_only_folder_gives_its_finished_result(job, corpus, clean, monkeypatch):
    monkeypatch.setattr(jobs.os, "access", lambda path, mode: path != clean)
    before = clean.stat().st_mtime_ns
    job(corpus, clean)
    assert clean.stat().st_mtime_ns == before  # even a lock, made and removed, would change it


def test_a_read_only_folder_refuses_new_work(job, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs.os, "access", lambda path, mode: path != tmp_path)
    with pytest.raises(bl.BabelError, match="read-only"):
        job(corpus, tmp_path)
    assert not contents(tmp_path)


def test_steps_for_another_order_of_regimes_are_not_used_and_stay(job, corpus, clean, tmp_path):
    kill_after(9, partial(job, reversed_regimes(corpus), tmp_path))
    assert (steps := list(tmp_path.glob("partial/*/[!.]*")))
    job(corpus, tmp_path)
    assert all(step.exists() for step in steps)
    shutil.rmtree(tmp_path / "partial")
    assert contents(tmp_path) == contents(clean)


def test_fits_of_several_boundaries_resume_around_one_another(model, corpus, tmp_path):
    def fit(out, boundaries):
        return bl.BabelLens.fit(model, corpus, SMALL, out=tmp_path / out, boundaries=boundaries)

    kill_after(6, partial(fit, "k", [1, 2]))
    kill_after(6, partial(fit, "k", 0))
    steps = list(tmp_path.glob("k/partial/*/[!.]*"))
    fit("k", 2)
    assert steps and all(step.exists() for step in steps)
    assert fit("k", [1, 2]).codec(1).read.equal(fit("alone", 1).codec(1).read)

    def replace_one(path, target, replace=Path.replace):
        replace(path, target)
        if path.parent.name == "committed":
            raise Kill

    with mock.patch.object(Path, "replace", replace_one), pytest.raises(Kill):
        fit("k", 0)
    assert list(opened(model, shutil.copytree(tmp_path / "k", tmp_path / "read")).boundaries) == [
        0,
        1,
        2,
    ]
    assert list(fit("k", 0).boundaries) == [0, 1, 2]


@pytest.mark.parametrize("job", ["fit"], indirect=True)
def test_a_damaged_step_is_done_again(job, corpus, clean, tmp_path):
    kill_after(12, partial(job, corpus, tmp_path))
    for step in (steps := list(tmp_path.glob("partial/*/[!.]*"))):
        data = step.read_bytes()
        cut = len(data) * 2 // 3
        step.write_bytes(data[:cut] + bytes(len(data[cut : cut + 4096])) + data[cut + 4096 :])
    job(corpus, tmp_path)
    assert steps and contents(tmp_path) == contents(clean)


def at_once(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


@pytest.mark.parametrize("job", ["fit"], indirect=True)
def test_the_second_of_two_runs_waits_and_repeats_nothing(
    job, corpus, clean, tmp_path, monkeypatch
):
    writers, write = set(), jobs.write_bytes
    monkeypatch.setattr(
        jobs, "write_bytes", lambda *step: writers.add(threading.get_ident()) or write(*step)
    )
    models = tiny_model(), tiny_model()  # hooks live on the model, so threads cannot share one
    at_once(*(partial(job.func, one, job.args[1], corpus, tmp_path) for one in models))
    assert len(writers) == 1 and contents(tmp_path) == contents(clean)


def test_one_folder_keeps_the_accounts_of_several_texts(model, home, corpus, tmp_path):
    out = shutil.copytree(home, tmp_path / "out")
    texts = [bl.Corpus("own", {"more": Text(toy_text(seed))}) for seed in (5, 6)]
    lenses = [opened(tiny_model(), out) for _ in texts]
    found = at_once(*(partial(a.account, t, out=out) for a, t in zip(lenses, texts, strict=True)))
    stored = [bl.Account.load(path) for path in out.glob("account-*.json")]
    assert len(stored) == 4 and found[0] != found[1] and all(one in stored for one in found)
    assert lenses[0].account(texts[1], out=out) == found[1]
    checks = bl.verify(out, model=model, corpus=texts[0]).checks
    assert sorted(str(c.passed) for c in checks if "more" in c.what) == ["None", "True"]
    assert bl.verify(out, model=model, corpus=corpus).passed
    assert not bl.verify(out, model=model, corpus=bl.Corpus("own", {"x": Text(toy_text(7))})).passed


def test_a_finished_codec_or_lexicon_is_never_replaced(model, home, corpus, lens, tmp_path):
    out = shutil.copytree(home, tmp_path / "out")
    for other in (
        lambda: bl.BabelLens.fit(model, corpus, SMALL | {"seed": 1}, out=out),
        lambda: bl.BabelLens.fit(model, reversed_regimes(corpus), SMALL, out=out),
        lambda: opened(model, out).name(corpus, {"naming": {"sites": 3}}, out=out),
        lambda: lens.name(corpus, out=out),
        lambda: lens.account(corpus, out=out),
        lambda: lens.save(out),
    ):
        with pytest.raises(bl.BabelError, match="Choose a new folder"):
            other()
    assert contents(out) == contents(home)
