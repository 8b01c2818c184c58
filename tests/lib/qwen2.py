"""A random Qwen2 with query and key biases as large as the released ones, which upset eager attention in bf16."""

import support
import torch
import transformers

QUERY_BIAS, KEY_BIAS = 69, 175


def save_with_large_biases(folder, **sizes):
    """They are in up to three heads of the first layer, and in the pair of dimensions that rotates most slowly."""
    saved = support.save_tiny_model(folder, "qwen2", **sizes)
    model = transformers.AutoModelForCausalLM.from_pretrained(saved)
    attention = model.model.layers[0].self_attn
    by_head = (-1, 2, attention.head_dim // 2)
    with torch.no_grad():
        attention.q_proj.bias.view(by_head)[:3, :, -1] = QUERY_BIAS
        attention.k_proj.bias.view(by_head)[0, :, -1] = KEY_BIAS  # the key head that those three share
    model.save_pretrained(saved)
    return saved
