"""The interface for users' tests, and the three that ship through it."""

import numpy as np
import pytest
import torch
from conftest import LAYERS, D, random_tokens, state_under, tiny_model
from sklearn.metrics import roc_auc_score

import babel_lens as bl
from babel_lens._model import LanguageModel
from babel_lens.extensions import (
    Examples,
    Finding,
    Findings,
    MeanOffset,
    Probe,
    VocabularyAlignment,
    run,
)
from babel_lens.extensions.directions import rotated_copy
from babel_lens.extensions.probes import auc, shuffled_aucs


def test_a_users_test_gets_p_values_corrected_over_boundaries(lens, tmp_path):
    tokens = random_tokens()

    def mine(bench):
        price = bench.price(tokens, bench.lens.substitute(bench.boundary, full=False))
        yield Finding("large", 2, torch.linspace(0, 1, 99), {"KL": price.mean})
        yield Finding("small", 0, torch.linspace(0, 1, 99))
        yield Finding("size", bench.states(tokens).norm())

    found = run(lens, [mine], [1, 2])
    assert [(r.p, r.q) for r in found.results[:3]] == [(0.01, 0.02), (1, 1), (None, None)]
    assert found.summary() == {"findings": 6, "significant": 2}
    assert (
        found.results[0].notes["KL"]
        == bl.Meter(lens.model, tokens).kl(lens.substitute(1, full=False)).mean
    )
    found.save(tmp_path / "found.json")
    assert Findings.load(tmp_path / "found.json") == found
    for subject, tests, message in [
        (lens.model, [mine], "needs a codec"),
        (lens, [mine, mine], "one name"),
        (lens, [lambda bench: [3]], "not a Finding"),
        (lens, [lambda bench: [Finding("x", float("nan"))]], "gave nan"),
        (lens, mine, "a list of tests"),
        (lens, [Probe], "a list of tests"),
        (lens, [lambda bench: None], "not a Finding"),
        (lens, [lambda bench: Finding("x", torch.ones(2))], "one number"),
        (lens, [VocabularyAlignment(["w1", "w2"], tokens)], "not text"),
    ]:
        with pytest.raises(bl.BabelError, match=message):
            run(subject, tests, 1)


def examples(seed, marked):
    """Rows whose label is whether token 7 stands at position 2; the span is one position."""
    tokens, labels = random_tokens(160, 6, seed).clamp(min=8), torch.arange(160) % 2 == 0
    tokens[labels, 2] = 7
    span = (torch.arange(6) == marked).expand_as(tokens)
    return Examples(tokens, span, labels, torch.arange(160) // 8)


def test_a_probe_reads_a_label_where_it_is_and_not_before_it_appears(model):
    probes = {str(at): Probe("seven", examples(0, at), examples(1, at)) for at in (2, 1)}
    present, absent = run(model, probes, 1).results
    assert present.value.low > 0.95 and present.p == 0.001 and present.notes["ceiling"] > 0.95
    assert absent.value.low < 0.5 < absent.value.high and absent.p > 0.05
    assert absent.notes["detectable"] <= 0.4
    with pytest.raises(bl.BabelError, match="share a row"):
        Probe("seven", examples(0, 2), examples(0, 2))
    with pytest.raises(bl.BabelError, match="span must hold"):
        examples(0, 9)


def test_the_auc_is_scikit_learns_and_copies_in_a_cluster_do_not_narrow_it():
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2 == 0
    scored = (rng.standard_normal(40) + labels).round(1)
    once = auc(scored, labels, np.arange(40))
    assert once.mean == pytest.approx(roc_auc_score(labels, scored))
    assert auc(*(np.tile(x, 9) for x in (scored, labels, np.arange(40)))) == once


def test_the_null_shuffles_whole_clusters_where_each_has_one_label():
    clusters, rng = np.arange(80) // 20, np.random.default_rng(0)
    null = shuffled_aucs(clusters.astype(float), clusters >= 2, clusters, rng)
    assert set(null) == {0, 0.25, 0.5, 0.75, 1}  # four clusters are no evidence, however large
    within = shuffled_aucs(clusters.astype(float), np.arange(80) % 20 < 5 * clusters, clusters, rng)
    assert len(set(within)) == 1 and within[0] > 0.7  # what the cluster alone tells is in the null


def test_a_rotated_copy_keeps_the_gram_matrix_and_leaves_the_span():
    directions = torch.randn(5, D)
    copy = rotated_copy(directions, torch.randn(5, D))
    assert torch.allclose(copy @ copy.T, directions @ directions.T, atol=1e-3)
    assert (copy @ directions.T).abs().max() < 1e-3


def test_aligned_pushes_stand_out_only_in_a_model_that_listens_for_them(model):
    def found(subject, boundary):
        test = VocabularyAlignment(range(40, 48), random_tokens(2, 8), copies=39)
        return {result.subject: result for result in run(subject, [test], boundary).results}

    plain = found(model, LAYERS)
    assert plain["label preservation"].value.mean == 1 == plain["label preservation"].p
    assert plain["gain"].value.mean == 1 and found(model, 1)["gain"].p > 0.05
    listening = tiny_model()
    aligned = LanguageModel(listening).centre(listening.W_U[:, 40:48].T.detach()).T
    mlp = listening.blocks[1].mlp
    mlp.W_in.data.copy_(4 * aligned @ torch.linalg.pinv(aligned) @ mlp.W_in)
    mlp.W_out.data.mul_(4)
    heard = found(listening, 1)
    assert heard["gain"].p == 0.025 and heard["label preservation"].value.mean < 0.7


def test_swapping_means_moves_the_mean_and_costs_nothing_between_equals(model):
    topic, rest = 10 + random_tokens(32, 17) % 5, 40 + random_tokens(32, 17, seed=1) % 50
    swap = MeanOffset(topic, rest)
    moved, theirs = (
        LanguageModel(model).centre(state_under(model, rows[:16], 1, hooks))[:, 1:].mean((0, 1))
        for rows, hooks in [(topic, swap.hooks(model, 1)), (rest, [])]
    )
    assert torch.allclose(moved, theirs, atol=1e-4)
    *costs, before, after = run(model, [swap], LAYERS - 1).results
    assert [r.subject[-4:] for r in costs] == [" 1-3", "4-15", "6-16"] and costs[0].value.mean > 0.3
    assert before.value.mean > 0.95 and after.value.mean > 0.8  # they differ in more than a mean
    one_word = [torch.tensor([2] + [word] * 16).expand(8, -1) for word in (10, 40)]
    *_, before, after = run(model, [MeanOffset(*one_word)], 0).results
    assert before.value.mean == 1 and after.value.mean < 0.75
    equals = run(model, [MeanOffset(rest, 40 + random_tokens(32, 17, 2) % 50)], LAYERS).results
    assert equals[1].value.mean < 0.2 * costs[1].value.mean
    assert equals[-1].subject == "identity before" and equals[-1].value.mean < 0.75
