"""Minimal pairs: from Python, from a user's file, or from the builtin suite."""

import json
import random
import re
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

from babel_lens._display import tables
from babel_lens._jobs import storage
from babel_lens._model import Chat
from babel_lens.data import textfiles
from babel_lens.data.documents import as_chat, is_empty
from babel_lens.data.textfiles import CHAT_CELL, Table, field
from babel_lens.errors import BabelError

UNNAMED = "pairs"
BUILTIN = "pairs/builtin.toml"
CHOICE = re.compile(r"<(.*?)\|(.*?)>")
SET_CELL = re.compile(r"""\s*[\[{]\s*(["'].+["']|[^,]+,.+)\s*[\]}]\s*$""")


class Pair(NamedTuple):
    """Two prompts that differ a little, and the answer that should follow each."""

    prompt: str | Chat
    other_prompt: str | Chat
    answer: str | list[str]
    other_answer: str | list[str]
    family: str = UNNAMED


NEEDED = Pair._fields[:4]
SIDES = {"prompt": "answer", "other_prompt": "other_answer"}


class Pairs(Sequence[Pair]):
    """Minimal pairs, which pin down one or more behaviours.

    Each of the `rows` is (prompt, other prompt, answer, other answer), with an optional fifth
    item that names its family; or a mapping with the fields of `Pair`. A prompt is a string or a
    chat. An answer is appended as it is, so it usually starts with a space. It may be a list of
    strings, any of which is right.
    """

    def __init__(self, rows: Iterable[Sequence[Any] | Mapping[str, Any]]) -> None:
        if isinstance(rows, str) or not isinstance(rows, Iterable):
            raise BabelError("Give a list of pairs. To read a file, use Pairs.load.")
        given: list[Any] = rows.to_dict("records") if isinstance(rows, tables.Frame) else list(rows)
        if given and isinstance(given[0], list | tuple) and {*map(field, given[0])} >= {*NEEDED}:
            given = [dict(zip(given[0], row, strict=False)) for row in given[1:] if any(row)]
        self._pairs = [_checked(row, f"Pair {number}") for number, row in enumerate(given, 1)]
        if not self._pairs:
            raise BabelError("There are no pairs. Give at least one.")
        self._families = Counter(pair.family for pair in self._pairs)

    @classmethod
    def builtin(cls, part: Literal["fit", "validation", "test"] = "test") -> "Pairs":
        """Ten families of English pairs. Each `part` has its own templates, names and nouns.

        The shipped task channels were fitted on "fit", and their settings chosen on "validation".
        """
        suite = tomllib.loads(textfiles.read_text(storage.shipped("recipes") / BUILTIN))
        if part not in suite:
            raise BabelError(f"The builtin pairs have no part {part!r}. Choose from {list(suite)}.")
        rows: list[tuple[str, ...]] = []
        for family, templates in suite[part]["templates"].items():
            rng = random.Random(f"{part} {family}")
            drawn = (templates[n % len(templates)] for n in range(suite[part]["pairs"]))
            rows += [(*_fill(template, suite[part]["words"], rng), family) for template in drawn]
        return cls(dict.fromkeys(rows))

    @classmethod
    def load(cls, path: storage.Folder, *, columns: Mapping[str, str] | None = None) -> "Pairs":
        """Read `path`: a .jsonl file, or a table whose header names the fields of `Pair`.

        If the file has other names, `columns` gives them, as in {"prompt": "clean_prefix"}. In a
        table, a chat or a set of answers is a JSON list. If none of its answers starts with a
        space, as when they were typed, each that starts a word gets one.
        """
        path, columns = storage.path_of(path), columns or {}
        if not (isinstance(columns, Mapping) and set(columns) <= set(Pair._fields)):
            raise BabelError(f"columns must map some of {list(Pair._fields)} to the file's names.")
        textfiles.require_small(path)
        if path.suffix.lower() == ".jsonl":
            return cls([_checked(row, where, columns) for where, row in textfiles.json_rows(path)])
        if path.suffix.lower() not in (".csv", ".tsv", ".txt"):
            raise BabelError(f"{path} is not a .csv, .tsv or .jsonl file. Save it as one.")
        return cls(_read_table(path, columns))

    def save(self, path: storage.Folder) -> None:
        """Write `path`, a .jsonl file or a .csv file for spreadsheets. Both keep every space."""
        path = storage.replaceable(path, "file of pairs", _is_saved)
        if path.suffix.lower() == ".jsonl":
            storage.write_bytes(path, *(f"{json.dumps(p._asdict())}\n".encode() for p in self))
        elif path.suffix.lower() == ".csv":
            rows = [{k: _cell(k, value) for k, value in pair._asdict().items()} for pair in self]
            textfiles.write_table(path, tables.Frame(rows))
        else:
            raise BabelError(f"Pairs are saved as .jsonl or .csv. Give such a path, not {path}.")

    @property
    def families(self) -> list[str]:
        """Their names, in order of appearance."""
        return list(self._families)

    def to_dict(self) -> dict[str, Any]:
        """Its pairs, as data that `json.dumps` takes."""
        return {"pairs": [pair._asdict() for pair in self]}

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each pair.

        An answer such as "ing", which `load` would give a space, is a list of one.
        """
        return tables.Frame(map(_unmistakable, self))

    @overload
    def __getitem__(self, key: int) -> Pair: ...
    @overload
    def __getitem__(self, key: slice | str) -> "Pairs": ...
    def __getitem__(self, key: int | slice | str) -> "Pair | Pairs":
        """One pair, a slice, or a family by its name."""
        if not isinstance(key, str):
            return Pairs(self._pairs[key]) if isinstance(key, slice) else self._pairs[key]
        if key not in self.families:
            raise BabelError(f"There is no family {key!r}. Choose from {self.families}.")
        return Pairs(pair for pair in self if pair.family == key)

    def __len__(self) -> int:
        return len(self._pairs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pairs) and self._pairs == other._pairs

    def __repr__(self) -> str:
        return f"<Pairs {dict(self._families)}>"


def spaced(prompt: str, answer: str) -> str:
    """The answer with a space before it, if without one it would run into the prompt's end."""
    joint = prompt[-1:] + answer[:1]
    wide = [c for c in joint if unicodedata.east_asian_width(c) in "WF"]
    unspaced_script = any("HANGUL" not in unicodedata.name(c, "") for c in wide)
    return f" {answer}" if re.fullmatch(r"[\w.,:;!?)]\w", joint) and not unspaced_script else answer


