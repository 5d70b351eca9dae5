"""Each boundary's Fisher matrix, as it is kept beside a codec."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._jobs import storage
from babel_lens._jobs.folder import Files
from babel_lens._model import Identified, Identity, LanguageModel


@dataclass(frozen=True)
class _File(Identified):
    identity: Identity
    sha256: str


@dataclass(frozen=True)
class Fisher:
    """A small push v costs a KL in proportion to v F v. Each F has a mean eigenvalue of 1.

    It is held as its diagonal's roots and a triangle of correlations, for which float16 is enough.
    """

    identity: Identity
    tensors: dict[str, Tensor]

    @classmethod
    def of(
        cls, lm: LanguageModel, matrices: Mapping[int, Float[Tensor, "d_model d_model"]]
    ) -> "Fisher":
        tensors, (rows, columns) = {}, torch.triu_indices(lm.d_model, lm.d_model, 1)
        for b, matrix in matrices.items():
            matrix = matrix / matrix.diagonal().mean().clamp(min=1e-30)
            scale = matrix.diagonal().sqrt().clamp(min=1e-6)
            tensors[f"b{b}.scale"] = scale.float()
            tensors[f"b{b}.triangle"] = (matrix / scale.outer(scale))[rows, columns].half()
        return cls(Identity.of(lm), tensors)

    def __contains__(self, boundary: int) -> bool:
        return f"b{boundary}.scale" in self.tensors

    def __getitem__(self, boundary: int) -> Float[Tensor, "d_model d_model"]:
        scale = self.tensors[f"b{boundary}.scale"]
        matrix, triangle = torch.eye(len(scale)), self.tensors[f"b{boundary}.triangle"].float()
        rows, columns = torch.triu_indices(len(scale), len(scale), 1)
        matrix[rows, columns] = matrix[columns, rows] = triangle
        return matrix * scale.outer(scale)

    def joined(self, more: "Fisher | None") -> "Fisher":
        """With the boundaries that only `more` has."""
        return Fisher(self.identity, more.tensors | self.tensors) if more else self

    def files(self) -> Files:
        data = storage.tensor_bytes(self.tensors)
        file = _File(self.identity, storage.sha256(data))
        return {"fisher.safetensors": data, "fisher.json": storage.document("fisher", file)}

    @classmethod
    def load(cls, folder: Path, lm: LanguageModel) -> "Fisher | None":
        """The folder's matrices, if it has those of this model."""
        if not (folder / "fisher.json").exists():
            return None
        file = storage.read_json(folder / "fisher.json", "fisher", _File)
        if not file.identity.matches(lm):
            return None
        return cls(file.identity, storage.read_tensors(folder / "fisher.safetensors", file.sha256))
