"""A corpus's documents, one at a time: from files, folders, the hub or rows in memory."""

import glob
import json
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from babel_lens._jobs import hub
from babel_lens.data import textfiles
from babel_lens.data.sampling import WHOLE, Chat, beginning
from babel_lens.data.textfiles import COMPRESSED, field
from babel_lens.errors import BabelError

Columns = tuple[str, ...]

COLUMNS = ("text", "messages", "content")
FIRST_SUFFIXES = (".txt", ".jsonl")  # all that the first release read
NO_DELIMITER = "\x1f"


def read_source(source: str, columns: Columns) -> Iterator[str]:
    """The documents of a file, a folder or a hub dataset."""
    if not source.strip():
        raise BabelError("A path is empty. Give a file or a folder, or '.' for this one.")
    path, parts = Path(source).expanduser(), source.split(":", 2)
    if path.is_dir():
        return _read_folder(path, columns)
    if hub.is_id(parts[0]) and not path.suffix[1:].isalpha():
        return beginning(read_rows(_hub_rows(*parts), columns, source))
    if not path.exists():
        raise BabelError(f"There is no {path}. Check the path.")
    return read_file(path, columns)


def read_texts(path: Path) -> list[Any]:
    """A few short texts: a table's rows, or a plain file's lines."""
    if suffix_of(path) not in READERS:
        return [line.strip() for line in textfiles.read_text(path).split("\n")]
    textfiles.require_small(path)
    return [json.loads(t) if isinstance(t, Chat) else t for t in read_file(path, COLUMNS)]


def read_as_at_first(path: Path) -> str:
    """The text that the first release found there, if any."""
    files = files_under(path) if path.is_dir() else [path] * path.exists()
    files = [file for file in files if file.suffix.lower() in FIRST_SUFFIXES]
    with suppress(BabelError):
        if size_of(files) <= WHOLE:
            return "\n\n".join(text for file in files for text in read_file(file, ("text",)))
    return ""


def files_under(folder: Path) -> list[Path]:
    return sorted(
        file
        for file in folder.rglob("*")
        if file.is_file() and not any(p.startswith(".") for p in file.relative_to(folder).parts)
    )


