"""The average state at each position of ordinary text: the baseline when none is given.

The codec's mean would not do. A text's first few states are far from it, whatever they say.
"""
# ruff: noqa: E501

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens.host import Runner

LENGTH = 24  # tokens
TEXTS = """\
The committee will publish its findings next month, after a review that has already taken two years.
I never thought that moving house would be this much work, but we are nearly through the boxes now.
Preheat the oven, then mix the flour and the butter until the whole thing looks like fine crumbs.
Researchers have found that even a short walk each day can lower the risk of several common diseases.
"You should have told me earlier," she said, and put the letter back on the table without reading it.
Shares fell sharply on Tuesday as investors waited for news of whether interest rates would rise again.
If your screen stays blank after an update, hold the power button for ten seconds and try once more.
With three minutes left, the visitors scored twice and took the match that nobody had expected them to win.
In the early nineteenth century, most of the region was still covered by forest and had very few roads.
What makes a good teacher? Ask any ten students and you will probably get ten quite different answers.
Police are asking anyone who saw the crash, which happened just before midnight, to get in touch.
Her second album is quieter than the first, and it takes a few listens before the songs open up.
It was raining when he reached the gate, and for a long while there was no sound from the house.
Our new range comes in four sizes and ships for free, with thirty days to change your mind.
A function is continuous if small changes in its input lead only to small changes in its output.
Many voters say they are tired of both parties, though few of them plan to stay at home this year.
""".splitlines()


def average_states(runner: Runner, length: int) -> Float[Tensor, "site length d_model"]:
    """The embedding, and then each boundary. Later positions get the mean of the last ones."""

    def measure() -> Tensor:
        # Each text runs on into the next, so that all are long enough.
        texts = map(" ".join, zip(TEXTS, TEXTS[1:] + TEXTS[:1], strict=True))
        trace = runner.record(torch.cat([runner.host.tokens(text)[:, :LENGTH] for text in texts]))
        return torch.stack([states.mean(0) for states in [trace.embedding, *trace.states]])

    early = runner.once("average states", measure)
    late = early[:, LENGTH // 2 :].mean(1, keepdim=True).expand(-1, length, -1)
    return torch.cat([early, late], 1)[:, :length]
