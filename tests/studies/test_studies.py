"""The study scripts: they stay on the public API, and what they share does its job."""

import ast
import inspect
import re
import sys
from pathlib import Path

import pytest
import torch
from conftest import D, random_tokens, state_under

import babel_lens as bl

STUDIES = Path(__file__).parents[2] / "recipes/studies"
sys.path.insert(0, str(STUDIES))

import study  # noqa: E402


def is_public(dotted):
    """Each step out of a module must be in that module's `__all__`."""
    value = bl
    for name in dotted.split(".")[1:]:
        if not inspect.ismodule(value):
            break
        if name not in value.__all__:
            return False
        value = getattr(value, name)
    return True


def private_names(source):
    nodes, imported, used = list(ast.walk(ast.parse(source))), {}, set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else []:
            full = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            imported[alias.asname or alias.name] = full
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            used |= {node.attr, f"{imported.get(first, first)}.{rest}"}
        elif isinstance(node, ast.Call):  # as in getattr(lens, "_host") and import_module(...)
            used |= {str(arg.value) for arg in node.args if isinstance(arg, ast.Constant)}
    return {
        name
        for name in used | set(imported.values())
        if (name.startswith("babel_lens.") and not is_public(name))
        or re.fullmatch(r"_\w*[^\W_]", name)
    }


@pytest.mark.parametrize("script", sorted(STUDIES.rglob("*.py")), ids=lambda path: path.name)
def test_a_study_uses_only_public_names(script):
    assert not private_names(script.read_text("utf-8"))


@pytest.mark.parametrize(
    "source",
    [
        "from babel_lens import storage",
        "from babel_lens.extensions.probes import Probe",
        "import babel_lens.host as host",
        "import babel_lens as bl; bl.hooks.torch.zeros(1)",
        "import babel_lens; babel_lens.lens.BabelLens",
        "from babel_lens import extensions as more; more.probes.auc",
        "lens.lexicon._hash",
        "getattr(lens, '_host')",
        "import_module('babel_lens.host')",
    ],
)
def test_each_way_to_a_private_name_is_noticed(source):
    assert private_names(source)


def test_the_replication_table_is_what_the_frozen_files_give():
    import replication

    assert replication.table() in replication.PAGE.read_text("utf-8")


def test_ridge_finds_a_linear_map_and_none_in_noise():
    x, noise = torch.randn(2, 4, 500, 6, generator=torch.Generator().manual_seed(0))
    y = x.flip(-1) + 3
    assert torch.allclose(study.ridge(x[:3], y[:3])(x[3]), y[3], atol=0.01)
    assert study.ridge(x[:3], noise[:3])(x[3]).std() < 0.1


def test_a_killed_study_resumes_unless_its_script_changed(tmp_path, monkeypatch):
    script, out, ran = tmp_path / "mine.py", tmp_path / "out/mine.json", []
    monkeypatch.setattr(sys, "argv", [str(script)])

    def first():
        ran.append(script.read_text())
        return study.block_mean([1, 2, 3])

    for text in ("old", "new"):
        script.write_text(text)
        with pytest.raises(SystemExit):
            study.run_jobs(out, {"first": first, "second": sys.exit}, {}, "paper")
    assert not out.exists()
    study.run_jobs(out, {"first": first, "second": lambda: 5}, {}, "paper")
    assert ran == ["old", "new"]
    assert study.read(out)["results"] == {"first": {"mean": 2, "low": 1, "high": 3}, "second": 5}
    assert study.read(out.with_name("manifest.json")) == {out.name: study.sha256(out.read_text())}


def test_a_trained_sae_rebuilds_the_models_states_with_its_whitening_folded_in(model, monkeypatch):
    import train_sae

    sizes = {"BOUNDARIES": (1,), "LATENTS": 128, "ACTIVE": 16, "BATCH": 128, "RATE": 0.01}
    for name, value in (sizes | {"STEPS": 100}).items():
        monkeypatch.setattr(train_sae, name, value)
    torch.manual_seed(0)
    chunks = train_sae.gather_states(model, random_tokens(32, 32))[1]
    sae = train_sae.fit_sae(chunks, torch.linspace(0.1, 1.9, D).diag(), 1)
    unseen = state_under(model, random_tokens(seed=1), 1)[:, 1:]
    unseen = unseen - unseen.mean(-1, keepdim=True)
    assert (sae(unseen) - unseen).square().mean() < 0.2 * unseen.var((0, 1)).mean()
