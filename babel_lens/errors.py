"""The one exception that babel-lens raises for a user's mistake."""


def visible(text: str) -> str:
    """Newlines, escapes and other control characters, written out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class BabelError(ValueError):
    """Bad input. The `message` says what was found and what to do next."""

    def __init__(self, message: str) -> None:
        super().__init__(visible(message))  # it may quote a file's name, or its text
