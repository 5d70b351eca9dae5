"""Tables, plots and pages, in which users' text stays text."""

from babel_lens.errors import visible

__all__ = ["visible"]
