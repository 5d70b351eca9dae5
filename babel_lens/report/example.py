"""The report's worked example: one prompt, read, explained and steered."""

from dataclasses import dataclass

from babel_lens.codebook import Codebook
from babel_lens.errors import BabelError
from babel_lens.explain.attribution import explain
from babel_lens.explain.explanation import Explanation
from babel_lens.reading.gloss import Gloss
from babel_lens.reading.reading import read
from babel_lens.steer.side_by_side import Steered, side_by_side

PROMPT = "The old captain knew the storm would sink his"
OPENING = "Yesterday we went to see the"  # steered in PROMPT's place, which leaves too little open
SIGMAS = 8  # a fixed push, since finding a dose in nats would take longer than all the rest
NEW_TOKENS = 16
SMALL = 24 * 1024**2  # blocks times width squared, as in GPT-2 medium


@dataclass(frozen=True)
class Example:
    prompt: str
    why: Explanation
    reading: Gloss | None
    steered: Steered | None


def worked_example(book: Codebook, prompt: str | None, channel: str | None) -> Example | str:
    """The example, or why there is none. Unasked, it must neither hold up nor stop the report."""
    if prompt is not None and not isinstance(prompt, str):
        raise BabelError(f"A report's prompt is one string, not a {type(prompt).__name__}.")
    if prompt is not None or channel is not None:
        return _example(book, prompt, channel)
    if book.lm.n_layers * book.lm.d_model**2 > SMALL:
        return "It runs the model a few dozen times, so a model of this size has one only if asked."
    try:
        return _example(book, None, None)
    except BabelError as error:
        return f"It could not be made. {error}"


def _example(book: Codebook, given: str | None, channel: str | None) -> Example:
    prompt, opening = (PROMPT, OPENING) if given is None else (given, given)
    reading = steered = None
    if book.named:
        reading = read(book, prompt, _nearest(book, 1 / 4, 1 / 2, 3 / 4), None)
    channel = _topical(book) if channel is None else channel
    if channel is not None:
        steered = side_by_side(book, opening, [channel], SIGMAS, NEW_TOKENS, 0.7, 0)
    full = book.fisher is not None  # measuring the Fisher matrices would take minutes
    why = explain(book, prompt, None, None, None, _nearest(book, 1 / 2, 5 / 6), full, None, 2)
    return Example(prompt, why, reading, steered)


def _topical(book: Codebook) -> str | None:
    """The middle's named channel that recent tokens predict best. Such a one is often a topic."""
    entries = book.entries_at(_nearest(book, 1 / 2)[0], full=False)
    shares = {entry.id: entry.shares["near"] for entry in entries if entry.named}
    return max(shares, key=shares.__getitem__, default=None)


def _nearest(book: Codebook, *depths: float) -> list[int]:
    """The boundaries nearest to these shares of the model's depth."""
    return sorted({book.nearest(depth * book.lm.n_layers) for depth in depths})
