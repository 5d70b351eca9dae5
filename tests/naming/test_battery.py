import pytest
import torch
import torch.nn.functional as F
from conftest import LAYERS, D, random_tokens, tiny_model

import babel_lens as bl
from babel_lens._model import Runner
from babel_lens._model.fused import Block
from babel_lens.lexicon.evidence import paper_verdict
from babel_lens.meter.pushes import PushContexts, Pushes, Readout
from babel_lens.naming.battery import Battery, Directions

CONTEXTS = random_tokens(12, 16)


def directions(count, seed=0):
    draws = torch.randn(count, D, generator=torch.Generator().manual_seed(seed))
    return F.normalize(draws - draws.mean(1, keepdim=True), dim=1)


@pytest.mark.parametrize("snap", [False, True])
@pytest.mark.parametrize("boundary", [0, 2, LAYERS])
def test_packed_pushes_equal_full_passes(any_model, boundary, snap):
    bank = PushContexts(Runner(any_model), CONTEXTS[:3])
    pushes = Pushes(directions(5), torch.randint(0, 16, (3, 5)), 1 + torch.rand(3, 5), snap)
    packed, plain = bank.run(boundary, pushes), bank.run_plain(boundary, pushes)
    assert (torch.stack(packed) - torch.stack(plain)).abs().max() < 1e-4
    assert (packed[-1] - bank.clean(LAYERS, pushes.position)).norm(dim=-1).mean() > 0.05


def test_packing_steps_aside_where_it_is_wrong(model, monkeypatch):
    pushes = Pushes(directions(5), torch.randint(0, 16, (3, 5)), 1 + torch.rand(3, 5))
    expected = PushContexts(Runner(model), CONTEXTS[:3]).run(1, pushes)[-1]
    monkeypatch.setattr(Block, "branch", lambda self, state, *rest: state)
    with pytest.warns(UserWarning, match="Packing pushes does not match"):
        found = PushContexts(Runner(tiny_model()), CONTEXTS[:3]).run(1, pushes)[-1]
    assert (found - expected).abs().max() < 1e-4


@pytest.fixture(scope="module")
def circuit():
    model, planted = tiny_model(), directions(1, seed=7)[0]
    with torch.no_grad():  # block 1 reads this direction strongly, and amplifies it
        mlp = model.blocks[1].mlp
        mlp.W_in[:, 0], mlp.W_in[:, 1] = 2 * planted, -2 * planted
        mlp.W_out[0], mlp.W_out[1] = (
            sign * (planted + directions(1, seed=8)[0]) for sign in (1, -1)
        )
    return model, planted


def test_a_planted_circuit_is_found_and_random_directions_are_not(circuit):
    model, planted = circuit
    outcome = bl.instruments.battery(
        model, 1, torch.cat([planted[None], directions(200)]), CONTEXTS, nulls=199
    )
    assert outcome.stable[0, 1:].all() and outcome.computed_p[0] <= 0.05
    assert outcome.value[0, 1] > 2 * outcome.echo[0, 1]
    assert ((outcome.p[1:] <= 0.05).float().mean(0) < 0.11).all()


def test_at_the_last_boundary_all_is_echo(model):
    outcome = bl.instruments.battery(model, LAYERS, directions(6), CONTEXTS, nulls=19)
    assert (outcome.value[:, 0] > 0).all() and torch.equal(outcome.value[:, 0], outcome.echo[:, 0])
    assert (outcome.p[:, 1:] == 1).all() and (outcome.computed_p == 1).all()


def test_the_snap_is_another_push(model):
    usual, snapped = (
        bl.instruments.battery(model, 1, directions(6), CONTEXTS, nulls=19, snap=s)
        for s in (False, True)
    )
    assert snapped.value.abs().min() > 0 and not torch.allclose(
        usual.value, snapped.value, rtol=0.2
    )


def test_shared_nulls_give_the_verdicts_of_each_channels_own(circuit):
    runner, unit = Runner(circuit[0]), torch.cat([circuit[1][None], directions(15)])
    readout = Readout(runner)
    battery = Battery(readout, PushContexts(runner, CONTEXTS), 1, torch.zeros(D))
    tested = Directions.of(readout, unit * torch.linspace(0.2, 1, 16)[:, None], unit)
    nulls = Directions.of(readout, directions(99, seed=1), directions(99, seed=1))
    shared, own = (
        battery.run(tested, nulls),
        [battery.run(tested[n : n + 1], nulls) for n in range(16)],
    )
    assert shared.stable.any() and torch.equal(
        shared.stable, torch.cat([one.stable for one in own])
    )
    assert (shared.p - torch.cat([one.p for one in own])).abs().max() <= 0.05


def test_the_papers_rule_needs_two_regimes_of_three():
    stable = torch.zeros(2, 3, 3, dtype=torch.bool)
    stable[0, 0, :] = stable[1, 0, 0] = stable[1, 2, 1] = True
    assert paper_verdict(stable).tolist() == [False, True]


def test_a_direction_of_no_length_is_refused_and_not_called_significant(model):
    directions = torch.stack([torch.randn(D), torch.zeros(D)])
    with pytest.raises(bl.BabelError, match="is zero"):
        bl.instruments.battery(model, 1, directions, random_tokens(), nulls=19)
