"""Are the directions of the ten digits' tokens special, beside rotated copies of them?"""

from gpt2_setup import model, prose, record
from study import spread

from babel_lens.extensions import VocabularyAlignment, run

digits = [model.to_single_token(f" {digit}") for digit in range(10)]
test = VocabularyAlignment(digits, spread(prose.holdout, 2)[:, :12], copies=39)
record("digits", {"findings": lambda: run(model, [test], [2, 6, 10])})
