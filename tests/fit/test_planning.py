import json
from dataclasses import replace

import pytest
from conftest import RECIPE

import babel_lens as bl
from babel_lens._jobs import progress
from babel_lens._model import Runner
from babel_lens.data.recipe import Recipe
from babel_lens.fit import planning
from babel_lens.fit.planning import Costs, Trial


@pytest.fixture
def bars(monkeypatch):
    """Every bar that is made, with each label and value that it moved to."""
    made, real = [], progress.tqdm

    class Bar(real):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options | {"disable": False, "delay": 1e9})
            self.seen = []
            made.append(self)

        def update(self, amount=1):
            super().update(amount)
            self.seen.append((self.desc, self.n))

    monkeypatch.setattr(progress, "_bar", Bar)
    return made


def test_one_bar_follows_three_jobs_to_the_end(model, corpus, bars, capsys, monkeypatch):
    monkeypatch.setattr(planning, "WORTH_SAYING", 0)
    plan = bl.plan(model, corpus, RECIPE, boundaries=2)
    with planning.following(plan):
        lens = bl.BabelLens.fit(model, corpus, RECIPE, boundaries=2)
        lens.account(corpus)
        lens.name(corpus)
    (bar,) = bars
    labels, values = zip(*bar.seen, strict=True)
    assert list(values) == sorted(values) and values[-1] == pytest.approx(bar.total)
    assert bar.total == pytest.approx(sum(plan.seconds.values()))
    assert {"moments", "ranks", "prices", "reading", "channels"} <= set(labels)
    assert capsys.readouterr().err.count("Estimate: ") == 1


def test_a_finished_job_announces_nothing(model, corpus, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(planning, "WORTH_SAYING", 0)
    for count in (1, 0):
        lens = bl.BabelLens.fit(model, corpus, RECIPE, out=tmp_path, boundaries=2)
        assert capsys.readouterr().err.count("Estimate: fit") == count
    lens.account(corpus, out=tmp_path)
    assert "Estimate: account" in capsys.readouterr().err


def test_an_estimate_follows_the_work_and_the_speed(model):
    trial, recipe = Trial.of(Runner(model)), Recipe.load("quick")
    trial = replace(trial, block=1e-3, draft_block=1e-3, head=1e-3, product=0, cube=0)

    def plan(ranks, trial=trial, recipe=recipe):
        return planning.plan_from(Costs(trial, recipe, [10**6] * 2, ranks), planning.JOBS)

    one, two, slow = plan({1: 8}), plan({1: 8, 2: 8}), plan({1: 8}, replace(trial, block=2e-3))
    longer = plan({1: 8}, recipe=recipe.changed("basis", tokens=10 * recipe.basis.tokens))
    for job, seconds in one.seconds.items():
        assert seconds < two.seconds[job] < 2 * seconds and seconds < slow.seconds[job]
    assert two.memory > one.memory and two.disk > one.disk and slow.memory == one.memory
    assert longer.seconds["fit"] > 3 * one.seconds["fit"] and longer.memory == one.memory
    assert longer.seconds["account"] == one.seconds["account"]


def test_a_plan_takes_a_model_or_a_lens(model, lens, corpus):
    assert list(bl.plan(model, corpus, RECIPE).seconds) == ["fit", "account", "name"]
    plan = bl.plan(lens, corpus, boundaries=1)
    assert list(json.loads(json.dumps(plan.to_dict()))["seconds"]) == ["account", "name"]
    assert "of memory" in str(plan) and plan.to_frame()["memory"][0] == plan.memory
    for arguments, options, message in [
        ((lens, corpus), {"jobs": "speak"}, "fit, account, name"),
        ((lens, corpus), {"boundaries": 9}, "no boundary 9"),
        ((model, corpus, "paper"), {}, "paper recipe"),
    ]:
        with pytest.raises(bl.BabelError, match=message):
            bl.plan(*arguments, **options)


@pytest.mark.parametrize("name", ["demo", "quick"])
def test_a_small_recipe_has_small_budgets_throughout(name):
    small, large = Recipe.load(name), Recipe.load("compact")
    assert small.naming.tokens <= large.naming.tokens / 4
    assert small.naming.push_nulls <= large.naming.push_nulls / 4
    assert small.speak.channels <= large.speak.channels / 4
