"""The commands that show what a lens holds."""

import json
from pathlib import Path
from typing import Annotated

import typer

from babel_lens.cli.common import open_lens, show
from babel_lens.cli.options import Device, Json, LensOption, OwnModel, Source, path_option


def read(
    text: str,
    boundary: Annotated[
        list[int] | None,
        typer.Option(help="Repeat it for several. Default: early, middle and late."),
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Read task channels and words too.")] = False,
    source: LensOption = "compact",
    save: Annotated[Path | None, path_option("Also write the gloss, as editable text.")] = None,
    model: OwnModel = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Show what the stream holds at each token of a text."""
    lens = open_lens(source, model, device)
    own = lens.boundaries
    spaced = own if len(own) <= 3 else [own[round((len(own) - 1) * n / 4)] for n in (1, 2, 3)]
    gloss = lens.read(text, boundary or spaced, full=full)
    if save:
        gloss.save(save)
    show(gloss, as_json)


def report(
    source: Source = "compact",
    out: Annotated[Path, path_option("The page to write.")] = Path("report.html"),
    prompt: Annotated[str | None, typer.Option(help="The text of the worked example.")] = None,
    channel: Annotated[str | None, typer.Option(help="The channel that steers it.")] = None,
    model: OwnModel = None,
    as_json: Json = False,
) -> None:
    """Write one offline page on which to explore a codec."""
    open_lens(source, model, "cpu").report(out, prompt=prompt, channel=channel)
    print(json.dumps({"out": str(out)}) if as_json else f"The report is in {out}")
