"""The `babel-lens` command: a thin layer over the public functions."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

import babel_lens as bl
from babel_lens.errors import BabelError

DEMO_SENTENCE = "The old captain knew the storm would sink his"
DEMO_PROMPT = "Yesterday we went to see the"
DEMO_CHANNEL = "b6.112"  # the military

app = typer.Typer(
    help="Read, price and edit a language model's residual stream.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Source = Annotated[str, typer.Argument(metavar="LENS", help="A frozen codec's name, or a folder.")]
OwnModel = Annotated[
    str | None, typer.Option("--model", help="Hub name or folder. Default: the codec's own model.")
]
CORPUS_HELP = "paper, builtin, or NAME=PATH for each regime of your own text (repeat the option)."
Corpora = Annotated[list[str], typer.Option("--corpus", help=CORPUS_HELP)]
Data = Annotated[Path | None, typer.Option(help="A folder with the paper corpus's two files.")]
Out = Annotated[
    Path | None, typer.Option(help="Where to save. Default: the codec's folder, if it is yours.")
]
Lens = Annotated[str, typer.Option("--lens", help="A frozen codec's name, or a folder.")]
LaterRecipe = Annotated[
    str | None, typer.Option("--recipe", help="A recipe, of which this step's section is used.")
]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:1 or mps.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="Where to save.")] = Path("babel-demo"),
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Fit and price a small codec of GPT-2; then read and steer with the frozen one."""
    from babel_lens.speak.comparison import compare_steering

    model, corpus = _load("gpt2", device), bl.Corpus.builtin()
    priced = bl.BabelLens.fit(model, corpus, "demo", out=out).account(corpus, out=out)
    _save_heatmap(priced, out)
    lens = bl.BabelLens.from_pretrained(model)
    _tell(f"The frozen codec's report is in {lens.report(out / 'report.html')}")
    results = {
        "account": priced,
        "reading": lens.read(DEMO_SENTENCE, 6),
        "steering": compare_steering(lens, DEMO_PROMPT, [DEMO_CHANNEL], 8, 24, 0.7, 0),
    }
    if as_json:
        print(json.dumps({key: result.to_dict() for key, result in results.items()}, indent=1))
        return
    for result in results.values():
        _show(result, as_json)
        print()


