import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import D, random_tokens, reference_kl, state_under, tiny_model

import babel_lens as bl
from babel_lens._model import Identity, LanguageModel
from babel_lens.codebook import codebook_of
from babel_lens.codec.codec import Codec
from babel_lens.paper.instruments import grammar
from babel_lens.paper.instruments.grammar import fit_mlp

FIT, TEST = random_tokens(40, 32), random_tokens(6, 32, seed=1)


def rewired(lens, change, boundaries=range(4)):
    """The same codec, on a model whose weights have been changed."""
    model = tiny_model()
    with torch.no_grad():
        change(model)
    header = replace(codebook_of(lens).codec.header, identity=Identity.of(LanguageModel(model)))
    return bl.BabelLens(model, Codec(header, {b: lens.codec(b) for b in boundaries}))


def silence(model, blocks=(1, 2)):
    for index in blocks:
        block = model.blocks[index]
        for weight in (block.attn.W_O, block.attn.b_O, block.mlp.W_out, block.mlp.b_out):
            weight.zero_()


def dark_direction(lens, boundary):
    codec, draw = lens.codec(boundary), torch.randn(D, generator=torch.Generator().manual_seed(0))
    draw -= draw.mean()
    return F.normalize(draw - codec.write @ (codec.read @ draw), dim=0)


def test_round_trip_is_exact_until_the_write_map_is_spoilt(lens, folder):
    assert max(bl.instruments.round_trip(lens, TEST)) < 1e-4
    spoilt = bl.BabelLens.from_pretrained(lens.model, folder)
    spoilt.codec(1).write.mul_(1.05)
    assert bl.instruments.round_trip(spoilt, TEST)[1] > 0.01


def test_off_span_tells_an_axis_that_matters_from_one_that_does_not(lens):
    axis = dark_direction(lens, 1)

    def amplify(model):
        mlp = model.blocks[1].mlp
        mlp.W_in[:, 0], mlp.W_out[0] = 3 * axis, 3 * lens.codec(2).write[:, 0]

    loud = bl.instruments.off_span(rewired(lens, amplify), 1, 0.1 * axis, TEST[:2])
    assert loud.verdict == "structured" and loud.p == 0.05
    assert loud.kl[3] < loud.kl[5] < loud.kl[10]
    unseen = bl.instruments.off_span(lens, 1, 0.1 * torch.ones(D) / D**0.5, TEST[:2])
    assert unseen.verdict == "saturating" and unseen.p == 1


def test_seam_arms(lens):
    found, model, after = bl.instruments.seam(lens, 1, FIT, TEST), lens.model, lens.codec(2)
    assert found.linear < found.ablate / 2 and found.median_r2 > 0.5
    assert found.rotated == pytest.approx(found.linear, rel=1e-2)

    def read(state):
        return (state - state.mean(-1, keepdim=True)) @ after.read.T

    mean = read(state_under(model, FIT, 2)[:, 1:]).mean((0, 1))
    for price, guess in [(found.ablate, mean), (found.copy, read(state_under(model, TEST, 1)))]:
        change = (guess - read(state_under(model, TEST, 2))) @ after.write.T
        change[:, 0] = 0
        hook = ("blocks.2.hook_resid_pre", lambda x, hook, change=change: x + change)
        assert price == pytest.approx(reference_kl(model, TEST, [hook]).mean().item(), rel=1e-3)

    idle = bl.instruments.seam(rewired(lens, silence), 1, FIT, TEST)
    assert idle.copy < 1e-6 and not idle.certified
    with pytest.raises(bl.BabelError, match="share a row"):
        bl.instruments.seam(lens, 1, FIT, FIT[:2])


@pytest.mark.parametrize(("jitter", "least", "most"), [(0, 0.99, 1.01), (1, 1.5, 1e9)])
def test_a_seam_costs_more_only_through_jittered_maps(lens, monkeypatch, jitter, least, most):
    monkeypatch.setattr(grammar, "JITTER", jitter)
    monkeypatch.setattr(grammar, "MLP_STEPS", 0)
    found = bl.instruments.seam(lens, 1, FIT, TEST)
    assert least < found.jittered / found.linear < most


def test_the_mlp_learns_a_curve_and_not_noise():
    torch.manual_seed(0)
    x, new = torch.randn(2, 3000, 4)
    assert F.mse_loss(fit_mlp(x, x.abs(), 0)(new), new.abs()) < 0.05
    assert fit_mlp(x, torch.randn(3000, 4), 0)(new).std() < 0.15


