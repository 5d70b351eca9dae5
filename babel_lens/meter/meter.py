"""The meter: what any hook list costs, in nats."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from babel_lens._display import plots
from babel_lens._jobs.storage import Plain
from babel_lens._maths.kernels import full_precision
from babel_lens._maths.stats import Estimate, ratio_of_sums
from babel_lens._model import (
    Boundaries,
    Hooks,
    LanguageModel,
    Model,
    Prompts,
    Recording,
    Runner,
    require_finite,
)
from babel_lens._model.call import announce
from babel_lens._model.head import Forecast, Head, chunk_rows, logit_kl
from babel_lens._model.model import move_last_bits
from babel_lens._model.watching import Watch, resolve
from babel_lens.errors import BabelError
from babel_lens.hooks import add

ANCHOR = 0.1871  # nats; the usual floor, as in recipes/compact.toml
TOKENS = 128

GATE_KL = 1e-9
GATE_LOGIT = 1e-4
AFTER_THE_BLOCKS = re.compile(r"ln_final|unembed|^hook_out|^$")  # the last is the whole model


@torch.no_grad()
def rounding_cost(runner: Runner, tokens: Tensor, mask: Tensor) -> float | None:
    """The KL, on the longest row, between two passes that differ only in how they round.

    One has its logits taken in float32. The other has the model's own, and starts from a state
    whose last bits are moved, so that every later step rounds anew, as it does under any edit.
    """
    lm, head, longest = runner.lm, runner.known_head, int(mask.sum(1).argmax())
    if lm.dtype.itemsize >= 4:
        return None
    row = tokens[longest][mask[longest]][None, :TOKENS]
    with lm.bare():
        if head:
            clean = head.logits(head.norm(lm.trunk(row, torch.ones_like(row), lm.n_layers)))
        else:
            clean = lm.model(row)
        rounded = lm.model.run_with_hooks(row, fwd_hooks=[(lm.site(0), move_last_bits)])
    chunks = zip(clean[0].split(16), rounded[0].to(clean.device).split(16), strict=True)
    return float(torch.cat([logit_kl(*chunk) for chunk in chunks]).mean())


def require_clear_of_rounding(lm: LanguageModel, rounding: float | None, anchor: float) -> None:
    if rounding is not None and rounding > anchor:
        raise BabelError(
            f"In {lm.dtype}, the rounding of {lm.name} alone costs {rounding:.2g} nats, which "
            f"swamps a floor of {anchor}. Load it in float32 to measure."
        )


@dataclass(frozen=True)
class Price(Plain):
    """KL(clean || edited) in nats: the `mean`, its 95% interval `low` to `high`, and `per_token`.

    The interval resamples rows, so one row has none. For a model in half precision, `rounding`
    is what its own rounding costs on these tokens. A price near that says little.
    """

    mean: float
    low: float | None
    high: float | None
    per_token: Float[Tensor, "batch pos"] = field(repr=False)  # zero on padding
    rounding: float | None = None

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
        tokens = self.per_token.tolist()
        return {**self.estimate.to_dict(), "rounding": self.rounding, "per_token": tokens}

    def __str__(self) -> str:
        beside = "" if self.rounding is None else f" (rounding alone costs {self.rounding:.2g})"
        return f"{self.estimate} nats{beside}"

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
    """Prices hook lists on fixed `tokens`, against a clean pass of `model` as it is at the time.

    `tokens` is a string, a chat's messages, a list of either, or ids with any attention `mask`.
    With `fast` False it runs the model's own forward pass from the start, and takes the KL from
    full logits. The meter falls back on that where it must. To save memory, it keeps clean states
    only at any `boundaries` given; an edit elsewhere then takes longer to price.
    """

    @full_precision()
    def __init__(
        self,
        model: Model,
        tokens: Prompts,
        *,
        mask: Tensor | None = None,
        fast: bool = True,
        boundaries: Boundaries = None,
    ) -> None:
        # The package's own loops pass a Runner: during their call, the model stays as it is.
        self._may_change = not isinstance(model, Runner)
        runner: Runner = Runner(model) if self._may_change else model
        self._tokens, self._mask = runner.lm.batch(tokens, mask)
        self._fast, self._boundaries = fast, runner.lm.choose(boundaries)
        self._prepare(runner)

    def _prepare(self, runner: Runner) -> None:
        lm, head = runner.lm, runner.known_head
        self._tokens, self._mask = lm.batch(self._tokens, self._mask)  # the model may have moved
        self._foreign = [name for name, _ in lm.foreign_code()] if self._may_change else []
        self._rounding = rounding_cost(runner, self._tokens, self._mask)
        require_clear_of_rounding(lm, self._rounding, ANCHOR)
        self._clean: tuple[Recording, Forecast] | None = None
        is_plain = self._fast and not runner.attached and not self._foreign
        if head and is_plain and runner.can_step(self._tokens.shape[1]):
            # The last boundary's hook is on the block before it.
            keep = {min(b, lm.n_layers - 1) for b in self._boundaries}
            recording = runner.record(self._tokens, self._mask, keep=keep)
            self._clean = recording, head.forecast(head.norm(recording.states[-1]))
        self._runner, self._head = runner, head

    @full_precision()
    def _follow_model(self) -> None:
        if self._may_change and (runner := self._runner.renewed()) is not self._runner:
            self._prepare(runner)

    @property
    def rounding(self) -> float | None:
        """What a half-precision model's own rounding costs here, in nats. In float32 it is None."""
        self._follow_model()
        return self._rounding

    def kl(self, hooks: Hooks) -> Price:
        """What `hooks`, any list of (hook name, function), cost in nats.

        The mean is over all real tokens, edited or not.
        """
        self._follow_model()
        return replace(Price.of(self._price(hooks)[0], self._mask), rounding=self._rounding)

    def identity_gate(self, boundary: int) -> Gate:
        """Add zero at `boundary`: as any edit is priced, and through the model's own hook point."""
        self._follow_model()
        lm = self._runner.lm
        hooks = add(lm.model, boundary, torch.zeros(lm.d_model))
        routes = self._price(hooks), self._price(hooks, own_pass=True)
        kl = max((Price.of(per_token, self._mask).mean for per_token, _ in routes), key=abs)
        return Gate(kl, max(logit_change() for _, logit_change in routes))

    def state(self, boundary: int) -> Float[Tensor, "batch pos d_model"]:
        """The clean state at `boundary`, in codec coordinates."""
        self._follow_model()
        lm, b = self._runner.lm, self._runner.lm.boundary(boundary)
        if self._clean and not self._runner.attached and len(state := self._clean[0].states[b]):
            return lm.centre(state).clone()
        return lm.observe(self._tokens, self._mask, b)[1][b]

    @torch.no_grad()
    @full_precision()
    def _price(self, hooks: Hooks, own_pass: bool = False) -> tuple[Tensor, Callable[[], float]]:
        """Per-token KL, and a way to get the largest logit change."""
        runner = self._runner
        watch, attached = Watch(resolve(runner.points, hooks), self._mask), runner.attached
        sites = attached + self._foreign + [site for site, _ in watch.hooks]
        with announce(self._mask, is_priced=True):
            if self._head is None or any(map(AFTER_THE_BLOCKS.search, sites)):
                found = self._from_whole_logits(watch.hooks)
            else:
                resumes = not own_pass and not attached and runner.can_resume(watch.hooks)
                found = self._from_last_states(self._head, watch.hooks, resumes)
        watch.require_all_fired()
        require_finite(found[0][self._mask], "after the edit")
        return found

    def _from_last_states(
        self, head: Head, hooks: Hooks, resumes: bool
    ) -> tuple[Tensor, Callable[[], float]]:
        lm = self._runner.lm
        if resumes and self._clean:
            recording, forecast = self._clean
            clean, edited = forecast.normed, head.norm(self._runner.resume(recording, hooks))
            per_token = head.kl(clean=forecast, edited=edited)
        else:
            clean, edited = map(head.norm, self._both(partial(lm.trunk, stop=lm.n_layers), hooks))
            is_same = torch.equal(clean, edited)
            per_token = (
                torch.zeros_like(clean[..., 0])
                if is_same
                else head.by_logits(logit_kl, clean, edited)
            )

        def logit_change() -> float:
            moved = self._mask & (clean != edited).any(-1)
            return (
                float(head.by_logits(_largest_change, clean[moved], edited[moved]).max())
                if moved.any()
                else 0.0
            )

        return per_token, logit_change

    def _from_whole_logits(self, hooks: Hooks) -> tuple[Tensor, Callable[[], float]]:
        """Hooks on the head must see the whole batch, so here alone all logits are held at once."""
        lm = self._runner.lm
        both = self._both(lambda tokens, mask: lm.model(tokens, attention_mask=mask.long()), hooks)
        chunks = list(
            zip(*(z.flatten(0, 1).split(chunk_rows(z.shape[-1])) for z in both), strict=True)
        )
        per_token, changes = (
            torch.cat([measure(*chunk) for chunk in chunks]).to(lm.device).view_as(self._mask)
            for measure in (logit_kl, _largest_change)
        )
        return per_token, changes[self._mask].max().item

    def _both(self, run: Callable[..., Tensor], hooks: Hooks) -> tuple[Tensor, Tensor]:
        clean = run(self._tokens, self._mask)
        with self._runner.lm.model.hooks(fwd_hooks=hooks):
            return clean, run(self._tokens, self._mask)


def _largest_change(clean: Tensor, edited: Tensor) -> Tensor:
    return (edited - clean).abs().amax(-1)
