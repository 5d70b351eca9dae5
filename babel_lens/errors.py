"""The one exception that babel-lens raises for a user's mistake, and the one way it warns."""

import inspect
import traceback
import warnings
from itertools import takewhile

OURS = "babel_lens", "contextlib", "functools", "torch"  # the others hold our decorators


def visible(text: str) -> str:
    """Newlines, escapes and other control characters, written out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class BabelError(ValueError):
    """Bad input. The `message` says what was found and what to do next."""

    def __init__(self, message: str) -> None:
        super().__init__(visible(message))  # it may quote a file's name, or its text


def warn(message: str) -> None:
    """Point at the user's own line, however deep the call has gone."""
    frames = traceback.walk_stack(inspect.currentframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    warnings.warn(message, stacklevel=1 + len(list(takewhile(OURS.__contains__, packages))))