def size_of(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def suffix_of(path: Path) -> str:
    """The suffix that says what a file holds, under any compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def _read_folder(folder: Path, columns: Columns) -> Iterator[str]:
    visible = files_under(folder)
    usual = [file for file in visible if file.suffix.lower() in FIRST_SUFFIXES]
    files = usual if 2 * size_of(usual) >= size_of(visible) else visible
    read, reason = 0, "It is mostly .txt or .jsonl, so other kinds are left out."
    for file in files:
        documents = read_file(file, columns)
        try:
            first = list(islice(documents, 1))
        except BabelError as error:  # a picture, say, or a project's settings
            if file.suffix.lower() in FIRST_SUFFIXES:
                raise
            reason = f"For example: {error}"
        else:
            read += 1
            yield from chain(first, documents)
    if read < len(visible):
        message = f"Reading only {read} of the {len(visible)} files in {folder}. {reason}"
        warnings.warn(message, stacklevel=2)


def read_file(path: Path, columns: Columns) -> Iterator[str]:
    """A table has a document in each row. Any other file is one document."""
    if reader := READERS.get(suffix_of(path)):
        for where, row in reader(path, columns):
            yield from _document(row, columns, f"{path}, {where}")
        return
    with textfiles.opened(path) as file:
        while part := file.read(WHOLE + 1):  # a longer file is sampled, so it may come in parts
            yield from _document(textfiles.composed(part, path), columns, str(path))


def read_rows(rows: Iterable[object], columns: Columns, source: str) -> Iterator[str]:
    """Each row is a string, a chat, or a mapping that has either in one of the `columns`."""
    for number, row in enumerate(rows, 1):
        yield from _document(row, columns, f"{source}, row {number}")


def _document(row: object, columns: Columns, where: str) -> list[str]:
    """The row's document, or none if it is empty."""
    if isinstance(row, Mapping):
        if not (names := _among(tuple(row), columns)):
            raise _no_column(where, columns, f"Its columns are {list(row)}")
        row = next((row[name] for name in names if not _is_empty(row[name])), None)
    if _is_empty(row):
        return []
    if isinstance(row, str):
        return [unicodedata.normalize("NFC", row).strip("\n").rstrip()] if row.strip() else []
    if isinstance(row, list | tuple | np.ndarray) and all(map(_is_message, row)):
        # Arrow gives every message the keys of all the others, as nulls.
        chat = [{"content": ""} | {k: v for k, v in m.items() if v is not None} for m in row]
        text = json.dumps(chat, ensure_ascii=False, sort_keys=True, default=str)
        return [Chat(unicodedata.normalize("NFC", text))]
    raise BabelError(
        f"{where}: expected text, or a list of messages with a role and a content, "
        f"and found {row!r:.80}."
    )


def _is_empty(cell: object) -> bool:
    return not cell if isinstance(cell, str | list) else pd.isna(cell) is True


def as_chat(row: object) -> list[dict[str, Any]] | None:
    if isinstance(row, list | tuple | np.ndarray) and all(map(_is_message, row)):
        return [dict(message) for message in row]
    return None


def from_cell(cell: str, where: str) -> object:
    return (
        _from_cell(cell, "messages", where)
        if cell[:2] != '["' or len(cell) < 5
        else json.loads(cell)
    )


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and "role" in message and "content" in message


@lru_cache
def _among(names: Columns, columns: Columns) -> list[str]:
    """The names that are wanted, the most wanted first."""
    alike = [name for column in columns for name in names if field(str(name)) == field(column)]
    return [column for column in columns if column in names] + alike


def _no_column(where: object, columns: Columns, found: str) -> BabelError:
    return BabelError(
        f"{where} has no column {' or '.join(map(repr, columns))}. {found}. "
        "Choose one with --column, or column= in Python."
    )


def _json_lines(path: Path, columns: Columns) -> Iterator[tuple[str, object]]:
    """`datasets` wants one type for each key, and no new keys late in a file. Logs have neither."""
    return ((f"line {number}", row) for number, row in textfiles.json_rows(path))


def _spreadsheet(path: Path, columns: Columns) -> Iterator[tuple[str, object]]:
    import datasets

    header = textfiles.find_header(path, lambda names: names & set(map(field, columns)))
    if header is None:
        start = [line.strip()[:200] for line in islice(textfiles.read_lines(path), 3)]
        raise _no_column(path, columns, f"It begins {start}")
    keys = list(map(str, range(len(header.names))))
    column = next(name for name in map(field, columns) if name in header.names)
    key = keys[header.names.index(column)]
    rows = _streamed(
        path,
        "csv",
        sep=header.delimiter if len(keys) > 1 else NO_DELIMITER,
        skiprows=header.above,
        header=None,  # as a row, it makes every longer row an error
        names=keys,
        features=datasets.Features(dict.fromkeys(keys, datasets.Value("string"))),
        na_filter=False,
        skipinitialspace=True,
    )
    for where, row in rows:
        if field((cell := row[key])[:200]) != column:
            yield where, _from_cell(cell, column, f"{path}, {where}")


def _from_cell(cell: str, column: str, where: str) -> object:
    if column != "messages" or not cell.startswith("[{"):
        return cell.replace("\r\n", "\n")
    try:
        return json.loads(cell)
    except ValueError:
        raise BabelError(f"{where}: the messages are not JSON. Save them as .jsonl.") from None


def _parquet(path: Path, columns: Columns) -> Iterator[tuple[str, object]]:
    from pyarrow.dataset import ParquetFragmentScanOptions

    options = ParquetFragmentScanOptions(pre_buffer=False)  # or Arrow keeps all that it has read
    return _streamed(path, "parquet", fragment_scan_options=options, batch_size=1000)


def _streamed(path: Path, kind: str, **options: Any) -> Iterator[tuple[str, Any]]:
    import datasets

    # Unlike load_dataset, these never call the hub.
    reader = getattr(datasets.IterableDataset, f"from_{kind}")
    with hub.explained(f"Could not read {path} as {kind}"):
        for number, row in enumerate(reader(glob.escape(str(path.absolute())), **options), 1):
            yield f"row {number}", row


def _hub_rows(name: str, config: str = "", split: str = "") -> Iterator[object]:
    import datasets

    with hub.explained(f"There is no file {name}, and it could not be read from the hub"):
        found = datasets.load_dataset(name, config or None, split=split or None, streaming=True)
        yield from found if split else found.get("train", next(iter(found.values())))


READERS = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".csv": _spreadsheet,
    ".tsv": _spreadsheet,
    ".json": lambda path, columns: _streamed(path, "json"),
    ".parquet": _parquet,
}
