"""An explanation: its items, its hooks, its file, its table and its picture."""

import textwrap
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from babel_lens._display import plots, tables
from babel_lens._display.pages import explanation_page, inline
from babel_lens._jobs import storage
from babel_lens._maths.kernels import full_precision
from babel_lens._maths.stats import Estimate
from babel_lens._model import Hooks, Identity, LanguageModel, Runner
from babel_lens.codebook import lm_of
from babel_lens.data.pairs import Pairs
from babel_lens.data.texts import Texts
from babel_lens.errors import BabelError, visible, warn
from babel_lens.explain.items import SUMS, UNPAIRED, Key
from babel_lens.explain.ledger import TOP, Balance, Item, Ledger, StoredLedger
from babel_lens.explain.paths import BATCH_TOKENS, Contrast
from babel_lens.explain.questions import Batch, Layout, Position, Question, ask_pairs, batches
from babel_lens.hooks.core import at_positions, edit, expecting
from babel_lens.hooks.positions import Place
from babel_lens.passages import Passages, PassageTest, find_passages

CLOSE, FAR = 0.1, 0.5  # from a share of 1
PLOTTED_TOKENS = 24
TOLD_BOUNDARIES, TOLD_PAIRS = 3, 8  # that a print finds passages at, and that test a passage
SLIGHT = 0.01  # of the strongest effect; weaker items are not printed
LEGEND = [
    "boundary  how many of the model's blocks the tokens have passed through",
    "effect    what an item adds to the score; why.passages(item) shows what an unread one is like",
    "dark      the effect of all that was not read; with the rest and the error, the difference",
    f"patch     the share of the difference that the top {TOP} items made in a real run",
]


@dataclass(frozen=True)
class _File:
    model: str
    identity: Identity
    fields: dict[str, Any]
    questions: list[Question]
    balances: dict[int, Balance]
    ledgers: dict[int, StoredLedger]
    found: dict[str, Passages]


