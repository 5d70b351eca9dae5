"""A few texts, and their token ids: a user's, or the model-written English that is shipped."""

import json
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from babel_lens._jobs.storage import path_of
from babel_lens._model import Chat, LanguageModel
from babel_lens.data import documents, textfiles
from babel_lens.errors import BabelError

HERE = Path(__file__).parent
_TEXTS = tomllib.loads((HERE / "neutral.toml").read_text("utf-8"))

OPENINGS, SENTENCES, ORDINARY = _TEXTS["openings"], _TEXTS["sentences"], _TEXTS["ordinary"]

T = TypeVar("T")
Texts = str | Chat | Sequence[str | Chat] | Path

WINDOW = 256  # tokens


def shipped_documents() -> list[str]:
    """About 50,000 tokens in short documents, with every genre in every stretch of the list."""
    genres = [path.read_text("utf-8") for path in sorted(HERE.glob("english/*.txt"))]
    return interleaved(*(text.strip().split("\n\n") for text in genres))


def shipped_requests() -> list[str]:
    """Varied things that people ask of a chat model."""
    return (HERE / "requests.txt").read_text("utf-8").splitlines()


def interleaved(*parts: Sequence[T]) -> list[T]:
    """One list, in which the items of each part are in their order and evenly spaced."""
    placed = [((n + 0.5) / len(part), item) for part in parts for n, item in enumerate(part)]
    return [item for _, item in sorted(placed, key=lambda pair: pair[0])]


def checked(texts: Texts, name: str) -> list[Any]:
    """One text or chat, several, or a file of them, as a list. `name` is the argument's."""
    given: Any = _read(path_of(texts)) if isinstance(texts, Path) else texts
    is_several = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    if not is_several or documents.as_chat(given):
        given = [given]
    found = [text if isinstance(text, str) else documents.as_chat(text) for text in given]
    if not found or None in found or hasattr(texts, "columns"):
        raise BabelError(f"{name} must be a string or a chat, or a list of at least one.")
    if not (found := [text for text in found if (text.strip() if isinstance(text, str) else text)]):
        raise BabelError(f"There is no text in {name}. Give at least one word.")
    return found


def _read(path: Path) -> list[Any]:
    """A table's rows, or a plain file's lines."""
    textfiles.require_small(path)
    if documents.rows_of(path, documents.COLUMNS) is None:
        return [line.strip() for line in textfiles.read_text(path).split("\n")]
    found = documents.read_file(path, documents.COLUMNS)
    return [json.loads(t) if isinstance(t, documents.ChatJson) else t for t in found]


def windows(lm: LanguageModel, texts: Texts, width: int = WINDOW) -> Iterator[Int[Tensor, "pos"]]:
    """Texts or chats of any length, in rows of up to `width` ids.

    Position 0 is unlike any other, so each row begins with BOS, or with the first token of a chat's
    template, and no token of a text is there.
    """
    for text in checked(texts, "texts"):
        if isinstance(text, str):
            ids = torch.cat([torch.tensor([lm.start_token]), lm.encode(text)])
        else:
            ids = lm.encode(lm.transcript(text))
        for part in ids[1:].split(min(width, lm.n_ctx) - 1):
            yield torch.cat([ids[:1], part])


def padded(rows: Sequence[Tensor]) -> tuple[Int[Tensor, "batch pos"], Bool[Tensor, "batch pos"]]:
    """Rows of ids as a batch that is padded on the right, and its mask."""
    real = [torch.ones_like(row, dtype=torch.bool) for row in rows]
    return pad_sequence(list(rows), batch_first=True), pad_sequence(real, batch_first=True)
