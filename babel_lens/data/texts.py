"""A few texts and their token ids: a user's, the shipped English, or what a model writes itself.

A model's own are seeded and kept on disk, so that every job sees the same.
"""

import json
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any, TypeVar

import torch
from filelock import FileLock
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from babel_lens._jobs import storage
from babel_lens._jobs.progress import track
from babel_lens._jobs.storage import path_of
from babel_lens._model import Chat, LanguageModel, Runner, generate, job_key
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
    return checked_together({name: texts})[name]


def checked_together(given: Mapping[str, Texts]) -> dict[str, list[Any]]:
    """Several arguments, by name. A blank is left out, and so are its partners in equal lists."""
    lists = {name: _listed(texts, name) for name, texts in given.items()}
    kept = {}
    for name, texts in lists.items():
        partners = [other for other in lists.values() if len(other) == len(texts)]
        kept[name] = [text for text, *row in zip(texts, *partners, strict=True) if all(row)]
    if empty := [name for name, texts in kept.items() if not texts]:
        raise BabelError(f"There is no text in {' or '.join(empty)}. Give at least one word.")
    return kept


def _listed(texts: Texts, name: str) -> list[Any]:
    """A blank text becomes empty. A file's blank lines are no texts at all."""
    given: Any = _read(path_of(texts)) if isinstance(texts, Path) else texts
    is_several = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    if not is_several or documents.as_chat(given):
        given = [given]
    found = [text if isinstance(text, str) else documents.as_chat(text) for text in given]
    if not found or None in found or hasattr(texts, "columns"):
        raise BabelError(f"{name} must be a string or a chat, or a list of at least one.")
    found = ["" if isinstance(text, str) and text.isspace() else text for text in found]
    return list(filter(None, found)) if isinstance(texts, Path) else found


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


LENGTH = 128  # tokens; many short samples cover more topics than a few long ones
BATCH = 32  # each has its own seed, so asking for more samples changes none of the earlier ones
SETTINGS: dict[str, Any] = {"temperature": 0.8, "top_k": 50}
OPENING = re.compile(r"(\s*\S+){1,4}")
UNFINISHED = re.compile(r"(?<=[.!?\n])[^.!?\n]+\Z")


def own_chats(lm: LanguageModel, count: int) -> list[Chat]:
    """The first `count` of the shipped requests, each with the model's reply."""
    asked = [[{"role": "user", "content": request}] for request in shipped_requests()]
    replies = _continued(lm, [lm.encode(lm.render(chat)) for chat in asked], count)
    return [
        [*chat, {"role": "assistant", "content": reply.strip()}]
        for chat, reply in zip(cycle(asked), replies)
    ]


def own_documents(lm: LanguageModel, count: int) -> list[str]:
    """How the model goes on from the first words of `count` of the shipped documents."""
    matches = map(OPENING.match, shipped_documents()[: count + BATCH])
    openings = [found[0] for found in matches if found]
    start = torch.tensor([lm.start_token])
    rests = _continued(lm, [torch.cat([start, lm.encode(text)]) for text in openings], count)
    return [opening + rest for opening, rest in zip(cycle(openings), rests)]


def _continued(lm: LanguageModel, prompts: list[Tensor], count: int) -> list[str]:
    if count < 1:
        return []
    folder, model = storage.cache_folder("samples"), job_key(lm)
    folder.mkdir(parents=True, exist_ok=True)
    texts, queue, runner = [], cycle(prompts), cache(lambda: Runner(lm.model))
    for seed in track(range(-(-count // BATCH)), "the model writes"):
        rows = [prompt[-lm.n_ctx // 2 :] for prompt in islice(queue, BATCH)]
        key = storage.digest([model, [row.tolist() for row in rows], seed, LENGTH, SETTINGS])
        path = folder / f"{key}.json"
        with FileLock(path.with_suffix(".lock")), lm.bare():  # unlike devices must get one text
            if not path.exists():
                storage.write_json(path, "samples", _written(runner(), rows, seed))
        texts += storage.read_json(path, "samples", list[str])
    return texts[:count]


def _written(runner: Runner, rows: list[Tensor], seed: int) -> list[str]:
    """Each continuation, up to its end token or else to its last whole sentence."""
    lm, ids = runner.lm, pad_sequence(rows, True, padding_value=-1, padding_side="left")
    most, ends = min(LENGTH, lm.n_ctx - ids.shape[1]), set(lm.end_tokens)
    options = dict[str, Any](SETTINGS, max_new_tokens=most, seed=seed, stop_at_eos=bool(ends))
    written = generate(runner, ids.clamp(min=0), mask=ids >= 0, **options)
    texts = []
    for row in written[:, ids.shape[1] :].tolist():
        end = next((place for place, token in enumerate(row) if token in ends), None)
        text = lm.decode(row[:end], special=False)
        texts.append(UNFINISHED.sub("", text) if end is None else text)
    return texts