def _checked(row: object, where: str, columns: Mapping[str, str] | None = None) -> Pair:
    if isinstance(row, Mapping):
        row = list(_renamed(row, where, columns or {}).values())
    if not isinstance(row, list | tuple) or len(row) not in (4, 5):
        raise BabelError(f"{where} must hold {', '.join(NEEDED)} and, if you like, a family.")
    cells = [_value(name, cell, where) for name, cell in zip(NEEDED, row, strict=False)]
    pair = Pair._make([*cells, UNNAMED if len(row) == 4 or is_empty(row[4]) else str(row[4])])
    if pair.prompt == pair.other_prompt or pair.answer == pair.other_answer:
        raise BabelError(f"{where}: the two prompts must differ, and so must the two answers.")
    return pair


def _renamed(row: Mapping[str, Any], where: str, columns: Mapping[str, str]) -> dict[str, Any]:
    """Its cells under the fields of `Pair`."""
    cells = {field(key): value for key, value in row.items()}
    keys = {name: columns.get(name, name) for name in Pair._fields}
    if lacking := [keys[name] for name in (*NEEDED, *columns) if field(keys[name]) not in cells]:
        raise _no_columns(f"{where} has no {lacking[0]}. It has {list(row)}.")
    return {name: cells.get(field(key), "") for name, key in keys.items()}


def _no_columns(found: str) -> BabelError:
    return BabelError(
        f"{found} A pair needs {', '.join(NEEDED)}. If yours have other names, map them, as in "
        "Pairs.load(path, columns={'prompt': 'NAME', ...}) or the command's --column prompt=NAME."
    )


