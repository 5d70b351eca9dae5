"""Doses: how far to push, so that the push costs a given KL on what is steered."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from jaxtyping import Bool, Int
from torch import Tensor

from babel_lens._jobs.storage import digest
from babel_lens._maths.stats import Estimate
from babel_lens._model import Hooks, LanguageModel, Prompts, Runner, generate, written_mask
from babel_lens.data.texts import ORDINARY, padded, shipped_requests, windows
from babel_lens.errors import BabelError
from babel_lens.hooks import add
from babel_lens.hooks.positions import AFTER_FIRST, Positions
from babel_lens.meter.floors import extrapolated, nearest_length
from babel_lens.meter.meter import Meter

NATS = 0.5  # the default dose
TEMPERATURE, TOP_K = 0.7, 40
ROWS, TOKENS = 16, 32  # of the model's own text
MOST_ROWS = 32  # of the prompts that a user gives
OPENING_WORDS = 4
USUAL_LENGTH = 0.5  # of a push that costs one nat, over a typical state's
TOLERANCE = 0.04  # on given text
NEAR = 0.25  # from here, one step along the usual slope errs less than the samples do

Pushes = Mapping[int, Tensor]  # a vector for each of some boundaries


def pushing(
    lm: LanguageModel,
    pushes: Pushes,
    size: float = 1,
    positions: Positions = None,
    mask: Tensor | None = None,
) -> Hooks:
    where = AFTER_FIRST if positions is None else positions
    each = (add(lm.model, b, size * v, positions=where, mask=mask) for b, v in pushes.items())
    return [hook for hooks in each for hook in hooks]


@dataclass(frozen=True)
class Samples:
    """Prompts, padded on the left, and from column `start` on what the model wrote after them."""

    tokens: Int[Tensor, "row pos"]
    mask: Bool[Tensor, "row pos"]
    start: int

    @classmethod
    def of(
        cls,
        runner: Runner,
        tokens: Tensor,
        mask: Tensor,
        hooks: Hooks,
        count: int = TOKENS,
        temperature: float = TEMPERATURE,
        seed: int = 0,
    ) -> "Samples":
        settings: dict[str, Any] = {"temperature": temperature, "top_k": TOP_K, "seed": seed}
        count = min(count, max(1, runner.lm.n_ctx - tokens.shape[1]))
        whole = generate(runner, tokens, hooks, mask=mask, max_new_tokens=count, **settings)
        return cls(whole, written_mask(runner.lm, whole, mask), tokens.shape[1])

    def cost(self, runner: Runner, hooks: Hooks) -> float:
        """The KL per token, over the predictions from which new tokens were drawn."""
        per_token = Meter(runner, self.tokens, mask=self.mask).kl(hooks).per_token
        return float(per_token[:, self.start - 1 : -1][self.mask[:, self.start :].cpu()].mean())


def usual_prompts(lm: LanguageModel) -> Prompts:
    """Requests for a chat model, and for any other the first words of plain sentences."""
    if lm.has_turns:
        requests = sorted(shipped_requests()[: 2 * ROWS], key=len)[:ROWS]
        return [[{"role": "user", "content": request}] for request in requests]
    return [" ".join(sentence.split()[:OPENING_WORDS]) for sentence in ORDINARY[:ROWS]]


def find_size(
    runner: Runner,
    pushes: Pushes,
    nats: float,
    text: Prompts | None = None,
    prompt: Prompts | None = None,
    temperature: float = TEMPERATURE,
) -> float:
    """The multiple of `pushes` that costs `nats`: on `text`, or on what follows `prompt`."""
    if isinstance(nats, bool) or not isinstance(nats, Real) or not 0 <= nats < math.inf:
        raise BabelError(f"nats is a KL, so give one finite number from 0 up, not {nats!r}.")
    if text is not None and prompt is not None:
        raise BabelError("Give the text= that you will steer, or a prompt= to continue, not both.")
    if nats == 0:
        return 0.0
    if text is not None:
        return size_on(runner, pushes, nats, *runner.lm.batch(text))

    def on_own_text() -> float:
        return _size_on_own_text(runner, pushes, nats, prompt, temperature)

    if prompt is not None or runner.attached:
        return on_own_text()
    key = digest([float(nats), float(temperature), {b: v.tolist() for b, v in pushes.items()}])
    return runner.once(f"dose {key}", on_own_text)


def size_on(
    runner: Runner,
    pushes: Pushes,
    nats: float,
    tokens: Tensor,
    mask: Tensor,
    tolerance: float = TOLERANCE,
) -> float:
    """The search starts from the lengths of states, so that a vector's own does not matter."""
    meter = Meter(runner, tokens, mask=mask, boundaries=list(pushes))
    shares = [v.norm() / meter.state(b)[mask].norm(dim=-1).median() for b, v in pushes.items()]
    guess = USUAL_LENGTH * nats**0.5 / math.hypot(*shares)
    return _solve(
        lambda size: meter.kl(pushing(runner.lm, pushes, size)).mean, guess, nats, tolerance
    )


def rough_size(runner: Runner, pushes: Pushes, nats: float) -> float:
    """From a few sentences, which is near enough to sample under."""
    rows = [next(windows(runner.lm, text)) for text in ORDINARY[:4]]
    return size_on(runner, pushes, nats, *runner.lm.batch(*padded(rows)), NEAR)


def _size_on_own_text(
    runner: Runner, pushes: Pushes, nats: float, prompt: Prompts | None, temperature: float
) -> float:
    """Text is sampled anew for each size: a push costs less where the text already follows it."""
    lm, guess = runner.lm, rough_size(runner, pushes, nats)
    tokens, mask = lm.batch(usual_prompts(lm) if prompt is None else prompt)
    copies = math.ceil(ROWS / len(tokens)) if temperature else 1
    tokens, mask = (x[:: math.ceil(len(x) / MOST_ROWS)].repeat(copies, 1) for x in (tokens, mask))

    def cost(size: float) -> float:
        hooks = pushing(lm, pushes, size)
        return Samples.of(runner, tokens, mask, hooks, TOKENS, temperature).cost(runner, hooks)

    if temperature:
        return _solve(cost, guess, nats, NEAR)
    # Greedy text changes by jumps, and so does its cost. Only a size that was tried is known.
    return nearest_length(lambda size: Estimate(cost(size)), guess, nats, NEAR / 2)[0]


def _solve(cost: Callable[[float], float], guess: float, nats: float, tolerance: float) -> float:
    size, reached = nearest_length(lambda size: Estimate(cost(size)), guess, nats, tolerance)
    if abs(reached.mean / nats - 1) > tolerance:
        raise BabelError(
            f"No size of this push costs {nats:g} nats; the nearest cost {reached.mean:.3g}. "
            "Ask for a dose nearer to that."
        )
    return extrapolated(size, reached, nats)
