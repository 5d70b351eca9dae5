"""The peak memory of a one-boundary fit of Llama-3.2-1B's layout, with random weights.

It ends with estimates for two larger models, from that layout's speed for each weight.
"""

import resource
from dataclasses import replace

import transformers
from transformer_lens.model_bridge.sources import build_bridge_from_module

import babel_lens as bl
from babel_lens._model import Runner
from babel_lens.data.recipe import Recipe
from babel_lens.fit.planning import JOBS, USUAL_RANK, Costs, Trial, plan_from

SIZE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
SIZE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256}
TINY = Recipe.load("demo").changed("basis", tokens=1024).model_dump(exclude_none=True)
# Width, blocks, vocabulary, and weights in each block and in all. Gemma's blocks have no draft.
LARGER = {
    "Gemma-2-2B": (2304, 26, 256_000, 77.9e6, 2.61e9, False),
    "Llama-3-8B": (4096, 32, 128_256, 218e6, 8.03e9, True),
}

config = transformers.LlamaConfig(**SIZE, tie_word_embeddings=True)
source = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
per_block = sum(weight.numel() for weight in source.model.layers[0].parameters())
weights = sum(weight.nbytes for weight in source.parameters())
model = build_bridge_from_module(source, type(source).__name__, hf_config=config).eval()
model.tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2")
corpus = bl.Corpus("builtin", {"prose": bl.Corpus.builtin().regimes["prose"]})

plan = bl.plan(model, corpus, TINY, boundaries=8, jobs="fit")
lens = bl.BabelLens.fit(model, corpus, TINY, boundaries=8)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB
print(f"Weights {weights / 1e9:.2f} GB; peak {peak / 1e9:.2f} GB, or {peak / weights:.2f} times.")
print(plan)

own = Trial.of(Runner(model))
for name, (width, layers, vocabulary, in_block, in_all, has_draft) in LARGER.items():
    blocks, heads = in_block / per_block, width * vocabulary / own.width / own.vocabulary
    trial = replace(
        own,
        width=width,
        layers=layers,
        vocabulary=vocabulary,
        weight_bytes=4 * in_all,
        block=blocks * own.block,
        head=heads * own.head,
        draft_block=blocks * (own.draft_block if has_draft else 2.4 * own.block),
        draft_head=heads * (own.draft_head if has_draft else own.head),
    )
    costs = Costs(trial, Recipe.load("quick"), [10**6], {layers // 2: USUAL_RANK * width})
    print(name, plan_from(costs, JOBS))
