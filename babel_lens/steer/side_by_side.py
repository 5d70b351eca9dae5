"""One prompt or chat, continued plain and steered."""

from dataclasses import dataclass, field, replace

from babel_lens._display import tables
from babel_lens._model import Chat, Hooks, Model, Runner
from babel_lens.codebook import Codebook
from babel_lens.steer.channels import one_sigma, steer
from babel_lens.steer.dose import NATS, Samples, find_size


@dataclass(frozen=True)
class Steered(tables.Shown):
    """A prompt's two continuations. The push was by `sigmas` on `channels`, or by a `concept`."""

    prompt: str | Chat
    plain: str
    steered: str
    kl: float  # of the push, per token of the steered continuation
    channels: dict[str, str] = field(default_factory=dict)  # id -> label
    sigmas: float | None = None
    concept: str | None = None

    def _view(self) -> tables.View:
        pushed = f"Steered by {self.concept}"
        if self.sigmas is not None:
            channels = ", ".join(f"{key} ({label})" for key, label in self.channels.items())
            pushed = f"{self.sigmas:+.3g} sigmas on {channels}"
        before = self.prompt if isinstance(self.prompt, str) else ""
        row = {"plain": before + self.plain, "steered": before + self.steered}
        return tables.View(f"{pushed}, at a cost of {self.kl:.2f} nats per token", [row])


def continue_both(
    model: Model, prompt: str | Chat, hooks: Hooks, count: int, temperature: float, seed: int
) -> Steered:
    runner = Runner(model)
    lm, batch = runner.lm, runner.lm.batch(prompt)
    if batch[0].shape[1] + count > lm.n_ctx:
        raise lm.too_long(f"The prompt and {count:,} new tokens")
    both = [Samples.of(runner, *batch, used, count, temperature, seed) for used in ([], hooks)]
    plain, steered = (
        lm.decode(one.tokens[0, one.start :], special=not lm.has_turns) for one in both
    )
    return Steered(prompt, plain, steered, both[1].cost(runner, hooks))


def side_by_side(
    book: Codebook,
    prompt: str | Chat,
    channels: list[str],
    sigmas: float | None,
    count: int,
    temperature: float,
    seed: int,
    nats: float = NATS,
) -> Steered:
    """Without `sigmas`, the push costs `nats` on what follows this prompt."""
    if sigmas is None:
        pushes = one_sigma(book, channels)
        sigmas = find_size(Runner(book.model), pushes, nats, None, prompt, temperature)
    hooks = steer(book, channels, sigmas, None, None, None, None)
    both = continue_both(book.model, prompt, hooks, count, temperature, seed)
    labels = {entry.id: entry.caption for entry in book.entries(channels)}
    return replace(both, channels=labels, sigmas=sigmas)
