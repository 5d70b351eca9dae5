"""Estimating jobs without running them."""

from collections.abc import Sequence

from babel_lens.bound.codec import Lens, bound_of
from babel_lens.errors import BabelError
from babel_lens.host import Boundaries, Model, Runner
from babel_lens.inputs.corpora import Corpus, splits_of
from babel_lens.inputs.recipe import Recipe, RecipeSource
from babel_lens.planning.plans import JOBS, JobName, Plan, plan_for


def plan(
    source: Model | Lens,
    corpus: Corpus,
    recipe: RecipeSource | None = None,
    *,
    boundaries: Boundaries = None,
    jobs: Sequence[JobName] | JobName | None = None,
) -> Plan:
    """Estimate the time, memory and disk of `jobs`, from a few seconds' trial on this machine.

    For a model as the `source`, they are by default "fit", "account" and "name", and for a lens the
    last two. `corpus`, `recipe` and `boundaries` are as those jobs take them.
    """
    jobs = [jobs] if isinstance(jobs, str) else jobs
    if jobs is not None and not (jobs and set(jobs) <= set(JOBS)):
        raise BabelError(f"There are estimates for {', '.join(JOBS)}. Give one or more of those.")
    if isinstance(source, Lens):
        bound = bound_of(source)
        ranks = {b: bound.maps(b).rank for b in bound.choose(boundaries)}
        settings, splits = bound.recipe("naming", recipe), bound.splits(corpus)
        return plan_for(jobs or JOBS[1:], Runner(bound.model), settings, splits, ranks)
    settings, runner = Recipe.load(recipe or "compact"), Runner(source)
    if settings.paper:
        raise BabelError("There is no estimate for fitting with the paper recipe.")
    splits = splits_of(corpus, runner.host, settings.splits)
    unknown = dict.fromkeys(runner.host.choose(boundaries))
    return plan_for(jobs or JOBS, runner, settings, splits, unknown)
