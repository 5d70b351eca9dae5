"""From the stream's moments to a codec of any rank: a closed form, then steps against the KL."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._jobs.job import Journal
from babel_lens._jobs.progress import track
from babel_lens._maths.algebra import Moments, damped, ridge, roots, solve, stream_axes
from babel_lens._maths.kernels import linear
from babel_lens._maths.stats import generator
from babel_lens._model import Recording, require_finite
from babel_lens.codec.boundary import BoundaryCodec
from babel_lens.data.recipe import BasisSettings, RefineSettings
from babel_lens.fit.gradients import RoughGradients
from babel_lens.fit.mix import Piece

# How fast the token term learns, beside the read and write maps. Its bias has far to go: dropping
# the dark part shortens the state, which the model's norms notice, and a constant can make it up.
TOKEN_GAIN = 0.4
BIAS_GAIN = 40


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
    rough: RoughGradients, pieces: list[Piece], boundaries: list[int], seed: int, journal: Journal
) -> StreamMoments:
    """The Fisher matrix is the second moment of the gradient of log p(a sampled next token)."""
    runner, lm = rough.runner, rough.runner.lm
    moments = StreamMoments(boundaries, lm.d_model)

    def add(number: int) -> None:
        first, last = boundaries[0], boundaries[-1]
        recording = runner.record(pieces[number].tokens, stop=first, keep=())
        with torch.enable_grad():
            states = runner.differentiable(recording, last)
            rng = generator(seed, "fisher", number)
            score = rough.sampled_log_prob(rough.tail(states[last], last, recording), rng)
            gradients = torch.autograd.grad(score, [states[b] for b in boundaries])
        for boundary, state in states.items():
            require_finite(state, f"at {lm.site(boundary)}")
        centred = [lm.centre(states[b].detach()) for b in boundaries]
        moments.update(lm.centre(recording.embedding), centred, gradients)

    journal.add_up("moments", moments.sums(), len(pieces), add, "moments")
    return moments


@dataclass(frozen=True)
class Basis:
    """A full basis of the stream, most valuable axis first.

    With S the covariance that the token term leaves, F the Fisher matrix and U the eigenvectors of
    F^1/2 S F^1/2, read = U^T F^1/2 and write = F^-1/2 U. If F were the same at every token, the
    first k axes would give the least KL, and it would be proportional to the other axes' `cost`.
    """

    mean: Float[Tensor, "d_model"]
    read: Float[Tensor, "axis d_model"]
    write: Float[Tensor, "d_model axis"]
    cost: Float[Tensor, "axis"]
    token_weight: Float[Tensor, "d_model d_model"]
    token_mean: Float[Tensor, "d_model"]
    token_whitener: Float[Tensor, "d_model d_model"]


@dataclass(frozen=True)
class TokenFit:
    """A ridge fit of the state to the token's embedding, in float64."""

    mean: Float[Tensor, "d_model"]
    token_mean: Float[Tensor, "d_model"]
    weight: Float[Tensor, "d_model d_model"]
    token_covariance: Float[Tensor, "d_model d_model"]
    covariance: Float[Tensor, "d_model d_model"]
    left: Float[Tensor, "d_model d_model"]  # the covariance of what the fit leaves


def fit_token_term(moments: StreamMoments, boundary: int, share: float) -> TokenFit:
    token, state = moments.token, moments.states[boundary]
    ee, eh, hh = token.covariance, moments.token_by_state[boundary].covariance, state.covariance
    weight = ridge(ee, eh, share=share).T
    left = hh - weight @ eh - (weight @ eh).T + weight @ ee @ weight.T
    return TokenFit(state.mean, token.mean, weight, ee, hh, left)


def solve_basis(
    moments: StreamMoments, boundary: int, settings: BasisSettings, centred: bool
) -> Basis:
    fit = fit_token_term(moments, boundary, settings.ridge)
    space = stream_axes(len(fit.mean), centred)
    root, inverse_root = roots(
        damped(space.T @ moments.fisher[boundary].product @ space, settings.damping)
    )
    cost, axes = torch.linalg.eigh(root @ space.T @ fit.left @ space @ root)
    cost, axes = cost.flip(0), axes.flip(1)
    parts = (
        fit.mean,
        axes.T @ root @ space.T,
        space @ inverse_root @ axes,
        cost.clamp(min=1e-9 * cost[0].item()),
        fit.weight,
        fit.token_mean,
        roots(damped(fit.token_covariance, 0.1))[1],
    )
    return Basis(*(part.float() for part in parts))


