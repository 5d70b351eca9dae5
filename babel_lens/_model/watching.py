"""Users' hook lists: checking their names, and watching that they fire."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from babel_lens._model.model import Hooks, require_finite
from babel_lens.errors import BabelError


class Tap:
    """A hook that only looks. Blocks before it need not be run again for its sake."""

    def __init__(self) -> None:
        self.value: Tensor | None = None

    def __call__(self, activation: Tensor, hook: Any) -> None:
        self.value = activation

    def take(self) -> Tensor | None:
        """What this pass left here. It is handed out once, so it cannot go stale."""
        value, self.value = self.value, None
        return value


def resolve(points: Mapping[str, Any], hooks: Iterable[tuple[Any, Callable[..., Any]]]) -> Hooks:
    """Check names, and spell out name filters."""
    resolved: Hooks = []
    for entry in hooks if isinstance(hooks, Iterable) else [hooks]:
        if not (isinstance(entry, tuple | list) and len(entry) == 2 and callable(entry[1])):
            raise BabelError(
                "Hooks must be a list of (hook name, function) pairs, as from lens.steer(...) or "
                "a concept's .hooks()."
            )
        name, function = entry
        wanted = name if callable(name) else lambda other, name=name: other == name
        found = {point: key for key, point in points.items() if wanted(key)}
        if not found:
            raise BabelError(
                f"The hook {name!r} can never fire: no hook point matches. See model.hook_dict."
            )
        resolved += [(key, function) for key in found.values()]
    return resolved


class Watch:
    """Wraps hooks, to catch one that never fires or that returns nonsense."""

    def __init__(self, hooks: Hooks, mask: Tensor) -> None:
        self._mask = mask
        self._waiting: dict[object, str] = {}
        self.hooks = [(name, self._wrap(name, function)) for name, function in hooks]

    def _wrap(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        if isinstance(function, Tap):
            return function

        def watched(activation: Tensor, hook: Any) -> Tensor | None:
            self._waiting.pop(watched, None)
            result = function(activation, hook=hook)
            if result is not None and result.shape != activation.shape:
                raise BabelError(
                    f"The hook at {name} was given shape {list(activation.shape)} and returned "
                    f"{list(result.shape)}. It must return the same shape."
                )
            value = activation if result is None else result
            if value.ndim == 3 and value.shape[:2] == self._mask.shape:
                require_finite(
                    value.float().sum(-1)[self._mask.to(value.device)], f"from the hook at {name}"
                )
            return result

        self._waiting[watched] = name
        return watched

    def require_all_fired(self) -> None:
        for name in self._waiting.values():
            raise BabelError(
                f"The hook at {name} never fired, so it did nothing. Some hook points "
                "must be switched on first, as with model.set_use_attn_result(True)."
            )
