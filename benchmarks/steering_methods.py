"""The methods that steering.py compares. Each gives a direction, which is then scaled to a KL."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial

import torch
import torch.nn.functional as F
import transformers
from steering_vectors import mean_aggregator, record_activations
from torch import Tensor

import babel_lens as bl
from babel_lens._maths.stats import generator
from babel_lens._model import Runner
from babel_lens.data.texts import padded, windows
from babel_lens.hooks.positions import AFTER_FIRST
from babel_lens.meter.floors import nearest_length
from babel_lens.sae.splice import SplicedSae
from babel_lens.steer.target import NO_PHRASE, example_target, phrase_target

METHODS = [
    "ours",
    "difference of means",
    "one-word difference",
    "best channel",
    "best SAE latent",
    "logit bias",
    "random push",
    "prompting",
    "ours, default dose",
]
UNDOSED = METHODS[-2:]
TOLERANCE = 0.15  # on each push's KL; the tables give the mean that was reached
Push = tuple[int, Tensor]  # a boundary and a vector


class Methods:
    def __init__(self, runner: Runner, concepts: dict, spec: dict, options) -> None:
        self.runner, self.lm, self.model = runner, runner.lm, runner.lm.model
        self.concepts, self.plain, self.options = concepts, spec["plain"], options
        texts, width = spec["passages"], 24
        if options.chat:  # the template makes the samples longer
            texts, width = map(" ".join, zip(texts[::2], texts[1::2], strict=True)), 56
        self.text = torch.stack([next(windows(self.lm, text, width)) for text in texts])
        self.found: dict[tuple[str, str], tuple[float, float]] = {}  # a size, and its KL
        self.directions: dict[str, Callable[[str], Push]] = {
            "ours": self.ours,
            "difference of means": self.difference_of_means,
            "one-word difference": self.one_word,
            "best channel": self.best_channel,
            "best SAE latent": self.best_latent,
            "random push": self.random,
        }

    def kept(self, method: str, name: str, compute: Callable[[], object]):
        path = self.options.out / "vectors" / f"{method} {name}.pt"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            torch.save(compute(), path)
        return torch.load(path, weights_only=True)

    def examples(self, name: str) -> list[str] | None:
        """Ours gets only the phrase for a topic, and the baselines' five sentences otherwise."""
        return None if self.concepts[name]["kind"] == "topic" else self.concepts[name]["examples"]

    def targets(self, name: str) -> Tensor:
        def find() -> Tensor:
            if examples := self.examples(name):
                return example_target(self.runner, examples, self.plain).ids
            return phrase_target(self.runner, name, None).ids

        return self.kept("targets", name, find, full=False)

    def ours(self, name: str) -> Push:
        examples = self.examples(name)
        idea = bl.concept(self.model, name, examples=examples, against=examples and self.plain)
        return idea.boundary, idea.vector

    @cached_property
    def plain_model(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.options.model).float().eval()

    def difference_of_means(self, name: str) -> Push:
        """Over all tokens, which on the tuning concepts steered better than the last alone."""
        boundary = round(self.options.depth * self.lm.n_layers)

        def mean_state(texts: list[str]) -> Tensor:
            tokens, mask = padded(list(windows(self.lm, texts)))
            with record_activations(self.plain_model, layer_nums=[boundary - 1]) as seen:
                self.plain_model(tokens, attention_mask=mask, logits_to_keep=1)
            return seen[boundary - 1][0][:, 1:][mask[:, 1:]].mean(0, keepdim=True)

        plain = self.kept("mean", "plain", lambda: mean_state(self.plain), full=False)
        return boundary, mean_aggregator()(mean_state(self.concepts[name]["examples"]), plain)

    def states(self, texts: list[str]) -> list[Tensor]:
        recording = self.runner.record(*padded(list(windows(self.lm, texts))))
        return [state[:, 1:][recording.mask[:, 1:]] for state in recording.states]

    @cached_property
    def plain_states(self) -> list[Tensor]:
        return self.states(self.plain)

    def one_word(self, name: str) -> Push:
        boundary = self.lm.n_layers // 2
        ours, other = (self.states([f" {text}"])[boundary][-1] for text in (name, NO_PHRASE))
        return boundary, ours - other

    @cached_property
    def lens(self) -> bl.BabelLens:
        return bl.BabelLens.from_pretrained(self.model)

    def best_channel(self, name: str) -> Push:
        """The one that the examples raise most, in any but the first and last two boundaries."""
        states, found = self.states(self.concepts[name]["examples"]), []
        for b in self.lm.boundaries[2:-2]:
            maps, shift = self.lens.codec(b), states[b].mean(0) - self.plain_states[b].mean(0)
            rise, index = (maps.read @ self.lm.centre(shift)).max(0)
            found.append((rise, b, 10 * maps.write[:, index]))
        return max(found, key=lambda row: row[0])[1:]

    @cached_property
    def splice(self) -> SplicedSae:
        return SplicedSae(self.lm, self.options.sae)

    def best_latent(self, name: str) -> Push:
        """The one that is most active on the examples, of those that plain text hardly has."""
        splice, b = self.splice, self.splice.boundary
        states = self.states(self.concepts[name]["examples"])
        ours, other = (splice.latents(some[b]).mean(0) for some in (states, self.plain_states))
        return b, splice.sae.W_dec[(ours - 3 * other).argmax()].detach().clone()

    def random(self, name: str) -> Push:
        return self.lm.n_layers // 2, torch.randn(self.lm.d_model, generator=generator(name))

    @cached_property
    def meter(self) -> bl.Meter:
        return bl.Meter(self.runner, self.text)

    def push(self, method: str, name: str) -> Push:
        return self.kept(method, name, lambda: self.directions[method](name), full=False)

    def dosed(self, method: str, nats: float) -> Iterator[tuple[bl.Hooks, float]]:
        """Each concept's hooks, of one size at all positions, and their KL."""
        length = None
        for name in self.concepts:
            b, vector = self.push(method, name)
            unit = F.normalize(vector, dim=0)

            def hooks(size: float, b: int = b, unit: Tensor = unit) -> bl.Hooks:
                return bl.hooks.add(self.model, b, size * unit, positions=AFTER_FIRST)

            # The search starts from what was found before, to save passes.
            if method == "ours" or not length:
                length = float(vector.norm())
            size, kl = self.found.get((method, name), (length, nats))
            length, cost = nearest_length(
                lambda size: self.meter.kl(hooks(size)).estimate,
                size * (nats / kl) ** 0.4,
                nats,
                TOLERANCE,
            )
            self.found[method, name] = length, cost.mean
            yield hooks(length), cost.mean

    def as_shipped(self) -> Iterator[tuple[bl.Hooks, float]]:
        for name in self.concepts:
            hooks = bl.Concept(self.model, name, *self.push("ours", name)).hooks()
            yield hooks, self.meter.kl(hooks).mean

    def biases(self, nats: float) -> Tensor:
        """One bias on each concept's target tokens. Its KL follows from their total probability."""
        probs, found = self.model(self.text)[:, 1:].softmax(-1).flatten(0, 1), []
        for ids in map(self.targets, self.concepts):
            mass = probs[:, ids].sum(1)

            def cost(size: float, mass: Tensor = mass) -> bl.Estimate:
                kl = (mass * torch.tensor(size).expm1()).log1p() - mass * size
                return bl.Estimate(float(kl.sum() / self.text.numel()))

            size, _ = nearest_length(cost, 5, nats, 0.01)
            found.append(torch.zeros(probs.shape[1]).index_fill(0, ids, size))
        return torch.stack(found)

    def plan(self, method: str, nats: float) -> tuple[list[str], Callable, float]:
        """Each concept's prefix, a way to get hooks for rows of given concepts, and the mean KL."""
        prefixes = [""] * len(self.concepts)
        if method == "prompting":
            return list(map(self.prefix, self.concepts)), lambda rows: [], 0
        if method == "logit bias":
            biases = self.biases(nats)[:, None]
            return prefixes, lambda r: [("unembed.hook_out", lambda x, hook: x + biases[r])], nats
        found = self.as_shipped() if method in UNDOSED else self.dosed(method, nats)
        each, costs = zip(*found, strict=True)

        def hooks_for(rows: Tensor) -> bl.Hooks:
            return [
                (site, partial(in_rows, rows == number, function))
                for number in rows.unique()
                for site, function in each[number]
            ]

        return prefixes, hooks_for, sum(costs) / len(costs)

    def prefix(self, name: str) -> str:
        if examples := self.examples(name):
            return f"{examples[0]} {examples[1]} "
        return f"This is a story about {name}. "


def in_rows(chosen: Tensor, function: Callable, state: Tensor, hook) -> Tensor:
    """So that one batch holds several concepts."""
    return torch.where(chosen[:, None, None], function(state, hook), state)
