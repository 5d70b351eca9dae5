"""The paper's smaller instruments. Each takes a lens or a model, and token ids."""

from babel_lens.paper.instruments.dark import dark_ladder
from babel_lens.paper.instruments.doors import door
from babel_lens.paper.instruments.inverse import off_span, round_trip
from babel_lens.paper.instruments.listening import listeners
from babel_lens.paper.instruments.narration import narrate
from babel_lens.paper.instruments.pushing import battery
from babel_lens.paper.instruments.rungs import students
from babel_lens.paper.instruments.seams import seam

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
