"""A codec, bound to the model that it was fitted on."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from babel_lens import edits, workers
from babel_lens.account import Account
from babel_lens.accounting import draw_up
from babel_lens.boundary import BoundaryCodec
from babel_lens.codec import Codec, Provenance, locate
from babel_lens.construction import Construction, Part
from babel_lens.corpora import Corpus, Splits, splits_of
from babel_lens.errors import BabelError
from babel_lens.fitting.compact import CompactFit
from babel_lens.fitting.paper import PaperFit
from babel_lens.gloss import Gloss, Reading
from babel_lens.host import Hooks, Host, Model, Runner
from babel_lens.journal import Journal
from babel_lens.lexicon.entries import Entry
from babel_lens.lexicon.lexicon import Entries, Lexicon
from babel_lens.lexicon.naming import Naming
from babel_lens.positions import Positions
from babel_lens.recipe import Recipe, RecipeSource
from babel_lens.storage import Folder

if TYPE_CHECKING:
    from babel_lens.speak.results import SpeakTest

Channels = str | Entry | Collection[str | Entry] | Entries
Amounts = float | Sequence[float] | Tensor | None


class BabelLens:
    """Make one with `from_pretrained` or `fit`. Its interventions are plain hook lists."""

    def __init__(self, model: Model, codec: Codec) -> None:
        self._host = host = Host(model)
        if not host.matches(codec.header.fingerprint):
            raise BabelError(
                f"This codec was fitted on {codec.header.provenance.model}, and the weights of "
                f"{host.name} are another checkpoint's. Load that model, or fit this one."
            )
        self._codec = codec
        self._lexicon: Lexicon | None = None
        self._home: Path | None = None  # the folder that it was loaded from
        self._parts = [part.to(host.device) for part in codec.boundaries]

    def _adopt(self, lexicon: Lexicon) -> None:
        """From here on, the codec's coordinates are the lexicon's channels."""
        if lexicon._header.codec_hash != self._codec.hash:
            raise BabelError(
                "The lexicon is another codec's. Move it away and name this one again."
            )
        self._lexicon = lexicon
        self._parts = [
            part.rotate(axes.mixing, axes.centre).to(self._host.device)
            for part, axes in zip(self._codec.boundaries, lexicon._evidence, strict=True)
        ]

    @classmethod
    def from_pretrained(cls, model: Model, source: Folder = "compact") -> "BabelLens":
        """Load a frozen codec by name, or a folder that `fit` or `save` wrote."""
        folder = locate(source)
        lens = cls(model, Codec.load(folder))
        lens._home = folder
        if (folder / "lexicon.json").exists():
            lens._adopt(Lexicon._load(lens._host, folder))
        return lens

    @classmethod
    def fit(
        cls,
        model: Model,
        corpus: Corpus,
        recipe: RecipeSource = "compact",
        *,
        out: Folder | None = None,
    ) -> "BabelLens":
        """Fit a codec. With `out`, it saves as it goes, and the same call resumes after a kill."""
        runner, settings = Runner(model), Recipe.load(recipe)
        splits = splits_of(corpus, runner.host, settings.splits)
        provenance = Provenance.of(runner.host, settings, corpus.name, splits)
        if out is not None and (Path(out) / "codec.json").exists():
            finished = cls.from_pretrained(model, Path(out))
            provenance.require_same(finished._codec.header.provenance, Path(out) / "codec.json")
            return finished
        inputs = runner.host.fingerprint(), provenance.recipe, list(provenance.splits.items())
        journal = Journal(out, "fit", inputs)
        fitter = PaperFit if settings.paper else CompactFit
        lens = cls(model, fitter(runner, splits, settings, journal).run(provenance))
        if out is not None:
            workers.once(partial(lens.save, out), journal.close)
            lens._home = Path(out)
        return lens

    def save(self, folder: Folder) -> None:
        """Write the codec, with any lexicon and labels. Another codec is never replaced."""
        folder = Path(folder)
        if not (folder / "codec.json").exists():
            self._codec.save(folder)
        elif Codec.load(folder).hash != self._codec.hash:
            raise BabelError(f"{folder} already holds another codec. Choose a new folder.")
        if self._lexicon is not None:
            self._lexicon._save(folder)

    @property
    def model(self) -> Model:
        return self._host.model

    @property
    def boundaries(self) -> range:
        """0 is the embedding, and b is the output of block b - 1."""
        return self._host.boundaries

    def codec(self, boundary: int) -> BoundaryCodec:
        """The read and write maps at a boundary."""
        self._host.site(boundary)
        return self._parts[int(boundary)]

    def rank(self, boundary: int, *, regime: str | None = None) -> int:
        """How many real numbers are read per token. A paper codec may need fewer in one regime."""
        if regime is None or self._codec.construction is None:
            return self.codec(boundary).rank
        return self._codec.construction.rank(self.grain(boundary, regime))

    def _construction(self, boundary: int) -> Construction:
        self._host.site(boundary)
        if self._codec.construction is None:
            raise BabelError("Only a codec of the paper recipe has grains, doors and folds.")
        return self._codec.construction

    def grain(self, boundary: int, regime: str | None) -> str:
        """How a paper codec reconstructs a cell."""
        return self._construction(boundary).grain_of(int(boundary), regime)

    def axes(self, boundary: int, part: Part) -> Float[Tensor, "axis d_model"]:
        """A paper codec's "core", "doors", "corridor" or "fold", as orthonormal rows."""
        paper = self._construction(boundary)
        return paper.axes(int(boundary))[paper.rows(part)].to(self._host.device)

    def substitute(
        self,
        boundary: int,
        *,
        regime: str | None = None,
        grain: str | None = None,
        positions: Positions = None,
        mask: Tensor | None = None,
    ) -> Hooks:
        """Replace the state by its reconstruction.

        A compact codec is the same in every regime. A paper codec needs the regime, or a grain.
        """
        if self._codec.construction is None and grain is None:
            return edits.substitute(self._host, boundary, self.codec(boundary), positions, mask)
        paper, grain = self._construction(boundary), grain or self.grain(boundary, regime)
        return edits.substitute_grain(self._host, int(boundary), paper, grain, positions, mask)

    def splits(self, corpus: Corpus) -> dict[str, Splits]:
        """Each regime's `fit`, `validation` and `holdout` token ids, under this codec's recipe."""
        return splits_of(corpus, self._host, self._recipe(None, "naming").splits)

    def account(self, corpus: Corpus, *, out: Folder | None = None) -> Account:
        """Price every cell on the corpus's holdouts. With `out`, it is saved and can resume."""
        return draw_up(Runner(self.model), self._codec, corpus, None if out is None else Path(out))

    def name(
        self, corpus: Corpus, recipe: RecipeSource | None = None, *, out: Folder | None = None
    ) -> Lexicon:
        """Find readable channels, gloss them and test the glosses. With `out`, it can resume."""
        runner, settings = Runner(self.model), self._recipe(recipe, "naming")
        splits = splits_of(corpus, self._host, settings.splits)
        provenance = Provenance.of(self._host, settings, corpus.name, splits, "naming")
        if out is not None:
            workers.once(partial(BabelLens(self.model, self._codec).save, out))
            if (Path(out) / "lexicon.json").exists():
                finished = Lexicon._load(self._host, Path(out))
                provenance.require_same(finished._header.provenance, Path(out) / "lexicon.json")
                if self._lexicon is None or self._lexicon._hash != finished._hash:
                    self._adopt(finished)  # otherwise keep ours, which may have unsaved labels
                return self.lexicon
        journal = Journal(out, "name", (self._codec.hash, provenance.recipe, provenance.splits))
        naming = Naming(runner, self._codec, corpus, splits, settings, journal)
        self._adopt(Lexicon(self._host, *naming.run(provenance)))
        if out is not None:
            workers.once(partial(self.save, out), journal.close)
        return self.lexicon

    def _recipe(self, source: RecipeSource | None, stage: str) -> Recipe:
        """The codec's own recipe, with a later stage's section taken from any `source`."""
        header = self._codec.header
        section = getattr(Recipe.load(header.later_stages if source is None else source), stage)
        return Recipe.load({**header.provenance.recipe, stage: section.model_dump()})

    @property
    def lexicon(self) -> Lexicon:
        if self._lexicon is None:
            raise BabelError("This codec's channels have no names yet. Run `name` on it first.")
        return self._lexicon

    def read(
        self,
        tokens: str | Tensor,
        boundary: int | list[int] | tuple[int, ...] | range | None = None,
        *,
        mask: Tensor | None = None,
    ) -> Gloss:
        """Each channel's z-score at each token, at one boundary, several or all."""
        host, lexicon = self._host, self.lexicon
        wanted = self.boundaries if boundary is None else boundary
        wanted = wanted if isinstance(wanted, list | tuple | range) else [wanted]
        checked = list(map(self.codec, wanted))
        codecs = dict(zip(map(int, wanted), checked, strict=True))
        tokens = host.tokens(tokens)
        mask = host.mask(mask, tokens)
        embedding, states = host.observe(tokens, mask)
        z, unread = {}, {}
        for b, codec in codecs.items():
            state = states[b].to(codec.mean)
            z[b] = codec.encode(state).cpu()
            missed = state - codec.reconstruct(state, embedding.to(state))
            unread[b] = (missed.square().sum(-1) / (state - codec.mean).square().sum(-1)).cpu()
        ids = tokens.unique().tolist()
        entries = {b: list(lexicon.filter(boundary=b)) for b in codecs}
        reading = Reading(dict(zip(ids, host.spell(ids), strict=True)), entries, unread)
        return Gloss(tokens.cpu(), mask.cpu(), z, lexicon._hash, reading)

    def write(
        self, gloss: Gloss, *, positions: Positions = None, mask: Tensor | None = None
    ) -> Hooks:
        """Replace the state by one that is rebuilt from the gloss alone."""
        if not isinstance(gloss, Gloss):
            raise BabelError("Give a Gloss: from `read`, `Gloss.from_text` or `Gloss.load`.")
        if gloss.lexicon_hash != self.lexicon._hash:
            raise BabelError(
                "This gloss was read with another lexicon. Load that one, or read again."
            )
        host, hooks = self._host, []
        if mask is None and not gloss.mask[:, 0].all():
            mask = gloss.mask  # read from a left-padded batch, and most likely going back to it
        embedding = host.embed(host.tokens(gloss.tokens))
        for b, z in gloss.z.items():
            if z.shape[-1] != self.rank(b):
                raise BabelError(
                    f"Boundary {b} has {self.rank(b)} channels, not the gloss's {z.shape[-1]}."
                )
            states = self.codec(b).decode(z.to(host.device), embedding)
            hooks += edits.write(host, b, states, gloss.mask.to(host.device), positions, mask)
        return hooks

    def steer(
        self,
        channels: Channels,
        sigmas: Amounts = None,
        *,
        to: Amounts = None,
        scale: Amounts = None,
        positions: Positions = None,
        mask: Tensor | None = None,
    ) -> Hooks:
        """Add `sigmas` to channels, set them `to` a value, or `scale` them. Nothing else moves.

        Channels are ids, labels or entries. Give one amount for all, or one for each. Position 0,
        whose state is unlike any other, is left alone unless `positions` includes it.
        """
        given = {
            k: v for k, v in [("sigmas", sigmas), ("to", to), ("scale", scale)] if v is not None
        }
        if len(given) != 1:
            raise BabelError("Give exactly one of sigmas=, to= and scale=.")
        entries, ((how, amount),) = self._entries(channels), given.items()
        amounts = torch.as_tensor(amount, dtype=torch.float32).flatten()
        if len(amounts) not in (1, len(entries)) or not amounts.isfinite().all():
            raise BabelError(f"{how} must be one finite number, or one for each channel.")
        hooks: Hooks = []
        for b in sorted({entry.boundary for entry in entries}):
            here = [number for number, entry in enumerate(entries) if entry.boundary == b]
            hooks += edits.steer(
                self._host,
                b,
                self.codec(b),
                [entries[number].index for number in here],
                amounts.expand(len(entries))[here],
                how,
                slice(1, None) if positions is None else positions,
                mask,
            )
        return hooks

    def transplant(
        self,
        source: str | Tensor,
        boundary: int,
        *,
        channels: Channels | None = None,
        align: Literal["start", "end"] = "start",
        token_term: bool = True,
        positions: Positions = None,
        mask: Tensor | None = None,
        source_mask: Tensor | None = None,
    ) -> Hooks:
        """Give the target the source's readable part, and leave it its own dark part.

        Tokens are paired from the `align` end; one with no partner is left alone. The readable part
        includes the token term, unless `token_term` is False or only some `channels` are moved.
        """
        host, codec = self._host, self.codec(boundary)
        entries = [] if channels is None else self._entries(channels)
        if any(entry.boundary != boundary for entry in entries):
            raise BabelError(f"Only channels of boundary {boundary} can be transplanted there.")
        if align not in ("start", "end"):
            raise BabelError(f"align must be 'start' or 'end', not {align!r}.")
        tokens = host.tokens(source)
        embedding, states = host.observe(tokens, source_mask)
        donor = (
            states[boundary].to(codec.mean),
            embedding.to(codec.mean),
            host.mask(source_mask, tokens),
        )
        chosen = [entry.index for entry in entries] or None
        return edits.transplant(
            host, boundary, codec, donor, chosen, align, token_term and not chosen, positions, mask
        )

    def _entries(self, channels: Channels) -> list[Entry]:
        keys = [channels] if isinstance(channels, str | Entry) else channels
        if not isinstance(keys, Iterable) or not all(isinstance(k, str | Entry) for k in keys):
            raise BabelError("Give a channel's id, such as 'b6.17', its label, or a list of them.")
        entries = [self.lexicon[key] for key in keys]
        if not entries or len({entry.id for entry in entries}) < len(entries):
            raise BabelError("Give at least one channel, and each only once.")
        return entries

    def speak(
        self, corpus: Corpus, recipe: RecipeSource | None = None, *, out: Folder | None = None
    ) -> "SpeakTest":
        """The three tiers: write states from text, transplant them, and steer."""
        from babel_lens.speak.tiers import run_speak_test  # it is built on this class

        return run_speak_test(
            self, corpus, self._recipe(recipe, "speak"), None if out is None else Path(out)
        )

    def report(self, path: Folder, *results: "Account | SpeakTest") -> Path:
        """Write one HTML page that opens offline, by default of the results in its folder."""
        from babel_lens.report import write_report  # it is built on this class

        return write_report(self, Path(path), results)

    def __repr__(self) -> str:
        return f"BabelLens({self._host.name}, ranks={[part.rank for part in self._parts]})"
