"""Fitting, floors and the account."""

from dataclasses import replace

import pytest
import torch
from conftest import RECIPE, D, random_tokens, reference_kl, tiny_model

import babel_lens as bl
from babel_lens._jobs.job import Journal
from babel_lens._maths.stats import Estimate
from babel_lens._model import LanguageModel, Runner
from babel_lens.account import judge
from babel_lens.codebook import codebook_of
from babel_lens.data.corpora import Text
from babel_lens.data.recipe import Recipe
from babel_lens.data.splits import apart_from
from babel_lens.fit.basis import StreamMoments, solve_basis
from babel_lens.fit.compact import CompactFit, RankSearch
from babel_lens.fit.gradients import RoughGradients
from babel_lens.meter.floors import Floor, solve_length
from babel_lens.meter.meter import Gate

SETTINGS = Recipe.load(RECIPE)


def test_the_basis_takes_what_matters_over_what_is_large_or_known_from_the_token():
    torch.manual_seed(0)
    embedding, state, gradient = torch.randn(3, 4000, 8)
    state[:, 0] *= 3  # large, but the model ignores it
    state[:, 1] = 20 * embedding[:, 4]  # matters, but the token gives it away
    gradient *= torch.tensor([0.01, 10, 10, 1, 1, 1, 1, 1])
    streamed, at_once = StreamMoments([0], 8), StreamMoments([0], 8)
    for e, h, g in zip(embedding.split(1000), state.split(1000), gradient.split(1000), strict=True):
        streamed.update(e, [h], [g])
    at_once.update(embedding, [state], [gradient])
    assert torch.allclose(streamed.states[0].sums, at_once.states[0].sums, rtol=1e-3, atol=0.05)
    uncentred = LanguageModel(tiny_model("llama"))
    codec = solve_basis(streamed, 0, SETTINGS.basis, uncentred).maps(1)
    error = (codec.reconstruct(state, embedding) - state).std(0) / state.std(0)
    assert error[0] > 0.9 and error[1] < 0.05 and error[2] < 0.1


def measured(model, corpus):
    recipe = Recipe.load(RECIPE | {"refine": {"steps": 40, "tokens": 512, "rate": 0.004}})
    splits = corpus.split(LanguageModel(model), recipe.splits)
    fitter = CompactFit(Runner(model), splits, recipe, Journal(), [1, 3])
    fitter.measure()
    return fitter


def rough_in(dtype, monkeypatch):
    for module in ("fit.gradients", "_model.runner"):
        monkeypatch.setattr(f"babel_lens.{module}.rough_dtype", lambda device: dtype)


