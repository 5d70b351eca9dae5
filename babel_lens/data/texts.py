"""A few texts as token ids: a user's, or the neutral English of neutral.toml."""

import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from babel_lens._model import LanguageModel
from babel_lens.data.documents import read_texts
from babel_lens.errors import BabelError

_TEXTS = tomllib.loads(Path(__file__).with_name("neutral.toml").read_text("utf-8"))

OPENINGS, SENTENCES, ORDINARY = _TEXTS["openings"], _TEXTS["sentences"], _TEXTS["ordinary"]
PASSAGES = _TEXTS["passages"]

Texts = str | Sequence[str] | Path

WINDOW = 256  # tokens


def checked(texts: Texts, name: str) -> list[str]:
    """One text, several, or a file of them, as a list. `name` is the argument's."""
    texts = read_texts(texts) if isinstance(texts, Path) else texts
    found = [texts] if isinstance(texts, str) else texts
    if not (isinstance(found, Sequence) and found and all(isinstance(t, str) for t in found)):
        raise BabelError(f"{name} must be a string, or a list of at least one.")
    if not any(text.strip() for text in found):
        raise BabelError(f"There is no text in {name}. Give at least one word.")
    return [text for text in found if text.strip()]


def windows(lm: LanguageModel, texts: Texts, width: int = WINDOW) -> Iterator[Int[Tensor, "pos"]]:
    """Texts of any length, in rows of up to `width` ids.

    Position 0 is unlike any other, so each row begins with BOS, and no token of a text is there.
    """
    for text in checked(texts, "texts"):
        for part in lm.encode(text).split(min(width, lm.n_ctx) - 1):
            yield torch.cat([torch.tensor([lm.start_token]), part])


def padded(rows: Sequence[Tensor]) -> tuple[Int[Tensor, "batch pos"], Bool[Tensor, "batch pos"]]:
    """Rows of ids as a batch that is padded on the right, and its mask."""
    real = [torch.ones_like(row, dtype=torch.bool) for row in rows]
    return pad_sequence(list(rows), batch_first=True), pad_sequence(real, batch_first=True)
