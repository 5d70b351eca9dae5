"""An explanation: its items, its hooks, its table and its picture."""

import textwrap
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jaxtyping import Int
from rich.text import Text
from torch import Tensor

from babel_lens._display import plots, tables
from babel_lens._jobs.storage import plain
from babel_lens._model import Hooks, LanguageModel
from babel_lens.errors import BabelError
from babel_lens.explain.items import TOKEN_TERM, Item, Ledger
from babel_lens.explain.paths import State
from babel_lens.hooks.core import at_positions, edit

TOP = 20
PLOTTED_TOKENS = 24
LEGEND = f"""\
boundary  how many of the model's blocks the tokens have passed through
effect    what an item adds to the score; a label with ? has not passed its test, and is a guess
dark      the effect of all that was not read; with the others and the error, it is the difference
patch     the share of the difference that the top {TOP} items made when they were really"""


@dataclass(frozen=True)
class Balance:
    """One boundary's sums: difference = channels + tasks + words + dark + error.

    `patched` is how far the score moved in a real run with the top 20 items restored to the
    baseline or, without a baseline, removed from the prompt. `unpaired` is the part of `dark` that
    is due to the two prompts' different lengths.
    """

    difference: float
    channels: float
    tasks: float
    words: float
    dark: float
    error: float
    patched: float
    unpaired: float

    @property
    def closed(self) -> float | None:
        """The share of the difference that the patch made, if there is a difference."""
        return self.patched / self.difference if abs(self.difference) > 1e-4 else None


def balance_of(ledger: Ledger, difference: float, unpaired: float, patched: float) -> Balance:
    read = ledger.total("channel"), ledger.total("task"), ledger.total("word")
    dark = ledger.total("dark") + unpaired
    return Balance(difference, *read, dark, difference - sum(read) - dark, patched, unpaired)


def onto_baseline(vector: State, partner: Int[Tensor, "pos"]) -> State:
    """A change by position of the baseline. Where tokens share a partner, the last one counts."""
    placed = vector.new_zeros(int(partner[-1]) + 1, vector.shape[1])
    last = partner != partner.roll(-1)
    last[-1] = True
    placed[partner[last]] = vector[last]
    return placed


