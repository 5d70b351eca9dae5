"""Linear probes: is a label readable from the mean state over a span of tokens?"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Protocol

import numpy as np
import scipy.stats
import torch
from jaxtyping import Bool, Int
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from babel_lens._maths.stats import Estimate, bootstrap, derive_seed
from babel_lens.data.splits import token_hash
from babel_lens.errors import BabelError
from babel_lens.findings import Finding

NULLS = 999
FOLDS = 4
PLANT_SIZES = (0.05, 0.1, 0.2, 0.4, 0.8)  # root mean square over features, in their deviations
PLANT_ANGLES = (1.6, 0.8, 0.4, 0.2, 0.1, 0.05)  # in radians


class Stream(Protocol):
    """All that a probe asks of a `Bench`. Supply it yourself to probe any other model's states."""

    @property
    def boundary(self) -> int: ...
    @property
    def seed(self) -> int: ...
    def states(self, tokens: Tensor, *, mask: Tensor | None = None) -> Tensor: ...


@dataclass(frozen=True)
class Examples:
    """Labelled rows. Those of one cluster, such as one pair of names, are resampled together.

    `tokens` are ids, with any attention `mask`. The states over each row's `span` are averaged.
    `labels` are true or false, and `clusters` are numbers.
    """

    tokens: Int[Tensor, "row pos"]
    span: Bool[Tensor, "row pos"]  # the tokens whose states are averaged; never padding
    labels: Bool[Tensor, "row"]
    clusters: Int[Tensor, "row"]
    mask: Tensor | None = None

    def __post_init__(self) -> None:
        if not all(map(torch.is_tensor, (self.tokens, self.span, self.labels, self.clusters))):
            raise BabelError("Give tokens, spans, labels and clusters as tensors.")
        shape = self.tokens.shape
        if self.span.shape != shape or {self.labels.shape, self.clusters.shape} != {shape[:1]}:
            raise BabelError("Give each row a span shaped like its tokens, a label and a cluster.")
        on_padding = self.mask is not None and (self.span.cpu() > self.mask.cpu()).any()
        if on_padding or not self.span.any(1).all():
            raise BabelError("Every row's span must hold a token, and no padding.")
        if set(self.labels.long().tolist()) != {0, 1} or len(self.clusters.unique()) < FOLDS:
            raise BabelError(f"Labels must be both true and false, in {FOLDS} clusters or more.")

    def features(self, bench: Stream) -> np.ndarray:
        """Each row's mean state over its span, at the boundary of `bench`."""
        states = bench.states(self.tokens, mask=self.mask).cpu()
        span = self.span.bool().cpu()[..., None]
        return (torch.where(span, states, 0).sum(1) / span.sum(1)).double().numpy()


def scores(train: np.ndarray, labels: np.ndarray, test: np.ndarray) -> np.ndarray:
    """A ridge probe on standardised features. Its penalty is fixed: nothing is tuned."""
    probe = make_pipeline(StandardScaler(), RidgeClassifier(alpha=train.shape[1]))
    return probe.fit(train, labels).decision_function(test)


def auc(scored: np.ndarray, labels: np.ndarray, clusters: np.ndarray) -> Estimate:
    """With an interval from resampling clusters."""
    member = (clusters[:, None] == np.unique(clusters)).astype(float)
    positive, negative = member[labels], member[~labels]
    wins = positive.T @ (np.sign(scored[labels][:, None] - scored[~labels]) + 1) / 2 @ negative

    def statistic(drawn: np.ndarray, axis: int) -> np.ndarray:
        counts = np.apply_along_axis(np.bincount, axis, drawn.astype(int), minlength=len(wins))
        pairs = (counts @ positive.sum(0)) * (counts @ negative.sum(0))
        return np.where(pairs > 0, (counts @ wins * counts).sum(-1) / pairs.clip(min=1), 0.5)

    return bootstrap(statistic, np.arange(len(wins)))


