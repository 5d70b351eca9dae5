"""Two processes on loopback, under torchrun."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import BRIDGE, RECIPE

import babel_lens as bl
from babel_lens.fit import basis

pytestmark = pytest.mark.skipif(not BRIDGE, reason="slow to start, and the same on either host")


def torchrun(out, text_files, *last_step):
    texts = next(iter(text_files.values())).parent
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = [Path(__file__).with_name("worker.py"), out, texts, *last_step]
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    settings["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    return subprocess.run(
        [*launcher, *loopback, *script], env=settings, capture_output=True, text=True, timeout=400
    )


def assert_same_results(model, ours, theirs):
    lenses = [bl.BabelLens.from_pretrained(model, folder) for folder in (ours, theirs)]
    accounts = [bl.Account.load(folder / "account-own.json") for folder in (ours, theirs)]
    for one, other in zip(*(account.cells for account in accounts), strict=True):
        assert (one.rank, one.verdict) == (other.rank, other.verdict)
        assert one.kl.mean == pytest.approx(other.kl.mean, abs=1e-4)
    scores = [torch.tensor([entry.score for entry in lens.lexicon]) for lens in lenses]
    assert torch.allclose(*scores, atol=1e-3)


def test_two_workers_share_the_steps_and_give_the_one_process_result(
    model, text_files, folder, paper_folder, tmp_path
):
    done = torchrun(tmp_path, text_files)
    assert done.returncode == 0, done.stderr
    assert_same_results(model, tmp_path / "compact", folder)
    assert_same_results(model, tmp_path / "paper", paper_folder)
    first, second = (set((tmp_path / f"worker-{n}.log").read_text().split()) for n in (0, 1))
    assert not first & second and not list(tmp_path.glob("*/partial"))
    for step in ("moments", "boundary", "grains", "cell", "channels"):
        assert all(any(f"/{step}-" in name for name in own) for own in (first, second))


def test_after_a_worker_is_killed_one_process_finishes_and_repeats_nothing(
    model, corpus, text_files, folder, tmp_path, monkeypatch
):
    assert torchrun(tmp_path, text_files, "moments").returncode != 0
    out, added, update = tmp_path / "compact", [], basis.StreamMoments.update
    pieces = RECIPE["basis"]["tokens"] // 512  # a kept sum ends with a flag for each
    finished = sum(sum(path.read_bytes()[-pieces:]) for path in out.glob("partial/fit-*/moments-*"))
    monkeypatch.setattr(basis.StreamMoments, "update", lambda *args: added.append(update(*args)))
    monkeypatch.setattr(model, "generate", lambda *_, **__: pytest.fail("sampled again"))
    lens = bl.BabelLens.fit(model, corpus, RECIPE, out=out)
    monkeypatch.undo()
    assert finished >= 2 and finished + len(added) == pieces
    lens.account(corpus, out=out)
    lens.name(corpus, out=out)
    assert_same_results(model, out, folder)
