"""Tables and plots, in which users' text stays text."""


def visible(text: str) -> str:
    """Newlines, escapes and other control characters, written out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