def shuffled_aucs(
    scored: np.ndarray, labels: np.ndarray, clusters: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Labels are shuffled inside clusters or, if each cluster has one label, between clusters."""
    names, first, place = np.unique(clusters, return_index=True, return_inverse=True)
    if (labels == labels[first][place]).all():
        drawn = rng.permuted(np.tile(labels[first], (NULLS, 1)), axis=1)[:, place]
    else:
        drawn = np.tile(labels, (NULLS, 1))
        for name in names:
            drawn[:, clusters == name] = rng.permuted(drawn[:, clusters == name], axis=1)
    count = drawn.sum(1)
    wins = drawn @ scipy.stats.rankdata(scored) - count * (count + 1) / 2
    return wins / (count * (len(labels) - count))


def rotated(rows: np.ndarray, planes: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Turn each row by its angle, in each plane. A plane is u + iv, for orthonormal u and v."""
    turn = np.exp(1j * angles)[:, None] - 1
    return rows + ((rows @ planes * turn) @ planes.conj().T).real


@dataclass(frozen=True)
class Probe:
    """Train on one family of examples and test on another. The value is the AUC.

    `ceiling` is the AUC within the test family, across clusters. `detectable` is the smallest
    planted signal that this probe finds: a chance result says that there is none so large.
    With `rotation`, `detectable angle` is the same for a code that turns the state and adds
    nothing. A linear probe sees such a code only as far as it moves the states' mean.

    `train` and `test` are the two families, and `subject` names the finding.
    """

    subject: str
    train: Examples
    test: Examples
    rotation: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if set(map(token_hash, self.train.tokens)) & set(map(token_hash, self.test.tokens)):
            raise BabelError("The training and test examples share a row. Keep the families apart.")

    def __call__(self, bench: Stream) -> Iterator[Finding]:
        rng = np.random.default_rng(derive_seed(bench.seed, "probe", bench.boundary))
        x, new = self.train.features(bench), self.test.features(bench)
        y, truth = self.train.labels.bool().cpu().numpy(), self.test.labels.bool().cpu().numpy()
        clusters = self.test.clusters.cpu().numpy()
        within = [  # each fold by itself, since their probes' scores are on different scales
            roc_auc_score(truth[held], scores(new[seen], truth[seen], new[held]))
            for seen, held in StratifiedGroupKFold(FOLDS).split(new, truth, clusters)
            if len(set(truth[seen])) == len(set(truth[held])) == 2
        ]

        # Plants follow shuffled labels, so that the real signal is no help in finding them.
        fake, fake_truth = rng.permutation(y), rng.permutation(truth)
        plant = rng.standard_normal(x.shape[1]) * x.std(0)

        def is_found(planted: Callable[[np.ndarray, np.ndarray], np.ndarray], size: float) -> bool:
            found = scores(planted(x, size * fake), fake, planted(new, size * fake_truth))
            return (auc(found, fake_truth, clusters).low or 0) > 0.5

        finds_signal = partial(is_found, lambda rows, sizes: rows + np.outer(sizes, plant))
        scored = scores(x, y, new)
        notes: dict[str, float | str] = {
            "ceiling": float(np.mean(within)) if within else "none",
            "detectable": next(filter(finds_signal, PLANT_SIZES), "none"),
        }
        null = shuffled_aucs(scored, truth, clusters, rng)
        if self.rotation:
            half = x.shape[1] // 2
            axes = np.linalg.qr(rng.standard_normal((x.shape[1], 2 * half)))[0]
            planes = axes[:, :half] + 1j * axes[:, half:]
            finds_turn = partial(is_found, lambda rows, angles: rotated(rows, planes, angles))
            # Every larger angle must be found too, so that one lucky draw certifies nothing.
            notes["detectable angle"] = min(takewhile(finds_turn, PLANT_ANGLES), default="none")
        yield Finding(self.subject, auc(scored, truth, clusters), null.tolist(), notes)
