"""`babel-lens steer`."""

from dataclasses import replace
from typing import Annotated

import typer

import babel_lens as bl
from babel_lens.cli.common import load_on, open_lens, show
from babel_lens.cli.options import Device, Json, LensOption, OwnModel
from babel_lens.errors import BabelError


def steer(
    prompt: str,
    concept: Annotated[
        list[str] | None, typer.Option(help="A phrase to steer by. Repeat it for several.")
    ] = None,
    channel: Annotated[
        list[str] | None, typer.Option(help="An id or a label. Repeat it for several.")
    ] = None,
    nats: Annotated[
        float | None, typer.Option(help="The dose: the push's KL per token. Default: 0.5.")
    ] = None,
    sigmas: Annotated[
        float | None, typer.Option(help="For channels, a push in standard deviations instead.")
    ] = None,
    tokens: Annotated[int, typer.Option(help="How many to generate.")] = 30,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.7,
    seed: int = 0,
    source: LensOption = "compact",
    model: OwnModel = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Continue a prompt, plain and steered by a phrase or a channel."""
    if bool(concept) == bool(channel):
        raise BabelError("Give either --concept, as in --concept weddings, or --channel.")
    if sigmas is not None and (concept or nats is not None):
        raise BabelError("--sigmas goes with --channel, in place of --nats.")

    from babel_lens.measure.dose import NATS
    from babel_lens.speak.side_by_side import continue_both, side_by_side

    nats = NATS if nats is None else nats
    if channel:
        lens = open_lens(source, model, device)
        show(side_by_side(lens, prompt, channel, sigmas, tokens, temperature, seed, nats), as_json)
        return
    # A concept needs no codec, so the model is taken bare unless a lens is named.
    is_bare = source == "compact"
    subject = load_on(model or "gpt2", device) if is_bare else open_lens(source, model, device)
    first, *others = (bl.concept(subject, phrase) for phrase in concept or [])
    idea = sum(others, first)
    both = continue_both(idea.model, prompt, idea.hooks(nats), tokens, temperature, seed)
    show(replace(both, concept=idea.name), as_json)
