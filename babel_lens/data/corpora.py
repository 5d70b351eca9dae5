"""Text to fit and score on, and how each kind of it is cut into splits."""

import itertools
import json
import os
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from babel_lens._jobs.storage import Folder, path_of
from babel_lens._model import LanguageModel
from babel_lens.data import documents
from babel_lens.data.recipe import SplitSettings
from babel_lens.data.splits import PASSAGE, Blocks, Splits, find_overlap, into_blocks, spread
from babel_lens.data.textfiles import json_rows, read_text
from babel_lens.data.texts import (
    BATCH,
    LENGTH,
    interleaved,
    own_chats,
    own_documents,
    shipped_documents,
    shipped_requests,
)
from babel_lens.errors import BabelError, warn

Column = str | Sequence[str] | None
Origin = tuple[Path, documents.Columns, int]  # a user's path, with its columns and seed

REPEATS = 8
MOSTLY_NEW = 0.9  # the share of a text that must be left once repeated paragraphs are gone
SHORTEST_REPEAT = 40  # characters; a shorter paragraph, such as a heading, may well recur
ENCODE_CHARACTERS = 4_000_000  # tokenisers need many times a text's size in memory
HELD_AT = (7, 3, 5, 1, 8, 4, 6, 2)  # the eighths of a text that give a held-out block, in turn
STDLIB_MODULES = (
    "argparse bdb calendar codecs configparser dataclasses difflib enum fractions ftplib gettext "
    "heapq inspect ipaddress mailbox pickle pprint random shutil smtplib statistics tarfile "
    "tempfile textwrap threading tokenize"
)


@dataclass(frozen=True)
class Text:
    """The holdout is the text's end, and validation comes just before it."""

    text: str

    def split(self, lm: LanguageModel, settings: SplitSettings) -> Splits:
        """Tokenise the text for `lm`, and cut it at the sizes in `settings`."""
        return self.cut(_encode(lm, self.text), settings)

    def cut(self, stream: Tensor, settings: SplitSettings) -> Splits:
        """Cut a `stream` of token ids into splits, at the sizes in `settings`."""
        if len(stream) < settings.tokens_needed:
            raise BabelError(_too_short(f"{len(stream):,} tokens", settings))
        rest, holdout = self._set_aside(stream, settings.holdout, settings.block)
        rest, validation = self._set_aside(rest, settings.validation, settings.block)
        return Splits(into_blocks(rest, settings.block), validation, holdout)

    def _set_aside(self, stream: Tensor, count: int, length: int) -> tuple[Tensor, Blocks]:
        blocks = into_blocks(stream, length)
        return blocks[:-count].flatten(), blocks[-count:]


@dataclass(frozen=True)
class OwnText(Text):
    """A user's documents, each once, with any chats after them."""

    chats: list[str]  # as JSON, until there is a model to lay them out
    is_spread: bool  # documents may be sorted by topic, so blocks are held out from all over
    origin: Origin | None

    @classmethod
    def of(cls, kept: list[str], origin: Origin | None = None) -> "OwnText":
        """The regime of the documents and chats that were `kept`, of any `origin`."""
        text = "\n\n".join(one for one in kept if not isinstance(one, documents.ChatJson))
        chats: list[str] = [one for one in kept if isinstance(one, documents.ChatJson)]
        return cls(text, chats, is_spread=len(kept) > 1, origin=origin)

    def split(self, lm: LanguageModel, settings: SplitSettings) -> Splits:
        """Tokenise the text for `lm`, and cut it at the sizes in `settings`.

        A plain file may hold many documents. Where its repeats would leak into the holdout, each
        paragraph is kept once. With no blank line, each line is a paragraph.
        """
        chats = "".join(lm.transcript(json.loads(chat)) for chat in self.chats)
        gap = "\n\n" if "\n\n" in self.text else "\n"
        parts = self.text.split(gap)
        kept = {part if len(part) >= SHORTEST_REPEAT else n: part for n, part in enumerate(parts)}
        fresh, repeats = gap.join(kept.values()), len(parts) - len(kept)
        if len(fresh) >= MOSTLY_NEW * len(self.text):
            splits = self.cut(_encode(lm, self.text + chats), settings)
            if not (repeats and find_overlap({"": splits})):
                return splits
        warn(f"Dropped {repeats:,} repeated paragraph(s) of the corpus.")
        return self.cut(_encode(lm, fresh + chats), settings)

    def _set_aside(self, stream: Tensor, count: int, length: int) -> tuple[Tensor, Blocks]:
        """At places that no recipe moves, so that a small holdout lies within a larger one."""
        if not self.is_spread:
            return super()._set_aside(stream, count, length)
        held = torch.zeros_like(stream, dtype=torch.bool)
        for turn, eighths in enumerate(HELD_AT):
            end, blocks = eighths * len(stream) // 8, len(range(turn, count, len(HELD_AT)))
            held[end - blocks * length : end] = True
        return stream[~held], into_blocks(stream[held], length)


