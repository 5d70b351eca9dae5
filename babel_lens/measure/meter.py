"""The meter: what any hook list costs, in nats."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from babel_lens.display import plots
from babel_lens.errors import BabelError
from babel_lens.hooks import add
from babel_lens.host import Hooks, Model, Runner, Tap, require_finite
from babel_lens.host.batch import announce
from babel_lens.jobs.storage import Plain
from babel_lens.maths.stats import Estimate, ratio_of_sums

GATE_KL = 1e-9
GATE_LOGIT = 1e-4


@dataclass(frozen=True)
class Price(Plain):
    """KL(clean



     edited) in nats: the `mean`, its 95% interval `low` to `high`, and `per_token`.

    The interval resamples rows, so one row has none.
    """

    mean: float
    low: float | None
    high: float | None
    per_token: Float[Tensor, "batch pos"] = field(repr=False)  # zero on padding

    @classmethod
    def of(cls, per_token: Tensor, mask: Bool[Tensor, "batch pos"]) -> "Price":
        """The mean of `per_token` over the tokens that `mask` marks, with its interval."""
        per_token, mask = torch.where(mask, per_token, 0).cpu(), mask.cpu()
        estimate = ratio_of_sums(per_token.double().sum(1), mask.sum(1))
        return cls(estimate.mean, estimate.low, estimate.high, per_token)

    @property
    def estimate(self) -> Estimate:
        """The mean and its interval, without the tokens."""
        return Estimate(self.mean, self.low, self.high)

    def to_dict(self) -> dict[str, Any]:
        """The mean, its interval and each token's price, as data that `json.dumps` takes."""
        return {**self.estimate.to_dict(), "per_token": self.per_token.tolist()}

    def __str__(self) -> str:
        return f"{self.estimate} nats"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def plot(self) -> plots.Figure:
        """The cost at each column of the batch, averaged over its rows."""
        series = {"KL": enumerate(self.per_token.mean(0).tolist())}
        return plots.lines(f"The edit costs {self}", "column", "KL in nats, over the rows", series)


@dataclass(frozen=True)
class Gate(Plain):
    """What adding zero costs. Unless that is nothing, a price at this boundary means nothing."""

    kl: float
    logit_change: float

    @property
    def passed(self) -> bool:
        """Whether adding zero changed nothing, to within rounding."""
        return abs(self.kl) <= GATE_KL and self.logit_change <= GATE_LOGIT


