"""The states of a text at a boundary: computed once for a model, and kept in memory and on disk."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from babel_lens._jobs import storage
from babel_lens._jobs.progress import track
from babel_lens._maths.algebra import damped
from babel_lens._model import CHUNK_TOKENS, Chat, LanguageModel, Runner, job_key
from babel_lens.data.texts import Texts, checked, own_chats, padded, shipped_documents, windows
from babel_lens.errors import BabelError

MEMORY, DISK = 2 * 2**30, 6 * 2**30  # bytes: for each model, and for all models together
CHATS = 64  # of a chat model's own
LONGEST_WORD = 8  # characters to a token, on average; more text is refused before it is tokenised
OUTLIER = 5  # times the median length; a token that attention rests on says nothing of its text
DAMPING = 0.3  # of the covariance, as a share of its mean eigenvalue
TINY = 1e-12  # a text of one token has no variance
CHUNK = 4096  # states that are widened to float32 at once


@dataclass(frozen=True)
class States:
    """Of each token but the first of some `rows`. As `units` and `lengths`, float16 holds any."""

    rows: list[Tensor]
    units: Float[Tensor, "token d_model"]
    lengths: Float[Tensor, "token"]

    def __getitem__(self, tokens: Tensor | list[int]) -> Float[Tensor, "chosen d_model"]:
        return self.units[tokens].float() * self.lengths[tokens, None]

    def along(self, reads: Float[Tensor, "*k d_model"]) -> Float[Tensor, "*k token"]:
        parts = [reads @ part.float().T for part in self.units.split(CHUNK)]
        return torch.cat(parts, -1) * self.lengths

    def sigmas(self, reads: Float[Tensor, "*k d_model"]) -> Float[Tensor, "*k token"]:
        variance = (reads @ self.covariance * reads).sum(-1, keepdim=True).clamp(min=TINY)
        return (self.along(reads) - reads @ self.mean[:, None]) / variance.sqrt()

    def place(self, token: int) -> tuple[list[int], int]:
        row, at = self.places[token].tolist()
        return self.rows[row].tolist(), at

    @cached_property
    def words(self) -> Int[Tensor, "token 5"]:
        """The ids of each token, and of two on either side of it."""
        return F.pad(torch.cat([row[1:] for row in self.rows]), (2, 2)).unfold(0, 5, 1)

    @cached_property
    def places(self) -> Int[Tensor, "token 2"]:
        """Each token's row, and its position there."""
        return padded(self.rows)[1][:, 1:].nonzero() + torch.tensor([0, 1])

    @cached_property
    def ordinary(self) -> Bool[Tensor, "token"]:
        """Not an outlier, nor in a beginning that an earlier row has too, as chats do."""
        seen, is_new = dict[tuple[int, int], int](), []
        for row in self.rows:
            beginning = -1
            for token in row[1:].tolist():
                is_new.append((beginning, token) not in seen)
                beginning = seen.setdefault((beginning, token), len(seen))
        return torch.tensor(is_new) & (self.lengths <= OUTLIER * self.lengths.median())

    @cached_property
    def mean(self) -> Float[Tensor, "d_model"]:
        return sum(part.sum(0) for part in self._parts(self.ordinary)) / self.ordinary.sum()

    @cached_property
    def covariance(self) -> Float[Tensor, "d_model d_model"]:
        centred = (part - self.mean for part in self._parts(self.ordinary))
        return sum(part.T @ part for part in centred) / self.ordinary.sum()

    @cached_property
    def precision(self) -> Float[Tensor, "d_model d_model"]:
        """It turns a change of state into the direction that tells it best from all other text."""
        floor = TINY * torch.eye(len(self.covariance))
        return damped(self.covariance + floor, DAMPING).inverse()

    @cached_property
    def oddness(self) -> Float[Tensor, "token"]:
        """Mahalanobis length, over its mean. An odd state lies far along every direction."""
        centred = (part - self.mean for part in self._parts(self.lengths >= 0))
        squares = torch.cat([(part @ self.precision * part).sum(1) for part in centred])
        sizes = squares.clamp(min=TINY).sqrt()
        return sizes / sizes[self.ordinary].mean()

    def _parts(self, chosen: Bool[Tensor, "token"]) -> Iterator[Float[Tensor, "chunk d_model"]]:
        return (self[part] for part in chosen.nonzero()[:, 0].split(CHUNK))


