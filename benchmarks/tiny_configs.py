"""Settings that make a model of any type tiny. They go by the names that transformers' configs usually have."""

import transformers as tf

VOCABULARY = 320
_SIZES = {
    64: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim out_hidden_size lru_width "
    "embedding_dim attention_hidden_size projection_dim text_hidden_size output_dim text_embed_dim mm_hidden_size "
    "intermediate_size ffn_dim d_ff dff n_inner d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff mlp_dim "
    "intermediate_size_mlp dense_intermediate_size mamba_d_ssm prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank expert_intermediate_size",
    16: "head_dim d_head dim_head kv_channels v_head_dim qk_head_dim global_head_dim linear_key_head_dim state_size "
    "linear_value_head_dim mamba_d_state ssm_state_size hidden_size_per_layer_input index_head_dim sliding_window "
    "chunk_size mamba_chunk_size attention_head_dim linear_head_dim swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers linear_num_key_heads "
    "linear_num_value_heads num_experts num_local_experts n_routed_experts moe_num_experts index_n_heads "
    "zero_expert_num linear_num_heads index_num_heads",
    2: "num_experts_per_tok top_k_experts moe_topk moe_top_k moe_k num_experts_per_token depth num_kv_shared_layers",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts",
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
}
_SMALL = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_NEEDED = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
# An index scores 0 where all its heads are negative. With few heads that is common, and `topk` breaks ties at will.
_NEEDED |= {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
_NEEDED |= {"indexer_compress_ratio": 2, "sliding_window": 16, "layer_types": ["conv", "full_attention"] * 2}
"""Some configs have no default for these, and their models fail without."""
# On top of those, for the text model. Each is tried in turn.
_VARIANTS = [
    {"num_key_value_heads": 2},
    {"num_key_value_heads": 4},
    {"num_key_value_heads": 4, "head_dim": 8},
    {"num_key_value_heads": 2, "head_dim": 128},
    {"num_key_value_heads": 2, "hidden_size": 512, "head_dim": 128},
    {"num_key_value_heads": 2, "hidden_size": 256, "head_dim": 64},
    {
        "num_key_value_heads": 4,
        "mamba_n_heads": 8,
        "mamba_d_head": 16,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "mamba_d_ssm": 128,
    },
    {"num_key_value_heads": 4, "num_heads": 8},
]


def _is_number(value):
    return isinstance(value, int) and not isinstance(value, bool)


def _shrunk(config, variant):
    """Only what has to change, so that the config works the rest out again."""
    own = config.to_dict()
    settings = {}
    for key, value in own.items():
        inner = getattr(config, key, None) if key in config.sub_configs else None
        if isinstance(inner, tf.PreTrainedConfig):
            is_text = key in ("text_config", "language_config", "llm_config", "decoder")
            kind = {"model_type": inner.model_type} if inner.model_type else {}
            settings[key] = kind | _shrunk(inner, variant if is_text else {"num_key_value_heads": 4})
        elif key == "num_key_value_heads" and "kv_lora_rank" in own:  # Latent attention has no groups of heads.
            settings[key] = _SMALL["num_attention_heads"]
        elif key in variant:
            settings[key] = variant[key]
        elif key in _SMALL and _is_number(value) and value > 0:
            settings[key] = _SMALL[key] if "vocab" in key else min(value, _SMALL[key])
        elif key in _NEEDED and value is None and (key != "layer_types" or "conv_L_cache" in own):
            settings[key] = _NEEDED[key]
        elif key.endswith(("token_id", "token_index")) and value is not None:
            settings[key] = 257 + len(settings) % (VOCABULARY - 257)
        elif key == "is_decoder":
            settings[key] = True
        elif key.endswith(("dropout", "pdrop", "dropout_prob", "layerdrop")) and isinstance(value, float):
            settings[key] = 0.0
    return settings


def _with_short_lists(config, settings):
    """Those with an entry for each block are cut too, in such a way that every kind of block stays."""
    changed = dict(settings)
    layers = getattr(config, "num_hidden_layers", None)
    for key, value in config.to_dict().items():
        if isinstance(settings.get(key), dict):
            changed[key] = _with_short_lists(getattr(config, key), settings[key])
        elif isinstance(value, list) and len(value) == layers and layers > 4:
            rare = [own for own in value[3:] if own not in value[:3]]
            changed[key] = [*value[:3], (rare or value[3:])[0]]
    return changed


def tiny_configs(kind):
    """Some that may work, as arguments of the type's config."""
    config = tf.AutoConfig.for_model(kind)
    for variant in _VARIANTS:
        settings = _shrunk(config, variant)
        yield _with_short_lists(config, settings)
        yield settings
