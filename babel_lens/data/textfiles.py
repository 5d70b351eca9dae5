"""Text, JSON lines and tables, as users save them and as spreadsheets open them."""

import ast
import bz2
import csv
import gzip
import json
import lzma
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pandas as pd

from babel_lens._jobs import storage
from babel_lens.errors import BabelError

LIMIT = 50_000_000  # the bytes of a file that is read whole, and the characters of a cell
COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
DELIMITERS = ",;\t|"
TITLE_LINES = 100  # how far down a header is looked for
FORMULA = r"['\s]*[=+\-@]"  # a spreadsheet computes such a cell, unless an apostrophe comes first
CHAT_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    try:
        with COMPRESSED.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except FileNotFoundError:
        raise BabelError(f"There is no {path}. Check the path.") from None
    except UnicodeDecodeError:
        raise BabelError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise BabelError(f"Could not read {path}: {error}") from None


def composed(text: str, path: Path) -> str:
    if "\0" in text:
        raise BabelError(f"{path} holds NUL bytes, as UTF-16 does. Save it as UTF-8.")
    return unicodedata.normalize("NFC", text)


def require_small(path: Path, max_mb: int = LIMIT // 10**6, unpacked: int = 0) -> None:
    if path.is_file() and max(path.stat().st_size, unpacked) > max_mb * 10**6:
        raise BabelError(f"{path} is too large; the limit is {max_mb} MB.")


def read_text(path: Path, max_mb: int = LIMIT // 10**6) -> str:
    require_small(path, max_mb)
    with opened(path) as file:
        text = file.read(max_mb * 10**6 + 1)
    require_small(path, max_mb, len(text))
    return composed(text, path)


def read_lines(path: Path, start: int = 0) -> Iterator[str]:
    with opened(path) as file:
        yield from (composed(line, path) for line in islice(file, start, None))


def json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Each line's value, after where it is. `datasets` would want one type for each key."""
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            try:
                value = json.loads(line)
            except (ValueError, RecursionError):
                raise BabelError(f"{path}, line {number}: expected one JSON object.") from None
            yield f"{path}, line {number}", value


def list_in(cell: str, where: str) -> object:
    """A list that stands in a cell, as JSON or as pandas writes one."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell.strip())
    raise BabelError(f"{where}: the list {cell!r:.60} is not JSON.")


def field(name: object) -> str:
    """A column's name, whatever its case and spacing."""
    return "_".join(re.findall(r"[^\W_]+", str(name).casefold()))


def cells_of(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))


def header_advice(path: Path) -> str:
    """For a file in which no header was found: what it has, and what a header is."""
    lines = [line.strip()[:200] for line in islice(read_lines(path), 3)]
    rule = "A header names each column once, and a blank row sets any title apart from it."
    return f"It begins {lines}. {rule}"


class Table(NamedTuple):
    """A file whose columns have `names`, with some lines `above` them."""

    path: Path
    names: list[str]
    delimiter: str
    above: int
    is_padded: bool  # whether a space follows each delimiter, as when it is typed

    @classmethod
    def find(cls, path: Path, is_header: Callable[[set[str]], object]) -> "Table | None":
        """The header is the first line with the wanted names, if all above it is a title."""
        lines = [line[:100_000] for line in islice(read_lines(path), TITLE_LINES)]
        found = []
        for (above, line), delimiter in product(enumerate(lines), DELIMITERS):
            names = [field(cell) for cell in cells_of(line, delimiter)]
            may_be_header = is_header(_once(names)) and not line.startswith("# ")
            if may_be_header and _is_title(lines[:above], delimiter, len(_once(names))):
                found.append(cls(path, names, delimiter, above, f"{delimiter} " in line))
        if not found:
            return None
        # One word, such as "Text", may itself be the title of a table that starts under it.
        start = found[0].above
        under = next((n for n in range(start + 1, len(lines)) if field(lines[n])), start)
        last = under if len(_once(found[0].names)) == 1 else start
        near = (table for table in found if table.above <= last)
        widest = max(near, key=lambda table: (len(_once(table.names)), len(table.names)))
        # A spreadsheet gives a title as many cells as the header, though they are empty.
        if len(cells_of(lines[start], widest.delimiter)) != len(widest.names):
            raise BabelError(
                f"{path}: line {start + 1} and line {widest.above + 1} could each be the header. "
                "Remove the title, or put text in double quotes."
            )
        # Nothing divides the lines of a single column.
        return widest if len(widest.names) > 1 else widest._replace(delimiter="\x1f")

    def rows(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Each row that is not blank, after where it is."""
        end = max(number for number, name in enumerate(self.names, 1) if name)
        for line, cells in self._cells(quoted=not self._has_bare_quotes()):
            where = f"{self.path}, line {line}"
            if "".join(cells[end:]).strip():
                raise BabelError(
                    f"{where} has more cells than the header has names. Name each column, and put "
                    f"text that holds {self.delimiter!r} in double quotes."
                )
            is_header = end > 1 and [field(cell[:200]) for cell in cells] == self.names
            if "".join(cells).strip() and not is_header:  # it recurs where files were joined
                yield where, dict(zip(self.names, cells + [""] * end, strict=False))

    def _cells(self, quoted: bool) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(max(csv.field_size_limit(), LIMIT))
        reader = csv.reader(
            read_lines(self.path, self.above + 1),
            delimiter=self.delimiter,
            quotechar='"' if quoted else None,
            skipinitialspace=self.is_padded,
            strict=True,
        )
        line = self.above + 2
        try:
            for cells in reader:
                yield line, cells
                line = self.above + 2 + reader.line_num
        except csv.Error as error:
            raise BabelError(
                f"{self.path}, line {line}: {error}. Put a cell that holds quotes in double "
                "quotes, and write those inside it twice."
            ) from None

    def _has_bare_quotes(self) -> bool:
        """Tables with tabs are written in two ways: quoted as CSV is, or with a row to a line."""
        lines = filter(str.strip, read_lines(self.path, self.above))
        if self.delimiter != "\t" or any(line.count("\t") != len(self.names) - 1 for line in lines):
            return False
        try:
            joined = [line for line, cells in self._cells(quoted=True) if "\n" in "".join(cells)]
        except BabelError:
            return True
        if joined:
            raise BabelError(
                f"{self.path}, line {joined[0]}: its quote may be text, or may join the next lines "
                "into one cell. Save the table as .csv or .jsonl."
            )
        return False


def _once(names: list[str]) -> set[str]:
    return {name for name, count in Counter(names).items() if name and count == 1}


def _is_title(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether these lines are set apart from a header of this `width`, and so are no rows."""
    cells = [cells_of(line, delimiter) for line in lines if not line.startswith(("# ", "sep="))]
    widths = [sum(bool(cell.strip()) for cell in row) for row in cells]
    return max(widths, default=0) < width or widths[-1] == 0


def write_table(path: Path, frame: pd.DataFrame) -> None:
    """A CSV file that a spreadsheet opens as UTF-8, and in which it finds no formula."""
    guarded = frame.astype(object).map(
        lambda cell: f"'{cell}" if isinstance(cell, str) and re.match(FORMULA, cell) else cell
    )
    text = guarded.to_csv(index=False, lineterminator="\r\n")
    storage.write_bytes(path, text.encode("utf-8-sig", "backslashreplace"))


def unguarded(cell: str) -> str:
    """A cell without the apostrophe that `write_table` put before it."""
    return re.sub(f"^'(?={FORMULA})", "", cell)
