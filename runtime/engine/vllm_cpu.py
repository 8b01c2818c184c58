"""What vLLM lacks on a CPU: its NCCL weight transfer with gloo as the wire, and a reload of packed weights."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
from vllm.distributed.utils import StatelessProcessGroup, init_gloo_process_group
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerWeightTransferEngine, NCCLWeightTransferEngine

from runtime.engine import vllm_worker


def repack_tied_head(model: Any) -> None:
    """On a CPU the head multiplies by a packed copy of the embedding, which a reload leaves stale."""
    model = getattr(model, "language_model", model)
    if getattr(model.config, "tie_word_embeddings", False):
        head = getattr(model, "lm_head", None) or model.model.embed_tokens
        head.quant_method.process_weights_after_loading(head)


def repack(model: Any) -> None:
    """After a reload. On a CPU vLLM packs fused experts only at its start, and would read new ones as if packed."""
    repack_tied_head(model)
    for layer in model.modules():
        if hasattr(layer, "w13_weight"):
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def _join(host: str, port: int, rank: int, world_size: int) -> Any:
    store = StatelessProcessGroup.create(host, port, rank, world_size).store
    return init_gloo_process_group(store, rank, world_size, timedelta(days=1))  # the recipe keeps the deadline


class GlooReceiver(NCCLWeightTransferEngine):
    def init_transfer_engine(self, info: Any) -> None:
        self.group = _join(
            info.master_address, info.master_port, info.rank_offset + self.parallel_config.rank, info.world_size
        )

    def update_weights(self, update_info: dict[str, Any]) -> None:
        info = self.parse_update_info(update_info)

        def received() -> Iterator[tuple[str, torch.Tensor]]:
            for name, dtype, shape in zip(info.names, info.dtype_names, info.shapes, strict=True):
                tensor = torch.empty(shape, dtype=getattr(torch, dtype))
                self.group.broadcast(tensor, 0).wait()
                yield name, tensor

        self.model.load_weights(received())

    def finish_weight_update(self) -> None:
        super().finish_weight_update()
        repack(self.model)


class GlooSender(NCCLTrainerWeightTransferEngine):
    @classmethod
    def trainer_init(cls, info: Any, *, client: Any, source: Any) -> "GlooSender":
        sender = cls(client=client, source=source)
        meeting = {
            "master_address": info.master_address,
            "master_port": info.master_port,
            "world_size": info.world_size,
        }
        joining = ThreadPoolExecutor(1).submit(client.init_weight_transfer_engine, meeting | {"rank_offset": 1})
        sender.group = _join(info.master_address, info.master_port, 0, info.world_size)
        joining.result()
        return sender

    def _broadcast(self, source: Any, meta: Any) -> None:
        for _, tensor in self._checked_iter(source, meta):
            self.group.broadcast(tensor.contiguous(), 0).wait()


class Extension(vllm_worker.Extension):
    """Naming this as `--worker-extension-cls` makes each worker import the module, which registers the receiver."""


WeightTransferEngineFactory.register_engine("gloo", GlooReceiver)