def states_of(runner: Runner, boundary: int, text: Texts | None) -> States:
    """A user's `text` never reaches the disk, and nothing is kept of a model with hooks on it."""
    lm, template = runner.lm, getattr(runner.lm.tokenizer, "chat_template", None)
    if is_default := text is None:
        text = runner.once(f"text {template}", lambda: default_text(lm))
    rows = _rows(lm, text)
    if runner.attached:
        return _computed(runner, rows, [boundary])[boundary]
    held: dict[str, States] = runner.once("passages", dict)
    key = storage.digest([runner.once("job key", lambda: job_key(lm)), [r.tolist() for r in rows]])
    names, size = [f"{key}-{b}.safetensors" for b in lm.boundaries], _bytes(lm, sum(map(len, rows)))
    found = held.pop(names[boundary], None)
    if found is None and is_default:
        found = _load(runner, rows, boundary, names[boundary])
    if found is None:  # one pass gives every boundary, so the nearest ones are kept too
        kept = sorted(lm.boundaries, key=lambda b: abs(b - boundary))[: MEMORY // size]
        _make_room(held, len(kept) * size)
        computed = {names[b]: one for b, one in _computed(runner, rows, kept[::-1]).items()}
        if is_default:
            _save(computed)
        found = computed.pop(names[boundary])
        held |= computed
    _make_room(held, size)
    return held.setdefault(names[boundary], found)


def default_text(lm: LanguageModel) -> Texts:
    texts: list[str | Chat] = [*shipped_documents()]
    texts += own_chats(lm, CHATS) if lm.has_turns else []
    return texts


def _bytes(lm: LanguageModel, tokens: int) -> int:
    return 2 * lm.d_model * tokens


def _rows(lm: LanguageModel, text: Texts) -> list[Tensor]:
    """Longest first, so that a batch holds little padding."""
    texts, rows, most = checked(text, "text"), [], MEMORY // _bytes(lm, 1)
    too_long = BabelError(f"The text is too long. Give at most {most:,} tokens for this model.")
    if sum(len(str(one)) for one in texts) > LONGEST_WORD * most:
        raise too_long
    for row in windows(lm, texts):
        rows.append(row)
        if (most := most - len(row)) < 0:
            raise too_long
    return sorted(rows, key=len, reverse=True)


def _batches(rows: list[Tensor]) -> Iterator[list[Tensor]]:
    while rows:
        count = max(1, CHUNK_TOKENS // len(rows[0]))
        yield rows[:count]
        rows = rows[count:]


def _computed(runner: Runner, rows: list[Tensor], boundaries: list[int]) -> dict[int, States]:
    lm, total, done = runner.lm, sum(len(row) - 1 for row in rows), 0
    found = {
        b: States(rows, torch.empty(total, lm.d_model, dtype=torch.float16), torch.empty(total))
        for b in boundaries
    }
    for batch in track(list(_batches(rows)), "reading the text"):
        tokens, mask = (part.to(lm.device) for part in padded(batch))
        if runner.attached or not runner.can_step(tokens.shape[1]):
            _, states = lm.observe(tokens, mask, max(boundaries))
        else:
            states = runner.record(tokens, stop=max(boundaries), keep=boundaries).states
        place = slice(done, done := done + int(mask[:, 1:].sum()))
        for b in boundaries:
            state = lm.centre(states[b][:, 1:][mask[:, 1:]])
            found[b].lengths[place] = state.norm(dim=1)
            found[b].units[place] = F.normalize(state, dim=1)
    return found


def _make_room(held: dict[str, States], size: int) -> None:
    """What was used longest ago comes first in `held`, and goes first."""
    while held and size + sum(states.units.nbytes for states in held.values()) > MEMORY:
        del held[next(iter(held))]


def _folder() -> Path:
    return storage.cache_folder("states")


def _load(runner: Runner, rows: list[Tensor], boundary: int, name: str) -> States | None:
    """Weights do not show a setting, so a file must also agree with the model on its first row."""
    try:
        stored = States(rows, **safetensors.torch.load_file(_folder() / name))
    except (OSError, safetensors.SafetensorError):
        return None
    with suppress(OSError):
        os.utime(_folder() / name)
    first = list(range(len(rows[0]) - 1))
    fresh = _computed(runner, rows[:1], [boundary])[boundary]
    tolerance = max(2e-3, 8 * torch.finfo(runner.lm.dtype).eps)
    errors = (stored[first] - fresh[first]).norm(dim=1)
    return stored if (errors <= tolerance * fresh.lengths).all() else None


def _save(files: dict[str, States]) -> None:
    """A disk that is full or read-only costs only time."""
    with suppress(OSError):
        room = DISK - sum(states.units.nbytes + states.lengths.nbytes for states in files.values())
        for path in sorted(_folder().glob("*"), key=os.path.getmtime, reverse=True):
            if (room := room - path.stat().st_size) < 0:
                path.unlink()
        for name, states in files.items():
            tensors = {"units": states.units, "lengths": states.lengths}
            storage.write_bytes(_folder() / name, storage.tensor_bytes(tensors))
