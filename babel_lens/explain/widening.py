"""Fitting task channels: the dark directions whose loss costs some behaviours most."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from babel_lens._jobs import storage
from babel_lens._jobs.progress import track
from babel_lens._maths.kernels import full_precision, gram, linear
from babel_lens._maths.stats import whole_number
from babel_lens._model import Runner
from babel_lens.codebook import Codebook, fisher_of
from babel_lens.codec.boundary import BoundaryCodec
from babel_lens.codec.words import whitener_of
from babel_lens.data.pairs import Pairs
from babel_lens.errors import BabelError
from babel_lens.explain.questions import ask_pairs, batches, is_right
from babel_lens.lexicon.tasks import TaskAxes

FEWEST = 2  # a description is tested against random mixes of a boundary's task channels
NEGLIGIBLE = 1e-3  # of one behaviour
ROTATION_STEPS = 200


@dataclass(frozen=True)
class PairStates:
    """One row for each token of both prompts of each pair."""

    boundaries: list[int]
    families: list[str]
    family: Int[Tensor, "row"]
    # 1 over its family's summed gap, and negative in the other prompt. It is 0 at position 0, and
    # in a pair that the model gets wrong.
    weight: Float[Tensor, "row"]
    partner: Int[Tensor, "row"]  # the row that plays its part in the pair's other prompt
    embeddings: Float[Tensor, "row d_model"]
    states: Float[Tensor, "row boundary d_model"]
    slopes: Float[Tensor, "row boundary d_model"]  # of the score


def states_of(book: Codebook, pairs: Pairs) -> PairStates:
    runner, lm, boundaries = Runner(book.model), book.lm, book.boundaries
    runner.require_stepwise()
    questions = [side for one in ask_pairs(lm, pairs) for side in (one, one.swapped())]
    lengths = torch.tensor([len(question.tokens) for question in questions])
    starts, owner = lengths.cumsum(0) - lengths, torch.repeat_interleave(lengths)
    scores, shape = torch.zeros(len(questions)), (len(owner), len(boundaries), lm.d_model)
    tables = torch.zeros(len(owner), lm.d_model), torch.zeros(shape), torch.zeros(shape)
    for batch in track(list(batches(lm, questions)), "pairs"):
        recording = runner.record(batch.tokens, stop=min(boundaries))
        with torch.enable_grad():
            every = runner.differentiable(recording)
            found = batch.score(runner.head, every[lm.n_layers])
            states = [every[b] for b in boundaries]
            slopes = torch.autograd.grad(found.sum(), states)
        scores[batch.numbers] = found.detach().cpu()
        row, position = batch.mask.cpu().nonzero().T
        parts = recording.embedding, torch.stack(states, 2).detach(), torch.stack(slopes, 2)
        for table, part in zip(tables, parts, strict=True):
            table[starts[batch.numbers][row] + position] = lm.centre(part[batch.mask]).float().cpu()

    gaps = (scores[0::2] - scores[1::2]) * is_right(scores[0::2], scores[1::2])
    numbers = {family: number for number, family in enumerate(pairs.families)}
    family = torch.tensor([numbers[pair.family] for pair in pairs])
    weight = torch.where(gaps > 0, 1 / family.bincount(gaps)[family], 0)[owner // 2]
    weight = (weight * (1 - 2 * (owner % 2))).index_fill(0, starts, 0)
    if not weight.any():
        raise BabelError("The model gets none of these pairs right, or they are single tokens.")
    partner = [starts[n ^ 1] + torch.tensor(one.partner) for n, one in enumerate(questions)]
    rows = family[owner // 2], weight, torch.cat(partner), *tables
    return PairStates(boundaries, list(numbers), *rows)


def fit_axes(
    maps: BoundaryCodec, fisher: Tensor, rows: PairStates, boundary: int, count: int, paired: bool
) -> TaskAxes:
    """With g a score's slope and e the dark part, a score loses g . e, to first order.

    So reading the eigenvectors of the weighted sum of g e^T + e g^T wins back most. If `paired`,
    a pair's prompts share their mean slope, and only the difference of their dark parts counts.
    The directions are orthogonal under the Fisher metric, so reading them should not raise a KL.
    """
    states, slope = (x[:, rows.boundaries.index(boundary)] for x in (rows.states, rows.slopes))
    dark = states - maps.reconstruct(states, rows.embeddings)
    slope = slope * rows.weight[:, None]
    if paired:
        dark = (dark - dark[rows.partner]) / 2
    into, back = dark_coordinates(maps, fisher)
    lost = back.T @ gram(slope, dark).float() @ into.T
    worth, axes = torch.linalg.eigh((lost + lost.T).double() / 2)
    count = min(count, max(FEWEST, int((worth.abs() > NEGLIGIBLE).sum())), len(into) // 2)
    axes = axes[:, worth.abs().argsort(descending=True)[:count]].float()

    slope, dark = linear(slope, axes.T @ back.T), linear(dark, axes.T @ into)
    together, sizes = rows.family.argsort(stable=True), rows.family.bincount().tolist()
    members = zip(slope[together].split(sizes), dark[together].split(sizes), strict=True)
    by_family = torch.stack([slopes.T @ parts for slopes, parts in members])
    rotation, shares = one_behaviour_each((by_family + by_family.mT) / 2)
    strength, family = shares.abs().max(0)
    order = sorted(range(count), key=lambda n: (family[n], -strength[n]))
    axes, served = axes @ rotation[:, order], [rows.families[family[n]] for n in order]
    found = TaskAxes(axes.T @ into, axes.T @ back.T, torch.zeros(count), served)
    values = linear(states - maps.mean, found.read)[rows.weight != 0]
    spread = values.std(0).clamp(min=1e-4 * found.read.norm(dim=1))
    sign = torch.where((values - values.mean(0)).pow(3).mean(0) < 0, -1, 1)  # towards the long tail
    return found.rescaled(sign / spread, values.mean(0))


def dark_coordinates(
    maps: BoundaryCodec, fisher: Tensor
) -> tuple[Float[Tensor, "dark d_model"], Float[Tensor, "d_model dark"]]:
    """Maps into and back from whitened coordinates of all that `maps` do not read."""
    read, whitener = maps.read.double(), whitener_of(fisher).double()
    inverse = torch.linalg.inv(whitener)
    axes = torch.linalg.qr((read @ inverse).T, mode="complete").Q[:, len(read) :]
    into = axes.T @ whitener
    return (into - into @ maps.write.double() @ read).float(), (inverse @ axes).float()


def one_behaviour_each(
    matrices: Float[Tensor, "family task task"],
) -> tuple[Float[Tensor, "task task"], Float[Tensor, "family task"]]:
    """The rotation that makes the matrices most nearly diagonal together, and their diagonals.

    A diagonal holds the share of a behaviour that each channel carries. This raises their squares.
    """
    rotation = torch.eye(matrices.shape[1])
    for _ in range(ROTATION_STEPS):
        shares = (matrices @ rotation * rotation).sum(1, keepdim=True)
        # The second term steadies the climb where shares have both signs.
        uphill = (matrices @ rotation * shares).sum(0) + rotation * shares.square().sum(0)
        left, _, right = torch.linalg.svd(uphill + 1e-12 * rotation)
        rotation = left @ right
    return rotation, (matrices @ rotation * rotation).sum(1)


@full_precision()
def widen(book: Codebook, pairs: Pairs, count: int, afresh: bool) -> Codebook:
    count = whole_number(count, "channels", least=FEWEST)
    rows, axes = states_of(book, pairs), {}
    for b in book.boundaries:
        maps = (book.maps(b) if afresh else book.widened(b)).to("cpu")
        fisher = fisher_of(book, b)
        new = fit_axes(maps, fisher, rows, b, count - count // 4, paired=True)
        # Most channels carry what differs within a pair. Losing what its prompts share can still
        # make the model overreact to that difference, so the last quarter make up for it.
        if count // 4:
            new += fit_axes(new.beside(maps), fisher, rows, b, count // 4, paired=False)
        axes[b] = new
    return book.with_tasks(storage.digest([list(pairs), count]), axes, afresh)
