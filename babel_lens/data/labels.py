"""Labels for channels, from a typed list, a spreadsheet or a DataFrame."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from babel_lens._jobs.storage import Folder, path_of
from babel_lens.data.textfiles import Table, cells_of, field, read_text, require_small, unguarded
from babel_lens.errors import BabelError, warn

Rows = Iterator[tuple[str, dict[str, str]]]

ID_COLUMNS = ("id", "channel_id", "channel")
EXPORTED = "exported_label"  # a sheet's copy of each label, which shows what was edited
AXES = "axes_hash"
READ = "label", EXPORTED, "label_source", AXES
ID = r"b\d+\.[a-z]?\d+"
LINE = re.compile(rf'"?({ID})"?(?: *([,;|\t])|\s|$)(.*)', re.IGNORECASE)
ADVICE = "Write an id and its label on each line, or give a header with the columns id and label."


@dataclass(frozen=True)
class Row:
    """A label. If it is still as it was exported, `source` says who wrote it."""

    label: str
    source: str | None
    axes: str  # of the lens that exported it, or empty


def read_labels(source: Folder | pd.DataFrame) -> dict[str, Row]:
    """Each id's row, unless its label is blank."""
    labels = dict[str, Row]()
    for where, row in _rows(source):
        key = next(row[name] for name in ID_COLUMNS if name in row).strip().lower()
        label, exported, writer, axes = (unguarded(row.get(name, "")).strip() for name in READ)
        if not label or key.startswith("#"):
            continue
        if not re.fullmatch(ID, key) or (key in labels and labels[key].label != label):
            raise BabelError(f"{where}: expected a new channel id, not {key!r:.40}. {ADVICE}")
        labels[key] = Row(label, writer if label == exported else None, axes)
    if not labels:
        warn(f"The table holds no labels. {ADVICE}")
    return labels


def _is_header(names: set[str]) -> bool:
    return "label" in names and not names.isdisjoint(ID_COLUMNS)


def _rows(source: Folder | pd.DataFrame) -> Rows:
    if not isinstance(source, pd.DataFrame):
        require_small(path := path_of(source))
        return table.rows() if (table := Table.find(path, _is_header)) else _typed_rows(path)
    frame = source.reset_index(drop=source.index.name in source.columns).rename(columns=field)
    if not _is_header(set(frame.columns)):
        raise BabelError(f"Labels need the columns id and label, not {list(source.columns)}.")
    rows = frame.astype("string").fillna("").to_dict("records")
    return ((f"Row {number}", row) for number, row in enumerate(rows, 1))


def _typed_rows(path: Path) -> Rows:
    for number, line in enumerate(map(str.strip, read_text(path).split("\n")), 1):
        where, match = f"{path}, line {number}", LINE.fullmatch(line)
        key, delimiter, rest = match.groups("\t") if match else (line, "\t", line.strip(",;|"))
        if path.suffix.lower() not in (".csv", ".tsv"):
            rest = rest.lstrip()  # typed columns may be lined up with several tabs
        label, *more = cells_of(rest, delimiter) or [""]
        if not rest.lstrip().startswith('"' + label.replace('"', '""') + '"'):
            label, *more = rest.split(delimiter)
            if delimiter != "\t" and label.strip() and "".join(more).strip():
                raise BabelError(
                    f"{where}: the {delimiter!r} after {label!r:.40} may end the label, or be part "
                    "of it. Put the label in double quotes, or give a header."
                )
        yield where, {"id": key, "label": label}
