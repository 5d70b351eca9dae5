"""What does it cost to give prose the mean state of code, and is it still known for prose?"""

from gpt2_setup import code, model, prose, record
from study import spread

from babel_lens.extensions import MeanOffset, run

test = MeanOffset(*(spread(split.holdout, 8)[:, :256] for split in (prose, code)), nulls=19)
record("offsets", {"findings": lambda: run(model, [test], [3, 9])})
