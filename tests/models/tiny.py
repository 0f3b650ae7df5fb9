"""Tiny transformers models in local folders, and plain references."""

import copy

import torch
from torch.nn import functional as F

SHAPE = {"vocab_size": 301, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SHAPE | {"num_key_value_heads": 2, "intermediate_size": 64, "head_dim": 8, "pad_token_id": None}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
KINDS = {
    "llama": GROUPED
    | {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}, "tie_word_embeddings": True},
    "gpt2": SHAPE | {"n_positions": 64, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "qwen3": GROUPED | {"attention_bias": True},
    "gemma2": GROUPED | {"final_logit_softcapping": 0.5, "sliding_window": 8},
    "cohere": GROUPED | {"logit_scale": 0.25},
    "phi": GROUPED,
    "bloom": SHAPE,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 100.0}
MIXTURE = GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
# Those that the native decoder takes. A name is a model type, and then what sets this case apart.
NATIVE = {
    "qwen2": GROUPED | {"tie_word_embeddings": True},
    "qwen2 window": GROUPED | {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0},
    "qwen3 yarn": GROUPED | {"head_dim": 16, "rope_parameters": YARN, "max_position_embeddings": 256},
    "llama yarn": GROUPED
    | {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "beta_fast": 4, "truncate": False}},
    "mistral": GROUPED | {"sliding_window": 5},
    "qwen3_moe": MIXTURE | {"norm_topk_prob": True},
    "qwen3_moe unscaled": MIXTURE | {"num_experts_per_tok": 3},
    "mixtral": GROUPED | {"num_local_experts": 4, "sliding_window": 6},
}
OTHERS = {
    "olmoe": MIXTURE,
    "gpt_oss": GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    "deepseek_v3": SHAPE
    | {"num_key_value_heads": 4, "intermediate_size": 64, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "q_lora_rank": 8}
    | {"kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "gemma3_text": GROUPED | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "lfm2": SHAPE | {"num_key_value_heads": 2, "intermediate_size": 64, "layer_types": ["conv", "full_attention"]},
    "phi3": SHAPE
    | {"intermediate_size": 64, "pad_token_id": None, "eos_token_id": 0, "original_max_position_embeddings": 6}
    | {"rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}},
    "llama dynamic": GROUPED
    | {"max_position_embeddings": 6, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
}
DELTA = GROUPED | {"layer_types": ["linear_attention", "full_attention"], "eos_token_id": 1}
DELTA |= {"linear_num_key_heads": 2, "linear_key_head_dim": 8, "linear_num_value_heads": 4, "linear_value_head_dim": 6}
DELTA |= {"head_dim": 16, "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "rope_theta": 1e3}}
SHARED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 8}
INDEXED = {"layer_types": ["linear_attention", "indexed_attention"], "hc_lowrank": 8, "indexer_n_heads": 8}
INDEXED |= {"indexer_head_dim": 16, "indexer_budget": 8}
NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 16, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
HYBRIDS = {
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | SHARED,
    "qwen3_next": DELTA | SHARED,
    "olmo_hybrid": {key: value for key, value in DELTA.items() if key != "rope_parameters"},
    "qwen4_text": DELTA | INDEXED,
    "qwen4_moe_text": DELTA | SHARED | INDEXED | NGRAMS,
}
MIXTURES = {
    "glm4_moe": MIXTURE | {"n_routed_experts": 4, "first_k_dense_replace": 1},
    "gemma4_text": GROUPED
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
    | {"global_head_dim": 8, "hidden_size_per_layer_input": 0, "sliding_window": 4},
}
NO_MODEL_KEYS = dict.fromkeys(f"model.{key}" for key in ("dim", "layers", "heads", "kv_heads", "ffn_dim", "vocab_size"))


def settings_for(folder, corpus):
    return NO_MODEL_KEYS | {"model.name": folder, "data.train": corpus, "data.tokenizer": "bytes"}


def without_noise(grads):
    """A key's bias has no effect on attention, so its gradient is only rounding."""
    return {name: grad for name, grad in grads.items() if not name.endswith("k_proj.bias")}


def saved_model(kind, folder, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    settings = copy.deepcopy((KINDS | NATIVE | OTHERS | HYBRIDS | MIXTURES)[kind] | changes)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind.split()[0], **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
    model.save_pretrained(folder, max_shard_size="40KB")
    return model


def document_by_document(model, batches):
    """The mean loss and its gradients, with each document run through transformers on its own."""
    total = 0
    for batch in batches:
        starts = (batch.positions.flatten() == 0).nonzero().flatten().tolist()
        for inputs, targets in zip(
            *(t.flatten().tensor_split(starts[1:]) for t in (batch.inputs, batch.targets)), strict=True
        ):
            model(inputs[None, :1])  # Dynamic RoPE remembers the longest input, until it meets a short one.
            total = total + F.cross_entropy(model(inputs[None]).logits[0], targets, reduction="sum")
    (loss := total / batches.targets).backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}
