"""One pass over the fit text that gathers second moments at every boundary at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens import workers
from babel_lens.fitting.draft import Draft
from babel_lens.fitting.mix import Piece
from babel_lens.host.kernels import gram
from babel_lens.host.model import require_finite
from babel_lens.journal import Journal
from babel_lens.progress import track
from babel_lens.stats import generator

SAVE_EVERY = 32  # pieces


@dataclass
class Moments:
    """Sums over tokens, in float64. u is the embedding with a 1 appended, and h the state."""

    uu: Float[Tensor, "d_input d_input"]
    uh: Float[Tensor, "boundary d_input d_model"]
    hh: Float[Tensor, "boundary d_model d_model"]
    fisher: Float[Tensor, "boundary d_model d_model"]

    @classmethod
    def empty(cls, boundaries: int, d: int) -> "Moments":
        shapes = [(d + 1, d + 1), (boundaries, d + 1, d), (boundaries, d, d), (boundaries, d, d)]
        return cls(*(torch.zeros(shape, dtype=torch.float64) for shape in shapes))

    def update(
        self, embedding: Tensor, states: list[Tensor], gradients: Sequence[Tensor] = ()
    ) -> None:
        u = torch.nn.functional.pad(embedding.flatten(0, -2), (0, 1), value=1)
        self.uu += gram(u, u)
        for boundary, state in enumerate(states):
            h = state.flatten(0, -2)
            self.uh[boundary] += gram(u, h)
            self.hh[boundary] += gram(h, h)
        for boundary, gradient in enumerate(gradients):
            g = gradient.flatten(0, -2)
            # Each token of a piece counts alike, however steep the model is on that kind of text.
            g = g / g.square().sum(-1).mean().sqrt().clamp(min=1e-20)
            self.fisher[boundary] += gram(g, g)


def accumulate(
    journal: Journal, name: str, sums: dict[str, Tensor], count: int, add: Callable[[int], None]
) -> None:
    """Have `add` put each of `count` pieces into `sums`, which start at zero, exactly once.

    Each worker of each run keeps its own running sums, and notes which pieces they hold. So a rerun
    with any number of workers goes on from all of them.
    """
    earlier, done = journal.names(f"{name}-"), set()
    for step in earlier:
        done |= set(journal.tensors(step, dict)["pieces"].tolist())
    workers.wait()  # nobody writes before all have seen the same files
    own = workers.own([number for number in range(count) if number not in done])
    for turn, number in enumerate(track(own, name), 1):
        add(number)
        if turn % SAVE_EVERY == 0 or turn == len(own):
            journal.keep(f"{name}-{own[0]}", sums | {"pieces": torch.tensor(own[:turn])})
    workers.add_up(list(sums.values()))
    for step in earlier:
        saved = journal.tensors(step, dict)
        for key, total in sums.items():
            total += saved[key]


def gather_moments(draft: Draft, pieces: list[Piece], seed: int, journal: Journal) -> Moments:
    """The Fisher matrix is the second moment of the gradient of log p(a sampled next token)."""
    runner, host = draft.runner, draft.runner.host
    moments = Moments.empty(len(host.boundaries), host.d_model)

    def add(number: int) -> None:
        trace = runner.start(pieces[number].tokens)
        with torch.enable_grad():
            states = [trace.states[0].clone().requires_grad_()]
            for index in range(host.n_layers):
                states.append(runner.block(index, states[-1], trace))
            score = draft.sampled_log_prob(states[-1], generator(seed, "fisher", number))
            gradients = torch.autograd.grad(score, states)
        for boundary, state in enumerate(states):
            require_finite(state, f"at {host.site(boundary)}")
        centred = [host.centre(state.detach()) for state in states]
        moments.update(host.centre(trace.embedding), centred, gradients)

    accumulate(journal, "moments", vars(moments), len(pieces), add)
    return moments
