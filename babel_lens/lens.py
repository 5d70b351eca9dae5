"""The front door. It documents each call, and hands it to the layer that does the work."""

import copy
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from jaxtyping import Float
from torch import Tensor

from babel_lens._jobs.storage import Folder
from babel_lens._model import Boundaries, Hooks, Model, Prompts, Runner
from babel_lens.account import Account, draw_up
from babel_lens.codebook import Channels, Codebook, fisher_of, open_home, save
from babel_lens.codec.boundary import BoundaryCodec, reconstruct
from babel_lens.codec.codec import Codec, load_codec, locate
from babel_lens.data.corpora import Corpus, splits_of
from babel_lens.data.pairs import Pairs
from babel_lens.data.recipe import Recipe, RecipeSource
from babel_lens.data.splits import Splits
from babel_lens.errors import BabelError, warn
from babel_lens.explain import attribution, widening
from babel_lens.explain.explanation import Explanation
from babel_lens.explain.kept import Beside, Kept, measure_kept
from babel_lens.explain.questions import Answer
from babel_lens.fit.fit import fit_codec
from babel_lens.fit.planning import JOBS, JobName, Plan, plan_for
from babel_lens.hooks.positions import Positions
from babel_lens.lexicon.lexicon import Lexicon
from babel_lens.meter.transfer import Transfer, measure_transfer
from babel_lens.naming.naming import name_channels, name_tasks
from babel_lens.paper.account import pricing_of
from babel_lens.paper.codec import PaperCodec, Part, construction_of
from babel_lens.paper.fit import fit_paper
from babel_lens.paper.speak import SpeakTest, run_speak_test
from babel_lens.reading import reading
from babel_lens.reading.gloss import Gloss
from babel_lens.report.page import write_report
from babel_lens.report.sharing import push
from babel_lens.sae.splice import Sae, SplicedSae, as_sae
from babel_lens.steer.channels import Amounts, Donor, one_sigma, steer
from babel_lens.steer.dose import find_size, pushing


