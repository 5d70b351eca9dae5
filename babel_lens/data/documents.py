"""A corpus's documents: read from files, folders, the hub or memory, and each kept once."""

import glob
import hashlib
import heapq
import json
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from babel_lens._jobs import hub
from babel_lens._jobs.folder import is_made_by_us
from babel_lens._jobs.storage import path_of
from babel_lens.data import textfiles
from babel_lens.data.textfiles import CHAT_CELL, COMPRESSED, Table, field
from babel_lens.errors import BabelError, warn

Columns = tuple[str, ...]

COLUMNS = ("text", "messages", "content")
SURELY_TEXT = (".txt", ".jsonl")  # in a folder, these are never passed over

# In characters. Stored hashes depend on all four.
WHOLE = 50_000_000  # a text up to this size is kept whole
SAMPLE = 8_000_000  # what is kept of a larger one
PIECE = 20_000  # a longer document is sampled in pieces
STREAM = 200_000_000  # how much is read of a source that may have no end


class ChatJson(str):
    """A conversation's messages as JSON, so that it is counted and compared like any document."""


def read_source(source: str, columns: Columns) -> Iterator[str]:
    """The documents of a file, a folder or a hub dataset. An empty row gives an empty one."""
    if not source.strip():
        raise BabelError("A path is empty. Give a file or a folder, or '.' for this one.")
    path, (name, *choices) = path_of(source), source.split(":", 2)
    if path.is_dir():
        return _read_folder(path, columns)
    if hub.is_id(name) and not Path(name).suffix[1:].isalpha():
        return read_rows(_hub_rows(name, *choices), columns, source)
    if not path.exists():
        raise BabelError(f"There is no {source}. Check the path.")
    return read_file(path, columns)


def read_file(path: Path, columns: Columns) -> Iterator[str]:
    """A table has a document in each row. Any other file is one document."""
    if (rows := rows_of(path, columns)) is not None:
        yield from (_document(row, columns, where) for where, row in rows)
        return
    with textfiles.opened(path) as file:
        while part := file.read(WHOLE + 1):  # a longer file is sampled, so it may come in parts
            yield _document(textfiles.composed(part, path), columns, str(path))


def read_rows(rows: Iterable[object], columns: Columns, source: str) -> Iterator[str]:
    """Each row is a string, a chat, or a mapping that has either in one of the `columns`."""
    size = 0
    for number, row in enumerate(rows, 1):
        document = _document(row, columns, f"{source}, row {number}")
        yield document
        if (size := size + len(document)) > STREAM and not isinstance(rows, Sized):
            return