def test_what_is_trained_is_what_is_shipped(model, corpus):
    fitter = measured(model, corpus)
    family = solve_basis(fitter.moments, 1, SETTINGS.basis, fitter.lm)
    for correction in family.corrections:
        correction.data.normal_(0, 0.02)
    embedding, states = fitter.lm.observe(random_tokens())
    shipped = family.maps(10).reconstruct(states[1], embedding) - states[1]
    assert torch.allclose(family.errors(10, states[1], embedding), shipped, atol=2e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_refinement_lowers_the_kl_on_validation_text(corpus, dtype, monkeypatch):
    rough_in(dtype, monkeypatch)
    fitter = measured(tiny_model(), corpus)
    closed, refined = (solve_basis(fitter.moments, 3, SETTINGS.basis, fitter.lm) for _ in range(2))
    rank = fitter.refine(3, refined, 8)
    before, after = (fitter.loads(fitter.glances, 3, one.maps(rank)) for one in (closed, refined))
    assert sum(after) < sum(before)


@pytest.mark.parametrize("needed", [1, 4, 37, 96, 99, 500])
@pytest.mark.parametrize("start", [4, 48, 99])
def test_rank_search_finds_the_smallest_that_passes(needed, start):
    found = RankSearch(4, 4).smallest(
        lambda rank: (needed / rank) ** 0.5, 1 / torch.arange(1.0, 100), start
    )
    assert found == min(99, -(-needed // 4) * 4)


@pytest.mark.parametrize("needs", [(37, 10, 50), (50, 37), (10, 500), (1, 1)])
def test_rank_search_satisfies_every_regime_whichever_comes_first(needs):
    loads = [lambda rank, needed=needed: (needed / rank) ** 0.5 for needed in needs]
    found = RankSearch(4, 4).smallest_for_all(loads, 1 / torch.arange(1.0, 100), 48)
    assert found == min(99, -(-max(needs) // 4) * 4)


def test_noise_search_hits_the_anchor_or_says_that_it_cannot():
    length, _ = solve_length(lambda m: Estimate(min(9, (m / 30) ** 3)), 0.01, 0.125, 0.01)
    assert length == pytest.approx(15, rel=0.005)
    with pytest.raises(bl.BabelError, match="No size of noise"):
        solve_length(lambda m: Estimate(min(0.05, m)), 1, 0.2, 0.01)


def test_the_account_is_the_meters_and_beats_a_random_subspace(lens, corpus, folder):
    account = bl.Account.load(folder / "account-own.json")
    splits = corpus.split(LanguageModel(lens.model), SETTINGS.splits)
    assert account.passed() == account.passed("legacy") == len(account.cells) == 8
    assert account.mean_rank < D - 1
    for cell in account.cells:
        meter = bl.Meter(lens.model, splits[cell.regime].holdout, fast=False)
        assert cell.kl.mean == pytest.approx(
            meter.kl(lens.substitute(cell.boundary, full=False)).mean, abs=1e-4
        )
        assert cell.kl.mean < cell.random.mean and cell.pca.mean < cell.random.mean
        # Both regimes are the same toy language, so fresh noise must cost about the anchor.
        assert cell.floor.legacy.mean == pytest.approx(0.1, rel=0.35)


def test_a_fresh_fit_beats_pca_at_equal_rank(folder):
    cells = bl.Account.load(folder / "account-own.json").cells
    assert all(cell.kl.mean < cell.pca.mean for cell in cells)
    assert sum(cell.kl.mean for cell in cells) < 0.6 * sum(cell.pca.mean for cell in cells)


def test_cells_can_fail_or_get_no_verdict(folder):
    floor = Floor(legacy=Estimate(0.1), relative=Estimate(0.3), rms=1)
    assert judge(0.2, floor, Gate(0, 0)) == {"relative": "pass", "legacy": "fail"}
    assert set(judge(0.0, floor, Gate(1e-6, 0)).values()) == {"no verdict"}
    account = bl.Account.load(folder / "account-own.json")
    over = replace(account, cells=[replace(account.cells[0], kl=Estimate(0.25), floor=floor)])
    assert (over.unexplained_nats(), over.unexplained_nats("legacy")) == (0, pytest.approx(0.15))


def test_regime_names_stay_text(folder):
    account = bl.Account.load(folder / "account-own.json")
    assert "<b>news</b>" in str(account)
    assert "&lt;b&gt;news" in account._repr_html_()
    assert account.plot().data[0].y[1] == "&lt;b&gt;news&lt;/b&gt;"


def test_the_holdout_has_no_say_in_the_fit(model, corpus):
    words = corpus.regimes["tales"].text.split()
    changed = replace(
        corpus, regimes={**corpus.regimes, "tales": Text(" ".join(words[:-200] + words[:-201:-1]))}
    )
    lenses = [bl.BabelLens.fit(model, text, RECIPE, boundaries=2) for text in (corpus, changed)]
    one, other = (codebook_of(lens).codec for lens in lenses)
    ours, theirs = (codec.header.provenance.splits["tales"] for codec in (one, other))
    assert ours["holdout"] != theirs["holdout"] and ours["validation"] == theirs["validation"]
    assert other.hash == one.hash


def test_the_mix_drops_rows_that_are_held_out():
    rows = random_tokens(4, 128)
    shifted = rows.flatten()[140:268].view(1, -1)
    assert torch.equal(apart_from([shifted, rows[3:]], rows), rows[[0, 2]])


def test_later_stages_keep_the_recipe_that_the_codec_was_fitted_with(lens):
    assert codebook_of(lens).recipe().naming == SETTINGS.naming != Recipe.load({}).naming
    assert codebook_of(lens).recipe("speak", {"speak": {"nulls": 21}}).speak.nulls == 21


@pytest.mark.parametrize("offset", [0, 1])
def test_fit_text_is_refused_as_a_holdout(lens, corpus, offset):
    start = " ".join(corpus.regimes["tales"].text.split()[offset:1600])
    with pytest.raises(bl.BabelError, match="was fitted on"):
        lens.account(replace(corpus, regimes={"again": Text(start)}))


@pytest.mark.parametrize("family", ["neox", "llama"])
def test_other_architectures_fit(family, corpus):
    recipe = RECIPE | {"floors": {"anchor": 0.02, "draws": 1}}
    lens = bl.BabelLens.fit(tiny_model(family), corpus, recipe, boundaries=2)
    account = lens.account(corpus)
    assert account.passed() == len(account.cells) and account.mean_rank < D - 1


def test_no_rank_is_below_the_recipes_least(lens, corpus):
    recipe = RECIPE | {"ranks": RECIPE["ranks"] | {"least": 0.85}}
    assert lens.rank(0) < bl.BabelLens.fit(lens.model, corpus, recipe, boundaries=0).rank(0) == 28


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rough_gradients_of_the_kl_are_near_those_of_plain_autograd(dtype, monkeypatch):
    rough_in(dtype, monkeypatch)
    model, tokens = tiny_model(), random_tokens()
    push = torch.randn(*tokens.shape, D).mul(0.3).requires_grad_()
    hook = ("blocks.1.hook_resid_pre", lambda x, hook: x + push)
    clean = model(tokens).detach().log_softmax(-1)
    edited = model.run_with_hooks(tokens, fwd_hooks=[hook]).log_softmax(-1)
    (exact,) = torch.autograd.grad((clean.exp() * (clean - edited)).sum(), push)

    rough = RoughGradients(runner := Runner(model))
    recording = runner.record(tokens)
    last = rough.tail(recording.states[1] + push, 1, recording)
    kl = rough.kl(target=rough.target(recording.states[-1]), edited=last)
    error = (torch.autograd.grad(kl, push)[0] - exact).norm() / exact.norm()
    assert error < 1e-4 if dtype == torch.float32 else 1e-3 < error < 0.05


def test_a_short_head_that_strays_is_not_used(monkeypatch):
    rough_in(torch.bfloat16, monkeypatch)
    sound, runner, stranger = (Runner(tiny_model(seed=seed)) for seed in (0, 0, 1))
    assert RoughGradients(sound).head is not sound.head
    heads = runner.head, stranger.head
    monkeypatch.setattr(type(heads[0]), "shortened", lambda *_: heads[1])
    with pytest.warns(UserWarning, match="head in torch.bfloat16"):
        assert RoughGradients(runner).head is heads[0]


def test_bars_rise_from_the_first_margin_to_the_last_and_each_rank_stays_under_its_own(
    model, corpus
):
    margins = {
        "ranks": {"step": 2, "first_margin": 0.3, "last_margin": 0.9},
        "refine": {"steps": 0},
    }
    lens = bl.BabelLens.fit(model, corpus, RECIPE | margins, boundaries=[1, 3])
    header = codebook_of(lens).codec.header
    assert [bars["tales"] for bars in header.validation_bar] == pytest.approx([0.05, 0.09])
    for b, bars in zip(lens.boundaries, header.validation_bar, strict=True):
        for regime, split in lens.splits(corpus).items():
            kl = reference_kl(model, split.validation, lens.substitute(b, full=False))
            assert 0 < kl.mean() <= bars[regime] < 0.1


def test_another_builtin_text_is_told_from_another_recipe(lens, tmp_path):
    ours = replace(codebook_of(lens).codec.header.provenance, corpus="builtin")
    earlier = replace(ours, splits={"prose": {}})
    with pytest.raises(bl.BabelError, match="another builtin text"):
        ours.require_same(earlier, tmp_path)
    with pytest.raises(bl.BabelError, match="another recipe"):
        ours.require_same(replace(earlier, recipe=ours.recipe | {"seed": 9}), tmp_path)
