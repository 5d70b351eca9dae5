"""A tiny configuration of each family. To add one, add its row here and in docs/models.md."""

import copy

import transformers

WINDOW = 28  # longer than the reference pass, and shorter than a row
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
HEADS = GROUPED | {"head_dim": 8}
WINDOWED = HEADS | {"sliding_window": WINDOW}
STRETCHED = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
STRETCHED |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
MIXED = ["sliding_attention", "full_attention", "sliding_attention"]
SHARED_KEYS = {"layer_types": MIXED[:2] + MIXED[1:2], "num_kv_shared_layers": 1}
SHARED_KEYS |= {"global_head_dim": 8, "hidden_size_per_layer_input": 8}
SHARED_KEYS |= {"vocab_size_per_layer_input": 100}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
LATENT |= {"v_head_dim": 8}

# Name -> its configuration class and options, and what sets it apart.
FAMILIES = {
    "GPT-2": ("GPT2", {}, "Learned positions"),
    "GPT-NeoX": ("GPTNeoX", {"intermediate_size": 48}, "Attention and MLP in parallel"),
    "Llama 2": ("Llama", GROUPED, "Grouped queries"),
    "Llama 3": ("Llama", GROUPED | {"rope_parameters": STRETCHED}, "Stretched rotations"),
    "Mistral": ("Mistral", WINDOWED, "A window"),
    "Qwen2": ("Qwen2", GROUPED, "No BOS"),
    "Qwen3": ("Qwen3", HEADS, "Normed queries and keys"),
    "Gemma 1": ("Gemma", HEADS, "A scaled embedding, and gains stored as 1 + w"),
    "Gemma 2": (
        "Gemma2",
        WINDOWED | {"final_logit_softcapping": 6.0},
        "Capped logits; a window in every second block",
    ),
    "Gemma 3": ("Gemma3Text", WINDOWED | {"layer_types": MIXED}, "Two rotary tables"),
    "gpt-oss": (
        "GptOss",
        WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2},
        "Attention sinks, windows and experts",
    ),
    "OLMo-2": ("Olmo2", GROUPED, "Norms after attention and MLP"),
    "Phi-3": ("Phi3", GROUPED, "Fused projections"),
    "Mixtral": ("Mixtral", GROUPED | {"num_local_experts": 4}, "Experts"),
    "BLOOM": ("Bloom", {}, "ALiBi, and a norm on the embedding"),
    "Cohere": ("Cohere", GROUPED | {"logit_scale": 0.5}, "Scaled logits"),
    "OPT": ("OPT", {"ffn_dim": 48}, "No MLP module, so the bridge has hooks of its own"),
    "GPT-Neo": (
        "GPTNeo",
        {"attention_types": [[["global", "local", "global"], 1]], "window_size": WINDOW},
        "A window that the attention module holds",
    ),
}
OTHERS = {
    "OPT-350m": (
        "OPT",
        {"ffn_dim": 48, "word_embed_proj_dim": 16, "do_layer_norm_before": False},
        "",
    ),
    "Granite": ("Granite", GROUPED | {"logits_scaling": 2.0, "embedding_multiplier": 3.0}, ""),
    "MPT": ("Mpt", {}, ""),
    "Mamba": ("Mamba", {}, ""),
    "LFM2": ("Lfm2", GROUPED | {"layer_types": ["conv", "conv", "full_attention"]}, ""),
    "Gemma 4": ("Gemma4Text", WINDOWED | SHARED_KEYS, ""),
    "DeepSeek-V3": ("DeepseekV3", LATENT | {"intermediate_size": 48, "num_key_value_heads": 4}, ""),
}

ROTARY = {"positional_embedding_type": "rotary"}
LLAMA = ROTARY | {
    "act_fn": "silu",
    "gated_mlp": True,
    "normalization_type": "RMS",
    "n_key_value_heads": 2,
}
LOCAL = {"use_local_attn": True, "window_size": WINDOW, "attn_types": ["local", "global", "local"]}
HOOKED = {  # the same, where a HookedTransformer's configuration can say it
    "GPT-2": {"act_fn": "gelu_new"},
    "GPT-NeoX": ROTARY | {"act_fn": "gelu", "rotary_dim": 4, "parallel_attn_mlp": True},
    "Llama 2": LLAMA,
    "Qwen3": LLAMA | {"use_qk_norm": True, "original_architecture": "Qwen3ForCausalLM"},
    "Gemma 2": LLAMA
    | LOCAL
    | {
        "output_logits_soft_cap": 6.0,
        "attn_scores_soft_cap": 5.0,
        "use_normalization_before_and_after": True,
        "original_architecture": "Gemma2ForCausalLM",
    },
    "BLOOM": {
        "act_fn": "gelu",
        "positional_embedding_type": "alibi",
        "post_embedding_ln": True,
        "original_architecture": "BloomForCausalLM",
    },
}


def config_of(name, **size):
    kind, options, _ = (FAMILIES | OTHERS)[name]
    return getattr(transformers, f"{kind}Config")(**size | copy.deepcopy(options))