def rows_of(path: Path, columns: Columns) -> Iterator[tuple[str, object]] | None:
    """Each row, after where it is, if the file's suffix is that of a table."""
    match (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower():
        case ".jsonl" | ".ndjson":
            return textfiles.json_rows(path)
        case ".csv" | ".tsv":
            return _spreadsheet(path, columns)
        case ".json" | ".parquet" as suffix:
            return _streamed(path, suffix[1:])
    return None


def files_under(folder: Path) -> list[Path]:
    """In order of name, without hidden files and what babel-lens has written among them."""
    return [
        file
        for path in sorted(folder.glob("[!.]*"))
        if not is_made_by_us(path)
        for file in (files_under(path) if path.is_dir() and not path.is_symlink() else [path])
    ]


def _read_folder(folder: Path, columns: Columns) -> Iterator[str]:
    left_out = []
    for file in files_under(folder):
        has_text = False
        try:
            for document in read_file(file, columns):
                has_text = True
                yield document
        except BabelError as error:
            if has_text or file.suffix.lower() in SURELY_TEXT:
                raise
            left_out.append(str(error))  # a picture, say, or a project's settings
    if left_out:
        warn("\n".join([f"Left out {len(left_out):,} file(s) of {folder}.", *left_out[:20]]))


def as_chat(row: object) -> list[dict[str, Any]] | None:
    """The messages, if it is a list of them. Arrow gives each the others' keys, as nulls."""
    if isinstance(row, list | tuple | np.ndarray) and all(
        isinstance(message, Mapping) and {"role", "content"} <= set(message) for message in row
    ):
        return [{"content": ""} | {k: v for k, v in m.items() if v is not None} for m in row]
    return None


def is_empty(cell: object) -> bool:
    return len(cell) == 0 if isinstance(cell, str | list | np.ndarray) else pd.isna(cell) is True


def _document(row: object, columns: Columns, where: str) -> str:
    if isinstance(row, Mapping):
        if not (names := _among(tuple(row), columns)):
            raise _no_column(where, columns, f"Its columns are {list(row)}.")
        name = next((name for name in names if not is_empty(row[name])), names[0])
        row = row[name]
        if isinstance(row, str) and name not in ("text", "content"):
            is_chat = CHAT_CELL.match(row) or (name == "messages" and row.startswith("[{"))
            row = textfiles.list_in(row, where) if is_chat else row
    if is_empty(row):
        return ""
    if isinstance(row, str):
        return unicodedata.normalize("NFC", row).strip("\n").rstrip()
    if chat := as_chat(row):
        text = json.dumps(chat, ensure_ascii=False, sort_keys=True, default=str)
        return ChatJson(unicodedata.normalize("NFC", text))
    raise BabelError(
        f"{where}: expected text, or a list of messages with a role and a content, "
        f"and found {row!r:.80}."
    )


@lru_cache
def _among(names: Columns, columns: Columns) -> list[str]:
    """The names that are wanted, the most wanted first."""
    alike = [name for column in columns for name in names if field(name) == field(column)]
    return [column for column in columns if column in names] + alike


def _no_column(where: object, columns: Columns, found: str) -> BabelError:
    return BabelError(
        f"{where} has no column {' or '.join(map(repr, columns))}. {found} "
        "Choose one with --column, or column= in Python."
    )


def _spreadsheet(path: Path, columns: Columns) -> Iterator[tuple[str, object]]:
    def is_header(names: set[str]) -> bool:  # a row of data may well hold the word "text"
        return not names.isdisjoint(map(field, columns)) and not any(map(str.isdigit, names))

    if not (table := Table.find(path, is_header)):
        raise _no_column(path, columns, f"{textfiles.header_advice(path)} It holds no number.")
    return table.rows()


def _streamed(path: Path, kind: str) -> Iterator[tuple[str, object]]:
    import datasets
    from pyarrow.dataset import ParquetFragmentScanOptions

    scan = ParquetFragmentScanOptions(pre_buffer=False)  # or Arrow keeps all that it has read
    options = {"fragment_scan_options": scan, "batch_size": 1000} if kind == "parquet" else {}
    reader = getattr(datasets.IterableDataset, f"from_{kind}")  # it never calls the hub
    with hub.explained(f"Could not read {path} as {kind}"):
        for number, row in enumerate(reader(glob.escape(str(path)), **options), 1):
            yield f"{path}, row {number}", row


def _hub_rows(name: str, config: str = "", split: str = "") -> Iterator[object]:
    import datasets

    with hub.explained(f"There is no file {name}, and it could not be read from the hub"):
        found = datasets.load_dataset(name, config or None, split=split or None, streaming=True)
        yield from found if split else found.get("train", next(iter(found.values())))


def keep(name: str, documents: Iterator[str], seen: set[str], seed: int) -> list[str]:
    """A regime's documents that were not `seen`, each once. A warning counts the rest."""
    counts, size, notes = Counter[str](), 0, []
    for document in documents:
        counts[document] += 1
        if (size := size + len(document)) > WHOLE:
            counts = _sample(chain(counts.elements(), documents), seed)
            notes.append(f"using a sample of {SAMPLE:,} characters")
    if empty := counts.pop("", 0):
        notes.append(f"skipped {empty:,} row(s) or file(s) with no text")
    if not (new := [document for document in counts if document not in seen]):
        reason = "only repeats an earlier regime" if counts else "holds no text"
        raise BabelError(f"Regime {name!r} {reason}. Check its path and its column.")
    if repeats := counts.total() - len(new):
        notes.append(f"dropped {repeats:,} repeated document(s)")
    if notes:
        warn(f"Regime {name!r}: {'; '.join(notes)}.")
    seen.update(new)
    return new


def _sample(documents: Iterable[str], seed: int) -> Counter[str]:
    """Keeps the pieces with the highest hashes. Repeats hash alike, so they gain no chance."""
    counts, size = Counter[str](), 0
    heap: list[tuple[bytes, str]] = []
    for piece in chain.from_iterable(map(_pieces, documents)):
        counts[piece] += 1
        if piece and counts[piece] == 1:
            key = hashlib.sha256(f"{seed} {piece}".encode(errors="surrogatepass")).digest()
            heapq.heappush(heap, (key, piece))
            size += len(piece)
        while size > SAMPLE:
            _, dropped = heapq.heappop(heap)
            size -= len(dropped)
            del counts[dropped]
    return counts


def _pieces(document: str) -> Iterator[str]:
    """Cut at the ends of lines, where there are any."""
    start = 0
    while len(document) - start > PIECE and not isinstance(document, ChatJson):
        end = document.rfind("\n", start + PIECE // 2, start + PIECE) + 1 or start + PIECE
        yield document[start:end].removesuffix("\n")
        start = end
    yield document[start:] if start else document
