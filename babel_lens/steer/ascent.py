"""The push that buys the most of a target for its KL: natural gradient ascent at a fixed dose.

The first step is F^-1 g, which is best for a very small push (FishBack, arXiv 2605.17231). At a
useful dose the model is far from linear, so each further step takes the gradient under the push.
"""

import math
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._maths.algebra import damped
from babel_lens._model import LanguageModel, Model, Recording, Runner
from babel_lens.codebook import codebook_in, codebook_of, lm_of
from babel_lens.data.texts import OPENINGS, padded, windows
from babel_lens.errors import BabelError
from babel_lens.fit.gradients import find_fisher
from babel_lens.hooks import add
from babel_lens.hooks.positions import AFTER_FIRST
from babel_lens.steer.target import Target

if TYPE_CHECKING:
    from babel_lens.lens import BabelLens

FITTED_NATS = 0.3
STEPS = 5
BATCHES = 4
WIDTH = 13  # tokens per opening
ECHO = slice(4, 8)  # these tokens of an opening come again after it, as when a text loops
ECHO_WEIGHT = 1.3  # more gives less repetition, and less of the concept
EXAMPLES_WEIGHT = 2
EXAMPLE_ROWS = 6  # per step
DAMPING = 0.3
FIRST_LENGTH = 0.25  # of a typical state's
TURN = 1  # step n turns the push by about TURN / (n + 1) radians


def openings(lm: LanguageModel, batch: int = 0) -> Int[Tensor, "row pos"]:
    rows = [next(windows(lm, text, WIDTH)) for text in OPENINGS[batch % BATCHES :: BATCHES]]
    return torch.stack([row[: min(map(len, rows))] for row in rows])


def fisher_for(source: "BabelLens | Model", boundary: int) -> Float[Tensor, "d_model d_model"]:
    """One that no lens holds is measured once, and kept until the weights change."""
    held = codebook_of(source).fisher if codebook_in(source) else None
    if held is None or boundary not in held:
        model = lm_of(source).model
        held = Runner(model).once(f"Fisher at {boundary}", lambda: find_fisher(model, [boundary]))
    return held[boundary]


def pushed_states(
    runner: Runner, recording: Recording, boundary: int, push: Tensor
) -> Float[Tensor, "row pos d_model"]:
    return runner.resume(recording, add(runner.lm.model, boundary, push, positions=AFTER_FIRST))


def presence(log_probs: Float[Tensor, "place vocab"], target: Target) -> Tensor:
    """Each place should expect one of the tokens, and each token be expected somewhere.

    With the first term alone, a single token would do, and the text would repeat it.
    """
    ours, weights = log_probs[:, target.ids], target.weights.to(log_probs)
    return (ours + weights.log()).logsumexp(1).mean() + ours.logsumexp(0) @ weights


@torch.enable_grad()
def _slope(
    runner: Runner, boundary: int, target: Target, push: Tensor, step: int
) -> tuple[Float[Tensor, "d_model"], float]:
    """On one batch: the gradient of the gain less the KL's price, and the KL."""
    push, head, rows = push.float().requires_grad_(), runner.head, openings(runner.lm, step)
    recording, width = runner.record(torch.cat([rows, rows[:, ECHO]], 1)), rows.shape[1]

    def logits(states: Tensor) -> Tensor:
        return head.logits(head.norm(states.flatten(0, -2)))

    # A push that makes the model slower to copy its context keeps it out of loops.
    states = pushed_states(runner, recording, boundary, push)
    echo = F.cross_entropy(logits(states[:, width:-1]), recording.tokens[:, width + 1 :].flatten())
    gain = ECHO_WEIGHT * echo
    if target.examples:
        parts = math.ceil(len(target.examples) / EXAMPLE_ROWS)
        own = runner.record(*padded(target.examples[step % parts :: parts]))
        before = pushed_states(runner, own, boundary, push)[:, 1:-1][own.mask[:, 2:]]
        losses = F.cross_entropy(logits(before), own.tokens[:, 2:][own.mask[:, 2:]])
        gain = gain - EXAMPLES_WEIGHT * losses

    pushed = logits(states[:, 1:width])
    log_probs, kl = pushed.log_softmax(-1), 0.0
    (slope,) = torch.autograd.grad(presence(log_probs, target), pushed)
    if step:  # The KL's slope is given the price at which pushing harder would gain nothing.
        clean = logits(recording.states[-1][:, 1:width]).log_softmax(-1)
        change, cost = log_probs.detach() - clean, log_probs.detach().exp() - clean.exp()
        slope -= cost * (slope * change).sum() / (cost * change).sum().clamp(min=1e-9)
        kl = float(-(clean.exp() * change).sum(-1).mean())
    return torch.autograd.grad(gain + (pushed * slope).sum(), push)[0].double(), kl


def ascend(
    runner: Runner, boundary: int, target: Target, fisher: Float[Tensor, "d_model d_model"]
) -> Float[Tensor, "d_model"]:
    lm, metric = runner.lm, damped(fisher.double(), DAMPING)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(metric))

    def unit(vector: Tensor) -> Tensor:
        return vector / (vector @ metric @ vector).sqrt().clamp(min=1e-30)

    gradient, _ = _slope(runner, boundary, target, torch.zeros(lm.d_model), 0)
    if not gradient.any():
        raise BabelError(f"A push at boundary {boundary} moves nothing. Choose another boundary.")
    direction = unit(inverse @ gradient)
    states = runner.record(openings(lm)[:2], stop=boundary).states[-1]
    size = FIRST_LENGTH * float(lm.centre(states[:, 1:]).norm(dim=-1).median())
    size /= float(direction.norm())
    for step in range(1, STEPS):
        gradient, kl = _slope(runner, boundary, target, size * direction, step)
        sideways = inverse @ gradient - direction * (gradient @ direction)
        direction = unit(direction + TURN / (step + 1) * unit(sideways))
        size *= min(1.5, max(0.6, (FITTED_NATS / max(kl, 1e-9)) ** 0.35))
    return lm.centre(size * direction).float().to(lm.device)
