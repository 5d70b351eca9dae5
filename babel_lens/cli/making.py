"""The commands that run a long job, or check what one made."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

import babel_lens as bl
from babel_lens.cli import common
from babel_lens.cli.common import (
    Boundaries,
    Device,
    Dtype,
    Json,
    OwnModel,
    Source,
    path,
    path_option,
)

CORPUS_HELP = (
    "paper, builtin, or your own text: a file, a folder or a hub dataset. Repeat the option for "
    "several regimes, and write NAME=PATH to name one."
)
Corpora = Annotated[list[str], typer.Option("--corpus", help=CORPUS_HELP)]
Column = Annotated[
    list[str] | None,
    typer.Option("--column", help="The column of text. Default: text, messages or content."),
]
Data = Annotated[Path | None, path_option("A folder with the paper corpus's two files.")]
Out = Annotated[
    Path | None, path_option("Where to save. Default: the codec's folder, if it is yours.")
]
LaterRecipe = Annotated[
    str | None, typer.Option("--recipe", help="A recipe, of which this step's section is used.")
]
ModelName = Annotated[str, typer.Argument(help="Hub name or folder.")]
NewFolder = Annotated[Path, path_option("Where to save. Run again to resume.")]
RecipeName = Annotated[str, typer.Option(help="A shipped recipe, or a TOML file.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only estimate the time, memory and disk.")]


def _model_to_fit(name: str, device: str, dtype: str, text: "bl.Corpus", recipe: str) -> Any:
    """Refuse what can be refused before the model is loaded."""
    from babel_lens.data.corpora import check_corpus
    from babel_lens.data.recipe import Recipe

    check_corpus(text, Recipe.load(recipe).splits)
    return common.load_on(name, device, dtype)


def _stop_at(plan: object, as_json: bool) -> NoReturn:
    common.show(plan, as_json)
    raise typer.Exit


def build(
    model: ModelName,
    corpus: Corpora,
    out: NewFolder,
    boundary: Boundaries = None,
    recipe: RecipeName = "quick",
    column: Column = None,
    data: Data = None,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Make your own model readable: fit, account, name and report."""
    from babel_lens.data.recipe import Recipe
    from babel_lens.fit.planning import following

    text, wanted = common.corpus_of(corpus, data, column), boundary or None
    common.require_free(out / "report.html", "report")
    loaded = _model_to_fit(model, device, dtype, text, recipe)
    if dry_run:
        _stop_at(bl.plan(loaded, text, recipe, boundaries=wanted), as_json)
    has_plan = Recipe.load(recipe).paper is None
    with following(bl.plan(loaded, text, recipe, boundaries=wanted)) if has_plan else nullcontext():
        lens = bl.BabelLens.fit(loaded, text, recipe, out=out, boundaries=wanted)
        priced = lens.account(text, out=out, boundaries=wanted)
        lexicon = lens.name(text, recipe, out=out, boundaries=wanted)
    if not as_json:
        common.show(lexicon.overview(), as_json)
    common.show(priced, as_json)
    if common.is_first():
        common.tell(f"The report is in {lens.report(out / 'report.html')}")


