"""One prompt, continued plain and steered."""

from dataclasses import dataclass
from functools import partial

from rich.table import Table

from babel_lens.bound.codec import Lens, bound_of
from babel_lens.bound.steering import steer
from babel_lens.display import tables
from babel_lens.host import generate
from babel_lens.measure.meter import Meter

TOP_K = 40


@dataclass(frozen=True)
class Steered(tables.Shown):
    prompt: str
    channels: dict[str, str]  # id -> label
    sigmas: float
    plain: str
    steered: str
    kl: float  # of the push, per token of the plain text

    def __rich__(self) -> Table:
        pushed = ", ".join(f"{key} ({label})" for key, label in self.channels.items())
        title = f"{self.sigmas:+g} sigmas on {pushed}, at a cost of {self.kl:.2f} nats per token"
        row = [self.prompt + self.plain, self.prompt + self.steered]
        return tables.table(title, ["plain", "steered"], [row])


def side_by_side(
    lens: Lens,
    prompt: str,
    channels: list[str],
    sigmas: float,
    count: int,
    temperature: float,
    seed: int,
) -> Steered:
    bound = bound_of(lens)
    hooks = steer(bound, channels, sigmas, None, None, None, None)
    sample = partial(
        generate, max_new_tokens=count, temperature=temperature, top_k=TOP_K, seed=seed
    )
    texts = [sample(bound.model, prompt, used) for used in ([], hooks)]
    plain, steered = (bound.host.tokenizer.decode(text[0, -count:]) for text in texts)
    labels = {entry.id: entry.label for entry in bound.entries(channels)}
    return Steered(
        prompt, labels, sigmas, plain, steered, Meter(bound.model, texts[0]).kl(hooks).mean
    )