@dataclass(frozen=True, repr=False, eq=False)
class Explanation(tables.Shown):
    """What made the `score`: log p(answer), less log p(against) if there is one, in nats.

    Over several `questions` each figure is a mean, and the model gets `right` of them right. Each
    boundary is a whole account of the same difference, so never add effects across boundaries.
    `balances[boundary]` has the sums, `notes` any doubts about the answer's tokens, and `options`
    the call's other arguments. `lens` is the name of the lens's folder, if it has one.
    """

    questions: list[Question]
    score: float
    right: int
    balances: dict[int, Balance]
    notes: list[str]
    options: dict[str, Any]
    lens: str | None
    _lm: LanguageModel
    _layout: Layout
    _ledgers: dict[int, Ledger]
    _found: dict[str, Passages] = field(default_factory=dict)  # in the default text

    def __repr__(self) -> str:
        return f"<Explanation of {self.answer!r} at boundaries {list(self.balances)}>"

    @cached_property
    def tokens(self) -> list[str]:
        """The prompt's tokens. Of several pairs, this and the next three are the first pair's."""
        return self._lm.spell(self.questions[0].tokens)

    @property
    def baseline(self) -> list[str] | None:
        """The baseline's tokens."""
        return None if (ids := self.questions[0].baseline) is None else self._lm.spell(ids)

    @property
    def answer(self) -> str:
        """The token that is scored, or those of a set with "|" between them."""
        return "|".join(self._lm.spell(self.questions[0].answer))

    @property
    def against(self) -> str | None:
        """What the answer is scored against, in the same form."""
        return "|".join(self._lm.spell(self.questions[0].against)) or None

    @property
    def positions(self) -> list[Position]:
        """The tokens' indices or, if the prompts differ in length, their roles."""
        return self._layout.positions

    @cached_property
    def items(self) -> list[Item]:
        """Every item that changed, dark ones included, by the size of its effect."""
        found = [item for ledger in self._ledgers.values() for item in ledger.items(ledger.rows)]
        return sorted(found, key=lambda item: -abs(item.effect))

    def top(self, boundary: int, count: int | None = TOP) -> list[Item]:
        """The `count` strongest items at `boundary` that are not dark, or with None all of them."""
        ledger = self._ledger(boundary)
        return ledger.items(ledger.top(count))

    def by_position(self, boundary: int) -> list[float]:
        """The whole effect of the state at each of the `positions`, at `boundary`."""
        rows = self._ledger(boundary).rows
        totals = rows[rows.id != UNPAIRED.id].groupby("slot").effect.sum()
        return totals.reindex(range(len(self.positions)), fill_value=0).tolist()

    def _ledger(self, boundary: int) -> Ledger:
        if self._lm.boundary(boundary) not in self._ledgers:
            raise BabelError(f"Boundary {boundary} was not explained: only {list(self._ledgers)}.")
        return self._ledgers[int(boundary)]

    def restore(
        self,
        boundary: int,
        top: int | None = TOP,
        *,
        pairs: Pairs | None = None,
        mask: Tensor | None = None,
    ) -> Hooks:
        """Hooks for a run on the baseline, which put in the `top` items of `boundary`.

        With `pairs`, the run is on their baselines, as one batch, and each gets as much of those
        items as its own prompt has. Without any baseline, the hooks are for a run on the prompt,
        and take out all but those items. `mask` is the batch's attention mask.
        """
        rows = self._ledger(boundary).top(top)
        if pairs is None and self.baseline is None:
            rest = self._ledger(boundary).rows.drop(rows.index)
            return self._hooks(boundary, rest, None, mask, put_in=False)
        return self._hooks(boundary, rows, pairs, mask, put_in=True)

    def remove(
        self,
        boundary: int,
        top: int | None = TOP,
        *,
        pairs: Pairs | None = None,
        mask: Tensor | None = None,
    ) -> Hooks:
        """Hooks for a run on the prompt, which take out the `top` items of `boundary`.

        With `pairs`, the run is on their prompts, as one batch. `mask` is its attention mask.
        """
        return self._hooks(boundary, self._ledger(boundary).top(top), pairs, mask, put_in=False)

    def _hooks(
        self, b: int, rows: pd.DataFrame, pairs: Pairs | None, mask: Tensor | None, put_in: bool
    ) -> Hooks:
        questions = self.questions if pairs is None else ask_pairs(self._lm, pairs)
        vectors = self._vectors(b, list(zip(rows.slot, rows.id, strict=True)), questions, put_in)
        added = vectors if put_in else -vectors
        texts = [q.baseline if put_in and q.baseline else q.tokens for q in questions]

        def change(state: Tensor, place: Place) -> Tensor:
            return at_positions(place.per_row(added), place.index)

        return expecting(self._lm, texts, mask) + edit(self._lm, b, change, None, mask)

    @full_precision()
    @torch.no_grad()
    def _vectors(
        self, boundary: int, keys: list[Key], questions: list[Question], onto_baseline: bool
    ) -> Float[Tensor, "question pos d_model"]:
        """The change that some items make up, by position of each prompt or of its baseline."""
        ledger, b, lm = self._ledger(boundary), int(boundary), self._lm
        if ledger.own and questions == self.questions:
            (batch,) = batches(lm, self.questions)
            first = len(self.tokens) - len(ledger.own.amounts)
            vector = ledger.own.only(keys, torch.arange(first, len(self.tokens)))
            vector = F.pad(vector, (0, 0, first, 0))[None].to(lm.device)
            return _onto_baseline(batch, vector) if onto_baseline else vector
        if ledger.reader is None:
            raise BabelError("The file holds no lens or SAE to read pairs with. Explain again.")
        (runner := Runner(lm.model)).require_stepwise()
        found: dict[int, Tensor] = {}
        for batch in batches(lm, questions, BATCH_TOKENS):
            contrast = Contrast(runner, batch, self._layout, [b], self.options["steps"])
            vectors = contrast.spread(ledger.reader(contrast, b).only(keys, contrast.slots))
            vectors = _onto_baseline(batch, vectors) if onto_baseline else vectors
            found |= dict(zip(batch.numbers, vectors, strict=True))
        return pad_sequence([found[number] for number in sorted(found)], batch_first=True)

    @full_precision()
    @torch.no_grad()
    def passages(self, item: Item, count: int = 5, text: Texts | None = None) -> Passages:
        """Up to `count` passages of `text`, by default the package's own, whose state is like the
        prompt's along `item`. Each has moved the answer more than random passages do."""
        if not isinstance(item, Item) or item.position not in self.positions:
            raise BabelError("Give one of this explanation's items, such as why.top(boundary)[0].")
        title, is_usual = self._title(item), text is None and count == 5
        if is_usual and title in self._found:
            return self._found[title]
        (runner := Runner(self._lm.model)).require_stepwise()
        ledger, key = self._ledger(item.boundary), (self.positions.index(item.position), item.id)
        change = self._vectors(item.boundary, [key], self.questions[:TOLD_PAIRS], False)
        sizes, at = change.norm(dim=2).max(1)
        if not (used := sizes.nonzero()[:, 0].tolist()):
            return Passages(title, [], verdict="no passage fits")
        batch, at = Batch(self.questions, used, self._lm.device), at[used]
        change = change[used, at]
        if self.baseline:
            batch, at = batch.baseline, batch.partner[range(len(used)), at]
        test = PassageTest(batch.tokens, at, change, partial(batch.score, runner.head))
        read, b = ledger.reads.get(item.id), item.boundary
        found = find_passages(runner, b, title, test=test, read=read, text=text, count=count)
        return self._found.setdefault(title, found) if is_usual else found

    def _title(self, item: Item) -> str:
        return f"{item.id} at {self._places[item.position]}, boundary {item.boundary}"

    def _tell(self) -> None:
        """A question's directions have no label but their passages, so find the strongest's."""
        boundaries = list(self.balances)
        for b in boundaries[:: -(-len(boundaries) // TOLD_BOUNDARIES)]:
            for item in self._shown(b, 2):
                if item.kind == "question" and self.balances[b].share:
                    self.passages(item)

    def _shown(self, boundary: int, count: int) -> list[Item]:
        top = self.top(boundary, count)
        return [item for item in top if abs(item.effect) >= SLIGHT * abs(top[0].effect)]

    def save(self, path: storage.Folder) -> None:
        """Write it as JSON to the file `path`, for `load` to open. No other kind is replaced."""
        fields = {k: vars(self)[k] for k in ("score", "right", "notes", "options", "lens")}
        ledgers = {b: StoredLedger.of(ledger) for b, ledger in self._ledgers.items()}
        model = self._lm.name, Identity.of(self._lm)
        file = _File(*model, fields, self.questions, self.balances, ledgers, self._found)
        storage.save_json(path, "explanation", file)

    @classmethod
    def load(cls, path: storage.Folder, model: Any) -> "Explanation":
        """Open the file `path`, for the `model` that it explains, or a lens on that model."""
        lm, path = lm_of(model), storage.path_of(path)
        file = storage.read_json(path, "explanation", _File)
        file.identity.require(lm, path.name, file.model, "Load that model, or explain again")
        try:
            layout = Layout.of(file.questions)
            ledgers = {b: file.ledgers[b].opened(b, layout.positions) for b in file.balances}
            held: dict[str, Any] = {"_layout": layout, "_ledgers": ledgers, "_found": file.found}
            return cls(file.questions, balances=file.balances, _lm=lm, **file.fields, **held)
        except (*storage.NOT_OURS, safetensors.SafetensorError) as error:
            raise storage.damaged(path, "its parts do not fit one another") from error

    @property
    def verdict(self) -> str:
        """What was found, and how far a real run bears it out, in plain sentences."""
        count, difference = len(self.questions), next(iter(self.balances.values())).difference
        said = [f"The model gets {self.right} of the {count} pairs right."] * (count > 1)
        other = "a blank prompt" if self.baseline is None else "the baseline"
        said.append(f"The score differs by {difference:+.2f} nats from that after {other}.")
        if (b := self._best) is None:
            return " ".join([*said, "That is too small a difference to be shared out."])
        shares = {b: balance.share for b, balance in self.balances.items() if balance.share}
        where = self._places[self.positions[np.abs(self.by_position(b)).argmax()]]
        done = "taken out of the prompt" if self.baseline is None else "put into the baseline"
        if len({question.prompts for question in self.questions}) > 1:
            done += "s of pairs that did not choose them"
        if any(len(set(q.partner)) < len(q.partner) for q in self.questions):
            done += " or, if they rest on tokens that only a prompt has, taken out of that"
        said += [
            f"At boundary {b}, the state that matters most is at {where}, and the "
            f"top {TOP} items make {_percent(shares[b])} of the difference when they are {done}."
        ]
        if abs(1 - shares[b].mean) > FAR:
            said.append("So they do not explain it.")
        if len(means := sorted(share.mean for share in shares.values())) > 1:
            said.append(f"Over the boundaries, that share is {means[0]:.0%} to {means[-1]:.0%}.")
        return " ".join(said)

    @property
    def _best(self) -> int | None:
        """The first boundary holds only tokens, so of those that do well, take one further in."""
        misses = {b: abs(1 - own.share.mean) for b, own in self.balances.items() if own.share}
        depth = 2 / 3 * self._lm.n_layers
        return min(misses, key=lambda b: (max(misses[b], CLOSE), abs(b - depth)), default=None)

    @cached_property
    def _places(self) -> dict[Position, str]:
        """Each position as it is printed. Of several pairs, the first one's tokens stand in."""
        texts = dict.fromkeys(self.positions, "")
        for token, slot in zip(self.tokens, self._layout.slots(self.questions[0]), strict=True):
            texts[self.positions[slot]] += token
        return {at: f"{text[-30:]!r} ({at})" if text else str(at) for at, text in texts.items()}

    @property
    def _heading(self) -> str:
        answer, against = (textwrap.shorten(repr(a), 60) for a in (self.answer, self.against))
        return f"Why {answer}" + f", not {against}" * bool(self.against)

    def to_dict(self) -> dict[str, Any]:
        """All that a page about it needs, as data that `json.dumps` takes.

        `tokens`, `baseline`, `answer` and `against` are the first question's, as they were scored.
        `given` has every question as it was asked, [prompt, baseline, answer, against], and
        `options` the call's other arguments. Each of the `boundaries` has its balance, the effect
        at each of the `positions`, and its top `items`, each with the `place` and `phrase` to
        print, and any `passages` found for it so far. The verdict speaks of the boundary `best`.
        """
        first = self.questions[0]
        boundaries = [
            {"boundary": b, **storage.plain(balance), "closed": balance.closed}
            | {"by_position": self.by_position(b), "items": list(map(self._record, self.top(b)))}
            for b, balance in self.balances.items()
        ]
        asked = "tokens", "baseline", "answer", "against", "positions", "options", "lens"
        found = "score", "right", "verdict", "notes"
        return {name: getattr(self, name) for name in asked + found} | {
            "model": self._lm.name,
            "changed": [first.changed, first.swapped().changed] if first.baseline else None,
            "places": list(self._places.values()),
            "best": self._best,
            "given": [question.given for question in self.questions],
            "boundaries": boundaries,
        }

    def report(self, path: storage.Folder, *, text: Texts | None = None) -> Path:
        """Write one page that opens offline to `path`, and return that. It holds the prompts, and
        passages for a few strong items, from `text` or else the package's own."""
        path = storage.page_path(path, "explanation")
        page = explanation_page(self.to_dict(), lambda b, n: self.passages(self.top(b)[n], 5, text))
        return storage.save_page(path, "explanation", page)

    def _repr_html_(self) -> str:
        self._tell()
        return inline(explanation_page(self.to_dict()))

    def _record(self, item: Item) -> dict[str, Any]:
        told = {"place": self._places[item.position], "phrase": _phrase(item)}
        return storage.plain(vars(item) | told | {"passages": self._found.get(self._title(item))})

    def to_frame(self) -> tables.Frame:
        """A DataFrame with a row for each of its `items`, with the token at its position."""
        frames = [ledger.frame() for ledger in self._ledgers.values()]
        found = pd.concat(frames).sort_values("effect", key=abs, ascending=False, kind="stable")
        tokens = found.position.map(dict(enumerate(self.tokens)))
        return found.assign(token=tokens.fillna(found.position)).reset_index(drop=True)

    def plot(self) -> plots.Figure:
        """Boundaries by tokens: each state's whole effect, labelled with its strongest item.

        Of a long prompt, the 24 tokens that matter most are shown.
        """
        rows, places = sorted(self._ledgers, reverse=True), list(self._places.values())
        totals = np.array([self.by_position(b) for b in rows])
        weight = abs(totals).max(0)
        strongest = sorted(np.argsort(-weight, kind="stable")[:PLOTTED_TOKENS])
        columns, limit = [p for p in strongest if weight[p]] or strongest, weight.max() or 1
        text, hover = defaultdict(list), defaultdict(list)
        for b, total in zip(rows, totals, strict=True):
            ledger = self._ledgers[b]
            best = ledger.items(ledger.top(None).groupby("slot").head(5))
            for p in columns:
                items = [item for item in best if item.position == self.positions[p]]
                text[b].append(_brief(items[0]) if items and abs(total[p]) > 0.1 * limit else "")
                lines = [f"{item.effect:+.2f}  {item.id}  {_phrase(item)}" for item in items]
                hover[b].append([f"{places[p]} at boundary {b}: {total[p]:+.2f}", *lines])
        figure = plots.heatmap(
            f"{self._heading}? Each token's effect, and its strongest item. Hover for more",
            ("token", [textwrap.wrap(places[p], 12) for p in columns]),
            ("boundary", list(map(str, rows))),
            "effect, in nats",
            totals[:, columns].tolist(),
            text=list(text.values()),
            hover=list(hover.values()),
            limits=(-limit, limit),
            row_height=46,
        ).update_layout(width=max(700, 170 + 110 * len(columns)), xaxis_tickangle=0)
        return plots.sourced(figure, f"After {self._prompts(300)}")

    def _prompts(self, characters: int) -> str:
        first, more = self.questions[0], len(self.questions) - 1
        texts = [self._lm.decode(ids) for ids in (first.tokens, first.baseline) if ids]
        ends = [repr("…" * (len(text) > characters) + text[-characters:]) for text in texts]
        return ", and not ".join(ends) + f", and in {more} more pairs" * bool(more)

    def _view(self) -> tables.View:
        def row(item: Item) -> dict[str, object]:
            found = self._found.get(self._title(item))
            what = [_phrase(item)] if found is None or item.meaning or item.serves else []
            what += [] if found is None else [f"like {found.brief()}" if found else found.brief()]
            effect = item.effect if item.low is None else Estimate(item.effect, item.low, item.high)
            place = {"boundary": item.boundary, "at": self._places[item.position], "item": item.id}
            near = [f"near {channel}" for channel in item.channels[:1]]
            return place | {"what": "; ".join(what + near), "effect": effect}

        self._tell()
        count = max(2, TOP // len(self.balances))
        items = [row(item) for b in self.balances for item in self._shown(b, count)]
        kinds = [k for k in SUMS.values() if any(vars(s)[k] for s in self.balances.values())]
        names = ["difference", *kinds, "error"]
        sums = [
            {"boundary": b, **{name: vars(balance)[name] for name in names}}
            | {"patch": balance.share and _percent(balance.share)}
            for b, balance in self.balances.items()
        ]
        more = [tables.View("The strongest items", items), tables.View("How they add up", sums)]
        score = "log p(answer)" + " - log p(against)" * bool(self.against)
        opening = [f"{self._heading}, after {self._prompts(2000)}?", *self.notes]
        opening += [f"The score, {score}, is {self.score:.2f}. {self.verdict}", ""]
        return tables.View("", [], notes=LEGEND, more=[tables.stack(*map(visible, opening)), *more])


def _onto_baseline(batch: Batch, vectors: Tensor) -> Tensor:
    if (placed := batch.onto_baseline(vectors)).norm() < vectors.norm() / 2:
        warn("Most of these items are at tokens that the baseline lacks. Use `remove` for those.")
    return placed


def _percent(share: Estimate) -> str:
    spread = "" if share.low is None else f" [{share.low:.0%}, {share.high:.0%}]"
    return f"{share.mean:.0%}{spread}"


def _phrase(item: Item) -> str:
    """A change that is a mean size has no sign, and nor has one along each token's own vector."""
    if item.low is not None or not item.id.startswith(("b", "latent")):
        return item.caption
    what = f" of the word {item.label!r}" if item.kind == "word" else f": {item.caption}"
    return ("more" if item.change > 0 else "less") + what


def _brief(item: Item) -> list[str]:
    text = _phrase(item) if item.meaning or item.serves else item.id
    return textwrap.wrap(visible(text), 16, max_lines=3, placeholder="…")
