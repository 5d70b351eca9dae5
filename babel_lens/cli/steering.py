"""`babel-lens steer`."""

from typing import Annotated

import typer

from babel_lens.cli.common import open_lens, show
from babel_lens.cli.options import Device, Json, LensOption, OwnModel


def steer(
    prompt: str,
    channel: Annotated[list[str], typer.Option(help="An id or a label. Repeat it for several.")],
    sigmas: Annotated[float, typer.Option(help="How far to push, in standard deviations.")] = 3,
    tokens: Annotated[int, typer.Option(help="How many to generate.")] = 30,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.7,
    seed: int = 0,
    source: LensOption = "compact",
    model: OwnModel = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Continue a prompt, plain and steered, side by side."""
    from babel_lens.speak.side_by_side import side_by_side

    lens = open_lens(source, model, device)
    show(side_by_side(lens, prompt, channel, sigmas, tokens, temperature, seed), as_json)
