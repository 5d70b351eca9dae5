"""The paper's smaller instruments. Each takes a lens and token ids, and returns plain numbers."""

from babel_lens.instruments.dark import dark_ladder
from babel_lens.instruments.inverse import off_span, round_trip
from babel_lens.instruments.listening import listeners
from babel_lens.instruments.narration import narrate
from babel_lens.instruments.seams import seam
from babel_lens.lexicon.battery import battery

__all__ = ["battery", "dark_ladder", "listeners", "narrate", "off_span", "round_trip", "seam"]
