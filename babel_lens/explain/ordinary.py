"""The average state at each position of ordinary text: the baseline when none is given.

The codec's mean would not do. A text's first few states are far from it, whatever they say.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens.host import Runner
from babel_lens.inputs.neutral import ORDINARY

LENGTH = 24  # tokens


def average_states(runner: Runner, length: int) -> Float[Tensor, "site length d_model"]:
    """The embedding, and then each boundary. Later positions get the mean of the last ones."""

    def measure() -> Tensor:
        # Each text runs on into the next, so that all are long enough.
        texts = map(" ".join, zip(ORDINARY, ORDINARY[1:] + ORDINARY[:1], strict=True))
        trace = runner.record(torch.cat([runner.host.tokens(text)[:, :LENGTH] for text in texts]))
        return torch.stack([states.mean(0) for states in [trace.embedding, *trace.states]])

    early = runner.once("average states", measure)
    late = early[:, LENGTH // 2 :].mean(1, keepdim=True).expand(-1, length, -1)
    return torch.cat([early, late], 1)[:, :length]
