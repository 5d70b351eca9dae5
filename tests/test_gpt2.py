"""The real GPT-2, and what is frozen for it."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from conftest import BRIDGE, left_padded, reference_kl, state_under

import babel_lens as bl
from babel_lens._jobs.folder import read_manifest
from babel_lens._jobs.job import Journal
from babel_lens._model import LanguageModel, Runner
from babel_lens.codebook import codebook_of
from babel_lens.data.corpora import Repetition
from babel_lens.data.recipe import Recipe
from babel_lens.data.splits import stands_in, token_hash
from babel_lens.fit.mix import gather_sources, hard_wrap
from babel_lens.meter.floors import spread_of
from babel_lens.meter.pushes import PushContexts, Pushes
from babel_lens.naming.procedure import divide

pytestmark = pytest.mark.gpt2
only_bridge = pytest.mark.skipif(not BRIDGE, reason="it is the same on either host")

ROOT = Path(__file__).parent.parent
FROZEN = ROOT / "frozen/compact"
PAPER = json.loads((ROOT / "recipes/studies/paper-figures.json").read_text())
SENTENCE = "The old captain knew the storm would sink his"
SPLITS = Recipe.load("compact").splits


@pytest.fixture(scope="module")
def frozen(gpt2):
    return bl.BabelLens.from_pretrained(gpt2)


@pytest.fixture(scope="module")
def account():
    return bl.Account.load(FROZEN / "account-paper.json")


def repeated(model, length):
    return Repetition().split(LanguageModel(model), SPLITS).holdout[:1, :length]


def fresh_gpt2(processed):
    model = bl.load_model("gpt2")
    if processed:
        (model.enable_compatibility_mode if BRIDGE else model.process_weights_)()
    return model


@only_bridge
def test_the_holdouts_are_the_papers(gpt2, paper_corpus):
    splits = paper_corpus.split(LanguageModel(gpt2), SPLITS)
    hashes = [token_hash(split.holdout) for split in splits.values()]
    assert hashes == ["5fe5707b275f02bc", "04629c35a30ee6a8", "ceb9cdcbf751c08b"]
    rms = [spread_of(Runner(gpt2).start(split.holdout).states[0]) for split in splits.values()]
    assert rms == pytest.approx([3.976918, 3.885072, 4.439964], rel=1e-5)


@only_bridge
@pytest.mark.parametrize("name", ["compact", "paper"])
def test_frozen_files_are_whole_and_replay(gpt2, name):
    result = bl.verify(name, model=gpt2)
    assert result.passed and result.checks[-1].passed
    listed = {check.what for check in result.checks} | {"manifest.json"}
    assert listed >= {path.name for path in FROZEN.with_name(name).iterdir()}


@pytest.mark.parametrize("processed", [True] if BRIDGE else [False, True])  # verify does the rest
def test_every_host_and_weight_form_gives_the_stored_price(gpt2, account, processed):
    model = fresh_gpt2(processed) if processed else gpt2
    lens, block = bl.BabelLens.from_pretrained(model), repeated(model, 512)
    meter = bl.Meter(model, block)
    for cell in account.cells[32::6]:
        hooks = lens.substitute(cell.boundary, full=False)
        assert meter.kl(hooks).mean == pytest.approx(cell.first_block_kl, abs=1e-4)


def test_the_fast_meter_agrees_with_float64_at_every_token(gpt2, frozen):
    exact, tokens = fresh_gpt2(False).to(torch.float64), gpt2.to_tokens(SENTENCE * 2)
    meter, runner = bl.Meter(gpt2, tokens), Runner(gpt2)
    assert runner.replica and runner.head
    for b in (0, 6, 12):
        expected = reference_kl(exact, tokens, frozen.substitute(b, full=False))
        assert (meter.kl(frozen.substitute(b, full=False)).per_token - expected).abs().max() < 2e-4


def test_a_padded_batch_equals_single_prompts(gpt2, frozen):
    prompts = [gpt2.to_tokens(text)[0] for text in (SENTENCE, "def f(x):")]
    tokens, mask = left_padded(prompts)
    batch = (
        bl.Meter(gpt2, tokens, mask=mask).kl(frozen.substitute(6, mask=mask, full=False)).per_token
    )
    singles = [
        bl.Meter(gpt2, prompt).kl(frozen.substitute(6, full=False)).per_token[0]
        for prompt in prompts
    ]
    assert torch.allclose(batch[mask.bool()], torch.cat(singles), atol=1e-4)


def test_packed_pushes_equal_full_passes(gpt2, frozen):
    bank, write = PushContexts(Runner(gpt2), gpt2.to_tokens(SENTENCE)), frozen.codec(6).write.T[:3]
    lengths = write.norm(dim=1)
    pushes = Pushes(write / lengths[:, None], torch.tensor([[1, 4, 9]]), lengths[None])
    packed, plain = (
        Runner(gpt2).head.norm(run(6, pushes)[-1]) for run in (bank.run, bank.run_plain)
    )
    # A few coordinates reach 200, where float32's own step is 1.5e-5, so their bar follows size.
    assert ((packed - plain).abs() < (1e-6 * plain.abs()).clamp(min=1e-4)).all()


def test_the_frozen_account_meets_our_floors_and_the_papers(account, frozen):
    assert account.codec_hash == codebook_of(frozen).codec.hash
    assert account.provenance.recipe == Recipe.load("compact").record()
    assert account.passed() == account.passed("legacy") == 39
    for cell in account.cells:
        assert all(
            cell.kl.mean <= PAPER[kind][cell.regime][cell.boundary]
            for kind in ("legacy", "relative")
        )
    assert account.mean_rank <= 220 and max(cell.rank for cell in account.cells) <= 384
    assert [size.length for size in account.noise] == pytest.approx(PAPER["noise"], rel=0.05)


@only_bridge
def test_the_frozen_lexicon_and_speak_test(frozen):
    counts = frozen.lexicon.overview().summary()
    assert counts["named"] >= counts["channels"] / 2
    strongest = sorted(frozen.lexicon.filter(named=True), key=lambda entry: -entry.score)[:200]
    assert {entry.label_source for entry in strongest} == {"model-labelled"}
    speak = bl.SpeakTest.load(FROZEN / "speak-paper.json")
    assert speak.lexicon_hash == codebook_of(frozen).named.hash
    assert all(speak.summary()[tier] for tier in ("reconstruct", "transplant", "edit"))


@only_bridge
def test_the_frozen_paper_codec_passes_and_its_rungs_beat_their_twins(gpt2):
    lens = bl.BabelLens.from_pretrained(gpt2, "paper")
    account = bl.Account.load(FROZEN.with_name("paper") / "account-paper.json")
    assert account.codec_hash == codebook_of(lens).codec.hash
    assert (account.passed(), account.opened(), account.within_allowance()) == (39, 31, 36)
    assert account.provenance.recipe == Recipe.load("paper").record()
    rungs = codebook_of(lens).codec.construction.layout.rung_kl
    assert list(rungs) == [5, 6, 7] and all(own <= twin / 2 for own, twin in rungs.values())
    block = repeated(gpt2, 128)
    meter, rung = bl.Meter(gpt2, block), lens.substitute(5, grain="rung")
    assert (price := meter.kl(rung).mean) < meter.kl(lens.substitute(5, grain="span")).mean / 2
    # Its worth comes from boundary 2: shown other tokens' states there, it is far worse.
    clean = state_under(gpt2, block, 5)
    shuffle = [("blocks.2.hook_resid_pre", lambda x, hook: x.roll(7, 1))]
    restore = [("blocks.5.hook_resid_pre", lambda x, hook: clean)]
    assert meter.kl(shuffle + restore + rung).mean > 4 * price


def test_emoji_and_other_scripts_are_read_and_written(gpt2, frozen):
    text = "Ship 🚢 船 корабль\n</b>"
    gloss = frozen.read(text, 6)
    assert torch.equal(gloss.tokens, gpt2.to_tokens(text)) and "\ufffd" not in str(gloss)
    meter, hooks = bl.Meter(gpt2, text), frozen.write(bl.Gloss.from_text(gloss.to_text(decimals=3)))
    assert meter.kl(hooks).mean == pytest.approx(
        meter.kl(frozen.substitute(6, full=False)).mean, abs=2e-3
    )


@only_bridge
def test_wrapping_keeps_the_words_and_the_length(gpt2):
    lm = LanguageModel(gpt2)
    row = lm.encode(" ".join([SENTENCE] * 4))
    wrapped = hard_wrap(lm, row, 30, "\t")
    text = gpt2.tokenizer.decode(wrapped)
    assert len(wrapped) == len(row) and text.count("\n\t") >= 3
    assert text.split()[:18] == SENTENCE.split() * 2


@only_bridge
def test_the_frozen_prose_and_code_cells_replay(gpt2, frozen, account, paper_corpus):
    splits = frozen.splits(paper_corpus)
    for regime in ("prose", "code"):
        meter = bl.Meter(gpt2, splits[regime].holdout[:1])
        (cell,) = [c for c in account.cells if (c.regime, c.boundary) == (regime, 9)]
        price = meter.kl(frozen.substitute(9, full=False))
        assert price.mean == pytest.approx(cell.first_block_kl, abs=1e-4)


@only_bridge
def test_saving_the_frozen_lens_leaves_nothing_out(frozen, tmp_path):
    frozen.save(tmp_path)
    ours, theirs = read_manifest(tmp_path), read_manifest(FROZEN)
    headers = {"codec.json", "lexicon.json", "labels.json", "tasks.json", "fisher.json"}
    assert ours.keys() == theirs.keys()
    assert all(ours[name] == theirs[name] for name in ours.keys() - headers)
    again = bl.BabelLens.from_pretrained(frozen.model, tmp_path)
    assert [*again.lexicon, *again.tasks] == [*frozen.lexicon, *frozen.tasks]


@only_bridge
def test_the_default_mix_adds_builtin_text_that_no_holdout_shares(gpt2):
    lm, recipe = LanguageModel(gpt2), Recipe.load({"mix": {"sampled": 0}})
    splits = bl.Corpus.builtin().split(lm, SPLITS)
    sources = gather_sources(lm, splits, recipe, Journal())
    added = [source for source in sources if source.regime is None]
    assert sum(source.share for source in added) == pytest.approx(recipe.mix.builtin)
    assert {source.rows.shape[1] for source in added} == {1024}
    assert not any(stands_in(a.rows, s.holdout[:, :64]) for a in added for s in splits.values())
    texts = divide([s for s in sources if s.regime != 2], recipe.naming.tokens, recipe.seed)
    passages = [part.reshape(-1, 64) for part in texts["unseen"]]
    assert not any(stands_in(made, some) for made in texts["making"] for some in passages)


def test_the_frozen_codecs_know_gpt2_by_its_attention_and_not_by_its_added_tokens(gpt2):
    weight = gpt2.blocks[5].attn.W_Q
    own = weight.data.clone()
    weight.data += 1e-3 * torch.randn(768, 8) @ torch.randn(12, 8, 64)
    try:
        for name in ("compact", "paper"):
            with pytest.raises(bl.BabelError, match="another checkpoint"):
                bl.BabelLens.from_pretrained(gpt2, name)
    finally:
        weight.data.copy_(own)
    if BRIDGE:
        from transformer_lens.model_bridge.sources import build_bridge_from_module

        source = transformers.AutoModelForCausalLM.from_pretrained("gpt2", dtype=torch.bfloat16)
        source.resize_token_embeddings(50258, mean_resizing=False)
        larger = build_bridge_from_module(source, "GPT2LMHeadModel", hf_config=source.config)
        assert bl.BabelLens.from_pretrained(larger).rank(6) == 248
