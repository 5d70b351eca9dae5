"""Glossing and testing task channels, by the procedure that names a codec's own."""

from dataclasses import replace

from babel_lens.bound.codec import BoundCodec
from babel_lens.codec.codec import CompactCodec
from babel_lens.codec.provenance import Provenance
from babel_lens.errors import BabelError
from babel_lens.host import Runner
from babel_lens.inputs.corpora import Corpus
from babel_lens.inputs.recipe import RecipeSource
from babel_lens.jobs.journal import Journal
from babel_lens.lexicon.lexicon import Lexicon
from babel_lens.lexicon.tasks import TaskLexicon
from babel_lens.naming.naming import Naming


class _TasksAlone(CompactCodec):
    keeps_axes = True  # each was turned towards one behaviour


def name_tasks(bound: BoundCodec, corpus: Corpus, source: RecipeSource | None) -> Lexicon:
    if (tasks := bound.tasks) is None:
        raise BabelError("This lens has no task channels. Use the lens that `widen` returns.")
    recipe, splits = bound.recipe("naming", source), bound.splits(corpus)
    recipe = recipe.changed("mix", sampled=0, builtin=0)
    maps = {b: axes.alone(bound.codec.boundaries[b]) for b, axes in tasks.axes.items()}
    alone = _TasksAlone(bound.codec.header, maps)
    naming = Naming(Runner(bound.model), alone, corpus, splits, recipe, Journal(), sorted(maps))
    header, evidence = naming.run(Provenance.of(bound.host, recipe, corpus.name, splits, "naming"))
    axes = {
        b: axes.rescaled(evidence[b].mixing.diagonal(), evidence[b].centre)
        for b, axes in tasks.axes.items()
    }
    lexicon = TaskLexicon(bound.host, bound.codec, header, evidence)
    bound.take_tasks(replace(tasks, axes=axes, lexicon=lexicon))
    return lexicon
