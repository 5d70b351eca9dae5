"""The options that several commands have."""

from pathlib import Path
from typing import Annotated, Any, Literal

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
LensOption = Annotated[str, typer.Option("--lens", help=LENS_HELP)]
Boundaries = Annotated[
    list[int] | None, typer.Option("--boundary", help="Repeat it for several. Default: all.")
]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:1 or mps.")]
Dtype = Annotated[
    Literal["float32", "bfloat16", "float16"], typer.Option(help="Of the model's weights.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