def test_dark_ladder_ends_at_the_true_state_and_beats_random_directions(lens):
    ladder = bl.instruments.dark_ladder(lens, 1, FIT, TEST)
    shares = [step.gap_share for step in ladder.ranks.values()]
    assert shares == sorted(shares) and shares[0] < 0.8
    assert shares[-1] == pytest.approx(1, abs=1e-3)  # so nothing was counted twice
    assert ladder.payloads["whole state"].closure.left < 1e-5
    assert ladder.payloads["channels"].gap_share < 0
    assert all(
        ladder.ranks[rank].gap_share > step.gap_share for rank, step in ladder.random.items()
    )


def test_no_share_is_given_of_a_gap_that_is_not_there(lens):
    with pytest.raises(bl.BabelError, match="no gap to close"):
        bl.instruments.dark_ladder(lens, 1, FIT, TEST[:1].expand(3, -1))
    whole = replace(lens.codec(1), read=torch.eye(D), write=torch.eye(D))
    codec = codebook_of(lens).codec
    complete = bl.BabelLens(lens.model, replace(codec, boundaries=codec.boundaries | {1: whole}))
    with pytest.raises(bl.BabelError, match="leaves nothing behind"):
        bl.instruments.dark_ladder(complete, 1, FIT, TEST)


def test_numpys_integers_give_results_that_are_still_plain_data(paper_lens):
    one, two, fit, push = np.int64(1), np.int64(2), FIT[:4], paper_lens.codec(1).write[:, 0]
    model, instruments = paper_lens.model, bl.instruments
    for result in [
        instruments.dark_ladder(paper_lens, one, fit, TEST, seed=one),
        instruments.door(model, "front", fit, TEST, ranks=np.array([2, 4]), steps=one, seed=one),
        instruments.listeners(paper_lens, one, push, TEST, nulls=two, seed=one),
        instruments.narrate(paper_lens, "w1", one, fit, steps=two, ahead=one, seed=one),
        instruments.students(paper_lens, two, fit, TEST, steps=one, seed=one),
    ]:
        assert json.dumps(result.to_dict())


def test_a_planted_listener_is_heard_and_idle_blocks_are_silent(lens):
    push = dark_direction(lens, 1)

    def listen(model):
        silence(model)
        mlp = model.blocks[2].mlp
        mlp.W_in[:, 0], mlp.W_out[0] = 2 * push, lens.codec(3).write[:, 4]

    heard = bl.instruments.listeners(rewired(lens, listen), 1, push, TEST, nulls=39)
    assert list(heard.found) == ["b3.c4"] and heard.verdict == "concentrated"
    assert bl.instruments.listeners(lens, 1, push, TEST, nulls=39).verdict != "broadcast"
    quiet = bl.instruments.listeners(rewired(lens, silence), 1, push, TEST, nulls=39)
    assert quiet.verdict == "silent" and quiet.control > 100 * quiet.null95


def test_narration_forecasts_better_with_more_to_learn_from(lens):
    story = bl.instruments.narrate(lens, "w1 w2", 1, FIT, steps=40, ahead=2)
    assert len(story.steps) == 40 and all(key.startswith("b3.") for key in story.steps[0].forecast)
    assert story.forecast_r2[1] > 0.2
    assert (
        bl.instruments.narrate(lens, "w1 w2", 1, FIT[:1, :3], steps=40, ahead=2).forecast_r2[1]
        < 0.05
    )
    idle = bl.instruments.narrate(rewired(lens, silence), "w1 w2", 1, FIT, steps=40, ahead=2)
    assert idle.copy_r2[1] == pytest.approx(1) and story.copy_r2[1] < 0.9


def test_a_lens_of_some_boundaries_is_measured_at_those_alone(lens):
    whole, part = (rewired(lens, lambda m: silence(m, [1]), own) for own in (range(4), [1, 3]))
    assert len(bl.instruments.round_trip(part, TEST)) == 2

    story = bl.instruments.narrate(part, "w1 w2", 1, FIT, steps=20, ahead=2)
    assert list(story.forecast_r2) == [1] and story.forecast_r2[1] > 0
    with pytest.raises(bl.BabelError, match="no boundary 2"):
        bl.instruments.narrate(part, "w1 w2", 1, FIT, ahead=1)

    push = part.codec(1).write[:, 0]  # the whole lens hears nothing at boundary 2
    heard, expected = (bl.instruments.listeners(one, 1, push, TEST) for one in (part, whole))
    assert heard.null95 == pytest.approx(expected.null95) and heard.null95 > 0.01

    def rank(bench):
        yield bl.extensions.Finding("rank", bench.lens.rank(bench.boundary))

    assert [result.boundary for result in bl.extensions.run(part, [rank]).results] == [1, 3]