class Family:
    """Codecs of every rank at one boundary: a basis, plus corrections that can be trained.

    The corrections start at zero. They act on inputs of unit variance and are scaled to the size of
    the error, so one learning rate suits every boundary of every model.
    """

    def __init__(self, basis: Basis, rank: int, device: torch.device) -> None:
        self.basis = basis = Basis(*(tensor.to(device) for tensor in vars(basis).values()))
        axes, d = basis.read.shape
        self.unit = basis.cost[min(rank, axes - 1) :].mean().sqrt()
        self.gain = self.unit / basis.cost.sqrt().clamp(min=self.unit)
        shapes = [(axes, axes), (axes, axes), (axes, d), (axes,)]
        self.corrections = [torch.zeros(s, device=device, requires_grad=True) for s in shapes]

    def _maps(self, rank: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Read, write, and the token term's change and bias, all in the basis's coordinates."""
        to_read, to_write, to_token, to_bias = self.corrections
        first = torch.eye(len(self.gain), device=self.gain.device)[:rank]
        read = first + to_read[:rank] * self.gain
        write = first.T + to_write[:, :rank] * self.gain[:rank]
        # Each end is free to move; this puts read @ write back to the identity.
        read = solve(read @ write, read)
        return read, write, self.unit * TOKEN_GAIN * to_token, self.unit * BIAS_GAIN * to_bias

    def errors(self, rank: int, states: Tensor, embeddings: Tensor) -> Tensor:
        """Reconstruction minus state, differentiable in the corrections."""
        basis, (read, write, token, bias) = self.basis, self._maps(rank)
        embeddings = embeddings - basis.token_mean
        left = linear(states - basis.mean - linear(embeddings, basis.token_weight), basis.read)
        left = left - linear(linear(embeddings, basis.token_whitener), token, bias)
        return linear(linear(linear(left, read), write) - left, basis.write)

    @torch.no_grad()
    def maps(self, rank: int) -> BoundaryCodec:
        basis, (read, write, token, bias) = self.basis, self._maps(rank)
        weight = basis.token_weight + linear(linear(basis.write, token.T), basis.token_whitener)
        weight = weight.half().float()  # as it will be stored, so that what is scored is what ships
        read, write = read @ basis.read, basis.write @ write
        return BoundaryCodec(
            basis.mean, read, write, weight, basis.write @ bias - weight @ basis.token_mean
        )


@dataclass
class Example:
    recording: Recording
    regime: int | None
    target: Tensor
    state: Tensor  # at the pool's current boundary


class Pool:
    """The text that refinement sees. It is run clean once, then moved up a boundary at a time."""

    def __init__(self, rough: RoughGradients, pieces: list[Piece]) -> None:
        self.rough, self.boundary, self.examples = rough, 0, []
        for piece in track(pieces, "clean targets"):
            recording = rough.runner.start(piece.tokens)
            with torch.no_grad():
                target = rough.target(rough.tail(recording.states[0], 0, recording))
            self.examples.append(Example(recording, piece.regime, target, recording.states[0]))

    @torch.no_grad()
    def advance(self, boundary: int) -> None:
        for index in range(self.boundary, boundary):
            for example in self.examples:
                example.state = self.rough.runner.block(index, example.state, example.recording)
        self.boundary = boundary


class Refiner:
    """Adam on one family's corrections, since the closed form only approximates the KL.

    Each example is seen once.
    """

    def __init__(self, family: Family, pool: Pool, settings: RefineSettings) -> None:
        self.family, self.pool, self.settings = family, pool, settings
        self.optimiser = torch.optim.Adam(family.corrections, betas=(0.8, 0.98))

    def run(self, steps: range, rank: int, emphasis: list[float]) -> None:
        """`emphasis` weighs each of the corpus's regimes; other text has weight 1."""
        total, examples = self.settings.steps, self.pool.examples
        for step in steps:
            batch = examples[step * len(examples) // total : (step + 1) * len(examples) // total]
            if batch:
                self.optimiser.param_groups[0]["lr"] = self.settings.rate * min(
                    1, 1.5 * (1 - step / total)
                )
                self.optimiser.zero_grad()
                self._accumulate(batch, rank, emphasis)
                self.optimiser.step()

    @torch.enable_grad()
    def _accumulate(self, batch: list[Example], rank: int, emphasis: list[float]) -> None:
        rough, centre = self.pool.rough, self.pool.rough.runner.lm.centre
        states = torch.cat([centre(example.state).flatten(0, 1) for example in batch])
        embeddings = torch.cat(
            [centre(example.recording.embedding).flatten(0, 1) for example in batch]
        )
        errors = self.family.errors(rank, states, embeddings)
        slopes = []
        sizes = [example.recording.tokens.numel() for example in batch]
        for example, error in zip(batch, errors.detach().split(sizes), strict=True):
            edited = (example.state + error.view_as(example.state)).requires_grad_()
            last = rough.tail(edited, self.pool.boundary, example.recording)
            (slope,) = torch.autograd.grad(rough.kl(target=example.target, edited=last), edited)
            slopes.append(
                slope.flatten(0, 1) * (1 if example.regime is None else emphasis[example.regime])
            )
        errors.backward(torch.cat(slopes))