@dataclass(frozen=True)
class BuiltinText(Text):
    """The shipped English, and as much of the model's own text as the splits call for."""

    def split(self, lm: LanguageModel, settings: SplitSettings) -> Splits:
        """The splits for `lm` under `settings`. A chat model's are mostly its own replies."""
        shipped, needed = lm.encode(self.text), settings.tokens_needed
        wanted = 3 * needed // 2 - (0 if lm.has_turns else len(shipped))
        if lm.has_turns:  # labels need a reply to every request, unless the splits are a toy's
            wanted = max(wanted, min(5 * needed, len(shipped_requests()) * LENGTH))
        for count in itertools.count(max(0, -(-wanted // LENGTH)), BATCH):
            if lm.has_turns:
                # One conversation has one system prompt. It ends alike, however long it is.
                turns = [turn for chat in own_chats(lm, count)[::-1] for turn in chat]
                main = lm.encode(lm.transcript(turns))
                added = shipped[: len(main) // 2]
            else:
                main, added = shipped, lm.encode("\n\n".join(own_documents(lm, count)))
            if len(added) + len(main) >= needed + settings.block:
                break
        rows = into_blocks(added, settings.block)
        splits = self.cut(torch.cat([rows.flatten(), main]), settings)
        order = range(len(splits.fit))
        return replace(splits, fit=splits.fit[interleaved(order[: len(rows)], order[len(rows) :])])


@dataclass(frozen=True)
class PaperText(Text):
    """Fixed ranges, in GPT-2 tokens out of `total`. Other tokenisers get them in proportion."""

    total: int
    ranges: tuple[tuple[int, int], ...]  # fit, validation, holdout

    def cut(self, stream: Tensor, settings: SplitSettings) -> Splits:
        """Cut a `stream` of token ids at the fixed ranges, into blocks as in `settings`."""
        ends = [[place * len(stream) // self.total for place in pair] for pair in self.ranges]
        fit, validation, holdout = (into_blocks(stream[a:b], settings.block) for a, b in ends)
        if not (len(fit) and len(validation) and len(holdout)):
            raise BabelError("it is too short for its splits. Lower [splits] block in the recipe.")
        return Splits(fit, spread(validation, settings.validation), holdout[: settings.holdout])


@dataclass(frozen=True)
class Repetition:
    """Random tokens, tiled eight times per block. The holdout's seed is the paper's."""

    def split(self, lm: LanguageModel, settings: SplitSettings) -> Splits:
        """Draw the splits from the vocabulary of `lm`, at the sizes in `settings`."""

        def draw(seed: int, count: int) -> Blocks:
            shape = (count, -(-settings.block // REPEATS))
            rng = torch.Generator().manual_seed(seed)
            segments = torch.randint(len(lm.tokenizer) - 1, shape, generator=rng)
            return segments.repeat(1, REPEATS)[:, : settings.block]

        return Splits(draw(7000, 256), draw(8000, settings.validation), draw(3, settings.holdout))


Regime = Text | Repetition


def _encode(lm: LanguageModel, text: str) -> Int[Tensor, "pos"]:
    starts = range(0, len(text) + 1, ENCODE_CHARACTERS)
    return torch.cat([lm.encode(text[i : i + ENCODE_CHARACTERS]).int() for i in starts]).long()


@dataclass(frozen=True, repr=False)
class Corpus:
    """Text to fit and score on. Make one with `builtin`, `paper`, `from_files` or `from_texts`.

    `regimes` are its kinds of text, by name; the first anchors the floors. Its `name` goes into the
    names of result files.
    """

    name: str
    regimes: Mapping[str, Regime]
    _last: dict[str, Any] = field(default_factory=dict, init=False, compare=False)

    def __repr__(self) -> str:
        return f"Corpus({self.name!r}, regimes={list(self.regimes)})"

    @classmethod
    def builtin(cls) -> "Corpus":
        """Varied English and the model's own text, Python's standard library, and repetition.

        It needs no download. For a chat model, the prose is mostly its replies to varied requests.
        """
        library = Path(sysconfig.get_path("stdlib"))
        code = [read_text(library / f"{module}.py") for module in STDLIB_MODULES.split()]
        prose, source = BuiltinText("\n\n".join(shipped_documents())), Text("\n".join(code))
        return cls("builtin", {"prose": prose, "code": source, "repetition": Repetition()})

    @classmethod
    def paper(cls, folder: Folder | None = None) -> "Corpus":
        """WikiText-2, HumanEval and repetition, as in Ferrell 2026: from the hub, or a `folder`."""
        lines, tasks = _paper_from_hub() if folder is None else _paper_from_folder(path_of(folder))
        prose = "\n".join(line for line in lines if line.strip())
        code = "".join(task["prompt"] + task["canonical_solution"] for task in tasks)
        regimes: dict[str, Regime] = {
            "prose": PaperText(prose, 283287, ((65536, 283287), (40960, 57344), (24576, 32768))),
            "code": PaperText(code, 43828, ((0, 24576), (32768, 43520), (24576, 32768))),
            "repetition": Repetition(),
        }
        return cls("paper", regimes)

    @classmethod
    def from_files(
        cls, regimes: Folder | Mapping[str, Folder], *, column: Column = None, seed: int = 0
    ) -> "Corpus":
        """Your own text. `regimes` is a file, a folder or a hub dataset, or maps names to them.

        A table's text or chats are in `column`, by default "text", "messages" or "content".
        Repeated documents are dropped, and a very large regime is sampled by `seed`.
        """
        if isinstance(regimes, str | os.PathLike):
            regimes = {name_of(regimes): regimes}
        if not all(isinstance(path, str | os.PathLike) for path in _named(regimes).values()):
            raise BabelError("Give each regime one path. For several files, give their folder.")
        columns, seen, own = _columns(column), set[str](), {}
        for name, source in regimes.items():
            found = documents.read_source(os.fspath(source), columns)
            kept = documents.keep(name, found, seen, seed)
            own[name] = OwnText.of(kept, origin=(path_of(source), columns, seed))
        return cls("own", own)

    @classmethod
    def from_texts(
        cls,
        texts: Iterable[Any] | Mapping[str, Iterable[Any]],
        *,
        column: Column = None,
        seed: int = 0,
    ) -> "Corpus":
        """Your own `texts`: a list of strings or chats, a Dataset, or names mapped to those.

        `column` and `seed` are as in `from_files`.
        """
        seen, own = set[str](), {}
        for name, rows in _named(texts if isinstance(texts, Mapping) else {"text": texts}).items():
            if isinstance(rows, str) or not isinstance(rows, Iterable):
                raise BabelError("Give a list of texts, or a Dataset. For a path, use from_files.")
            rows = rows.to_dict("records") if isinstance(rows, pd.DataFrame) else rows
            found = documents.read_rows(rows, _columns(column), f"Regime {name!r}")
            own[name] = OwnText.of(documents.keep(name, found, seen, seed))
        return cls("own", own)

    def split(self, lm: LanguageModel, settings: SplitSettings) -> dict[str, Splits]:
        """Each regime's splits in the tokens of `lm`, under `settings`. See `lens.splits`."""
        if settings.block > lm.n_ctx:
            raise BabelError(
                f"Blocks of {settings.block} tokens do not fit the model's context of "
                f"{lm.n_ctx}. Lower [splits] block in the recipe."
            )
        splits = {}
        for name, source in self.regimes.items():
            try:
                splits[name] = _split_regime(source, lm, settings)
            except BabelError as error:
                raise BabelError(f"Regime {name!r}: {error}") from None
        if overlap := find_overlap(splits, int(bool(settings.bos))):
            where, block = overlap
            passage = lm.decode(block[:PASSAGE])
            raise BabelError(f"{where}. Remove the repeated text, which includes {passage!r}.")
        return splits


def name_of(source: Folder) -> str:
    """A regime's name, where the user gave only a path."""
    return Path(source).expanduser().absolute().name.partition(".")[0].partition(":")[0] or "text"


def _named(regimes: Any) -> Mapping[str, Any]:
    if not isinstance(regimes, Mapping) or not regimes or not all(map(str.strip, regimes)):
        raise BabelError("Name at least one regime, as in {'news': 'news.txt'}.")
    return regimes


def _columns(column: Column) -> tuple[str, ...]:
    return (column,) if isinstance(column, str) else tuple(column or documents.COLUMNS)


def _too_short(size: str, settings: SplitSettings) -> str:
    return (
        f"it has {size}, and the splits need {settings.tokens_needed:,} tokens. "
        "Add text, or lower the recipe's [splits]."
    )


def check_corpus(corpus: Corpus, settings: SplitSettings) -> None:
    """All that can be checked with no model. No token is shorter than a byte."""
    if not isinstance(corpus, Corpus):
        raise BabelError(
            "Give a Corpus: Corpus.builtin(), .paper(), .from_files() or .from_texts()."
        )
    needed = settings.tokens_needed
    for name, regime in corpus.regimes.items():
        if isinstance(regime, OwnText):
            start = "".join([regime.text[:needed], *regime.chats[:needed]])
            if (size := len(start.encode(errors="replace"))) < needed:
                raise BabelError(f"Regime {name!r}: {_too_short(f'{size:,} bytes', settings)}")


def after_bos(lm: LanguageModel, rows: Blocks) -> Blocks:
    if lm.tokenizer.bos_token_id is None:
        raise BabelError(f"{lm.name} has no BOS token. Set [splits] bos = false in the recipe.")
    return F.pad(rows, (1, 0), value=lm.tokenizer.bos_token_id)


def _split_regime(source: Regime, lm: LanguageModel, settings: SplitSettings) -> Splits:
    """A BOS, where the recipe asks for one, takes the place of each block's first token."""
    if not settings.bos:
        return source.split(lm, settings)
    text = source.split(lm, settings.model_copy(update={"block": settings.block - 1}))
    return Splits(*(after_bos(lm, rows) for rows in vars(text).values()))


def splits_of(
    corpus: Corpus,
    lm: LanguageModel,
    settings: SplitSettings,
    fitted: Mapping[str, object] | None = None,
) -> dict[str, Splits]:
    """A codec gives the hashes that it was `fitted` with, so that an old one keeps its splits."""
    check_corpus(corpus, settings)
    # Each job asks again, and a large corpus takes a minute to tokenise.
    reader = id(lm.model), lm.tokenizer, len(lm.tokenizer), lm.tokenizer.chat_template, lm.n_ctx
    key, last = (reader, list(corpus.regimes.items()), settings), corpus._last  # noqa: SLF001
    if last.get("key") != key or fitted not in (last["fitted"], _hashes(last["splits"])):
        stored = _as_fitted(corpus, lm, settings, fitted or {})
        new = {} if len(stored) == len(corpus.regimes) else corpus.split(lm, settings)
        last.update(splits=new | stored, key=key, fitted=fitted)
    return dict(last["splits"])


def _hashes(splits: dict[str, Splits]) -> dict[str, object]:
    return {name: split.hashes() for name, split in splits.items()}


def _as_fitted(
    corpus: Corpus, lm: LanguageModel, settings: SplitSettings, fitted: Mapping[str, object]
) -> dict[str, Splits]:
    """The stored splits of those regimes that the codec was fitted on, perhaps by other names."""
    found = {}
    for name, regime in corpus.regimes.items():
        if isinstance(regime, OwnText) and (name in fitted or len(fitted) == len(corpus.regimes)):
            every = possible_splits(regime, lm, settings)
            if splits := next((one for one in every if one.hashes() in fitted.values()), None):
                found[name] = splits
    return found


def possible_splits(regime: Regime, lm: LanguageModel, settings: SplitSettings) -> Iterator[Splits]:
    """Today's splits, and then those that results stored by earlier releases may have."""
    earlier = _earlier_readings(regime) if isinstance(regime, OwnText) else []
    for reading in itertools.chain([regime], earlier):
        with suppress(BabelError):  # too short, so not the text that was used
            yield _split_regime(reading, lm, settings)


def _earlier_readings(regime: OwnText) -> Iterator[Text]:
    """Both releases held out a text's end, and read a folder's .txt and .jsonl files alone."""
    if regime.is_spread:
        yield replace(regime, is_spread=False)
    if not regime.origin or not regime.origin[0].exists():
        return
    path, columns, seed = regime.origin
    every = documents.files_under(path) if path.is_dir() else [path]
    files = [file for file in every if file.suffix.lower() in documents.SURELY_TEXT]
    read = (text for file in files for text in documents.read_file(file, columns) if text)
    with suppress(BabelError):
        if columns == documents.COLUMNS and sum(f.stat().st_size for f in files) <= documents.WHOLE:
            texts = list(read)
            yield Text("\n\n".join(texts))  # the first release kept every repeat
            read = (text for text in texts)
        if files != every:
            yield replace(OwnText.of(documents.keep(path.name, read, set(), seed)), is_spread=False)


def _paper_from_folder(folder: Path) -> tuple[list[str], list[Any]]:
    lines = [f"{line}\n" for line in read_text(folder / "wikitext-2-raw-test.txt").split("\n")]
    return lines, [task for _, task in json_rows(folder / "HumanEval.jsonl.gz")]


def _paper_from_hub() -> tuple[list[str], list[dict[str, str]]]:
    import datasets

    try:
        wikitext = datasets.load_dataset("Salesforce/wikitext", "wikitext-2-raw-v1", split="test")
        tasks = datasets.load_dataset("openai/openai_humaneval", split="test")
    except Exception as error:  # the hub's client has no common base for its failures
        raise BabelError(
            "Could not download WikiText-2 and HumanEval. Name a folder that holds "
            "wikitext-2-raw-test.txt and HumanEval.jsonl.gz, or use the builtin corpus."
        ) from error
    return list(wikitext["text"]), list(tasks)
