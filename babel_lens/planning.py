"""Estimating jobs without running them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from babel_lens._model import Boundaries, Model, Runner
from babel_lens.codebook import codebook_in, codebook_of
from babel_lens.data.corpora import Corpus, splits_of
from babel_lens.data.recipe import Recipe, RecipeSource
from babel_lens.errors import BabelError
from babel_lens.fit.planning import JOBS, JobName, Plan, plan_for

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens


def plan(
    source: "Model | BabelLens",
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
    if codebook_in(source):
        book = codebook_of(source)
        ranks = {b: book.maps(b).rank for b in book.choose(boundaries)}
        settings, splits = book.recipe("naming", recipe), book.splits(corpus)
        return plan_for(jobs or JOBS[1:], Runner(book.model), settings, splits, ranks)
    settings, runner = Recipe.load(recipe or "compact"), Runner(source)
    if settings.paper:
        raise BabelError("There is no estimate for fitting with the paper recipe.")
    splits = splits_of(corpus, runner.lm, settings.splits)
    unknown = dict.fromkeys(runner.lm.choose(boundaries))
    return plan_for(jobs or JOBS, runner, settings, splits, unknown)
