"""The report's worked example: one prompt, read, explained and steered."""

from dataclasses import dataclass

from babel_lens.bound.codec import BoundCodec, Lens, bound_of
from babel_lens.bound.reading import read
from babel_lens.errors import BabelError
from babel_lens.explain.attribution import explain
from babel_lens.explain.explanation import Explanation
from babel_lens.jobs import storage
from babel_lens.lexicon.reading import Gloss
from babel_lens.speak.side_by_side import Steered, side_by_side

PROMPT = "The old captain knew the storm would sink his"
CHANNEL = "b6.112"  # of the frozen compact lens: the military
SIGMAS = 8  # a fixed push, since finding a dose in nats would take longer than all the rest
NEW_TOKENS = 20


@dataclass(frozen=True)
class Example:
    prompt: str
    reading: Gloss
    why: Explanation
    steered: Steered | None


def worked_example(lens: Lens, prompt: str | None, channel: str | None) -> Example | None:
    """It runs the model, so only the frozen compact lens, whose model is small, has one unasked."""
    bound = bound_of(lens)
    if prompt is None and channel is None:
        if bound.home != storage.shipped("frozen") / "compact" or bound.model.tokenizer is None:
            return None
        channel = CHANNEL
    prompt = PROMPT if prompt is None else prompt
    if not isinstance(prompt, str):
        raise BabelError(f"A report's prompt is one string, not a {type(prompt).__name__}.")
    steered = None
    if channel is not None:
        steered = side_by_side(lens, prompt, [channel], SIGMAS, NEW_TOKENS, 0.7, 0)
    reading = read(bound, prompt, _nearest(bound, 1 / 4, 1 / 2, 3 / 4), None)
    full = bound.fisher is not None  # measuring the Fisher matrices would take minutes
    why = explain(bound, prompt, None, None, None, _nearest(bound, 1 / 2, 5 / 6), full, None, 2)
    return Example(prompt, reading, why, steered)


def _nearest(bound: BoundCodec, *depths: float) -> list[int]:
    """The lens's boundaries that are nearest to these shares of the model's depth."""
    layers = bound.host.n_layers
    return sorted({min(bound.boundaries, key=lambda b: abs(b - d * layers)) for d in depths})