class Meter:
    """Prices hook lists on fixed `tokens`, against one clean pass of `model`.

    `tokens` is a string, or ids with any attention `mask`. With `fast` False it runs the model's
    own forward pass from the start, and takes the KL from full logits. The meter falls back on that
    where it must.
    """

    def __init__(
        self, model: Model, tokens: str | Tensor, *, mask: Tensor | None = None, fast: bool = True
    ) -> None:
        # The package's own loops pass a Runner, so that its checks and copies are made once.
        self._runner = runner = model if isinstance(model, Runner) else Runner(model)
        self._tokens = runner.host.tokens(tokens)
        self._mask = runner.host.mask(mask, self._tokens)
        self._fast = fast and not runner.has_attached_hooks and runner.stepwise
        if self._fast:
            self._trace = runner.record(self._tokens, self._mask)
        self._head = runner.head if self._fast else None
        if self._head:
            self._clean = self._head.forecast(self._head.norm(self._trace.states[-1]))

    @torch.no_grad()
    def kl(self, hooks: Hooks) -> Price:
        """What `hooks`, any list of (hook name, function), cost in nats.

        The mean is over all real tokens, edited or not.
        """
        with announce(self._mask, grows=False):
            per_token, _ = self._price(hooks)
        return Price.of(per_token, self._mask)

    @torch.no_grad()
    def identity_gate(self, boundary: int) -> Gate:
        """Add zero at `boundary`: as any edit is priced, and through the model's own hook point."""
        host = self._runner.host
        hooks = add(host.model, boundary, torch.zeros(host.d_model))
        routes = self._price(hooks), self._price(hooks, own_pass=True)
        kl = max((Price.of(per_token, self._mask).mean for per_token, _ in routes), key=abs)
        return Gate(kl, max(logit_change() for _, logit_change in routes))

    def state(self, boundary: int) -> Float[Tensor, "batch pos d_model"]:
        """The clean state at `boundary`, in codec coordinates."""
        host = self._runner.host
        host.site(boundary)
        if self._fast:
            return host.centre(self._trace.states[boundary]).clone()
        return host.observe(self._tokens, self._mask)[1][boundary]

    def _price(self, hooks: Hooks, own_pass: bool = False) -> tuple[Tensor, Callable[[], float]]:
        """Per-token KL, and a way to get the largest logit change."""
        runner, head = self._runner, self._head
        hooks = runner.resolve(hooks)
        resumable = (
            self._fast
            and not own_pass
            and runner.can_resume(hooks)
            and not runner.has_attached_hooks
        )
        watch = _Watch(hooks, self._mask)
        if resumable and head:
            edited = head.norm(runner.resume(self._trace, watch.hooks))
            per_token = head.kl(clean=self._clean, edited=edited)

            def logit_change() -> float:
                moves = (edited - self._clean.normed)[self._mask].split(128)
                return max(float((m @ head.rows.T).abs().max()) if m.any() else 0.0 for m in moves)

        else:
            per_token, largest = self._price_logits(watch.hooks, resumable)
            logit_change = largest.item
        watch.require_all_fired()
        require_finite(per_token[self._mask], "after the edit")
        return per_token, logit_change

    def _price_logits(self, hooks: Hooks, resumable: bool) -> tuple[Tensor, Tensor]:
        runner, model = self._runner, self._runner.host.model
        if not runner.has_attached_hooks and not runner.has_own_head:
            raise BabelError(
                f"The logits of {runner.host.name} are made in a way we cannot follow."
            )
        in_head = [hook for hook in hooks if "ln_final" in hook[0] or "unembed" in hook[0]]
        if resumable:
            clean, edited = self._trace.states[-1], runner.resume(self._trace, hooks)
        else:
            clean = runner.host.trunk(self._tokens, self._mask, runner.host.n_layers)
            with model.hooks(fwd_hooks=[hook for hook in hooks if hook not in in_head]):
                edited = runner.host.trunk(self._tokens, self._mask, runner.host.n_layers)
        prices, changes = [], []
        for row, real in enumerate(self._mask):
            before = runner.own_logits(clean[row, None])[0]
            with model.hooks(fwd_hooks=in_head):
                after = runner.own_logits(edited[row, None])[0]
            changes.append((after - before)[real].abs().max())
            prices.append(torch.cat(list(map(logit_kl, before.split(64), after.split(64)))))
        return torch.stack(prices).to(clean.dtype), torch.stack(changes).max()


def logit_kl(clean: Float[Tensor, "... vocab"], edited: Float[Tensor, "... vocab"]) -> Tensor:
    log_clean, log_edited = (z.cpu().double().log_softmax(-1) for z in (clean, edited))
    return torch.where(log_clean.isinf(), 0, log_clean.exp() * (log_clean - log_edited)).sum(-1)


class _Watch:
    """Wraps hooks, to catch one that never fires or that returns nonsense."""

    def __init__(self, hooks: Hooks, mask: Tensor) -> None:
        self._mask = mask
        self._waiting: dict[object, str] = {}
        self.hooks = [(name, self._wrap(name, function)) for name, function in hooks]

    def _wrap(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        if isinstance(function, Tap):
            return function

        def watched(activation: Tensor, hook: Any) -> Tensor | None:
            self._waiting.pop(watched, None)
            result = function(activation, hook=hook)
            if result is not None and result.shape != activation.shape:
                raise BabelError(
                    f"The hook at {name} was given shape {list(activation.shape)} and returned "
                    f"{list(result.shape)}. It must return the same shape."
                )
            value = activation if result is None else result
            if value.ndim == 3 and value.shape[:2] == self._mask.shape:
                require_finite(value.sum(-1)[self._mask], f"from the hook at {name}")
            return result

        self._waiting[watched] = name
        return watched

    def require_all_fired(self) -> None:
        for name in self._waiting.values():
            raise BabelError(
                f"The hook at {name} never fired, so there is nothing to price. Some hook points "
                "must be switched on first, as with model.set_use_attn_result(True)."
            )
