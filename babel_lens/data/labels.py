"""Labels for channels, from a typed list or a spreadsheet."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from babel_lens.data.textfiles import DELIMITERS, cells_of, find_header, read_text, table_rows
from babel_lens.errors import BabelError

ID_COLUMNS = ("id", "channel_id", "channel")
ID = r"b\d+\.t?\d+"
LINE = re.compile(rf'"?({ID})"?(?:([\s,;|])(.*))?', re.IGNORECASE)
ADVICE = "Write an id and its label on each line, or give a header with the columns id and label."


def read_labels(path: Path) -> dict[str, str]:
    """Each id's label. A channel whose label is blank is left out."""
    labels: dict[str, str] = {}
    for line, cell, label in _rows(path):
        key = cell.strip().lower()
        if key.startswith("#") or not label.strip():
            continue
        if not re.fullmatch(ID, key) or key in labels:
            raise BabelError(f"{path}, line {line}: expected a new channel id. {ADVICE}")
        labels[key] = label.strip()
    if not labels:
        warnings.warn(f"{path} holds no labels. {ADVICE}", stacklevel=3)
    return labels


def _rows(path: Path) -> Iterator[tuple[int, str, str]]:
    if header := find_header(path, lambda names: "label" in names and names & {*ID_COLUMNS}):
        column = next(name for name in ID_COLUMNS if name in header.names)
        yield from ((line, row[column], row["label"]) for line, row in table_rows(path, header))
        return
    is_table = path.suffix.lower() in (".csv", ".tsv")
    for number, line in enumerate(map(str.strip, read_text(path).split("\n")), 1):
        match = LINE.fullmatch(line)
        key, delimiter, rest = match.groups(" ") if match else (line, " ", line.strip(DELIMITERS))
        if delimiter.isspace() and not (is_table and delimiter == "\t"):
            yield number, key, rest.strip().partition("\t")[0]
        else:
            yield number, key, cells_of(line[:100_000], delimiter)[1]
