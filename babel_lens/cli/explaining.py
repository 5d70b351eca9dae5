"""The command that explains a prediction."""

from pathlib import Path
from typing import Annotated

import typer

from babel_lens.cli.common import open_lens, save_plot, show
from babel_lens.cli.options import Device, Json, LensOption, OwnModel, path_option


def explain(
    prompt: str,
    answer: Annotated[
        str | None, typer.Argument(help="With its space, as in ' Mary'. Default: the model's own.")
    ] = None,
    against: Annotated[str | None, typer.Option(help="A rival answer.")] = None,
    baseline: Annotated[
        str | None, typer.Option(help="A prompt to compare with. Default: an average state.")
    ] = None,
    boundary: Annotated[
        list[int] | None, typer.Option(help="Repeat it for several. Default: all.")
    ] = None,
    sae: Annotated[
        str | None, typer.Option(help="Read with this SAE: a folder, or RELEASE:ID.")
    ] = None,
    plot: Annotated[
        Path | None,
        path_option("Also write a picture, as HTML."),
    ] = None,
    source: LensOption = "compact",
    model: OwnModel = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Show why the model gives an answer."""
    why = open_lens(source, model, device).explain(
        prompt, answer, against=against, baseline=baseline, boundary=boundary or None, sae=sae
    )
    if plot:
        plot.parent.mkdir(parents=True, exist_ok=True)
        save_plot(why.plot(), plot)
    show(why, as_json)