@app.command()
def fit(
    model: Annotated[str, typer.Argument(help="Hub name or folder.")],
    corpus: Corpora,
    out: Annotated[Path, typer.Option(help="Where to save. Run again to resume.")],
    recipe: Annotated[str, typer.Option(help="A shipped recipe, or a TOML file.")] = "compact",
    data: Data = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Fit a codec."""
    text = _corpus(corpus, data)
    lens = bl.BabelLens.fit(_load(model, device), text, recipe, out=out)
    ranks = [lens.rank(boundary) for boundary in lens.boundaries]
    if _is_first():
        saved = {"out": str(out), "ranks": ranks}
        print(json.dumps(saved) if as_json else f"Saved {lens} in {out}.")


@app.command()
def account(
    corpus: Corpora,
    source: Source = "compact",
    out: Out = None,
    model: OwnModel = None,
    data: Data = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Price every cell of a codec against its floors and baselines."""
    text, out = _corpus(corpus, data), _destination(source, out)
    result = _open(source, model, device).account(text, out=out)
    _save_heatmap(result, out)
    _show(result, as_json)


@app.command()
def name(
    source: Annotated[str, typer.Argument(metavar="LENS", help="A folder that `fit` wrote.")],
    corpus: Corpora,
    recipe: LaterRecipe = None,
    labels: Annotated[
        Path | None, typer.Option(help="Your own labels: `id label` on each line.")
    ] = None,
    out: Out = None,
    model: OwnModel = None,
    data: Data = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Find a codec's readable channels, gloss them and test the glosses."""
    text, out, lens = _corpus(corpus, data), _destination(source, out), _open(source, model, device)
    lexicon = lens.name(text, recipe, out=out)
    if labels and _is_first():
        lexicon.relabel(labels)
        lens.save(out)
    _show(lexicon.overview(), as_json)


@app.command()
def read(
    text: str,
    boundary: Annotated[
        list[int] | None,
        typer.Option(help="Repeat it for several. Default: early, middle and late."),
    ] = None,
    source: Lens = "compact",
    save: Annotated[
        Path | None, typer.Option(help="Also write the gloss, as editable text.")
    ] = None,
    model: OwnModel = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Show which channels are active at each token of a text, and what they mean."""
    lens = _open(source, model, device)
    gloss = lens.read(
        text, boundary or [round(lens.boundaries[-1] * part / 4) for part in (1, 2, 3)]
    )
    if save:
        gloss.save(save)
    _show(gloss, as_json)


@app.command()
def steer(
    prompt: str,
    channel: Annotated[list[str], typer.Option(help="An id or a label. Repeat it for several.")],
    sigmas: Annotated[float, typer.Option(help="How far to push, in standard deviations.")] = 3,
    tokens: Annotated[int, typer.Option(help="How many to generate.")] = 30,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.7,
    seed: int = 0,
    source: Lens = "compact",
    model: OwnModel = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Continue a prompt, plain and steered, side by side."""
    from babel_lens.speak.comparison import compare_steering

    lens = _open(source, model, device)
    _show(compare_steering(lens, prompt, channel, sigmas, tokens, temperature, seed), as_json)


@app.command()
def speak(
    corpus: Corpora,
    source: Source = "compact",
    recipe: LaterRecipe = None,
    out: Out = None,
    model: OwnModel = None,
    data: Data = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Run the three tiers: write states from text, transplant them, and steer."""
    text, out = _corpus(corpus, data), _destination(source, out)
    _show(_open(source, model, device).speak(text, recipe, out=out), as_json)


@app.command()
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
    out: Annotated[Path, typer.Option(help="Where to save.")] = Path("babel-compare"),
    model: OwnModel = None,
    data: Data = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Set an SAE beside codecs and PCA: on one meter, and through the same tests."""
    text, sources = _corpus(corpus, data), sources or ["compact"]
    loaded = _model_of(sources[0], model, device)
    lenses = {source: bl.BabelLens.from_pretrained(loaded, source) for source in sources}
    result = bl.compare(lenses, sae, text, recipe, sample=sample, out=out)
    for kind in ("active", "parameters"):
        _save_plot(result.plot(kind), out / f"compare-{text.name}-{kind}.html")
    _show(result, as_json)


@app.command()
def report(
    source: Source = "compact",
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("report.html"),
    model: OwnModel = None,
    as_json: Json = False,
) -> None:
    """Write one offline HTML page: a codec's account, lexicon, speak test and provenance."""
    _open(source, model, "cpu").report(out)
    print(json.dumps({"out": str(out)}) if as_json else f"The report is in {out}")


@app.command()
def verify(
    source: Source = "compact",
    corpus: Annotated[list[str] | None, typer.Option(help=CORPUS_HELP)] = None,
    model: OwnModel = None,
    data: Data = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Check a codec's files, and replay its stored figures."""
    text = _corpus(corpus or [], data) if corpus or data else None
    result = bl.verify(
        source,
        model=_model_of(source, model, device) if model or device != "cpu" else None,
        corpus=text,
    )
    _show(result, as_json)
    raise typer.Exit(0 if result.passed else 1)


def _corpus(names: list[str], data: Path | None) -> "bl.Corpus":
    if names == ["paper"]:
        return bl.Corpus.paper(data)
    if data:
        raise BabelError("--data goes with --corpus paper.")
    if names == ["builtin"]:
        return bl.Corpus.builtin()
    regimes = dict(name.split("=", 1) for name in names if "=" in name)
    if len(regimes) != len(names):
        raise BabelError(f"Cannot read --corpus {' '.join(names)}. Give {CORPUS_HELP}")
    return bl.Corpus.from_files({name: Path(path).expanduser() for name, path in regimes.items()})


def _load(name: str, device: str) -> Any:
    from babel_lens import workers

    workers.join()
    if device == "cuda":  # under torchrun, each worker takes a GPU of its own
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    return bl.load_model(name) if device == "cpu" else bl.load_model(name, device=device)


def _model_of(source: str, model: str | None, device: str) -> Any:
    from babel_lens.codec import Codec, locate

    name = model or Codec.load(locate(source)).header.provenance.model
    try:
        return _load(name, device)
    except BabelError as error:
        advice = " If it has moved, give --model." * ("the model" in str(error))
        raise BabelError(f"{error}{advice}") from error


def _open(source: str, model: str | None, device: str) -> "bl.BabelLens":
    return bl.BabelLens.from_pretrained(_model_of(source, model, device), source)


def _destination(source: str, out: Path | None) -> Path:
    """Results go beside the user's own codec, and never into the installed package."""
    from babel_lens.codec import locate

    return out or (Path(source) if locate(source) == Path(source) else Path(f"babel-{source}"))


def _save_heatmap(result: "bl.Account", out: Path) -> None:
    _save_plot(result.plot(), out / f"account-{result.provenance.corpus}.html")


def _save_plot(figure: Any, path: Path) -> None:
    if _is_first():
        figure.write_html(path)
        _tell(f"A plot is in {path}")


def _tell(message: str) -> None:
    print(message, file=sys.stderr)


def _is_first() -> bool:
    """Under torchrun, one worker speaks for all."""
    from babel_lens import workers

    return workers.is_first()


def _show(result: Any, as_json: bool) -> None:
    if not _is_first():
        return
    if as_json:
        print(json.dumps(result.to_dict(), indent=1))
    else:
        Console(width=None if sys.stdout.isatty() else 110).print(result)


def main() -> None:
    try:
        app()
    except (BabelError, OSError) as error:
        sys.exit(f"babel-lens: {error}")
