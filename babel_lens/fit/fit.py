"""The job that fits a codec."""

from dataclasses import replace
from pathlib import Path

from torch import Tensor

from babel_lens._jobs.folder import settle
from babel_lens._jobs.job import Job, Journal
from babel_lens._jobs.storage import Folder, path_of
from babel_lens._maths.kernels import full_precision
from babel_lens._model import Boundaries, Model, Runner
from babel_lens._model.checkpoints import job_key
from babel_lens.codec.codec import Codec, load_codec, note_model
from babel_lens.codec.fisher import Fisher
from babel_lens.codec.provenance import Provenance
from babel_lens.data.corpora import Corpus, splits_of
from babel_lens.data.recipe import Recipe
from babel_lens.errors import BabelError
from babel_lens.fit.compact import CompactFit, Fit
from babel_lens.meter.meter import Meter, require_clear_of_rounding
from babel_lens.meter.pushes import PushContexts
from babel_lens.meter.readout import Readout


@full_precision()
def fit_codec(
    model: Model,
    corpus: Corpus,
    recipe: Recipe,
    out: Folder | None,
    boundaries: Boundaries,
    method: type[Fit] = CompactFit,
) -> Codec:
    """Fit the boundaries that the folder `out` lacks, and return them with those that it has."""
    runner = Runner(model)
    lm, wanted = runner.lm, sorted(runner.lm.choose(boundaries))
    if recipe.splits.bos is None and lm.needs_bos:
        recipe = recipe.changed("splits", bos=True)
    folder, fitted = None if out is None else path_of(out), None
    if folder:
        settle(folder)
        if (folder / "codec.json").exists():
            fitted = load_codec(folder, method.makes).header.provenance.splits
    splits = splits_of(corpus, lm, recipe.splits, fitted)
    provenance = Provenance.of(lm, recipe, corpus.name, splits)

    def compute(journal: Journal) -> Codec:
        require_supported(runner, recipe, next(iter(splits.values())).fit[:1])
        earlier = stored(folder) if folder else None
        lacking = [b for b in wanted if not earlier or b not in earlier.boundaries]
        codec = method(runner, splits, recipe, journal.about(lacking), lacking).run(provenance)
        return earlier.grown(codec) if earlier else codec

    def finished(folder: Path) -> Codec | None:
        codec = stored(folder)
        return codec if codec and set(wanted) <= set(codec.boundaries) else None

    def stored(folder: Path) -> Codec | None:
        if not (folder / "codec.json").exists():
            return None
        codec = load_codec(folder, method.makes)
        codec.require_fitted_on(lm)
        provenance.require_same(codec.header.provenance, folder / "codec.json")
        return replace(codec, fisher=Fisher.load(folder, lm))

    codec = Job(
        "fit",
        (job_key(lm), provenance, wanted),
        compute,
        finished,
        lambda folder, codec: codec.files(),
    ).run(out)
    note_model(codec, lm)
    return codec


def require_supported(runner: Runner, recipe: Recipe, block: Tensor) -> None:
    """Try now all that fitting, pricing and naming will need, so that none of it fails later."""
    lm = runner.lm
    Readout(runner)
    if any(weight.is_inference() for weight in lm.model.parameters()):
        raise BabelError(
            "The model was made under inference_mode, and fitting needs gradients. Load it outside."
        )
    require_clear_of_rounding(lm, Meter(runner, block).rounding, recipe.floors.anchor)
    if recipe.naming.push == "snap":
        require_writes(runner)
    contexts = PushContexts(runner, block[:, : recipe.splits.block // 4])
    _ = contexts.can_pack  # it warns if naming will be slow


def require_writes(runner: Runner) -> None:
    lm = runner.lm
    if not set(lm.writers("union")) <= set(runner.points):
        raise BabelError(f"This recipe needs attention and MLP writes, which {lm.name} lacks.")
