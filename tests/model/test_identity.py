"""A checkpoint is known by what it computes."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from conftest import BRIDGE, RECIPE, VOCAB, random_tokens, tiny_model
from families import FAMILIES, HOOKED
from model.test_changes import only_bridge, with_adapter

import babel_lens as bl
from babel_lens._jobs import storage
from babel_lens._model import Identified, Identity, LanguageModel, job_key
from babel_lens.codec.codec import load_codec

FIXTURES = Path(__file__).parents[1] / "fixtures"
TOKENS = random_tokens()


def nudge(weight, size=0.002):
    """A small change of rank 2, as a merged adapter makes."""
    rng, rows = torch.Generator().manual_seed(1), weight.shape[:-1]
    change = torch.randn(*rows, 2, generator=rng) @ torch.randn(2, weight.shape[-1], generator=rng)
    weight.data += size * change.to(weight)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", FAMILIES if BRIDGE else HOOKED)
def test_a_checkpoint_is_known_raw_processed_or_in_half_precision(family):
    lm = LanguageModel(tiny_model(family))
    known = Identity.of(lm)
    processed = tiny_model(family, processed=True)
    is_same = torch.allclose(*(m(TOKENS).log_softmax(-1) for m in (lm.model, processed)), atol=1e-4)
    assert known.matches(LanguageModel(processed)) == is_same
    assert is_same or family == "Gemma 2"  # centring a HookedTransformer's logits moves their cap
    assert known.matches(LanguageModel(lm.model.to(torch.bfloat16)))
    for weight in lm.model.blocks[1].parameters():
        nudge(weight, 0.02)
    assert not known.matches(lm)


def test_a_slight_change_to_every_block_shows_in_half_precision(model):
    known, half = Identity.of(LanguageModel(model)), tiny_model().to(torch.bfloat16)
    for block in half.blocks:
        nudge(block.mlp.W_out, 0.002)
    assert not known.matches(LanguageModel(half))


@pytest.mark.parametrize("family", ["GPT-2", "Mixtral" if BRIDGE else "Llama 2"])
def test_any_weight_that_changes_the_logits_makes_another_checkpoint(family):
    lm = LanguageModel(tiny_model(family))
    known, key, logits = Identity.of(lm), job_key(lm), lm.model(TOKENS).log_softmax(-1)
    weights = [*lm.model.blocks[1].parameters(), lm.model.W_E, lm.model.W_U]
    for weight in [*weights, *lm.model.ln_final.parameters()]:
        own = weight.data.clone()
        nudge(weight[-1] if weight.ndim == 3 else weight, 0.02)  # one expert, or one head
        has_changed = (lm.model(TOKENS).log_softmax(-1) - logits).abs().max() > 1e-4
        assert known.matches(lm) != has_changed and job_key(lm) != key
        weight.data.copy_(own)
    assert known.matches(lm) and job_key(lm) == key


def test_other_weights_that_compute_the_same_are_the_same_checkpoint(model):
    other, order = tiny_model(), torch.randperm(model.cfg.d_mlp)
    mlp = other.blocks[1].mlp
    for weight in (mlp.W_in.data.T, mlp.b_in.data, mlp.W_out.data):
        weight.copy_(weight[order])
    assert torch.allclose(other(TOKENS), model(TOKENS), atol=1e-4)
    with other.hooks(fwd_hooks=bl.hooks.noise(other, 1, 1.0)):  # nor are attached hooks a part
        assert Identity.of(LanguageModel(model)).matches(LanguageModel(other))


@only_bridge
def test_an_unmerged_adapter_is_another_checkpoint_while_it_is_on():
    model, layers = with_adapter()
    lm = LanguageModel(model)
    known, key = Identity.of(lm), job_key(lm)
    layers[1].enable_adapters(False)
    assert not known.matches(lm) and job_key(lm) != key
    layers[1].enable_adapters(True)
    layers[1].merge()
    assert known.matches(lm)


def test_a_lens_refuses_new_biases(folder, corpus):
    tuned = tiny_model()
    nudge(tuned.blocks[1].mlp.b_in)
    with pytest.raises(bl.BabelError, match="another checkpoint"):
        bl.BabelLens.from_pretrained(tuned, folder)
    with pytest.raises(bl.BabelError, match="another checkpoint"):
        bl.BabelLens.fit(tuned, corpus, RECIPE, out=folder)


def test_added_tokens_are_no_other_checkpoint(lens, folder):
    larger = tiny_model(vocab_size=len(VOCAB) + 1)
    for new, old in zip(larger.parameters(), lens.model.parameters(), strict=True):
        new.data[tuple(map(slice, old.shape))] = old.data
    again = bl.BabelLens.from_pretrained(larger, folder)
    assert torch.allclose(again.read(TOKENS, 2).z[2], lens.read(TOKENS, 2).z[2], atol=1e-4)


@dataclass(frozen=True)
class File(Identified):
    identity: Identity


@only_bridge
@pytest.mark.parametrize("has_readers", [True, False])
def test_an_older_file_is_checked_by_its_sketches_also_when_saved_again(has_readers, tmp_path):
    old = json.loads((FIXTURES / "release-9fe4d0b/lens/fisher.json").read_text())["content"]
    storage.write_json(
        path := tmp_path / "a", "file", old | ({} if has_readers else {"identity": None})
    )
    storage.write_json(path, "file", storage.read_json(path, "file", File))
    known = storage.read_json(path, "file", File).identity
    lm, processed = (LanguageModel(bl.load_model(FIXTURES / "model")) for _ in range(2))
    processed.model.enable_compatibility_mode(disable_warnings=True)
    assert known.matches(lm) and known.matches(processed)
    nudge(lm.model.blocks[1].attn.W_Q)
    assert known.matches(lm) != has_readers
    nudge(lm.model.blocks[1].mlp.W_out)
    assert not known.matches(lm)


def test_an_identity_with_no_outputs_is_damaged(tmp_path):
    storage.write_json(tmp_path / "a", "file", {"identity": {"vocabulary": 100, "precision": 0}})
    with pytest.raises(bl.BabelError, match="damaged"):
        storage.read_json(tmp_path / "a", "file", File)


@pytest.mark.gpt2
def test_an_older_copy_of_a_frozen_codec_notices_new_biases(gpt2, tmp_path):
    shutil.copytree(storage.shipped("frozen") / "compact", tmp_path, dirs_exist_ok=True)
    stored = json.loads((tmp_path / "codec.json").read_text())
    sketched = json.loads((FIXTURES / "format-1/concept.json").read_text())["content"]  # of GPT-2
    stored["content"]["header"] |= {"fingerprint": sketched["fingerprint"], "identity": None}
    (tmp_path / "codec.json").write_text(json.dumps(stored))
    identity, bias = load_codec(tmp_path).header.identity, gpt2.blocks[5].mlp.b_in
    assert identity.matches(LanguageModel(gpt2))
    own = bias.data.clone()
    try:
        bias.data += 0.01
        assert not identity.matches(LanguageModel(gpt2))
    finally:
        bias.data.copy_(own)