@dataclass(frozen=True, repr=False, eq=False)
class Explanation(tables.Shown):
    """What made the `score`: log p(answer), less log p(against) if there is one, in nats.

    Each boundary is a whole account of the same prediction, so add effects up within one boundary
    and never across them. `balances[boundary]` has the sums.
    """

    tokens: list[str]
    baseline: list[str] | None
    answer: str
    against: str | None
    score: float
    balances: dict[int, Balance]
    notes: list[str]
    _lm: LanguageModel
    _ledgers: dict[int, Ledger]
    _partner: Int[Tensor, "pos"] | None

    def __repr__(self) -> str:
        return f"<Explanation of {self.answer!r} at boundaries {list(self.balances)}>"

    @cached_property
    def items(self) -> list[Item]:
        """Every item that changed, dark ones included, by the size of its effect."""
        found = [item for ledger in self._ledgers.values() for item in ledger.items()]
        label, last = "the prompts' different lengths", len(self.tokens) - 1
        found += [
            Item("dark", label, b, last, balance.unpaired, 1, None, False)
            for b, balance in self.balances.items()
            if balance.unpaired
        ]
        return sorted(found, key=lambda item: -abs(item.effect))

    def top(self, boundary: int, count: int | None = TOP) -> list[Item]:
        """The `count` strongest items at `boundary` that are not dark, or with None all of them."""
        ledger = self._ledger(boundary)
        return ledger.items(ledger.top(count))

    def by_position(self, boundary: int) -> list[float]:
        """The whole effect of each token's state at `boundary`, its dark part included."""
        return self._ledger(boundary).effects.sum(1).tolist()

    def restore(self, boundary: int, top: int | None = TOP, *, mask: Tensor | None = None) -> Hooks:
        """Hooks for a run on the baseline, which put in the `top` items of `boundary`.

        Without a baseline they are for a run on the prompt, and take out all but those items.
        `mask` is the batch's attention mask.
        """
        ledger = self._ledger(boundary)
        vector = ledger.vector(ledger.top(top))
        if self._partner is None:
            return self._add(boundary, vector - ledger.change, mask)
        return self._add(boundary, onto_baseline(vector, self._partner), mask)

    def remove(self, boundary: int, top: int | None = TOP, *, mask: Tensor | None = None) -> Hooks:
        """Hooks for a run on the prompt, which take out the `top` items of `boundary`.

        `mask` is the batch's attention mask.
        """
        ledger = self._ledger(boundary)
        return self._add(boundary, -ledger.vector(ledger.top(top)), mask)

    def _add(self, boundary: int, vector: State, mask: Tensor | None) -> Hooks:
        return edit(
            self._lm, boundary, lambda _, at: at_positions(vector[None], at.index), None, mask
        )

    def _ledger(self, boundary: int) -> Ledger:
        if self._lm.boundary(boundary) not in self._ledgers:
            raise BabelError(f"Boundary {boundary} was not explained: only {list(self._ledgers)}.")
        return self._ledgers[int(boundary)]

    def to_dict(self) -> dict[str, Any]:
        """The sums, and each boundary's top items, as data that `json.dumps` takes."""
        boundaries = [
            {"boundary": b, **plain(balance), "closed": balance.closed}
            | {"by_position": self.by_position(b), "items": plain(self.top(b))}
            for b, balance in self.balances.items()
        ]
        names = "tokens", "baseline", "answer", "against", "score", "notes"
        return {name: getattr(self, name) for name in names} | {"boundaries": boundaries}

    @property
    def _question(self) -> str:
        return f"Why {self.answer!r}" + ("" if self.against is None else f", not {self.against!r}")

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each of its `items`, with the token at its position."""
        found = tables.frame(self.items, list(Item.__annotations__))
        return found.assign(token=[self.tokens[item.position] for item in self.items])

    def plot(self) -> plots.Figure:
        """Boundaries by tokens: each state's whole effect, labelled with its strongest item.

        Of a long prompt, the 24 tokens that matter most are shown.
        """
        rows = sorted(self._ledgers, reverse=True)
        totals = [self.by_position(b) for b in rows]
        weight = [max(map(abs, column)) for column in zip(*totals, strict=True)]
        columns = sorted(sorted(range(len(weight)), key=lambda p: -weight[p])[:PLOTTED_TOKENS])
        columns, limit = [p for p in columns if weight[p]] or columns, max(weight) or 1
        text, hover = [], []
        for b, total in zip(rows, totals, strict=True):
            ledger = self._ledgers[b]
            places = ledger.top(None)
            cells = {p: ledger.items(places[places[:, 0] == p][:5]) for p in columns}
            labelled = [found[: abs(total[p]) > 0.1 * limit] for p, found in cells.items()]
            text.append([_brief(found[0]) if found else "" for found in labelled])
            hover.append(
                [
                    [f"{self.tokens[p]!r} at boundary {b}: {total[p]:+.2f}"]
                    + [f"{item.effect:+.2f}  {_phrase(item)}" for item in found]
                    for p, found in cells.items()
                ]
            )
        return plots.heatmap(
            f"{self._question}? Each token's effect, and its strongest item. Hover for more",
            ("token", [textwrap.wrap(repr(self.tokens[p]), 12) for p in columns]),
            ("boundary", list(map(str, rows))),
            "effect, in nats",
            [[total[p] for p in columns] for total in totals],
            text=text,
            hover=hover,
            limits=(-limit, limit),
            row_height=46,
        ).update_layout(width=max(700, 170 + 110 * len(columns)), xaxis_tickangle=0)

    def __rich__(self) -> tables.Group:
        other = "an average state" if self.baseline is None else repr("".join(self.baseline))
        score = f"log p({self.answer!r})" + f" - log p({self.against!r})" * (
            self.against is not None
        )
        opening = [
            f"{self._question}, after {''.join(self.tokens)!r}?",
            f"The score, {score}, is {self.score:.2f}. It is compared with that for {other}.",
            *self.notes,
        ]
        count = max(2, TOP // len(self.balances))
        items = [
            [b, f"{self.tokens[i.position]!r} ({i.position})", i.id or i.kind, _phrase(i), i.effect]
            for b in self.balances
            for i in self.top(b, count)
        ]
        sums = [
            [b, *list(vars(s).values())[:6], "" if s.closed is None else f"{s.closed:.0%}"]
            for b, s in self.balances.items()
        ]
        kinds = ["difference", "channels", "task channels", "words", "dark", "error"]
        patch = "taken out of the prompt" if self.baseline is None else "put into the baseline"
        return tables.stack(
            "\n".join(map(tables.visible, opening)) + "\n",
            tables.table(
                "The strongest items", ["boundary", "at", "item", "what", "effect"], items
            ),
            tables.table("How they add up", ["boundary", *kinds, "patch"], sums),
            Text(f"{LEGEND} {patch}", style="dim"),
        )


def _phrase(item: Item) -> str:
    if item.id == TOKEN_TERM:
        return item.label
    what = f"of the word {item.label!r}" if item.kind == "word" else item.label
    return (
        f"{'more' if item.change > 0 else 'less'}{':' * bool(item.id)} {what}{' ?' * item.doubtful}"
    )


def _brief(item: Item) -> list[str]:
    return textwrap.wrap(tables.visible(_phrase(item)), 16, max_lines=3, placeholder="…")
