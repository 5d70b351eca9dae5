"""One prompt, continued plain and steered."""

from dataclasses import dataclass, field, replace
from functools import partial

from rich.table import Table

from babel_lens._display import tables
from babel_lens._model import Hooks, LanguageModel, Model, generate
from babel_lens.codebook import Codebook
from babel_lens.meter.meter import Meter
from babel_lens.steer.channels import dosed, steer
from babel_lens.steer.dose import NATS

TOP_K = 40


@dataclass(frozen=True)
class Steered(tables.Shown):
    """A prompt's two continuations. The push was by `sigmas` on `channels`, or by a `concept`."""

    prompt: str
    plain: str
    steered: str
    kl: float  # of the push, per token of the plain text
    channels: dict[str, str] = field(default_factory=dict)  # id -> label
    sigmas: float | None = None
    concept: str | None = None

    def __rich__(self) -> Table:
        pushed = f"Towards {self.concept}"
        if self.sigmas is not None:
            channels = ", ".join(f"{key} ({label})" for key, label in self.channels.items())
            pushed = f"{self.sigmas:+.3g} sigmas on {channels}"
        title = f"{pushed}, at a cost of {self.kl:.2f} nats per token"
        row = [self.prompt + self.plain, self.prompt + self.steered]
        return tables.table(title, ["plain", "steered"], [row])


def continue_both(
    model: Model, prompt: str, hooks: Hooks, count: int, temperature: float, seed: int
) -> Steered:
    sample = partial(
        generate, max_new_tokens=count, temperature=temperature, top_k=TOP_K, seed=seed
    )
    texts = [sample(model, prompt, used) for used in ([], hooks)]
    plain, steered = (LanguageModel(model).tokenizer.decode(text[0, -count:]) for text in texts)
    return Steered(prompt, plain, steered, Meter(model, texts[0]).kl(hooks).mean)


def side_by_side(
    book: Codebook,
    prompt: str,
    channels: list[str],
    sigmas: float | None,
    count: int,
    temperature: float,
    seed: int,
    nats: float = NATS,
) -> Steered:
    """Without `sigmas`, the push is by `nats`."""
    if sigmas is None:
        pushes, dose = dosed(book, channels, nats)
        hooks, sigmas = dose.hooks(book.lm, pushes), dose.size
    else:
        hooks = steer(book, channels, sigmas, None, None, None, None)
    both = continue_both(book.model, prompt, hooks, count, temperature, seed)
    labels = {entry.id: entry.label for entry in book.entries(channels)}
    return replace(both, channels=labels, sigmas=sigmas)
