"""One boundary's codec: what is read, how it is written back, and a guess at the rest."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens._maths.algebra import small, solve
from babel_lens._maths.kernels import affine
from babel_lens._model import Hooks, LanguageModel
from babel_lens.errors import BabelError
from babel_lens.hooks.core import edit_with_tokens
from babel_lens.hooks.positions import Place, Positions

INVERSE_TOLERANCE = 1e-3
STORED_MAPS = ("mean", "read", "write", "token_weight", "token_bias")  # hashed in this order


@dataclass(frozen=True)
class BoundaryCodec:
    """One boundary's maps: c = R (h - `mean`) and h' = mean + W c + (I - W R) y, with R W = I.

    R is `read` and W is `write`. y is the token term, an affine map of the token's embedding by
    `token_weight` and `token_bias`. It fills in only the dark part: what is not read. States and
    embeddings are in codec coordinates: centred, on a LayerNorm model.
    """

    mean: Float[Tensor, "d_model"]
    read: Float[Tensor, "rank d_model"]
    write: Float[Tensor, "d_model rank"]
    token_weight: Float[Tensor, "d_model d_model"]
    token_bias: Float[Tensor, "d_model"]

    def __post_init__(self) -> None:
        k, d = self.read.shape
        shapes = [tuple(tensor.shape) for tensor in vars(self).values()]
        if shapes != [(d,), (k, d), (d, k), (d, d), (d,)]:
            raise BabelError(f"A codec's tensors do not fit together: {shapes}.")
        if not all(tensor.isfinite().all() for tensor in vars(self).values()):
            raise BabelError("A codec's tensors hold NaN or infinity.")
        error = small(self.read) @ small(self.write) - torch.eye(k)
        if (error.abs() > INVERSE_TOLERANCE).any():
            raise BabelError("A codec's write map is not the inverse of its read map.")

    @property
    def rank(self) -> int:
        """How many coordinates it reads."""
        return len(self.read)

    @property
    def parameters(self) -> int:
        """How many numbers its tensors hold."""
        return sum(tensor.numel() for tensor in vars(self).values())

    def encode(self, state: Float[Tensor, "... d_model"]) -> Float[Tensor, "... rank"]:
        """The coordinates of `state`."""
        return affine(state - self.mean, self.read)

    def decode(
        self, coordinates: Float[Tensor, "... rank"], embedding: Float[Tensor, "... d_model"]
    ) -> Float[Tensor, "... d_model"]:
        """The state with these `coordinates`, and the token term's guess at the rest.

        `embedding` is the token's alone, from "hook_embed". It is not the state at boundary 0,
        which may hold a position embedding too.
        """
        return self.complete(coordinates, affine(embedding, self.token_weight, self.token_bias))

    def complete(
        self, coordinates: Float[Tensor, "... rank"], guess: Float[Tensor, "... d_model"]
    ) -> Float[Tensor, "... d_model"]:
        """The state with these `coordinates`, and the dark part of `guess`."""
        return self.mean + guess + affine(coordinates - affine(guess, self.read), self.write)

    def reconstruct(
        self, state: Float[Tensor, "... d_model"], embedding: Float[Tensor, "... d_model"]
    ) -> Float[Tensor, "... d_model"]:
        """Encode `state`, and decode it with its token's `embedding`, from "hook_embed"."""
        return self.decode(self.encode(state), embedding)

    def rotate(
        self, mixing: Float[Tensor, "rank rank"], centre: Float[Tensor, "rank"]
    ) -> "BoundaryCodec":
        """Maps with new coordinates, `mixing` @ (c - `centre`). Reconstructions are unchanged."""
        return replace(
            self,
            mean=self.mean + (small(self.write) @ small(centre)).to(self.mean),
            read=(small(mixing) @ small(self.read)).to(self.read),
            write=solve(mixing, self.write, left=False).contiguous(),
        )

    def to(self, device: torch.device | str) -> "BoundaryCodec":
        """A copy on `device`."""
        return BoundaryCodec(*(tensor.to(device) for tensor in vars(self).values()))

    def pack(self) -> dict[str, Tensor]:
        """The token weight is most of a file, so it is stored in float16 where that is exact."""
        half = self.token_weight.half()
        exact = torch.equal(half.float(), self.token_weight)
        return vars(self) | ({"token_weight": half} if exact else {})

    @classmethod
    def unpack(cls, tensors: dict[str, Tensor]) -> "BoundaryCodec":
        """From the `tensors` that `pack` gave."""
        return cls(**{name: tensor.float() for name, tensor in tensors.items()})


@dataclass(frozen=True)
class Reconstruction:
    """All that rebuilding one boundary's state takes.

    A `guess` stands in for the token term. It is given the embedding and the state at the earlier
    boundary `source`, side by side.
    """

    maps: BoundaryCodec
    source: int | None = None
    guess: Callable[[Tensor], Tensor] | None = None


def reconstruct(
    lm: LanguageModel,
    boundary: int,
    how: Reconstruction,
    positions: Positions = None,
    mask: Tensor | None = None,
) -> Hooks:
    maps = how.maps.to(lm.device)

    def change(state: Tensor, known: Tensor, place: Place) -> Tensor:
        read, known = maps.encode(state.to(maps.mean)), known.to(maps.mean)
        new = maps.complete(read, how.guess(known)) if how.guess else maps.decode(read, known)
        return new.to(state) - state

    return edit_with_tokens(lm, boundary, change, positions, mask, how.source)


def substitute(lm: LanguageModel, boundary: int, maps: BoundaryCodec) -> Hooks:
    """The usual reconstruction, by the token term, at every position."""
    return reconstruct(lm, boundary, Reconstruction(maps))
