"""What a release stored still opens, and every public name is documented."""

import inspect
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from conftest import BRIDGE, VOCAB, reference_kl, toy_text, toy_tokenizer
from public_names import parameters, public_objects
from transformers import GPT2LMHeadModel

import babel_lens as bl
from babel_lens._display.tables import Shown

FIXTURES = Path(__file__).parent / "fixtures"
RELEASE = FIXTURES / "release-7ef83c9"
FROZEN = json.loads((RELEASE / "frozen.json").read_text())


def assert_finds(lexicon, label, key):
    try:
        assert lexicon[label].id == key
    except bl.BabelError as error:
        assert "Several channels" in str(error) and key in re.findall(r"b\d+\.\d+", str(error))


@pytest.fixture(scope="module")
def stored_model():
    """The one that the releases' folders were fitted on."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    hf = GPT2LMHeadModel.from_pretrained(FIXTURES / "model", attn_implementation="eager").float()
    model = build_bridge_from_module(hf, "GPT2LMHeadModel", hf_config=hf.config).eval()
    model.tokenizer = toy_tokenizer()
    return model


@pytest.mark.skipif(not BRIDGE, reason="the model is stored for the bridge")
@pytest.mark.parametrize("commit", ["7ef83c9", "9fe4d0b"])
def test_a_releases_files_give_the_figures_that_it_gave(stored_model, commit, tmp_path):
    """So does a copy that is saved now, and so does the folder once it is saved into."""
    model, release = stored_model, FIXTURES / f"release-{commit}"
    figures = json.loads((release / "figures.json").read_text())
    home = shutil.copytree(release / "lens", tmp_path / "home")
    first = bl.BabelLens.from_pretrained(model, home)
    first.save(tmp_path / "copy"), first.save(home)
    assert all((tmp_path / "copy" / path.name).exists() for path in (release / "lens").iterdir())

    def price(hooks):
        tokens = torch.tensor([[VOCAB.index(w) for w in ("<s>", "w10", "w3", "ship", "w20")]])
        return pytest.approx(float(reference_kl(model, tokens, hooks).mean()), abs=2e-5)

    for lens in (
        first,
        *(bl.BabelLens.from_pretrained(model, f) for f in (home, tmp_path / "copy")),
    ):
        for key, stored in figures["entries"].items():
            entry = (lens.tasks if "t" in key else lens.lexicon)[key]
            assert [entry.label, entry.verdict, price(lens.steer(key, 3))] == stored
        for name, kl in figures["glosses"].items():
            assert price(lens.write(bl.Gloss.load(release / f"gloss-{name}.txt"))) == kl
        assert [price(lens.substitute(b, full=False)) for b in range(3)] == figures["substitute"]
        assert "full" not in figures or price(lens.substitute(1)) == figures["full"]
    assert bl.SpeakTest.load(home / "speak-own.json").lexicon_hash == first.codebook.named.hash
    (tmp_path / "tales.txt").write_text(toy_text(0))
    corpus = bl.Corpus.from_files({"tales": tmp_path / "tales.txt"})
    checks = bl.verify(home, model=model, corpus=corpus).checks
    assert all(check.passed for check in checks) and "cells" in checks[-1].detail
    if commit == "9fe4d0b":
        assert bl.Concept.load(release / "concept.json", model).vector.equal(torch.arange(16) - 7.5)
        assert len(bl.Pairs.load(release / "pairs.jsonl")) == 2
        assert bl.Kept.load(home / "kept-mine.json").task_sources == first.codebook.tasks.sources


@pytest.mark.gpt2
@pytest.mark.parametrize("name", FROZEN)
def test_released_glosses_still_write_and_released_labels_still_find_their_channels(gpt2, name):
    lens, gloss = bl.BabelLens.from_pretrained(gpt2, name), RELEASE / f"gloss-{name}.txt"
    gloss = bl.Gloss.load(gloss)
    price = bl.Meter(gpt2, gloss.tokens).kl(lens.write(gloss))
    assert price.mean == pytest.approx(FROZEN[name]["kl"], abs=1e-4)
    assert (lens.read(gloss.tokens, 3).z[3] - gloss.z[3]).abs().max() < 0.06
    for key, label in FROZEN[name]["labels"].items():
        assert_finds(lens.lexicon, label, key)


def test_every_public_name_has_a_docstring_that_names_its_arguments():
    faults = []
    for name, value in public_objects().items():
        if value is None or name.endswith("__") or name == "bl.Hooks":
            continue
        is_class = inspect.isclass(value)
        text = (value.__doc__ if is_class else inspect.getdoc(value)) or ""
        is_made_by_users = is_class and name[0] != "<" and not issubclass(value, Shown | Exception)
        given = parameters(value) if inspect.isfunction(value) or is_made_by_users else []
        faults += [(name, p) for p in given if f"`{p.lstrip('*.').partition('=')[0]}`" not in text]
        faults += [name] * (not text or (is_class and text.startswith(f"{value.__name__}(")))
    assert not faults, "\n".join(map(str, faults))
