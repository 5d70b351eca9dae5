"""The options that several commands have."""

from pathlib import Path
from typing import Annotated, Any

import typer


def path(text: str) -> Path:
    """An unset shell variable gives an empty path, which would mean the working folder."""
    if not str(text).strip():
        raise FileNotFoundError("A path is empty. Give a file or a folder, or '.' for this one.")
    return Path(text)


def path_option(help: str) -> Any:
    return typer.Option(parser=path, metavar="PATH", help=help)


LENS_HELP = "A frozen codec's name, a folder, or OWNER/NAME[@REVISION] on the hub."
Source = Annotated[str, typer.Argument(metavar="LENS", help=LENS_HELP)]
OwnModel = Annotated[
    str | None, typer.Option("--model", help="Hub name or folder. Default: the codec's own model.")
]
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
LensOption = Annotated[str, typer.Option("--lens", help=LENS_HELP)]
LaterRecipe = Annotated[
    str | None, typer.Option("--recipe", help="A recipe, of which this step's section is used.")
]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:1 or mps.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
