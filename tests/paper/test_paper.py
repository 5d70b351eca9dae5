"""The paper's construction, on a tiny model."""

import dataclasses

import pytest
import torch
from conftest import LAYERS, PAPER_RECIPE, D, random_tokens, reference_kl, state_under, tiny_model

import babel_lens as bl
from babel_lens import instruments
from babel_lens._jobs.storage import group
from babel_lens._model import LanguageModel, Runner
from babel_lens.codebook import codebook_of
from babel_lens.data.recipe import Recipe
from babel_lens.paper.codec import GRAINS
from babel_lens.paper.fit import choose_grains, find_core, find_corridor, fit_rungs
from babel_lens.paper.instruments import remainder

TOKENS = random_tokens(4, 24)
RUNG = 2


def writes_under(model, hooks):
    sites = LanguageModel(model).writers("union")
    seen = {}
    notes = [(site, lambda x, hook, site=site: seen.update({site: x.detach()})) for site in sites]
    model.run_with_hooks(TOKENS, fwd_hooks=hooks + notes)
    return {site: LanguageModel(model).centre(write) for site, write in seen.items()}


def test_a_door_confines_its_group_and_no_other_write(any_model):
    axes = torch.linalg.qr(LanguageModel(any_model).centre(torch.randn(5, D)).T).Q.T
    means = {
        site: LanguageModel(any_model).centre(torch.randn(D))
        for site in LanguageModel(any_model).writers("attention")
    }
    hooks = bl.hooks.door(any_model, "attention", axes, means=means)
    for site, write in writes_under(any_model, hooks).items():
        offset = write - means.get(site, 0)
        assert ((offset - offset @ axes.T @ axes).abs().max() < 1e-4) == (site in means)
    meter = bl.Meter(any_model, TOKENS)
    assert meter.kl(hooks).mean == pytest.approx(
        reference_kl(any_model, TOKENS, hooks).mean().item(), abs=1e-4
    )
    assert meter.kl(hooks).mean > 1e-2
    assert meter.kl(bl.hooks.door(any_model, "union", torch.eye(D))).mean < 1e-5


def test_recorded_writes_add_up_to_the_stream_on_either_path(any_model):
    runner, plain = Runner(any_model), Runner(any_model)
    plain.replica = None
    for one in (runner, plain):
        recording, writes = one.record_writes(TOKENS)
        assert torch.allclose(
            recording.states[0] + sum(writes.values()), recording.states[-1], atol=1e-4
        )
        assert torch.allclose(
            recording.states[-1], state_under(any_model, TOKENS, LAYERS), atol=1e-4
        )


@pytest.mark.parametrize(
    "group", ["heads", [], ["blocks.0.hook_resid_pre"], ["blocks.9.hook_mlp_out"]]
)
def test_an_unknown_group_is_refused(model, group):
    with pytest.raises(bl.BabelError, match="no group"):
        bl.hooks.door(model, group, torch.eye(D))


def test_the_door_fitter_finds_a_planted_width_and_none_where_there_is_none(model):
    narrow = tiny_model()
    axes = torch.linalg.qr(torch.randn(D, 3)).Q
    for block in narrow.blocks:
        block.mlp.W_out.data.copy_(4 * block.mlp.W_out @ axes @ axes.T)
    fit = random_tokens(32, 24, seed=1)
    planted = instruments.door(narrow, "front", fit, TOKENS, ranks=[2], bar=1e-4, steps=2)
    assert set(planted.least.values()) == {3} and planted.curves["pooled"][2].mean > 1e-3
    assert bl.Meter(narrow, TOKENS).kl(planted.hooks(narrow, 3)).mean < 1e-4
    assert instruments.door(model, "front", fit, TOKENS, bar=1e-4, steps=0).least["pooled"] > D / 2
    with pytest.raises(bl.BabelError, match="share a row"):
        instruments.door(model, "front", fit, fit)
    with pytest.raises(bl.BabelError, match="ranks from 0 to 31"):
        planted.hooks(narrow, -1)


def test_the_test_text_has_no_say_in_a_doors_axes(model):
    fit, tests = random_tokens(8, 24, seed=1), [TOKENS, 10 + TOKENS % 3]
    one, other = (instruments.door(model, "union", fit, t, bar=0.02, steps=3) for t in tests)
    assert one.least != other.least and torch.equal(one.axes, other.axes)


