"""Text, JSON lines and tables, as users save them."""

import bz2
import csv
import gzip
import json
import lzma
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from babel_lens.errors import BabelError

MAX_MB = 50
COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
DELIMITERS = ",;\t|"
TITLE_LINES = 100  # how far down a header is looked for


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    if not path.exists():
        raise BabelError(f"There is no {path}. Check the path.")
    try:
        with COMPRESSED.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise BabelError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise BabelError(f"Could not read {path}: {error}") from None


def composed(text: str, path: Path) -> str:
    if "\0" in text:
        raise BabelError(f"{path} holds NUL bytes, as UTF-16 does. Save it as UTF-8.")
    return unicodedata.normalize("NFC", text)


def require_small(path: Path, max_mb: int = MAX_MB, unpacked: int = 0) -> None:
    if not path.exists():
        raise BabelError(f"There is no {path}. Check the path.")
    if max(path.stat().st_size, unpacked) > max_mb * 10**6:
        raise BabelError(f"{path} is too large; the limit is {max_mb} MB.")


def read_text(path: Path, max_mb: int = MAX_MB) -> str:
    require_small(path, max_mb)
    with opened(path) as file:
        text = file.read(max_mb * 10**6 + 1)
    require_small(path, max_mb, len(text))
    return composed(text, path)


def read_lines(path: Path) -> Iterator[str]:
    with opened(path) as file:
        yield from (composed(line, path) for line in file)


def json_rows(path: Path) -> Iterator[tuple[int, object]]:
    """Each line's value, after its number."""
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            try:
                value = json.loads(line)
            except (ValueError, RecursionError):
                raise BabelError(f"{path}, line {number}: expected one JSON object.") from None
            yield number, value


def field(name: str) -> str:
    """A column's name, whatever its case and spacing."""
    return "_".join(re.findall(r"[^\W_]+", name.casefold()))


class Header(NamedTuple):
    """A table's `names`, and how many lines stand `above` them."""

    names: list[str]
    delimiter: str
    above: int


def find_header(path: Path, is_header: Callable[[set[str]], object]) -> Header | None:
    """The line and the delimiter that reveal the most names, among those that pass the test."""
    found = [
        Header(names, delimiter, above)
        for above, line in enumerate(islice(read_lines(path), TITLE_LINES))
        for delimiter in DELIMITERS
        if len(line) < csv.field_size_limit() and not line.startswith("# ")
        if is_header(set(names := list(map(field, cells_of(line, delimiter)))))
    ]
    return max(found, key=lambda header: len(set(header.names) - {""}), default=None)


def cells_of(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def table_rows(path: Path, header: Header) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row under the header that is not empty, after its line's number."""
    lines = read_text(path).split("\n")[header.above :]
    reader = csv.reader(
        (f"{line}\n" for line in lines), delimiter=header.delimiter, skipinitialspace=True
    )
    try:
        rows = [(header.above + reader.line_num, row) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise BabelError(f"{path}, line {header.above + reader.line_num}: {error}.") from None
    for line, cells in rows:
        if "".join(cells[len(header.names) :]).strip():
            raise BabelError(
                f"{path}, line {line} has more cells than the header. "
                f"Put text that holds {header.delimiter!r} in double quotes."
            )
        if list(map(field, cells)) != header.names:  # it recurs where two files were joined
            yield (
                line,
                dict.fromkeys(header.names, "") | dict(zip(header.names, cells, strict=False)),
            )
