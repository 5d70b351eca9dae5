"""Axes, descriptions and verdicts, on made-up coordinates whose truth is known."""

import numpy as np
import pytest
import torch

from babel_lens._maths.stats import false_discovery, holm, p_value
from babel_lens.lexicon.evidence import LISTS, mechanical_label
from babel_lens.naming.descriptions import Cues, DescriptionTest, Sample, detectable
from babel_lens.naming.naming import axes_in_common, readable_mixing

WORDS, RANK = 300, 24
VOCABULARY = torch.arange(WORDS)


def text_and_values(seed, rows=300):
    """Channel 0 fires on tokens 0-9, and channel 1 just after 10-19. The rest is noise."""
    rng = torch.Generator().manual_seed(seed)
    tokens = torch.randint(WORDS, (rows, 41), generator=rng)
    values = torch.randn(rows, 40, RANK, generator=rng)
    values[..., 0] += 4 * (tokens[:, 1:] < 10)
    values[..., 1] += 4 * (tokens[:, :-1] // 10 == 1)
    return tokens, values.flatten(0, 1)


def description_test(unseen_rows=300):
    made = [text_and_values(0), text_and_values(1, unseen_rows)]
    samples = [Sample.of(Cues([tokens], VOCABULARY), values) for tokens, values in made]
    effects = torch.randn(RANK, WORDS, generator=torch.Generator().manual_seed(2))
    return DescriptionTest(*samples, effects, made[0][1])


@pytest.fixture(scope="module")
def procedure():
    return description_test()


def test_true_descriptions_are_found_and_named_and_noise_is_not(procedure):
    lists = procedure.descriptions(torch.eye(RANK)).cues.view(RANK, 5, 10) % WORDS
    assert sorted(lists[0, 0].tolist()) == list(range(10))
    assert sorted(lists[1, 1].tolist()) == list(range(10, 20))
    rng = torch.Generator().manual_seed(0)
    null = procedure.random_scores(999, rng)
    named = false_discovery(p_value(procedure.scores(torch.eye(RANK)), null)) <= 0.05
    assert named.nonzero()[:, 0].tolist() == [0, 1]
    assert 0.02 < (p_value(procedure.random_scores(1000, rng), null) <= 0.05).float().mean() < 0.08


def test_scores_and_plants_equal_the_same_done_token_by_token(procedure):
    _, values = text_and_values(1)
    cues, descriptions = procedure.unseen.cues, procedure.descriptions(torch.eye(RANK)[:1])
    table = cues.matrix.toarray()
    prediction = table[:, descriptions.cues[0]] @ descriptions.weights[0].numpy()
    signals = procedure.unseen.along(torch.eye(RANK)[:1])
    assert descriptions.score(signals)[0] == pytest.approx(
        np.corrcoef(prediction, values[:, 0])[0, 1], abs=1e-4
    )
    planted = values[:, 0].numpy() + 3 * table[:, [5, 77]].sum(1)
    score = descriptions.score(*signals.plant(torch.tensor([[5, 77]]), torch.tensor([[3.0]])))
    assert score[0] == pytest.approx(np.corrcoef(prediction, planted)[0, 1], abs=1e-4)


def test_too_little_unseen_text_is_underpowered(procedure):
    def smallest(test):
        rng = torch.Generator().manual_seed(0)
        null = test.random_scores(499, rng)
        return detectable(p_value(test.planted_scores(rng), null), 0.01)[2:].median()

    assert smallest(procedure) <= 0.2 < smallest(description_test(unseen_rows=1))


def test_giving_up_on_small_plants_changes_no_verdict(procedure):
    null = procedure.random_scores(499, torch.Generator().manual_seed(0))
    whole, short = (
        procedure.planted_scores(torch.Generator().manual_seed(1), least)
        for least in (-1, float(null.quantile(0.9)))
    )
    assert (short == -1).any() and not (whole == -1).any()
    assert torch.equal(*(detectable(p_value(scores, null), 0.05) for scores in (whole, short)))


def test_p_values_and_holm():
    null, seen = torch.arange(1.0, 10), torch.tensor([0.0, 9, 10])
    assert (
        p_value(seen, null).tolist() == p_value(seen, null.expand(3, -1)).tolist() == [1, 0.2, 0.1]
    )
    assert holm(torch.tensor([0.04, 0.01, 0.03]), 0.05).tolist() == [False, True, False]


def test_sparse_sources_are_unmixed_the_same_under_any_seed_and_gaussian_ones_are_not():
    torch.manual_seed(0)
    sources = torch.randn(20000, 8) * 0.3 + 4 * (
        torch.rand(20000, 8) < torch.linspace(0.01, 0.15, 8)
    )
    mixed = (sources - sources.mean(0)) @ torch.randn(8, 8)
    mixing = readable_mixing(mixed, seed=0)
    found = mixed @ mixing.T
    assert torch.allclose(found.T.cov(), torch.eye(8), atol=0.01)
    partner = torch.corrcoef(torch.cat([found, sources], 1).T)[:8, 8:].max(1)
    assert partner.values.min() > 0.99  # so the signs are right too
    assert (found.pow(3).mean(0).diff() <= 0).all()
    assert torch.equal(mixing, readable_mixing(mixed, seed=0))
    assert axes_in_common(mixing, readable_mixing(mixed, seed=1)) == 8
    noise = torch.randn(20000, 40)
    assert axes_in_common(readable_mixing(noise, 0), readable_mixing(noise, 1)) < 20


def test_a_label_leaves_out_faint_triggers_unless_its_lexicon_is_older():
    tokens = {name: [" two", " Brad", "2", " x", " y"] for name in LISTS}
    shares, weights = dict.fromkeys(LISTS, 0.1) | {"after": 0.5}, [[1] * 5, [9, 1, 5, 0, -2]]
    assert mechanical_label(tokens, shares, weights) == "after: two 2 -> two Brad 2"
    assert mechanical_label(tokens, shares) == "after: two Brad 2 x -> two Brad 2"
    assert mechanical_label(tokens, shares, [[-1] * 5] * 2) == mechanical_label(tokens, shares)
