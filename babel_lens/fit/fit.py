"""The job that fits a codec."""

from dataclasses import replace

from torch import Tensor

from babel_lens._jobs.folder import settle
from babel_lens._jobs.job import start_job
from babel_lens._jobs.storage import Folder, path_of
from babel_lens._maths.kernels import full_precision
from babel_lens._model import Boundaries, Model, Runner, job_key
from babel_lens.codec.codec import Codec, load_codec, note_model
from babel_lens.codec.fisher import Fisher
from babel_lens.codec.provenance import Provenance
from babel_lens.data.corpora import Corpus, splits_of
from babel_lens.data.recipe import Recipe
from babel_lens.errors import BabelError
from babel_lens.fit.compact import CompactFit, Fit
from babel_lens.meter.meter import Meter, require_clear_of_rounding
from babel_lens.meter.pushes import PushContexts, Readout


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
    codec = _stored(out, method)
    splits = splits_of(corpus, lm, recipe.splits, codec.header.provenance.splits if codec else None)
    provenance = Provenance.of(lm, recipe, corpus.name, splits)
    with start_job("fit", (job_key(lm), provenance, wanted), out) as job:
        if job.folder and (codec := _stored(out, method)):  # another job may have added to it
            codec.require_fitted_on(lm)
            provenance.require_same(codec.header.provenance, job.folder / "codec.json")
            codec = replace(codec, fisher=Fisher.load(job.folder, lm))
        if lacking := [b for b in wanted if not codec or b not in codec.boundaries]:
            require_supported(runner, recipe, next(iter(splits.values())).fit[:1])
            work = method(runner, splits, recipe, job.journal.about(lacking), lacking)
            more = work.run(provenance)
            codec = codec.grown(more) if codec else more
        assert codec
        job.finish(codec.files() if job.folder else {}, is_new=bool(lacking))
    note_model(codec, lm)
    return codec


def _stored(out: Folder | None, method: type[Fit]) -> Codec | None:
    if out is None:
        return None
    settle(folder := path_of(out))
    return load_codec(folder, method.makes) if (folder / "codec.json").exists() else None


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
