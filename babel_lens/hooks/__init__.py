"""Interventions, as plain hook lists for `run_with_hooks` and `model.hooks`.

Every one takes `positions` and `mask`. Positions count real tokens from the start of each row, and
negative ones count back from the end of its prompt. Padding is never edited: it is read from the
model's own call, so `mask`, the prompt's attention mask, is needed only where that cannot tell.
"""

from babel_lens.hooks.directions import ablate, add, door, keep, noise, replace

__all__ = ["ablate", "add", "door", "keep", "noise", "replace"]
