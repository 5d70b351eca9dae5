"""What a concept is made for: a lens, or a bare model."""

from jaxtyping import Float
from torch import Tensor

from babel_lens.bound.codec import Lens, bound_of
from babel_lens.fitting.fisher import find_fisher
from babel_lens.host import Host, Model, Runner


class Subject:
    def __init__(self, source: Lens | Model) -> None:
        self.bound = bound_of(source) if isinstance(source, Lens) else None
        self.host = self.bound.host if self.bound else Host(source)
        self.model = self.host.model

    def fisher(self, boundary: int) -> Float[Tensor, "d_model d_model"]:
        """One that no lens holds is measured once, and kept until the weights change."""
        if self.bound and self.bound.fisher and boundary in self.bound.fisher:
            return self.bound.fisher[boundary]
        found = Runner(self.model).once(
            f"Fisher at {boundary}", lambda: find_fisher(self.model, [boundary])
        )
        return found[boundary]
