"""What runs inside a vLLM worker: the check that a weight sync was whole. vLLM itself at most warns."""

from typing import Any


def unloaded_layers(model: Any) -> list[str]:
    """Call once all weights are sent, before the reload is finished: a layer that has all its own is then done."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info, is_deferred_attention_layer

    tied = getattr(model.config, "tie_word_embeddings", False)
    unloaded = []
    for name, layer in model.named_modules():
        progress = get_layerwise_info(layer)
        if not progress.can_load() or is_deferred_attention_layer(layer) or (tied and type(layer) is ParallelLMHead):
            continue
        own_size = sum(parameter.numel() for parameter in layer.parameters(recurse=False))
        needed = min(own_size, progress.load_numel_total)
        if isinstance(layer, VocabParallelEmbedding) or _has_padded_experts(layer):
            needed = min(needed, 1)  # no weight fills the padding
        if progress.load_numel < needed:
            unloaded.append(name)
    return unloaded


def _has_padded_experts(layer: Any) -> bool:
    config = getattr(layer, "moe_config", None)
    sizes = ("hidden_dim", "intermediate_size_per_partition")
    return config is not None and any(getattr(config, size) != getattr(config, f"{size}_unpadded") for size in sizes)


def incomplete_sync(layers: list[str]) -> str:
    return f"the weight sync left {len(layers)} of vLLM's layers without all their weights, such as {layers[:3]}"


class Extension:
    """As `--worker-extension-cls`, its methods can be called through the server's /collective_rpc."""

    model_runner: Any

    def unloaded_layers(self) -> list[str]:
        return unloaded_layers(self.model_runner.get_model())
