"""From the stream's moments to a codec of any rank: a closed form, then steps against the KL."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.optim import Adam

from babel_lens._jobs.job import Journal
from babel_lens._jobs.progress import track
from babel_lens._maths.algebra import Moments, damped, ridge, roots, solve, stream_axes
from babel_lens._maths.kernels import linear
from babel_lens._maths.stats import generator
from babel_lens._model import LanguageModel, Recording, require_finite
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


@dataclass
class Family:
    """Codecs of every rank at one boundary: a full basis, best axis first, and its corrections.

    With S the covariance that the token term leaves, F the Fisher matrix and U the eigenvectors of
    F^1/2 S F^1/2, read = U^T F^1/2 and write = F^-1/2 U. If F were the same at every token, the
    first k axes would give the least KL, and it would be proportional to the other axes' `cost`.

    The corrections start at zero, and can be trained. They act on inputs of unit variance and are
    scaled to the size of the error, so one learning rate suits every boundary of every model.
    """

    mean: Float[Tensor, "d_model"]
    read: Float[Tensor, "axis d_model"]
    write: Float[Tensor, "d_model axis"]
    cost: Float[Tensor, "axis"]
    token_weight: Float[Tensor, "d_model d_model"]
    token_mean: Float[Tensor, "d_model"]
    token_whitener: Float[Tensor, "d_model d_model"]

    def __post_init__(self) -> None:
        axes, d = self.read.shape
        shapes = [(axes, axes), (axes, axes), (axes, d), (axes,)]
        self.corrections = [self.read.new_zeros(shape, requires_grad=True) for shape in shapes]
        self.scale_for(axes // 4)

    def scale_for(self, rank: int) -> None:
        """Size the corrections to the error at this rank. Do so before they are trained."""
        self.unit = self.cost[min(rank, len(self.cost) - 1) :].mean().sqrt()
        self.gain = self.unit / self.cost.sqrt().clamp(min=self.unit)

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
        read, write, token, bias = self._maps(rank)
        embeddings = embeddings - self.token_mean
        left = linear(states - self.mean - linear(embeddings, self.token_weight), self.read)
        left = left - linear(linear(embeddings, self.token_whitener), token, bias)
        return linear(linear(linear(left, read), write) - left, self.write)

    @torch.no_grad()
    def maps(self, rank: int) -> BoundaryCodec:
        read, write, token, bias = self._maps(rank)
        weight = self.token_weight + linear(linear(self.write, token.T), self.token_whitener)
        weight = weight.half().float()  # as it will be stored, so that what is scored is what ships
        read, write = read @ self.read, self.write @ write
        return BoundaryCodec(
            self.mean, read, write, weight, self.write @ bias - weight @ self.token_mean
        )


def solve_basis(
    moments: StreamMoments, boundary: int, settings: BasisSettings, lm: LanguageModel
) -> Family:
    fit = fit_token_term(moments, boundary, settings.ridge)
    space = stream_axes(len(fit.mean), lm.centred)
    root, inverse_root = roots(
        damped(space.T @ moments.fisher[boundary].product @ space, settings.damping)
    )
    cost, axes = torch.linalg.eigh(root @ space.T @ fit.left @ space @ root)
    cost, axes = cost.flip(0), axes.flip(1)
    read, write = axes.T @ root @ space.T, space @ inverse_root @ axes
    cost = cost.clamp(min=1e-9 * cost[0].item())
    whitener = roots(damped(fit.token_covariance, 0.1))[1]
    parts = fit.mean, read, write, cost, fit.weight, fit.token_mean, whitener
    return Family(*(part.float().to(lm.device) for part in parts))


@dataclass
class Example:
    recording: Recording
    regime: int | None
    target: Tensor
    state: Tensor  # at the refiner's current boundary


class Refiner:
    """Steps on a family's corrections, since the closed form only approximates the KL.

    Its text is run clean once, then moved up a boundary at a time. A family sees each example once.
    """

    def __init__(
        self, rough: RoughGradients, pieces: list[Piece], settings: RefineSettings
    ) -> None:
        self.rough, self.settings = rough, settings
        self.boundary, self.examples = 0, []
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

    def run(
        self, family: Family, adam: Adam, steps: range, rank: int, emphasis: list[float]
    ) -> None:
        """`emphasis` weighs each of the corpus's regimes; other text has weight 1."""
        total, count = self.settings.steps, len(self.examples)
        for step in steps:
            if batch := self.examples[step * count // total : (step + 1) * count // total]:
                adam.param_groups[0]["lr"] = self.settings.rate * min(1, 1.5 * (1 - step / total))
                adam.zero_grad()
                self._backward(family, batch, rank, emphasis)
                adam.step()

    @torch.enable_grad()
    def _backward(
        self, family: Family, batch: list[Example], rank: int, emphasis: list[float]
    ) -> None:
        rough, centre = self.rough, self.rough.runner.lm.centre
        states = torch.cat([centre(one.state).flatten(0, 1) for one in batch])
        embeddings = torch.cat([centre(one.recording.embedding).flatten(0, 1) for one in batch])
        errors = family.errors(rank, states, embeddings)
        slopes = []
        sizes = [example.recording.tokens.numel() for example in batch]
        for example, error in zip(batch, errors.detach().split(sizes), strict=True):
            edited = (example.state + error.view_as(example.state)).requires_grad_()
            last = rough.tail(edited, self.boundary, example.recording)
            (slope,) = torch.autograd.grad(rough.kl(target=example.target, edited=last), edited)
            weight = 1 if example.regime is None else emphasis[example.regime]
            slopes.append(weight * slope.flatten(0, 1))
        errors.backward(torch.cat(slopes))