def _value(name: str, cell: Any, where: str) -> Any:
    if isinstance(cell, str) and (CHAT_CELL if name in SIDES else SET_CELL).match(cell):
        cell = textfiles.list_in(cell, where)
    if isinstance(cell, str) and cell:
        return cell
    if name in SIDES and (chat := as_chat(cell)):
        return chat
    if name not in SIDES and isinstance(cell, Iterable) and not isinstance(cell, Mapping):
        texts = list(cell)
        if texts and all(isinstance(text, str) and text for text in texts):
            texts = sorted(texts) if isinstance(cell, Set) else list(dict.fromkeys(texts))
            return texts if len(texts) > 1 else texts[0]
    other = "a chat" if name in SIDES else "a list of texts"
    raise BabelError(f"{where}: its {name} is {cell!r:.80}. Give some text, or {other}.")


def _cell(name: str, value: Any) -> str:
    """An answer is written as a list, from which no spreadsheet takes a space or makes a number."""
    value = [value] if name in SIDES.values() and isinstance(value, str) else value
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _unmistakable(pair: Pair) -> Pair:
    """With a list for each answer whose spaces, or whose prompt's, a table would not keep."""
    cells = pair._asdict()
    for side, name in SIDES.items():
        prompt, answer = cells[side] if isinstance(cells[side], str) else "", cells[name]
        if isinstance(answer, str):
            is_kept = prompt == prompt.strip(" ") and answer == spaced(prompt, answer.rstrip(" "))
            cells[name] = answer if is_kept else [answer]
    return Pair(**cells)


def _is_saved(data: bytes) -> bool:
    """Whether a file holds pairs as `save` writes them, and no column of the user's own."""
    with suppress(*storage.NOT_OURS):
        return all(tuple(json.loads(line)) == Pair._fields for line in data.splitlines())
    return data.splitlines()[0] == ",".join(Pair._fields).encode("utf-8-sig")


def _read_table(path: Path, columns: Mapping[str, str]) -> Iterator[Pair]:
    table = Table.find(path, lambda names: names >= {field(columns.get(n, n)) for n in NEEDED})
    if table is None:
        raise _no_columns(f"{path} has no header for pairs. {textfiles.header_advice(path)}")
    rows = {where: _tidied(_renamed(row, where, columns), table) for where, row in table.rows()}
    has_spaces = any(row[name][:1] == " " for row in rows.values() for name in SIDES.values())
    families: dict[str, str] = {}  # as each was first spelt
    for where, row in rows.items():
        for prompt, answer in SIDES.items():
            text, whole = row[answer], spaced(row[prompt], row[answer])
            may_go_on = whole != text and (has_spaces or (row[prompt][-1] + text[0]).isdigit())
            if may_go_on or (table.is_padded and re.match(r"[^\w[]", text)):
                raise BabelError(
                    f"{where}: it is not clear whether the answer {text!r} has lost its space. "
                    f'Write it as [" {text}"] or as ["{text}"].'
                )
            row[answer] = whole
        row["family"] = families.setdefault(row["family"].casefold(), row["family"])
        yield _checked(row, where)


def _tidied(row: dict[str, str], table: Table) -> dict[str, str]:
    """Without the spaces that only set its cells apart."""
    is_uneven = row["prompt"].startswith(" ") != row["other_prompt"].startswith(" ")
    is_exact = any(row[answer].startswith("[") for answer in SIDES.values())
    if table.is_padded or (is_uneven and not is_exact):
        row = {name: cell.strip(" ") for name, cell in row.items()}
    for prompt, answer in SIDES.items():
        row[answer] = row[answer].rstrip(" ") or row[answer]
        if row[answer].startswith(" "):
            row[prompt] = row[prompt].rstrip(" ")
    row["family"] = row["family"].strip()
    return {name: textfiles.unguarded(cell) for name, cell in row.items()}


def _fill(template: str, words: dict[str, str], rng: random.Random) -> tuple[str, ...]:
    """One pair from a template. The suite's file explains the notation."""
    slots = {}
    for name in dict.fromkeys(re.findall(r"\{([a-z]+)\d", template)):
        entries = words[name].split()
        for number, entry in enumerate(rng.sample(entries, len(entries)), 1):
            slots[f"{name}{number}"] = entry.split("/") if "/" in entry else entry
    text, _, answers = template.format_map(slots).rpartition("<")
    return CHOICE.sub(r"\1", text), CHOICE.sub(r"\2", text), *answers.removesuffix(">").split("|")