def fit(
    model: ModelName,
    corpus: Corpora,
    out: NewFolder,
    boundary: Boundaries = None,
    recipe: RecipeName = "compact",
    column: Column = None,
    data: Data = None,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Fit a codec: a few directions that can rebuild the stream."""
    text, wanted = common.corpus_of(corpus, data, column), boundary or None
    loaded = _model_to_fit(model, device, dtype, text, recipe)
    if dry_run:
        _stop_at(bl.plan(loaded, text, recipe, boundaries=wanted, jobs="fit"), as_json)
    lens = bl.BabelLens.fit(loaded, text, recipe, out=out, boundaries=wanted)
    ranks = list(map(lens.rank, lens.boundaries))
    if common.is_first():
        saved = {"out": str(out), "ranks": ranks, "boundaries": list(lens.boundaries)}
        print(json.dumps(saved) if as_json else f"Saved {lens} in {out}.")


def account(
    corpus: Corpora,
    source: Source = "compact",
    boundary: Boundaries = None,
    out: Out = None,
    model: OwnModel = None,
    column: Column = None,
    data: Data = None,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Measure what a codec loses, beside noise and PCA."""
    text, out = common.corpus_of(corpus, data, column), common.destination(source, out)
    lens, wanted = common.open_lens(source, model, device, dtype, text), boundary or None
    if dry_run:
        _stop_at(bl.plan(lens, text, boundaries=wanted, jobs="account"), as_json)
    result = lens.account(text, out=out, boundaries=wanted)
    common.save_account_page(result, out)
    common.show(result, as_json)


def name(
    source: Annotated[str, typer.Argument(metavar="LENS", help="A folder that `fit` wrote.")],
    corpus: Corpora,
    boundary: Boundaries = None,
    recipe: LaterRecipe = None,
    labels: Annotated[Path | None, path_option("Your own labels: `id label` on each line.")] = None,
    out: Out = None,
    model: OwnModel = None,
    column: Column = None,
    data: Data = None,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Describe a codec's channels by tokens, and test that."""
    from babel_lens.data.labels import read_labels

    text, out = common.corpus_of(corpus, data, column), common.destination(source, out)
    if labels:
        read_labels(labels)  # a bad file is refused before the work
    lens, wanted = common.open_lens(source, model, device, dtype, text, recipe), boundary or None
    if dry_run:
        _stop_at(bl.plan(lens, text, recipe, boundaries=wanted, jobs="name"), as_json)
    lexicon = lens.name(text, recipe, out=out, boundaries=wanted)
    if labels and common.is_first():
        lexicon.relabel(labels)
        lens.save(out)
    common.show(lexicon.overview(), as_json)


def speak(
    corpus: Corpora,
    source: Source = "compact",
    recipe: LaterRecipe = None,
    out: Out = None,
    model: OwnModel = None,
    column: Column = None,
    data: Data = None,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    as_json: Json = False,
) -> None:
    """Test whether what a codec reads can be written back."""
    text, out = common.corpus_of(corpus, data, column), common.destination(source, out)
    lens = common.open_lens(source, model, device, dtype, text, recipe)
    common.show(lens.speak(text, recipe, out=out), as_json)


def _pairs_of(source: str) -> "bl.Pairs":
    return bl.Pairs.builtin() if source == "builtin" else bl.Pairs.load(path(source))


def compare(
    sae: Annotated[str, typer.Argument(help="An SAE-Lens folder, or RELEASE:ID.")],
    corpus: Corpora,
    sources: Annotated[
        list[str] | None,
        typer.Option("--lens", help="A frozen codec's name, or a folder. Repeat it for several."),
    ] = None,
    recipe: Annotated[
        str, typer.Option(help="Its [naming] and [speak] set the budgets.")
    ] = "quick",
    sample: Annotated[int, typer.Option(help="Directions of each to test; 0 only prices.")] = 200,
    pairs: Annotated[
        str | None, typer.Option(help="Measure behaviours too: builtin, or a file of pairs.")
    ] = None,
    out: Annotated[Path, path_option("Where to save.")] = Path("babel-compare"),
    model: OwnModel = None,
    column: Column = None,
    data: Data = None,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    as_json: Json = False,
) -> None:
    """Put an SAE, codecs and PCA through the same measurements."""
    text, sources = common.corpus_of(corpus, data, column), sources or ["compact"]
    given = None if pairs is None else _pairs_of(pairs)
    loaded = common.model_for(sources[0], model, device, dtype, text, recipe)
    # The result may be shared, so it names a lens by its folder alone, if that tells them apart.
    names = [Path(source).name if Path(source).is_absolute() else source for source in sources]
    lenses = {
        name if names.count(name) == 1 else source: bl.BabelLens.from_pretrained(loaded, source)
        for name, source in zip(names, sources, strict=True)
    }
    result = bl.compare(lenses, sae, text, recipe, sample=sample, pairs=given, out=out)
    for kind in ("active", "parameters"):
        common.save_plot(result.plot(kind), out / f"compare-{text.name}-{kind}.html")
    common.show(result, as_json)


def verify(
    source: Source = "compact",
    corpus: Annotated[list[str] | None, typer.Option(help=CORPUS_HELP)] = None,
    model: OwnModel = None,
    column: Column = None,
    data: Data = None,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    as_json: Json = False,
) -> None:
    """Check a codec's files, and replay its stored figures."""
    text = common.corpus_of(corpus or [], data, column) if corpus or data else None
    is_own = model or (device, dtype) != ("cpu", "float32")
    loaded = common.model_for(source, model, device, dtype) if is_own else None
    result = bl.verify(source, model=loaded, corpus=text)
    common.show(result, as_json)
    raise typer.Exit(0 if result.passed else 1)
