"""Task channels: a few more directions beside a codec's own, with their glosses and files."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._jobs import storage
from babel_lens._jobs.folder import Files
from babel_lens._model import LanguageModel
from babel_lens.codec.boundary import BoundaryCodec
from babel_lens.codec.codec import Codec
from babel_lens.errors import BabelError
from babel_lens.lexicon.direction import MECHANICAL, task_id
from babel_lens.lexicon.entries import Entry
from babel_lens.lexicon.evidence import Evidence, LexiconHeader, pack_evidence, unpack_evidence
from babel_lens.lexicon.lexicon import Entries, Lexicon
from babel_lens.lexicon.named import Label, written_labels

MAPS = ("read", "write", "centre")


def task_label(family: str, entry: Entry | None) -> str:
    """A mechanical label that failed its test says less than the family does, so it is left out."""
    if entry and (entry.named or entry.label_source != MECHANICAL):
        return f"{entry.label} (serves {family})"
    return f"serves {family}"


@dataclass(frozen=True)
class TaskAxes:
    """One boundary's. They and the codec's channels do not move one another."""

    read: Float[Tensor, "task d_model"]
    write: Float[Tensor, "task d_model"]
    centre: Float[Tensor, "task"]
    families: list[str]  # the behaviour that each serves most

    def __add__(self, more: "TaskAxes") -> "TaskAxes":
        read, write, centre = (torch.cat([getattr(a, k) for a in (self, more)]) for k in MAPS)
        return TaskAxes(read, write, centre, self.families + more.families)

    def rescaled(self, scale: Float[Tensor, "task"], centre: Float[Tensor, "task"]) -> "TaskAxes":
        """With each value z replaced by scale * (z - centre)."""
        read, write = self.read * scale[:, None], self.write / scale[:, None]
        return TaskAxes(read, write, scale * (self.centre + centre), self.families)

    def alone(self, maps: BoundaryCodec) -> BoundaryCodec:
        """Maps that read only these."""
        read, write, centre = (getattr(self, name).to(maps.mean) for name in MAPS)
        return replace(maps, mean=maps.mean + centre @ write, read=read, write=write.T)

    def beside(self, maps: BoundaryCodec) -> BoundaryCodec:
        """Maps that read the codec's channels, and then these."""
        own = self.alone(maps)
        read, write = torch.cat([maps.read, own.read]), torch.cat([maps.write, own.write], 1)
        return replace(own, read=read, write=write)


class TaskLexicon(Lexicon):
    """The entries of task channels. An entry's index is its column after the codec's own."""

    def __init__(
        self,
        lm: LanguageModel,
        codec: Codec,
        header: LexiconHeader,
        evidence: dict[int, Evidence],
        axes: dict[int, TaskAxes],
    ) -> None:
        super().__init__(lm, header, evidence)
        self.header, self.evidence = header, evidence
        entries = [
            replace(
                e,
                kind="task",
                serves=axes[e.boundary].families[e.index],
                id=task_id(e.boundary, e.index),
                index=codec.boundaries[e.boundary].rank + e.index,
            )
            for e in self
        ]
        Entries.__init__(self, lm, entries)


@dataclass(frozen=True)
class _File:
    codec_hash: str
    sources: list[str]
    families: dict[int, list[str]]
    header: LexiconHeader | None
    labels: dict[str, Label]
    sha256: str


@dataclass(frozen=True)
class Tasks:
    codec_hash: str
    sources: list[str]  # a hash of each set of pairs that added channels, oldest first
    axes: dict[int, TaskAxes]
    lexicon: TaskLexicon | None = None  # of the channels that there were when they were named

    @property
    def hash(self) -> str:
        return storage.digest(
            [storage.sha256(a.read.numpy().tobytes()) for a in self.axes.values()]
        )

    def files(self) -> Files:
        tensors = {f"b{b}.{k}": getattr(a, k) for b, a in self.axes.items() for k in MAPS}
        header, labels = None, {}
        if self.lexicon:
            header, labels = self.lexicon.header, written_labels(self.lexicon)
            evidence = pack_evidence(self.lexicon.evidence)
            tensors |= {f"evidence.{name}": tensor for name, tensor in evidence.items()}
        data = storage.tensor_bytes(tensors)
        families = {b: axes.families for b, axes in self.axes.items()}
        file = _File(self.codec_hash, self.sources, families, header, labels, storage.sha256(data))
        return {"tasks.safetensors": data, "tasks.json": storage.document("task channels", file)}

    @classmethod
    def load(cls, lm: LanguageModel, codec: Codec, folder: Path) -> "Tasks | None":
        if not (path := folder / "tasks.json").exists():
            return None
        file = storage.read_json(path, "task channels", _File)
        if file.codec_hash != codec.hash:
            raise BabelError(f"The task channels in {path} are another codec's. Move them away.")
        tensors, axes = storage.read_tensors(folder / "tasks.safetensors", file.sha256), {}
        for b, families in file.families.items():
            if len(families) != len(tensors.get(f"b{b}.centre", [])):
                raise storage.damaged(path, "its lists do not fit its tensors")
            axes[b] = TaskAxes(**storage.group(tensors, f"b{b}"), families=families)
        lexicon = None
        if file.header:
            evidence = unpack_evidence(file.header, storage.group(tensors, "evidence"))
            lexicon = TaskLexicon(lm, codec, file.header, evidence, axes)
            for key, label in file.labels.items():
                lexicon.relabel({key: label.text}, source=label.source)
        return cls(file.codec_hash, file.sources, axes, lexicon)
