"""Natural sentences whose state carries the same thing as a direction."""

from babel_lens.passages.finding import PassageTest, find_passages
from babel_lens.passages.passage import Passage, Passages, shipped
