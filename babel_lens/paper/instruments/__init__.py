"""The paper's smaller instruments. Each takes a lens or a model, and token ids."""

from babel_lens.paper.instruments.doors import door
from babel_lens.paper.instruments.grammar import narrate, seam
from babel_lens.paper.instruments.pushes import battery, listeners, off_span, round_trip
from babel_lens.paper.instruments.remainder import dark_ladder, students

__all__ = [
    "battery",
    "dark_ladder",
    "door",
    "listeners",
    "narrate",
    "off_span",
    "round_trip",
    "seam",
    "students",
]
