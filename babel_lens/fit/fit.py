"""The job that fits a codec."""

from dataclasses import replace
from pathlib import Path

from torch import Tensor

from babel_lens._jobs.job import Job, Journal
from babel_lens._jobs.storage import Folder
from babel_lens._maths.kernels import full_precision
from babel_lens._model import Boundaries, Model, Runner
from babel_lens._model.checkpoints import job_key
from babel_lens.codec.codec import Codec, CompactCodec, load_codec, note_model
from babel_lens.codec.fisher import Fisher
from babel_lens.codec.provenance import Provenance
from babel_lens.data.corpora import Corpus, splits_of
from babel_lens.data.recipe import Recipe, RecipeSource
from babel_lens.errors import BabelError
from babel_lens.fit.compact import CompactFit
from babel_lens.fit.planning import following, plan_for
from babel_lens.meter.meter import Meter, require_clear_of_rounding
from babel_lens.meter.pushes import PushContexts
from babel_lens.meter.readout import Readout
from babel_lens.paper.fit import PaperFit


@full_precision()
def fit_codec(
    model: Model, corpus: Corpus, source: RecipeSource, out: Folder | None, boundaries: Boundaries
) -> Codec:
    recipe, runner = Recipe.load(source), Runner(model)
    lm = runner.lm
    wanted = sorted(lm.choose(boundaries))
    if recipe.paper and wanted != list(lm.boundaries):
        raise BabelError("The paper recipe has one frame for all boundaries, so it fits them all.")
    if recipe.splits.bos is None and lm.needs_bos:
        recipe = recipe.changed("splits", bos=True)
    fitted = None
    if out is not None and Path(out, "codec.json").exists():
        fitted = load_codec(Path(out)).header.provenance.splits
    splits = splits_of(corpus, lm, recipe.splits, fitted)
    provenance = Provenance.of(lm, recipe, corpus.name, splits)

    def compute(journal: Journal) -> Codec:
        require_supported(runner, recipe, next(iter(splits.values())).fit[:1])
        if recipe.paper:
            return PaperFit(runner, splits, recipe, journal).run(provenance)
        earlier = None if out is None else stored(Path(out))
        lacking = [b for b in wanted if not earlier or b not in earlier.boundaries]
        with following(plan_for(["fit"], runner, recipe, splits, dict.fromkeys(lacking))):
            codec = CompactFit(runner, splits, recipe, journal, lacking).run(provenance)
        return earlier.grown(codec) if isinstance(earlier, CompactCodec) else codec

    def finished(folder: Path) -> Codec | None:
        codec = stored(folder)
        return codec if codec and set(wanted) <= set(codec.boundaries) else None

    def stored(folder: Path) -> Codec | None:
        if not (folder / "codec.json").exists():
            return None
        codec = load_codec(folder)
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
    needs_writes = recipe.paper or recipe.naming.push == "snap"
    if needs_writes and not set(lm.writers("union")) <= set(runner.points):
        raise BabelError(f"This recipe needs attention and MLP writes, which {lm.name} lacks.")
    bank = PushContexts(runner, block[:, : recipe.splits.block // 4])
    _ = bank.can_pack  # it warns if naming will be slow
