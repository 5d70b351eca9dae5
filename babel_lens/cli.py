"""The `babel-lens` command: a thin layer over the public functions."""

import json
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
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="Where to save.")] = Path("babel-demo"),
    as_json: Json = False,
) -> None:
    """Fit and price a small codec of GPT-2; then read and steer with the frozen one."""
    from babel_lens.speak.comparison import compare_steering

    model, corpus = bl.load_model("gpt2"), bl.Corpus.builtin()
    priced = bl.BabelLens.fit(model, corpus, "demo", out=out).account(corpus, out=out)
    _save_heatmap(priced, out)
    lens = bl.BabelLens.from_pretrained(model)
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
    as_json: Json = False,
) -> None:
    """Fit a codec."""
    text = _corpus(corpus, data)
    lens = bl.BabelLens.fit(bl.load_model(model), text, recipe, out=out)
    ranks = [lens.rank(boundary) for boundary in lens.boundaries]
    print(json.dumps({"out": str(out), "ranks": ranks}) if as_json else f"Saved {lens} in {out}.")


@app.command()
def account(
    corpus: Corpora,
    source: Source = "compact",
    out: Out = None,
    model: OwnModel = None,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Price every cell of a codec against its floors and baselines."""
    text, out = _corpus(corpus, data), _destination(source, out)
    result = _open(source, model).account(text, out=out)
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
    as_json: Json = False,
) -> None:
    """Find a codec's readable channels, gloss them and test the glosses."""
    text, out, lens = _corpus(corpus, data), _destination(source, out), _open(source, model)
    lexicon = lens.name(text, recipe, out=out)
    if labels:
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
    as_json: Json = False,
) -> None:
    """Show which channels are active at each token of a text, and what they mean."""
    lens = _open(source, model)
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
    as_json: Json = False,
) -> None:
    """Continue a prompt, plain and steered, side by side."""
    from babel_lens.speak.comparison import compare_steering

    lens = _open(source, model)
    _show(compare_steering(lens, prompt, channel, sigmas, tokens, temperature, seed), as_json)


@app.command()
def speak(
    corpus: Corpora,
    source: Source = "compact",
    recipe: LaterRecipe = None,
    out: Out = None,
    model: OwnModel = None,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Run the three tiers: write states from text, transplant them, and steer."""
    text, out = _corpus(corpus, data), _destination(source, out)
    _show(_open(source, model).speak(text, recipe, out=out), as_json)


@app.command()
def verify(
    source: Source = "compact",
    corpus: Annotated[list[str] | None, typer.Option(help=CORPUS_HELP)] = None,
    model: OwnModel = None,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Check a codec's files, and replay its stored figures."""
    text = _corpus(corpus or [], data) if corpus or data else None
    result = bl.verify(source, model=model and bl.load_model(model), corpus=text)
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


def _open(source: str, model: str | None) -> "bl.BabelLens":
    from babel_lens.codec import Codec, locate

    name = model or Codec.load(locate(source)).header.provenance.model
    try:
        loaded = bl.load_model(name)
    except BabelError as error:
        raise BabelError(f"{error} If it has moved, give --model.") from error
    return bl.BabelLens.from_pretrained(loaded, source)


def _destination(source: str, out: Path | None) -> Path:
    """Results go beside the user's own codec, and never into the installed package."""
    from babel_lens.codec import locate

    return out or (Path(source) if locate(source) == Path(source) else Path(f"babel-{source}"))


def _save_heatmap(result: "bl.Account", out: Path) -> None:
    path = out / f"account-{result.provenance.corpus}.html"
    result.plot().write_html(path)
    print(f"The heatmap is in {path}", file=sys.stderr)


def _show(result: Any, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.to_dict(), indent=1))
    else:
        Console(width=None if sys.stdout.isatty() else 110).print(result)


def main() -> None:
    try:
        app()
    except (BabelError, OSError) as error:
        sys.exit(f"babel-lens: {error}")
