"""The push that buys the most of some tokens for its KL: natural gradient ascent at a fixed dose.

The first step is F^-1 g, which is best for a very small push (FishBack, arXiv 2605.17231). At a
useful dose the model is far from linear, so each further step takes the gradient under the push.
"""

from itertools import cycle, islice

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens.concepts.target import Target
from babel_lens.errors import BabelError
from babel_lens.hooks import add
from babel_lens.hooks.positions import AFTER_FIRST
from babel_lens.host import Runner, Trace
from babel_lens.inputs.neutral import OPENINGS
from babel_lens.inputs.texts import padded, windows
from babel_lens.maths.algebra import damped

FITTED_NATS = 0.3
STEPS = 4  # after the first; more give more of the concept, in less fluent text
BATCHES = 4
WIDTH = 15  # tokens per opening
DAMPING = 0.3
FIRST_LENGTH = 0.25  # of a typical state's
FIRST_TURN = 0.5  # in radians, roughly


def neutral_trace(runner: Runner, batch: int = 0) -> Trace:
    rows = [next(windows(runner.host, text, WIDTH)) for text in OPENINGS[batch::BATCHES]]
    return runner.record(*padded(rows))


def last_states(
    runner: Runner, trace: Trace, boundary: int, push: Tensor | None
) -> Float[Tensor, "place d_model"]:
    """At each real token after the first, under any push."""
    hooks = [] if push is None else add(runner.host.model, boundary, push, positions=AFTER_FIRST)
    return runner.resume(trace, hooks)[:, 1:][trace.mask[:, 1:]]


def presence(log_probs: Float[Tensor, "place vocab"], target: Target) -> Tensor:
    """Each place should expect one of the tokens, and each token be expected somewhere.

    With the first term alone, a single token would do, and the text would repeat it.
    """
    ours, weights = log_probs[:, target.ids], target.weights.to(log_probs)
    return (ours + weights.log()).logsumexp(1).mean() + ours.logsumexp(0) @ weights


@torch.enable_grad()
def ascend(
    runner: Runner, boundary: int, target: Target, fisher: Float[Tensor, "d_model d_model"]
) -> Float[Tensor, "d_model"]:
    host, head = runner.host, runner.head
    metric = damped(fisher.double(), DAMPING)
    factor = torch.linalg.cholesky(metric)

    def logits(trace: Trace, push: Tensor | None = None) -> Tensor:
        return head.logits(head.norm(last_states(runner, trace, boundary, push)))

    def natural(gradient: Tensor) -> Tensor:
        return torch.cholesky_solve(gradient.double()[:, None], factor)[:, 0]

    def unit(vector: Tensor) -> Tensor:
        return vector / (vector @ metric @ vector).sqrt().clamp(min=1e-30)

    traces = [neutral_trace(runner, batch) for batch in range(BATCHES)]
    push = torch.zeros(host.d_model, requires_grad=True)
    (gradient,) = torch.autograd.grad(
        presence(logits(traces[0], push).log_softmax(-1), target), push
    )
    if not gradient.any():
        raise BabelError(f"A push at boundary {boundary} moves nothing. Choose another boundary.")
    direction = unit(natural(gradient))
    typical = host.centre(traces[0].states[boundary][:, 1:]).norm(dim=-1).median()
    size = FIRST_LENGTH * float(typical) / float(direction.norm())

    for step, trace in enumerate(islice(cycle(traces), 1, 1 + STEPS)):
        push = (size * direction).float().requires_grad_()
        pushed, clean = logits(trace, push), logits(trace).detach().log_softmax(-1)
        log_probs = pushed.log_softmax(-1)
        (gain,) = torch.autograd.grad(presence(log_probs, target), pushed)
        # The KL's slope is given the price at which pushing harder would gain nothing.
        change, cost = log_probs.detach() - clean, log_probs.detach().exp() - clean.exp()
        price = (gain * change).sum() / (cost * change).sum().clamp(min=1e-9)
        (gradient,) = torch.autograd.grad(pushed, push, gain - price * cost)
        sideways = natural(gradient) - direction * (gradient.double() @ direction)
        direction = unit(direction + FIRST_TURN / (1 + step / 2) * unit(sideways))
        kl = float(-(clean.exp() * change).sum(-1).mean())
        size *= min(1.5, max(0.6, (FITTED_NATS / max(kl, 1e-9)) ** 0.35))
    return host.centre(size * direction).float().to(host.device)