class BabelLens:
    """A codec of a model's residual stream. Make one with `from_pretrained` or `fit`.

    Its interventions are plain hook lists, for `model.run_with_hooks(tokens, fwd_hooks=hooks)`.
    Each takes `positions`, which selects tokens, and `mask`, the batch's attention mask. See
    `babel_lens.hooks` for both. The constructor binds a loaded `codec` to its `model`.
    """

    def __init__(self, model: Model, codec: Codec) -> None:
        self.codebook = Codebook(model, codec)
        self.transfer: Transfer | None = None  # of a lens that `on` made

    @classmethod
    def from_pretrained(
        cls, model: Model, source: Folder = "compact", *, revision: str | None = None
    ) -> "BabelLens":
        """Load a codec for `model`, a TransformerBridge or a HookedTransformer.

        `source` is "compact" or "paper", both for GPT-2, a folder that `fit` or `save` wrote, or
        "owner/name" on the Hugging Face Hub, where `revision` is a branch, a tag or a commit.
        """
        folder = locate(source, revision)
        lens = cls(model, load_codec(folder, PaperCodec))
        open_home(lens.codebook, folder)
        return lens

    @classmethod
    def fit(
        cls,
        model: Model,
        corpus: Corpus,
        recipe: RecipeSource = "compact",
        *,
        out: Folder | None = None,
        boundaries: Boundaries = None,
    ) -> "BabelLens":
        """Fit a codec of `model` on `corpus`, at one of its `boundaries`, several, or all.

        `recipe` is a shipped name, a TOML file or a dictionary of its keys. With a folder `out`,
        it saves as it goes, and the same call resumes after a kill. A later call adds boundaries to
        the folder, and the lens has them all.
        """
        settings = Recipe.load(recipe)
        fit = fit_paper if settings.paper else fit_codec
        codec = fit(model, corpus, settings, out, boundaries)
        return cls(model, codec) if out is None else cls.from_pretrained(model, Path(out))

    def on(self, model: Model, text: Prompts | None = None) -> "BabelLens":
        """This lens on `model`, a fine-tune of its own.

        The new lens's `transfer` says what that costs in nats, on `text` or else on a little that
        the fine-tune writes.
        """
        moved, book = copy.copy(self), self.codebook
        moved.codebook = book.on(model)
        tuned, base = (
            (one.codebook.lm, {b: one.substitute(b) for b in one.boundaries})
            for one in (moved, self)
        )
        is_base = book.codec.header.identity.matches(book.lm)  # an adapter changes it in place
        moved.transfer = measure_transfer(tuned, base if is_base else None, text)
        warn(f"{moved.transfer.headline()} See its `transfer`.")
        return moved

    def save(self, folder: Folder) -> None:
        """Write the codec to `folder`, with any lexicon and labels, and the results that are in
        the folder that it came from. Another codec is never replaced."""
        save(self.codebook, folder)

    def push_to_hub(self, repo_id: str, *, private: bool | None = None) -> str:
        """Upload what `save` writes, with a card, to `repo_id`, and return the new revision.

        A new repository is private unless `private` is False. With True, one that is already
        public is refused.
        """
        return push(self.codebook, repo_id, private)

    def as_sae(self, boundary: int) -> Sae:
        """An SAE-Lens SAE whose latent i is channel i of `boundary`, in signed sigmas.

        An SAE sees no tokens, so it leaves out the token term. Use it with its error term.
        """
        return as_sae(self.codebook, boundary)

    @property
    def model(self) -> Model:
        """The model that it was loaded for."""
        return self.codebook.model

    @property
    def boundaries(self) -> Sequence[int]:
        """Those that were fitted: a range if all, and otherwise a list.

        0 is the stream that enters the first block, and b is the output of block b - 1.
        """
        own, every = self.codebook.boundaries, self.codebook.lm.boundaries
        return every if len(own) == len(every) else own

    @property
    def lexicon(self) -> Lexicon:
        """Every channel's entry. A codec has one once `name` has run."""
        return self.codebook.lexicon

    @property
    def tasks(self) -> Lexicon:
        """The entries of the task channels, with ids such as "b8.t3", once they are named."""
        return self.codebook.task_lexicon

    def fisher(self, boundary: int) -> Float[Tensor, "d_model d_model"]:
        """The Fisher matrix F at `boundary`: a small push v costs a KL in proportion to v F v.

        Its mean eigenvalue is 1. A codec that has none stored has it measured, which takes a while.
        """
        return fisher_of(self.codebook, boundary)

    def codec(self, boundary: int) -> BoundaryCodec:
        """The read and write maps at `boundary`."""
        return self.codebook.maps(boundary)

    def rank(self, boundary: int, *, regime: str | None = None, full: bool = False) -> int:
        """How many real numbers are read per token at `boundary`.

        A paper codec may need fewer in one `regime`, that is, for one kind of text. With `full`,
        the task channels and the words' weights are counted too.
        """
        return self.codebook.full_rank(boundary) if full else self.codebook.rank(boundary, regime)

    def grain(self, boundary: int, regime: str | None) -> str:
        """The name of the way in which a paper codec rebuilds `boundary` in `regime`."""
        paper = construction_of(self.codebook.codec)
        return paper.grain_of(self.codebook.lm.boundary(boundary), regime)

    def axes(self, boundary: int, part: Part) -> Float[Tensor, "axis d_model"]:
        """A paper codec's orthonormal rows at `boundary`.

        `part` is "core", "doors", "corridor" or "fold".
        """
        paper, lm = construction_of(self.codebook.codec), self.codebook.lm
        return paper.axes(lm.boundary(boundary))[paper.rows(part)].to(lm.device)

    def splits(self, corpus: Corpus) -> dict[str, Splits]:
        """The token ids of each regime of `corpus`, split as this codec's recipe splits them."""
        return copy.deepcopy(self.codebook.splits(corpus))

    def read(
        self,
        tokens: Prompts,
        boundary: Boundaries = None,
        *,
        mask: Tensor | None = None,
        full: bool = False,
    ) -> Gloss:
        """Each channel's z-score at each token. Until `name` has run, they are plain coordinates.

        `tokens` is a string, a chat's messages, a list of either, or ids with any attention `mask`.
        `boundary` is one, a list of several, or None for all. With `full`, task channels and words
        are read too.
        """
        return reading.read(self.codebook, tokens, boundary, mask, full)

    def substitute(
        self,
        boundary: int,
        *,
        regime: str | None = None,
        grain: str | None = None,
        positions: Positions = None,
        mask: Tensor | None = None,
        full: bool = True,
    ) -> Hooks:
        """Hooks that replace the state at `boundary` by its reconstruction.

        The `full` reading adds task channels and words to the maps of `codec(boundary)`. A `regime`
        or a `grain` asks for those maps alone, as the paper's account prices them. `positions`
        selects tokens, by default all, and `mask` is the batch's attention mask.
        """
        if full and regime is None and grain is None:
            return reading.substitute_full(self.codebook, boundary, positions, mask)
        if grain is None:
            how = self.codebook.reconstruction(boundary, regime)
        else:
            paper = construction_of(self.codebook.codec)
            how = paper.reconstruction(self.codebook.boundary(boundary), grain)
        return reconstruct(self.codebook.lm, boundary, how, positions, mask)

    def write(
        self, gloss: Gloss, *, positions: Positions = None, mask: Tensor | None = None
    ) -> Hooks:
        """Hooks that replace the state by one rebuilt from `gloss`, a result of `read`, alone.

        `positions` selects tokens, by default all, and `mask` is the batch's attention mask.
        """
        return reading.write(self.codebook, gloss, positions, mask)

    def steer(
        self,
        channels: Channels,
        sigmas: Amounts = None,
        *,
        to: Amounts = None,
        scale: Amounts = None,
        nats: float | None = None,
        text: Prompts | None = None,
        prompt: Prompts | None = None,
        temperature: float = 0.7,
        positions: Positions = None,
        mask: Tensor | None = None,
    ) -> Hooks:
        """Hooks that add `sigmas` to channels, set them `to` a value, or `scale` them.

        `channels` are ids, labels or entries, of task channels too. Give one amount for all, or one
        for each; a sigma is a channel's standard deviation. Nothing else moves. Position 0, whose
        state is unlike any other, is left alone unless `positions` includes it. `mask` is the
        batch's attention mask.

        `nats`, in place of `sigmas`, is the KL per token that the push should cost on what the
        steered model writes at this `temperature`, after `prompt` or else after varied prompts.
        With `text` it is measured on that text itself.
        """
        if nats is None and text is None and prompt is None:
            return steer(self.codebook, channels, sigmas, to, scale, positions, mask)
        if nats is None or any(amount is not None for amount in (sigmas, to, scale)):
            raise BabelError(
                "Give nats= in place of sigmas=, to= or scale=, "
                "and text= or prompt= only with nats=."
            )
        pushes = one_sigma(self.codebook, channels)
        size = find_size(Runner(self.model), pushes, nats, text, prompt, temperature)
        return pushing(self.codebook.lm, pushes, size, positions, mask)

    def transplant(
        self,
        source: Prompts,
        boundary: int,
        *,
        channels: Channels | None = None,
        align: Literal["start", "end"] = "start",
        token_term: bool = True,
        positions: Positions = None,
        mask: Tensor | None = None,
        source_mask: Tensor | None = None,
        full: bool = True,
    ) -> Hooks:
        """Hooks that give a run the readable part of the text `source` at `boundary`.

        The run keeps its own dark part. Tokens are paired from the `align` end; one with no partner
        is left alone. The readable part includes the token term, unless `token_term` is False or
        only some `channels` are moved. `positions` selects the run's tokens. `mask` and
        `source_mask` are the attention masks of the run and of the source. Unless `full` is
        False, task channels move too, and words move wherever the token term does.
        """
        donor = Donor(self.codebook, source, source_mask, boundary, align)
        return donor.transplant(channels, token_term, full, positions, mask)

    def explain(
        self,
        prompt: Prompts | Pairs,
        answer: Answer | None = None,
        *,
        against: Answer | None = None,
        baseline: Prompts | None = None,
        boundary: Boundaries = None,
        full: bool = True,
        sae: Sae | None = None,
        steps: int = 2,
    ) -> Explanation:
        """Why the model follows `prompt` with `answer`, by default its own likeliest token.

        What is explained is the answer's log-probability, less that of any answer `against`, and
        how it differs from that after the prompt `baseline`, or else after a blank prompt. An
        answer may be a list, as in "any of these". `boundary` is one, a list, or None for all.

        `prompt` may instead be `Pairs`, which hold all of that. The items are then the few
        directions that matter for those pairs. Without `full`, only channels are read. An `sae`
        takes the lens's place, at its own boundary. Gradients are integrated over at least `steps`
        stretches, and more until they converge.
        """
        spliced = None if sae is None else SplicedSae(self.codebook.lm, sae)
        return attribution.explain(
            self.codebook, prompt, answer, against, baseline, boundary, full, spliced, steps
        )

    def kept(
        self,
        pairs: Pairs,
        boundary: Boundaries = None,
        *,
        full: bool = True,
        together: bool = False,
        beside: Beside | None = None,
    ) -> Kept:
        """The share of each family of `pairs` that survives `substitute`, with or without `full`.

        `boundary` is one, a list of several, or None for all. They are replaced one at a time, or
        else all `together`. `beside` names what else to measure: another lens, an SAE, or a corpus,
        which stands for its PCA with as many numbers as this lens reads.
        """
        splice = partial(SplicedSae, self.codebook.lm)
        return measure_kept(self.codebook, pairs, boundary, full, together, beside, splice)

    def widen(self, pairs: Pairs, *, channels: int = 8, afresh: bool = False) -> "BabelLens":
        """A new lens, whose full reading has task channels for the behaviours of `pairs`.

        Each boundary gains up to `channels` of them. They come after any that this lens has, or
        take their place if `afresh`. This lens is unchanged.
        """
        wider = copy.copy(self)
        wider.codebook = widening.widen(self.codebook, pairs, channels, afresh)
        return wider

    def name_tasks(self, corpus: Corpus, recipe: RecipeSource | None = None) -> Lexicon:
        """Describe the task channels by tokens of `corpus`, and test them, as `name` does channels.

        Only the [naming] section of `recipe` is used. `save` keeps the result.
        """
        return name_tasks(self.codebook, corpus, recipe)

    def account(
        self, corpus: Corpus, *, out: Folder | None = None, boundaries: Boundaries = None
    ) -> Account:
        """Price some `boundaries`, or all, on each holdout of `corpus`, against noise and PCA.

        With a folder `out` it is saved and can resume. A folder keeps one account for each text,
        to which a later call adds boundaries.
        """
        if out is not None:
            self.codebook.require_own_model()
        return draw_up(self.codebook, corpus, out, boundaries, pricing_of(self.codebook.codec))

    def name(
        self,
        corpus: Corpus,
        recipe: RecipeSource | None = None,
        *,
        out: Folder | None = None,
        boundaries: Boundaries = None,
    ) -> Lexicon:
        """Find readable channels, describe each by tokens of `corpus`, and test the descriptions.

        Only the [naming] section of `recipe` is used; by default it is the codec's own. With a
        folder `out` it is saved and can resume. `boundaries` are by default all. Any that were
        named before keep their channels, ids and labels; on other text they are described afresh.
        """
        return name_channels(self.codebook, corpus, recipe, out, boundaries)

    def speak(
        self, corpus: Corpus, recipe: RecipeSource | None = None, *, out: Folder | None = None
    ) -> SpeakTest:
        """Test, on the holdouts of `corpus`, writing states from text, transplants and steering.

        Only the [speak] section of `recipe` is used; by default it is the codec's own. With a
        folder `out` it is saved and can resume.
        """
        if out is not None:
            self.codebook.require_own_model()
        return run_speak_test(self.codebook, corpus, recipe, out)

    def report(
        self,
        path: Folder,
        *results: Account | SpeakTest | Kept,
        prompt: str | None = None,
        channel: str | None = None,
    ) -> Path:
        """Write one HTML page that opens offline to `path`, and return that.

        It shows the `results` given and, of the other kinds, those in the codec's folder. Its
        worked example reads and explains a `prompt`, and steers it by a `channel`. Both have
        defaults, but a model larger than GPT-2 medium gets an example only if one is given.
        """
        return write_report(self.codebook, Path(path), results, prompt, channel)

    def __repr__(self) -> str:
        some = "" if isinstance(self.boundaries, range) else f"boundaries={self.boundaries}, "
        ranks = list(map(self.rank, self.boundaries))
        return f"BabelLens({self.codebook.lm.name}, {some}ranks={ranks})"