def test_refining_a_door_lowers_its_kl_on_the_fit_text(model):
    fit = random_tokens(4, 24, seed=1)
    before, after = (
        instruments.door(model, "union", fit, TOKENS, ranks=[8], steps=steps, search=False)
        for steps in (0, 30)
    )
    assert after.on_fit_text[8].mean < 0.9 * before.on_fit_text[8].mean


def test_the_core_is_what_the_doors_share():
    rng, space = torch.Generator().manual_seed(0), torch.eye(D).double()

    def door(*shared):
        rows = torch.cat([*shared, torch.randn(6, D, generator=rng).double()])
        return torch.linalg.qr(rows.T).Q.T

    variances = torch.arange(1.0, D + 1).double().diag()
    axes, overlap = find_core([door(space[:2]) for _ in range(5)], space, variances, 2)
    assert torch.allclose(axes[:2], space[[1, 0]], atol=1e-6) and overlap.min() > 0.999
    assert find_core([door() for _ in range(5)], space, variances, 2)[1].max() < 0.7


def test_the_corridor_skips_a_direction_that_it_has_met():
    def room(*strongest):
        variances = torch.linspace(0.1, 0.2, D).double()
        variances[list(strongest)] = torch.tensor([9.0, 8.0]).double()
        return variances.diag()

    axes, homes = find_corridor(
        [room(0, 1), room(1, 2), room(3, 4)], [0, 1, 2], torch.eye(D).double(), 4
    )
    assert homes == [0, 0, 1, 2] and axes[:4].abs().argmax(1).tolist() == [0, 1, 2, 3]


def test_the_grains_are_nested_cuts_of_one_orthonormal_frame(paper_lens):
    parts = [paper_lens.axes(1, part) for part in ("core", "doors", "corridor", "fold")]
    axes = torch.cat(parts)
    assert list(map(len, parts)) == [2, 14, 3, 6] and paper_lens.rank(1) == 25
    assert torch.allclose(axes @ axes.T, torch.eye(25), atol=1e-5)
    assert torch.equal(paper_lens.axes(3, "doors"), parts[1])
    assert not torch.allclose(paper_lens.axes(3, "fold"), parts[3], atol=0.1)
    lm, model = LanguageModel(paper_lens.model), paper_lens.model
    errors = {}
    for grain in GRAINS:
        edited = state_under(model, TOKENS, RUNG, paper_lens.substitute(RUNG, grain=grain))
        error = lm.centre(edited - state_under(model, TOKENS, RUNG))
        read = codebook_of(paper_lens).codec.construction.axes(RUNG)[
            : codebook_of(paper_lens).codec.construction.rank(grain)
        ]
        assert (error @ read.T).square().sum() < 1e-6
        errors[grain] = float(error.square().mean())
    for ladder in (
        ["mean", "core", "doors", "doors+token", "span", "small-fold", "fold"],
        ["span", "rung"],
    ):
        assert sorted(ladder, key=errors.get, reverse=True) == ladder


def test_a_paper_codec_must_be_told_the_regime(paper_lens, lens, corpus):
    meter = bl.Meter(paper_lens.model, TOKENS)
    by_regime = meter.kl(paper_lens.substitute(1, regime="tales"))
    assert (
        by_regime.mean
        == meter.kl(paper_lens.substitute(1, grain=paper_lens.grain(1, "tales"))).mean
    )
    assert paper_lens.rank(1, regime="tales") <= paper_lens.rank(1)
    for options, message in [
        ({}, "must be told"),
        ({"regime": "poems"}, "knows no 'poems'"),
        ({"grain": "rung"}, "no grain 'rung'"),
    ]:
        with pytest.raises(bl.BabelError, match=message):
            paper_lens.substitute(1, **options, full=False)
    with pytest.raises(bl.BabelError, match="Only a codec of the paper recipe"):
        lens.substitute(1, grain="span")
    with pytest.raises(bl.BabelError, match="knows no 'poems'"):
        paper_lens.account(bl.Corpus("own", {"poems": corpus.regimes["tales"]}))


