"""The battery, for a user's own directions."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._maths.kernels import full_precision
from babel_lens._maths.stats import generator
from babel_lens._model import Model, Runner
from babel_lens.errors import BabelError
from babel_lens.hooks.core import require_width
from babel_lens.meter.pushes import PushContexts
from babel_lens.meter.readout import Readout
from babel_lens.naming.battery import Battery, Directions, Outcome


@full_precision()
def battery(
    model: Model,
    boundary: int,
    directions: Float[Tensor, "n d_model"],
    contexts: Int[Tensor, "context pos"],
    *,
    sigmas: float = 1,
    nulls: int = 999,
    span: Float[Tensor, "k d_model"] | None = None,
    snap: bool = False,
    seed: int = 0,
) -> Outcome:
    """Does pushing each of `directions` at `boundary` move `model` more than a random push does?

    Each is pushed by `sigmas` of its deviation on `contexts`, which are token ids. The `nulls` are
    random directions of the stream, or random mixtures of the rows of `span`, drawn with `seed`.
    `snap` rescales attention's writes instead of adding, as the paper does.
    """
    runner = Runner(model)
    lm, readout = runner.lm, Readout(runner)
    lm.site(boundary)
    require_width(lm, directions, "directions", (1, 2))
    bank = PushContexts(runner, contexts)
    if min(bank.recording.tokens.shape) < 2 or nulls < 1 or not sigmas > 0:
        raise BabelError(
            "The battery needs two contexts of two tokens, a null and a positive dose."
        )
    states = lm.centre(bank.recording.states[boundary][:, 1:]).flatten(0, 1)
    unit = F.normalize(lm.centre(torch.atleast_2d(directions)).to(states), dim=1)
    span = torch.eye(lm.d_model) if span is None else span
    require_width(lm, span, "span", (2,))
    if not (states @ unit.T).std(0).all():
        raise BabelError("A direction is zero, or does not vary on these contexts. Leave it out.")
    random = torch.randn(nulls, len(span), generator=generator(seed, "battery")).to(states)
    random = lm.centre(random @ span.to(states))
    tested = Directions.of(readout, unit * sigmas * (states @ unit.T).std(0)[:, None], unit)
    test = Battery(readout, bank, boundary, states.mean(0), snap=snap)
    return test.run(tested, Directions.of(readout, random, random))