def plan(
    source: "Model | BabelLens",
    corpus: Corpus,
    recipe: RecipeSource | None = None,
    *,
    boundaries: Boundaries = None,
    jobs: Sequence[JobName] | JobName | None = None,
) -> Plan:
    """Estimate the time, memory and disk of `jobs`, from a few seconds' trial on this machine.

    For a model as the `source`, they are by default "fit", "account" and "name", and for a lens the
    last two. `corpus`, `recipe` and `boundaries` are as those jobs take them.
    """
    jobs = [jobs] if isinstance(jobs, str) else jobs
    if jobs is not None and not (jobs and set(jobs) <= set(JOBS)):
        raise BabelError(f"There are estimates for {', '.join(JOBS)}. Give one or more of those.")
    if isinstance(source, BabelLens):
        book = source.codebook
        ranks = {b: book.maps(b).rank for b in book.choose(boundaries)}
        settings, splits = book.recipe("naming", recipe), book.splits(corpus)
        return plan_for(jobs or JOBS[1:], Runner(book.model), settings, splits, ranks)
    settings, runner = Recipe.load(recipe or "compact"), Runner(source)
    if settings.paper:
        raise BabelError("There is no estimate for fitting with the paper recipe.")
    splits = splits_of(corpus, runner.lm, settings.splits)
    unknown = dict.fromkeys(runner.lm.choose(boundaries))
    return plan_for(jobs or JOBS, runner, settings, splits, unknown)