def test_a_rung_reads_the_earlier_boundary_of_the_same_pass(paper_lens):
    model, rung = paper_lens.model, paper_lens.substitute(RUNG, grain="rung")
    push = torch.randn(D)
    clean = LanguageModel(model).centre(state_under(model, TOKENS, RUNG))
    restore = bl.hooks.replace(model, RUNG, lambda state: clean)
    plain = state_under(model, TOKENS, RUNG, restore + rung)
    moved = state_under(model, TOKENS, RUNG, bl.hooks.add(model, 1, push) + restore + rung)
    assert LanguageModel(model).centre(moved - plain).abs().max() > 0.05
    price = bl.Meter(model, TOKENS).kl(rung)
    assert price.mean == pytest.approx(reference_kl(model, TOKENS, rung).mean().item(), abs=1e-4)
    text = bl.generate(model, TOKENS[:1, :4], rung, max_new_tokens=5)
    assert torch.equal(model.run_with_hooks(text, fwd_hooks=rung).argmax(-1)[0, 3:-1], text[0, 4:])


def test_a_rung_recovers_a_linear_dark_part_and_its_twin_does_not(paper_lens):
    """At its own source boundary, the dark part is exactly a linear function of its input."""
    paper, runner = codebook_of(paper_lens).codec.construction, Runner(paper_lens.model)
    found = fit_rungs(runner, paper, [1], random_tokens(80, 32, seed=2), torch.Generator())
    recording = runner.record(TOKENS)
    embedding, state = map(runner.lm.centre, (recording.embedding, recording.states[1]))
    dark = (state - paper.tensors["b1.mean"]) @ paper.after("corridor").T @ paper.after("corridor")
    left = []
    for tensors in (found, found | group(found, "twin")):
        rung = dataclasses.replace(paper, tensors=paper.tensors | tensors).rung(1)
        left.append(
            (rung(torch.cat([embedding, state], -1)) - dark).square().sum() / dark.square().sum()
        )
    assert left[0] < 0.01 and left[1] > 0.9


def test_the_simplest_passing_grain_is_chosen_and_a_rung_must_beat_its_twin():
    costs = {"span": 5, "small-fold": 4, "fold": 3, "rung": 2, "fold+rung": 1}

    def chosen(bars, twin):
        return [g for g, _ in choose_grains(lambda grain, regime: costs[grain], bars, (2, twin))]

    assert chosen([9, 4.5], twin=5) == ["span", "small-fold"]
    assert chosen([2.5, 2.5], twin=5) == ["fold", "rung"]
    assert chosen([2.5, 2.5], twin=3) == ["fold", "fold"]


def test_its_account_has_the_ladder_the_counts_and_the_controls(paper_lens, paper_folder, corpus):
    account = bl.Account.load(paper_folder / "account-own.json")
    part = paper_lens.account(corpus, out=paper_folder, boundaries=2)
    assert part == paper_lens.account(corpus, boundaries=2) and part.grains == account.grains[2::4]
    for cell, found in zip(account.cells, account.grains, strict=True):
        assert cell.rank == paper_lens.rank(cell.boundary, regime=cell.regime)
        assert found.ladder["mean"] > found.ladder["doors"] > found.ladder["fold"]
    checked = [found for found in account.grains if found.rotated is not None]
    assert all(g.rotated == pytest.approx(g.ladder[g.grain], abs=1e-5) for g in checked)
    assert sum(g.random for g in checked) > sum(g.rotated for g in checked) > 0
    pairs = zip(account.cells, account.grains, strict=True)
    as_cheap = [dataclasses.replace(found, open_kl=cell.kl.mean) for cell, found in pairs]
    assert account.opened() < account.passed()
    assert dataclasses.replace(account, grains=as_cheap).opened() == account.passed()
    assert account.passed_between(0) == account.passed("legacy")
    assert account.passed_between(1) == account.passed() > account.passed_between(1, 0.01)
    folds = [dataclasses.replace(account.grains[0], fold=fold) for fold in (0, 2, 6)]
    narrow = dataclasses.replace(account, grains=folds)  # a corridor of 3, and 32 / 12 allowed
    assert [narrow.within_allowance(share) for share in (1, 0.4, 0)] == [0, 1, 2]
    assert account.within_allowance() == 0
    assert bl.verify(paper_folder, model=paper_lens.model, corpus=corpus).passed


