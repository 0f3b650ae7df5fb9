"""Tiny transformers models in local folders, and plain references."""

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
NO_MODEL_KEYS = dict.fromkeys(f"model.{key}" for key in ("dim", "layers", "heads", "kv_heads", "ffn_dim", "vocab_size"))


def saved_model(kind, folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **KINDS[kind]))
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
            total = total + F.cross_entropy(model(inputs[None]).logits[0], targets, reduction="sum")
    (loss := total / batches.targets).backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}
