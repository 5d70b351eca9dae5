"""The one exception that babel-lens raises for a user's mistake."""


class BabelError(ValueError):
    """Bad input. The message says what was found and what to do next."""
