"""A lexicon with the evidence behind it, its labels, and their files."""

import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Self

import torch

from babel_lens._jobs import storage
from babel_lens._jobs.folder import Files
from babel_lens._model import LanguageModel
from babel_lens.codec.boundary import BoundaryCodec
from babel_lens.codec.codec import Codec
from babel_lens.codec.provenance import Provenance, same_inputs
from babel_lens.errors import BabelError
from babel_lens.lexicon.direction import MECHANICAL
from babel_lens.lexicon.entries import Entry, channels_of, entries_of
from babel_lens.lexicon.evidence import Evidence, LexiconHeader, pack_evidence, unpack_evidence
from babel_lens.lexicon.lexicon import Lexicon


@dataclass(frozen=True)
class Label:
    """One that somebody wrote. Of two for one channel, the later stands, whoever saves last."""

    text: str
    source: str
    evidence_hash: str
    time: float = 0


@dataclass
class Named:
    """What naming gave. Its `lexicon` is the part that users hold, and may relabel."""

    lm: LanguageModel
    header: LexiconHeader
    evidence: dict[int, Evidence]  # in the order in which the boundaries were named
    maps: dict[int, BoundaryCodec]  # that the channels are columns of
    families: dict[int, list[str]] = field(default_factory=dict)  # only if they are task channels

    def __post_init__(self) -> None:
        listed = torch.cat([part.tokens for part in self.evidence.values()]).unique().tolist()
        spelt, entries = dict(zip(listed, self.lm.spell(listed), strict=True)), list[Entry]()
        for b in sorted(self.evidence):
            channels = channels_of(self.lm, b, self.maps[b], self.families.get(b, []))
            tasks = [channel for channel in channels if channel.kind == "task"]
            entries += entries_of(tasks or channels, self.header, self.evidence[b], spelt)
        self.lexicon = Lexicon(self.lm, self.header, entries)

    @cached_property
    def hashes(self) -> dict[int, str]:
        """The hash that it had when each boundary was its last. What was made then still holds."""
        parts = [[e.evidence_hash for e in self.lexicon if e.boundary == b] for b in self.evidence]
        return dict(zip(self.evidence, map(storage.digest, accumulate(parts)), strict=True))

    @property
    def hash(self) -> str:
        """Ties readings and speak tests to this evidence. Labels have no part in it."""
        return [*self.hashes.values()][-1]

    @property
    def labels(self) -> dict[str, Label]:
        written = [entry for entry in self.lexicon if entry.label_source != MECHANICAL]
        return {
            e.id: Label(e.label, e.label_source, e.evidence_hash, e.label_time) for e in written
        }

    def labelled(self, labels: dict[str, Label]) -> Self:
        """A copy, with each of `labels` for which it has no label that is as new."""
        entries = [
            replace(entry, label=new.text, label_source=new.source, label_time=new.time)
            if (new := labels.get(entry.id))
            and (entry.label_source == MECHANICAL or new.time > entry.label_time)
            else entry
            for entry in self.lexicon
        ]
        labelled = copy.copy(self)
        labelled.lexicon = Lexicon(self.lm, self.header, entries)
        return labelled

    def on(self, lm: LanguageModel) -> Self:
        """The same channels and labels, for another model."""
        return replace(self, lm=lm).labelled(self.labels)

    def with_stored(self, labels: dict[str, Label], path: Path) -> Self:
        for key, label in labels.items():
            if key not in self.lexicon or self.lexicon[key].evidence_hash != label.evidence_hash:
                raise BabelError(
                    f"The label of {key} in {path} is about another lexicon. Move it away."
                )
        return self.labelled(labels)

    def succeeding(self, earlier: "Named | None") -> Self:
        """With the labels of `earlier`, and inside its lexicon, which a user may be holding."""
        if earlier is None:
            return self
        later = self.labelled(earlier.labels)
        vars(earlier.lexicon).update(vars(later.lexicon))
        later.lexicon = earlier.lexicon
        return later

    def came_from(self, provenance: Provenance) -> bool:
        """Whether it was named on that text, by that recipe."""
        return same_inputs(self.header.provenance, provenance)

    def has_axes_of(self, other: "Named") -> bool:
        """Whether each id that both have means the same direction in both."""
        shared = self.evidence.keys() & other.evidence.keys()
        return all(
            torch.allclose(self.evidence[b].mixing, other.evidence[b].mixing) for b in shared
        )

    def joined(self, other: "Named") -> "Named":
        """With the boundaries that only `other` has, and its newer labels."""
        if not (more := {b: part for b, part in other.evidence.items() if b not in self.evidence}):
            return self.labelled(other.labels)
        header = self.header.joined(other.header)
        grown = Named(self.lm, header, self.evidence | more, other.maps | self.maps)
        return grown.labelled(self.labels).labelled(other.labels)


def name_codec(
    lm: LanguageModel, codec: Codec, header: LexiconHeader, evidence: dict[int, Evidence]
) -> Named:
    maps = {b: codec.boundaries[b].rotate(part.mixing, part.centre) for b, part in evidence.items()}
    return Named(lm, header, evidence, maps)


@dataclass(frozen=True)
class _File:
    header: LexiconHeader
    sha256: str


def load_named(lm: LanguageModel, codec: Codec, folder: Path) -> Named | None:
    if not (path := folder / "lexicon.json").exists():
        return None
    file = storage.read_json(path, "lexicon", _File)
    tensors = storage.read_tensors(folder / "lexicon.safetensors", file.sha256)
    header, found = file.header, storage.boundaries_in(tensors)
    lengths = len(header.axes_recovered), len(header.controls_passed), len(header.regimes)
    expected = len(found), len(found), tensors[f"b{found[0]}.push_p"].shape[1]
    if lengths != expected or sorted(header.boundaries) != found:
        raise storage.damaged(path, "its lists do not fit its tensors")
    if header.codec_hash != codec.hash:
        raise BabelError("The lexicon is another codec's. Move it away and name this one again.")
    if lacking := [b for b in found if b not in codec.boundaries]:
        raise BabelError(f"The lexicon has boundaries {lacking} too. Load its folder again.")
    return _with_labels_in(folder, name_codec(lm, codec, header, unpack_evidence(header, tensors)))


def lexicon_files(folder: Path, codec: Codec, named: Named) -> Files:
    """The folder's own lexicon, with what `named` adds to it. A conflict is an error."""
    if (there := load_named(named.lm, codec, folder)) is None:
        named = _with_labels_in(folder, named)
    elif there.came_from(named.header.provenance) and there.has_axes_of(named):
        named = there.joined(named)
    else:
        raise BabelError(f"{folder} already holds another lexicon. Choose a new folder.")
    data = storage.tensor_bytes(pack_evidence(named.evidence))
    return {
        "lexicon.safetensors": data,
        "lexicon.json": storage.document("lexicon", _File(named.header, storage.sha256(data))),
        "labels.json": storage.document("labels", named.labels),
    }


def _with_labels_in(folder: Path, named: Named) -> Named:
    path = folder / "labels.json"
    labels = storage.read_json(path, "labels", dict[str, Label]) if path.exists() else {}
    return named.with_stored(labels, path)
