"""Tiny random-weight models on whichever host is installed, and a toy language for them."""

import os
import random
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from families import HOOKED, config_of
from hypothesis import settings
from tokenizers import Tokenizer, models, pre_tokenizers

import babel_lens as bl
from babel_lens.data.texts import shipped_documents

BRIDGE = not version("transformer-lens").startswith("3.")
FAMILIES = ["gpt2", "neox", "llama"]
SHORT = {"gpt2": "GPT-2", "neox": "GPT-NeoX", "llama": "Llama 2", "capped": "Gemma 2"}
D, LAYERS, CONTEXT = 32, 3, 64
WORDS = [f"w{i}" for i in range(92)] + ["ship", "café", "<script>", "[red]", "</b>", "=1+1"]
VOCAB = ["<s>", "<unk>", *WORDS]
REGIMES = ["tales", "<b>news</b>"]
RECIPE = {
    "splits": {"block": 32, "validation": 6, "holdout": 6},
    "floors": {"tolerance": 0.1, "anchor": 0.1},
    "mix": {"sampled": 0.1, "builtin": 0, "openings": ["w1 w2"]},
    "basis": {"tokens": 4096},
    "refine": {"steps": 4, "tokens": 512},
    "ranks": {"step": 2, "last_margin": 0.7},
    "naming": {"tokens": 6000, "gloss_nulls": 499, "push_nulls": 39, "sites": 4},
    "speak": {"channels": 4, "nulls": 19, "sampled_channels": 1, "decimals": 2},
}
PAPER_RECIPE = RECIPE | {
    "paper": {"width": D, "depth": LAYERS, "core": 2, "doors": 14, "corridor": 3, "core_door": 8}
    | {"small_fold": 2, "fold": 6, "rung_source": 1, "rungs": [2], "rung_tokens": 4096}
}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def toy_tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(VOCAB)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = dict.fromkeys(["bos_token", "eos_token", "pad_token"], "<s>")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def tiny_bridge(family, **changes):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    size = {
        "vocab_size": len(VOCAB),
        "hidden_size": D,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "max_position_embeddings": CONTEXT,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": None,
        "tie_word_embeddings": False,  # tied random weights only ever repeat their input
    }
    config = config_of(family, **size | changes)
    hf = scramble(
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    )
    return build_bridge_from_module(hf, type(hf).__name__, hf_config=hf.config)


def tiny_hooked(family, vocab_size=None):
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    size = {"n_layers": LAYERS, "d_model": D, "n_ctx": CONTEXT, "d_head": 8, "n_heads": 4}
    options = size | HOOKED[family] | {"d_vocab": vocab_size or len(VOCAB), "device": "cpu"}
    model = scramble(HookedTransformer(HookedTransformerConfig(**options)))
    for block in model.blocks if family == "Llama 2" else []:
        block.mlp.b_in.data.zero_()  # a Llama has none
    return model


@torch.no_grad()
def scramble(module):
    """Default weights are so small that the model would ignore most edits."""
    for name, weight in module.named_parameters():
        is_gain = (
            weight.ndim == 1 and ("ln" in name or "norm" in name) and name.endswith(("w", "weight"))
        )
        is_embedding = any(word in name for word in ("embed", "wte", "lm_head"))
        weight.normal_(1 if is_gain else 0, 0.4 if is_embedding else 0.1)
    return module


def tiny_model(family="gpt2", seed=0, processed=False, **changes):
    torch.manual_seed(seed)
    model = (tiny_bridge if BRIDGE else tiny_hooked)(SHORT.get(family, family), **changes).eval()
    for topic in range(4):  # five words that share a direction: something for naming to find
        model.W_E.data[10 + 5 * topic : 15 + 5 * topic] += 1.5 * torch.randn(model.W_E.shape[1])
    if processed and BRIDGE:
        model.enable_compatibility_mode(disable_warnings=True)
    elif processed:
        model.process_weights_(center_writing_weights=model.cfg.normalization_type == "LN")
    model.tokenizer = toy_tokenizer()
    return model


def random_tokens(rows=3, width=12, seed=0):
    return torch.randint(
        2, len(VOCAB), (rows, width), generator=torch.Generator().manual_seed(seed)
    )


def left_padded(prompts):
    width = max(map(len, prompts))
    mask = torch.stack([torch.arange(width) >= width - len(prompt) for prompt in prompts]).long()
    tokens = torch.zeros_like(mask)
    tokens[mask.bool()] = torch.cat(prompts)
    return tokens, mask


