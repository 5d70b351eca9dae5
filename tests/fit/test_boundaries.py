"""Lenses of some boundaries: fitted, priced and named a few at a time, and used before naming."""

import shutil
from functools import partial

import pytest
import torch
from conftest import RECIPE, random_tokens, reference_kl, state_under, tiny_model, tiny_sae

import babel_lens as bl
from babel_lens._model import Runner

TOKENS = random_tokens(4, 24)


@pytest.fixture(scope="module")
def one(model, corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("one boundary")
    lens = bl.BabelLens.fit(model, corpus, RECIPE, out=out, boundaries=2)
    lens.account(corpus, out=out)
    lens.name(corpus, out=out)
    return out


@pytest.fixture
def copy(one, tmp_path):
    return shutil.copytree(one, tmp_path / "copy")


def test_one_boundary_is_what_a_whole_fit_gives_there(model, corpus, one, lens, folder):
    alone = bl.BabelLens.from_pretrained(model, one)
    assert (alone.boundaries, lens.boundaries) == ([2], range(4))
    assert alone.rank(2) == lens.rank(2)
    priced, whole = alone.account(corpus, out=one), lens.account(corpus, out=folder, boundaries=[2])
    assert priced.boundaries == whole.boundaries == [2]
    assert priced.noise == whole.noise
    for ours, theirs in zip(priced.cells, whole.cells, strict=True):
        assert ours.kl.mean == pytest.approx(theirs.kl.mean, rel=1e-3)
    assert {entry.boundary for entry in alone.lexicon} == {2}
    assert bl.verify(one, model=model, corpus=corpus).passed


def test_a_boundary_that_was_not_fitted_is_refused_with_the_way_to_add_it(model, corpus, one):
    lens = bl.BabelLens.from_pretrained(model, one)
    for call in [
        lambda: lens.read(TOKENS, 1),
        lambda: lens.substitute(1, full=False),
        lambda: lens.steer("b1.0", 3),
        lambda: lens.transplant(TOKENS, 1, full=False),
        lambda: lens.account(corpus, boundaries=[1, 2]),
        lambda: lens.name(corpus, boundaries=1),
    ]:
        with pytest.raises(bl.BabelError, match=r"no boundary 1, only \[2\].*boundaries=1"):
            call()


@pytest.mark.parametrize("wanted", [[], 4, -1, "2", 1.5, [1, None], True])
def test_bad_boundaries_are_refused(model, corpus, wanted):
    with pytest.raises(bl.BabelError, match="boundar"):
        bl.BabelLens.fit(model, corpus, RECIPE, boundaries=wanted)


def test_adding_a_boundary_keeps_all_that_was_made_before(model, corpus, copy):
    before = bl.BabelLens.from_pretrained(model, copy)
    before.lexicon.relabel({"b2.0": "mine"})
    before.save(copy)
    gloss, priced = before.read(TOKENS), before.account(corpus, out=copy)

    lens = bl.BabelLens.fit(model, corpus, RECIPE, out=copy, boundaries=[1, 2])
    assert lens.boundaries == [1, 2]
    assert torch.equal(lens.codec(2).read, before.codec(2).read)
    plain = lens.read(TOKENS, 1)
    grown = lens.account(corpus, out=copy)
    assert grown.boundaries == [1, 2]
    assert [cell for cell in grown.cells if cell.boundary == 2] == priced.cells
    assert len(list(copy.glob("account-*.json"))) == 1
    lens.lexicon.relabel({"b2.1": "unsaved"})
    assert lens.name(corpus, out=copy)["b2.1"].label == "unsaved"

    lens = bl.BabelLens.from_pretrained(model, copy)
    assert (lens.lexicon["b2.0"].label, lens.lexicon["b2.1"].label) == ("mine", "unsaved")
    assert list(lens.lexicon.filter(boundary=2))[2:] == list(before.lexicon)[2:]
    assert [row["boundary"] for row in lens.lexicon.overview().boundaries] == [1, 2]
    assert torch.equal(*(state_under(model, TOKENS, 2, x.write(gloss)) for x in (lens, before)))
    with pytest.raises(bl.BabelError, match="another lexicon"):
        lens.write(plain)  # naming has turned those axes
    before.save(copy)  # the smaller lens takes nothing away
    assert len(bl.BabelLens.from_pretrained(model, copy).lexicon) == len(lens.lexicon)
    assert bl.verify(copy, model=model, corpus=corpus).passed


def test_a_model_changed_in_place_gets_no_stored_result_and_leaves_none(corpus, copy):
    lens = bl.BabelLens.from_pretrained(tiny_model(), copy)
    stored, files = lens.account(corpus, out=copy), sorted(copy.iterdir())
    lens.model.blocks[2].mlp.W_out.data.mul_(3)
    for job in (lens.account, lens.speak, partial(bl.compare, lens, tiny_sae())):
        with pytest.raises(bl.BabelError, match=r"another checkpoint.*Leave out `out`"):
            job(corpus, out=copy)
    cell = lens.account(corpus).cells[0]
    holdout, hooks = lens.splits(corpus)[cell.regime].holdout, lens.substitute(2, full=False)
    expected = reference_kl(lens.model, holdout, hooks).mean().item()
    assert stored.cells[0].kl.mean != pytest.approx(expected, rel=0.1)
    assert cell.kl.mean == pytest.approx(expected, rel=1e-3) and sorted(copy.iterdir()) == files


def test_saving_a_grown_lens_over_its_earlier_self(model, corpus, one, copy, tmp_path):
    lens = bl.BabelLens.fit(model, corpus, RECIPE, out=copy, boundaries=3)
    lens.name(corpus)
    earlier = shutil.copytree(one, tmp_path / "earlier")
    lens.save(earlier)
    assert list(bl.BabelLens.from_pretrained(model, earlier).lexicon) == list(lens.lexicon)


def test_an_unnamed_lens_reads_writes_and_steers_in_plain_coordinates(model, corpus):
    lens = bl.BabelLens.fit(model, corpus, RECIPE, boundaries=1)
    gloss = lens.read(TOKENS)
    assert gloss.z[1][:, 1:].std() == pytest.approx(1, abs=0.2)
    assert "b1." in str(gloss)
    written = lens.write(bl.Gloss.from_text(gloss.to_text(decimals=5)))
    states = [
        state_under(model, TOKENS, 1, hooks) for hooks in (written, lens.substitute(1, full=False))
    ]
    assert torch.allclose(*states, atol=1e-3)
    with model.hooks(fwd_hooks=lens.steer("b1.2", 3)):
        moved = (lens.read(TOKENS).z[1] - gloss.z[1])[:, 1:]
    assert torch.allclose(moved, 3 * torch.eye(lens.rank(1))[2], atol=1e-3)
    with pytest.raises(bl.BabelError, match=f"boundary 1 has {lens.rank(1)}"):
        lens.steer("b1.999", 3)


def test_passes_stop_at_the_last_boundary_wanted(model, lens):
    calls = []
    with model.blocks[2].mlp.register_forward_hook(lambda *_: calls.append(1)):
        lens.read(TOKENS, 1)
        assert not calls
        lens.read(TOKENS, 3)
        assert calls


def test_a_meter_that_keeps_few_states_gives_the_same_prices(model, lens):
    held = Runner(model).record(TOKENS, keep=[2]).states
    assert [bool(len(state)) for state in held] == [True, False, True, True]
    for kept in (0, 2, 3):
        meter = bl.Meter(model, TOKENS, boundaries=kept)
        for b in lens.boundaries:
            expected = reference_kl(model, TOKENS, lens.substitute(b, full=False)).mean().item()
            assert meter.kl(lens.substitute(b, full=False)).mean == pytest.approx(
                expected, abs=1e-5
            )
            assert torch.allclose(meter.state(b), bl.Meter(model, TOKENS).state(b), atol=1e-4)


def test_the_speak_test_uses_the_named_boundaries(model, corpus, copy):
    lens = bl.BabelLens.fit(model, corpus, RECIPE, out=copy, boundaries=0)
    result = lens.speak(corpus, out=copy)
    assert {cell.boundary for cell in result.text + result.transplants} == {result.boundary} == {2}


def test_copies_that_grew_apart_are_merged(model, corpus, one, copy, tmp_path):
    other = bl.BabelLens.fit(
        model, corpus, RECIPE, out=shutil.copytree(one, tmp_path / "other"), boundaries=3
    )
    grown = bl.BabelLens.fit(model, corpus, RECIPE, out=copy, boundaries=1)
    other.save(copy)
    both = bl.BabelLens.from_pretrained(model, copy)
    assert both.boundaries == [1, 2, 3] and bl.verify(copy, model=model).passed
    assert both.codec(3).read.equal(other.codec(3).read)
    ours, theirs = (lens.codebook.codec.header.validation_kl for lens in (grown, other))
    assert both.codebook.codec.header.validation_kl == [*ours, theirs[1]]


def test_a_lens_verifies_with_an_account_that_has_outgrown_it(model, corpus, copy, tmp_path):
    old = bl.BabelLens.from_pretrained(model, copy)
    bl.BabelLens.fit(model, corpus, RECIPE, out=copy, boundaries=1).account(corpus, out=copy)
    old.save(tmp_path / "old")
    assert bl.verify(tmp_path / "old", model=model, corpus=corpus).passed


def test_saving_does_not_make_a_changed_result_verify(model, copy, tmp_path):
    (path,) = copy.glob("account-*.json")
    path.write_text(path.read_text().replace('"parameters": ', '"parameters": 1'))
    bl.BabelLens.from_pretrained(model, copy).save(tmp_path / "new")
    assert (tmp_path / "new" / path.name).exists()
    assert not bl.verify(tmp_path / "new", model=model).passed


def test_results_follow_a_lens_from_its_first_folder(model, corpus, tmp_path):
    lens = bl.BabelLens.fit(model, corpus, RECIPE, boundaries=3)
    lens.save(first := tmp_path / "first")
    lens.account(corpus, out=first)
    lens.save(tmp_path / "second")
    assert (tmp_path / "second" / "account-own.json").exists()
    first.rename(tmp_path / "moved")
    with pytest.warns(UserWarning, match="has gone"):
        lens.save(tmp_path / "third")


def test_each_precision_has_results_of_its_own(corpus, copy):
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        lens = bl.BabelLens.from_pretrained(tiny_model().to(dtype), copy)
        found = lens.account(corpus, out=copy), lens.speak(corpus, out=copy)
        assert [result.provenance.dtype for result in found] == [str(dtype)] * 2
    assert len([*copy.glob("account-*")]) == len([*copy.glob("speak-*")]) == 3
