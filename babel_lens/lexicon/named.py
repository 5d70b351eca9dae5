"""A lexicon with the evidence behind it, and their files."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from babel_lens.errors import BabelError
from babel_lens.host import Host
from babel_lens.jobs import storage
from babel_lens.jobs.folder import Files
from babel_lens.lexicon.entries import MECHANICAL
from babel_lens.lexicon.evidence import Evidence, LexiconHeader, evidence_files, load_evidence
from babel_lens.lexicon.lexicon import Lexicon


@dataclass(frozen=True)
class Label:
    text: str
    source: str
    evidence_hash: str


@dataclass(frozen=True)
class Named:
    """What naming a codec gave. Its `lexicon` is the part that users hold, and may relabel."""

    header: LexiconHeader
    evidence: list[Evidence]
    lexicon: Lexicon

    @classmethod
    def of(cls, host: Host, header: LexiconHeader, evidence: list[Evidence]) -> "Named":
        return cls(header, evidence, Lexicon(host, header, evidence))

    @classmethod
    def load(cls, host: Host, folder: Path) -> "Named":
        named, path = cls.of(host, *load_evidence(folder)), folder / "labels.json"
        for key, label in stored_labels(folder).items():
            if named.lexicon[key].evidence_hash != label.evidence_hash:
                raise BabelError(
                    f"The label of {key} in {path} is about another lexicon. Move it away."
                )
            named.lexicon.relabel({key: label.text}, source=label.source)
        return named

    @cached_property
    def hash(self) -> str:
        """Ties readings and speak tests to this evidence. Labels have no part in it."""
        return storage.digest([entry.evidence_hash for entry in self.lexicon])

    def files(self, folder: Path) -> Files:
        """Labels that the folder has already are kept, for channels that have none here."""
        labels = stored_labels(folder) | {
            entry.id: Label(entry.label, entry.label_source, entry.evidence_hash)
            for entry in self.lexicon
            if entry.label_source != MECHANICAL
        }
        files = evidence_files(self.header, self.evidence)
        return files | {"labels.json": storage.document("labels", labels)}


def stored_labels(folder: Path) -> dict[str, Label]:
    path = folder / "labels.json"
    return storage.read_json(path, "labels", dict[str, Label]) if path.exists() else {}
