"""Progress bars, on stderr. TQDM_DISABLE=1 hides them."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

from tqdm.auto import tqdm

from babel_lens._jobs import workers

T = TypeVar("T")
Stages = list[tuple[str, float]]  # the label of each loop of a job, in order, and its seconds

OVERALL = "{percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left: {desc}"

_bar = partial(tqdm, delay=1, mininterval=1)  # it shows once the work has run for a second
_planned: ContextVar[tuple[tqdm, Stages] | None] = ContextVar("planned", default=None)


def is_planned() -> bool:
    return _planned.get() is not None


@contextmanager
def overall(stages: Stages) -> Iterator[None]:
    """One bar, which the loops inside move on by their share. An outer one stays in charge."""
    if is_planned():
        yield
        return
    total = sum(seconds for _, seconds in stages)
    with _bar(total=total, bar_format=OVERALL, smoothing=0, miniters=0) as bar:
        bar.disable |= not workers.is_first()
        token = _planned.set((bar, list(stages)))
        try:
            yield
        finally:
            _planned.reset(token)
        bar.n = total


def track(items: Collection[T], label: str) -> Iterable[T]:
    planned = _planned.get()
    return _bar(items, desc=label) if planned is None else _follow(items, label, *planned)


def _follow(items: Collection[T], label: str, bar: tqdm, stages: Stages) -> Iterator[T]:
    labels, seconds = [name for name, _ in stages], 0.0
    if label in labels:
        *skipped, (_, seconds) = (stages.pop(0) for _ in range(labels.index(label) + 1))
        bar.set_description_str(label, refresh=False)
        bar.update(sum(time for _, time in skipped))
    for item in items:
        yield item
        bar.update(min(seconds / len(items), bar.total - bar.n))
