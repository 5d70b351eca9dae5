"""One pass over the fit text that gathers second moments at every boundary at once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from babel_lens.fitting.draft import Draft
from babel_lens.fitting.mix import Piece
from babel_lens.host import require_finite
from babel_lens.jobs.journal import Journal
from babel_lens.maths.algebra import Moments
from babel_lens.maths.stats import generator


class StreamMoments:
    """Of each token's embedding and, at each boundary, of its state and of any gradient."""

    def __init__(self, boundaries: int, d_model: int, gradients: bool = True) -> None:
        def each(count: int) -> list[Moments]:
            return [Moments.empty(d_model, d_model) for _ in range(count)]

        self.token, self.states = Moments.empty(d_model, d_model), each(boundaries)
        self.token_by_state, self.fisher = each(boundaries), each(boundaries * gradients)

    def sums(self) -> dict[str, Tensor]:
        parts = [self.token, *self.states, *self.token_by_state, *self.fisher]
        return {str(number): part.sums for number, part in enumerate(parts)}

    def update(
        self, embedding: Tensor, states: list[Tensor], gradients: Sequence[Tensor] = ()
    ) -> None:
        self.token.add(embedding, embedding)
        for boundary, state in enumerate(states):
            self.token_by_state[boundary].add(embedding, state)
            self.states[boundary].add(state, state)
        for fisher, gradient in zip(self.fisher, gradients, strict=True):
            # Each token of a piece counts alike, however steep the model is on that kind of text.
            g = gradient / gradient.square().sum(-1).mean().sqrt().clamp(min=1e-20)
            fisher.add(g, g)


def gather_moments(draft: Draft, pieces: list[Piece], seed: int, journal: Journal) -> StreamMoments:
    """The Fisher matrix is the second moment of the gradient of log p(a sampled next token)."""
    runner, host = draft.runner, draft.runner.host
    moments = StreamMoments(len(host.boundaries), host.d_model)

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

    journal.add_up("moments", moments.sums(), len(pieces), add)
    return moments
