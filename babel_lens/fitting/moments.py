"""One pass over the fit text that gathers second moments at several boundaries at once."""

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

    def __init__(self, boundaries: Sequence[int], d_model: int, gradients: bool = True) -> None:
        def each(wanted: Sequence[int]) -> dict[int, Moments]:
            return {b: Moments.empty(d_model, d_model) for b in wanted}

        self.token, self.states = Moments.empty(d_model, d_model), each(boundaries)
        self.token_by_state, self.fisher = each(boundaries), each(boundaries if gradients else [])

    def sums(self) -> dict[str, Tensor]:
        kinds = self.states, self.token_by_state, self.fisher
        parts = [self.token, *(part for kind in kinds for part in kind.values())]
        return {str(number): part.sums for number, part in enumerate(parts)}

    def update(
        self, embedding: Tensor, states: list[Tensor], gradients: Sequence[Tensor] = ()
    ) -> None:
        self.token.add(embedding, embedding)
        for boundary, state in zip(self.states, states, strict=True):
            self.token_by_state[boundary].add(embedding, state)
            self.states[boundary].add(state, state)
        for fisher, gradient in zip(self.fisher.values(), gradients, strict=True):
            # Each token of a piece counts alike, however steep the model is on that kind of text.
            g = gradient / gradient.square().sum(-1).mean().sqrt().clamp(min=1e-20)
            fisher.add(g, g)


def gather_moments(
    draft: Draft, pieces: list[Piece], boundaries: list[int], seed: int, journal: Journal
) -> StreamMoments:
    """The Fisher matrix is the second moment of the gradient of log p(a sampled next token)."""
    runner, host = draft.runner, draft.runner.host
    moments = StreamMoments(boundaries, host.d_model)

    def add(number: int) -> None:
        first, last = boundaries[0], boundaries[-1]
        trace = runner.record(pieces[number].tokens, stop=first, keep=())
        with torch.enable_grad():
            states = runner.differentiable(trace, last)
            rng = generator(seed, "fisher", number)
            score = draft.sampled_log_prob(draft.tail(states[last], last, trace), rng)
            gradients = torch.autograd.grad(score, [states[b] for b in boundaries])
        for boundary, state in states.items():
            require_finite(state, f"at {host.site(boundary)}")
        centred = [host.centre(states[b].detach()) for b in boundaries]
        moments.update(host.centre(trace.embedding), centred, gradients)

    journal.add_up("moments", moments.sums(), len(pieces), add, "moments")
    return moments