@torch.no_grad()
def state_under(model, tokens, boundary, hooks=(), **options):
    """The state at a boundary, straight from the model."""
    last = boundary == model.cfg.n_layers
    site = f"blocks.{boundary - last}.hook_resid_{'post' if last else 'pre'}"
    seen = []
    model.run_with_hooks(
        tokens, fwd_hooks=[*hooks, (site, lambda x, hook: seen.append(x))], **options
    )
    return seen[0]


@torch.no_grad()
def reference_kl(model, tokens, hooks, **options):
    clean = model(tokens, **options).double().log_softmax(-1)
    edited = model.run_with_hooks(tokens, fwd_hooks=hooks, **options).double().log_softmax(-1)
    return (clean.exp() * (clean - edited)).sum(-1)


def toy_text(seed, words=9000):
    rng = random.Random(seed)
    return "\n".join(" ".join(rng.choices(WORDS, k=10)) for _ in range(words // 10))


@pytest.fixture(scope="session", autouse=True)
def exact_gradients():
    """So that the tiny codecs are the same whichever short types the processor has."""
    with (
        mock.patch("babel_lens.fit.gradients.rough_dtype", return_value=torch.float32),
        mock.patch("babel_lens._model.runner.rough_dtype", return_value=torch.float32),
    ):
        yield


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with mock.patch("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path_factory.mktemp("cache")):
        yield


@pytest.fixture(scope="session", autouse=True)
def few_passages():
    """The whole shipped text would take GPT-2 a minute to read."""
    few = shipped_documents()[:30]
    with mock.patch("babel_lens.passages.states.default_text", return_value=few):
        yield


@pytest.fixture(scope="session")
def model():
    return tiny_model()


@pytest.fixture(scope="session", params=FAMILIES)
def any_model(request):
    return tiny_model(request.param)


@pytest.fixture(scope="session")
def text_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my texts")
    files = {name: folder / f"{seed}.txt" for seed, name in enumerate(REGIMES)}
    for seed, path in enumerate(files.values()):
        path.write_text(toy_text(seed), encoding="utf-8")
    return files


@pytest.fixture(scope="session")
def corpus(text_files):
    return bl.Corpus.from_files(text_files)


@pytest.fixture(scope="session")
def folder(model, corpus, tmp_path_factory):
    """A fitted, priced and named codec. Tests that change it work on a copy."""
    out = tmp_path_factory.mktemp("codec")
    lens = bl.BabelLens.fit(model, corpus, RECIPE, out=out)
    lens.account(corpus, out=out)
    lens.name(corpus, RECIPE, out=out)
    return out


@pytest.fixture(scope="session")
def lens(model, folder):
    return bl.BabelLens.from_pretrained(model, folder)


@pytest.fixture(scope="session")
def paper_folder(model, corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("paper codec")
    lens = bl.BabelLens.fit(model, corpus, PAPER_RECIPE, out=out)
    lens.account(corpus, out=out)
    lens.name(corpus, out=out)
    return out


@pytest.fixture(scope="session")
def paper_lens(model, paper_folder):
    return bl.BabelLens.from_pretrained(model, paper_folder)


def tiny_sae(norm="none", latents=64, k=8, **metadata):
    """Random directions, each its own encoder: a poor dictionary, but a real one."""
    from sae_lens import TopKSAE, TopKSAEConfig
    from sae_lens.saes.sae import SAEMetadata

    torch.manual_seed(0)
    about = SAEMetadata(**{"hook_name": "blocks.1.hook_resid_pre"} | metadata)
    sae = TopKSAE(TopKSAEConfig(D, latents, k=k, normalize_activations=norm, metadata=about))
    sae.W_dec.data = torch.nn.functional.normalize(torch.randn(latents, D), dim=1)
    sae.W_enc.data = 0.6 * sae.W_dec.data.T.contiguous()
    return sae


@pytest.fixture(scope="session")
def comparison(lens, paper_lens, corpus):
    lenses = {"compact": lens, "<i>paper</i>": paper_lens}
    return bl.compare(lenses, tiny_sae(), corpus, RECIPE, sample=20)


@pytest.fixture(scope="session")
def gpt2():
    return bl.load_model("gpt2")


@pytest.fixture(scope="session")
def paper_corpus():
    if "BABEL_PAPER_DATA" not in os.environ:
        pytest.skip("set BABEL_PAPER_DATA to a folder with the paper corpus's two files")
    return bl.Corpus.paper(Path(os.environ["BABEL_PAPER_DATA"]))
