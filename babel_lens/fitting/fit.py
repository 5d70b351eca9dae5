"""The job that fits a codec."""

from dataclasses import replace
from pathlib import Path

from babel_lens.codec.codec import Codec, load_codec
from babel_lens.codec.fisher import Fisher
from babel_lens.codec.places import note_model
from babel_lens.codec.provenance import Provenance
from babel_lens.fitting.compact import CompactFit
from babel_lens.fitting.paper import PaperFit
from babel_lens.host import Model, Runner
from babel_lens.inputs.corpora import Corpus, splits_of
from babel_lens.inputs.recipe import Recipe, RecipeSource
from babel_lens.jobs.job import Job
from babel_lens.jobs.storage import Folder


def fit_codec(model: Model, corpus: Corpus, source: RecipeSource, out: Folder | None) -> Codec:
    runner, recipe = Runner(model), Recipe.load(source)
    host, fitter = runner.host, PaperFit if recipe.paper else CompactFit
    splits = splits_of(corpus, host, recipe.splits)
    provenance = Provenance.of(host, recipe, corpus.name, splits)

    def finished(folder: Path) -> Codec | None:
        if not (folder / "codec.json").exists():
            return None
        codec = load_codec(folder)
        codec.require_fitted_on(host)
        provenance.require_same(codec.header.provenance, folder / "codec.json")
        return replace(codec, fisher=Fisher.load(folder, host))

    codec = Job(
        "fit",
        (host.identity(), provenance),
        lambda journal: fitter(runner, splits, recipe, journal).run(provenance),
        finished,
        lambda folder, codec: codec.files(),
    ).run(out)
    note_model(codec, host)
    return codec