def test_it_reads_steers_and_speaks_like_any_codec(paper_lens, corpus, tmp_path):
    model, fold = paper_lens.model, paper_lens.substitute(2, grain="fold")
    written = paper_lens.write(bl.Gloss.from_text(paper_lens.read(TOKENS, 2).to_text(decimals=4)))
    assert torch.allclose(
        state_under(model, TOKENS, 2, written), state_under(model, TOKENS, 2, fold), atol=1e-3
    )
    moved = state_under(model, TOKENS, 2, paper_lens.steer("b2.1", 3)) - state_under(
        model, TOKENS, 2
    )
    assert torch.cosine_similarity(moved[0, 1], paper_lens.axes(2, "core")[1], 0).abs() > 0.999
    assert paper_lens.speak(corpus).summary()["closure"] > 0.5
    paper_lens.save(tmp_path)
    again = bl.BabelLens.from_pretrained(model, tmp_path)
    assert codebook_of(again).named.hash == codebook_of(paper_lens).named.hash
    assert torch.equal(again.codec(2).read, paper_lens.codec(2).read)


@pytest.mark.parametrize("family", ["neox", "llama"])
def test_the_paper_recipe_fits_other_layouts(family, corpus):
    lens = bl.BabelLens.fit(tiny_model(family), corpus, PAPER_RECIPE)
    meter = bl.Meter(lens.model, TOKENS)
    assert (
        meter.kl(lens.substitute(2, regime="tales")).mean
        < 0.3 * meter.kl(lens.substitute(2, grain="core")).mean
    )


def test_students_beat_their_twins_only_once_they_are_taught(paper_lens):
    fit = random_tokens(64, 24, seed=3)
    taught, untaught = (
        instruments.students(paper_lens, RUNG, fit, TOKENS, steps=n) for n in (250, 0)
    )
    assert all(s.kl.mean < 0.7 * s.twin_kl.mean for s in taught.students.values())
    assert untaught.students["MLP"].kl.mean > 0.9 * taught.silent.mean
    assert taught.students["linear"].kl.mean < 0.7 * taught.silent.mean


def test_fidelity_is_the_true_tokens_probability_over_the_clean_one(paper_lens, monkeypatch):
    monkeypatch.setattr(remainder, "fit_linear", lambda _, y: lambda x: 0 * x[..., : y.shape[-1]])
    found = instruments.students(paper_lens, RUNG, random_tokens(4, 24, 3), TOKENS, steps=0)

    def chance(hooks):
        logits = paper_lens.model.run_with_hooks(TOKENS[:2], fwd_hooks=hooks)
        return logits[:, 3:-1].softmax(-1).gather(-1, TOKENS[:2, 4:, None]).mean().item()

    expected = chance(paper_lens.substitute(RUNG, grain="doors+corridor")) / chance([])
    assert found.students["linear"].fidelity == pytest.approx(expected, rel=1e-3) != 1


def test_the_falsifier_catches_a_student_that_has_memorised_its_segments(paper_lens):
    fit, test = (random_tokens(rows, 3, seed=rows).repeat(1, 8) for rows in (3, 4))
    student = instruments.students(paper_lens, RUNG, fit, test, steps=0).students["linear"]
    assert student.unseen_kl > 3 * student.seen_kl


def test_seams_can_use_the_core_alone(paper_lens):
    fit = random_tokens(32, 24, seed=3)
    core, whole = (instruments.seam(paper_lens, 1, fit, TOKENS, part=p) for p in ("core", None))
    assert core.linear < core.ablate < whole.ablate


def test_a_paper_section_takes_its_defaults_from_the_paper_recipe():
    assert Recipe.load({"paper": {}}) == Recipe.load("paper") != Recipe.load("compact")
    with pytest.raises(bl.BabelError, match="less than width"):
        Recipe.load({"paper": {"doors": 700}})
    with pytest.raises(bl.BabelError, match=r"'paper\.door' is unknown.*doors"):
        Recipe.load({"paper": {"door": 1}})


def test_students_refuse_a_model_with_hooks_attached(paper_folder):
    lens = bl.BabelLens.from_pretrained(tiny_model(), paper_folder)
    lens.model.add_hook("blocks.1.hook_resid_pre", lambda x, hook: x)
    with pytest.raises(bl.BabelError, match="Hooks are attached"):
        instruments.students(lens, RUNG, random_tokens(4, 24, seed=3), TOKENS, steps=0)
