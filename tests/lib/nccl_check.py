"""Drive vLLM's real NCCL sender, with only the NCCL calls replaced, and parse what it sends as its workers would."""

from unittest import mock

import torch
from vllm.distributed.weight_transfer import nccl_engine as nccl

import grpo_multistep as grpo
from runtime.engine import scheduler
from runtime.engine.client import ServerClient
from runtime.model import models
from utils import job
from utils.episodes import Request

weights = {"model.embed_tokens.weight": torch.randn(5, 3), "model.norm.weight": torch.randn(3)}
workers = {"http://127.0.0.1:1": 2, "http://127.0.0.1:2": 1}
calls, sent = [], []


async def server(url, route, body=None, method="POST"):
    calls.append((url, route, body))
    choice = {"token_ids": [1], "logprobs": {"token_logprobs": [0.0]}, "finish_reason": "stop"}
    return {"world_size": workers[url], "success": True, "results": [[]], "choices": [choice]}


client = ServerClient({name: weight.shape for name, weight in weights.items()}, "bfloat16", [2])
with (
    mock.patch.object(client, "_call", server),
    mock.patch.object(job, "DEVICE", torch.device("cuda")),
    mock.patch.object(torch.cuda, "synchronize"),
    mock.patch.object(models, "full_weights", return_value=iter(weights.items())),
    mock.patch.object(nccl, "open_trainer_endpoint", autospec=True) as endpoint,
    mock.patch.object(nccl, "packed_nccl_broadcast_producer", autospec=True) as broadcast,
):
    broadcast.side_effect = lambda iterator, **_: sent.extend(iterator)
    client.connect(workers, bucket_bytes=1234)
    grpo.sync_weights(grpo.Args(rollout="server"), client, policy=None, version=1)
    scheduler.submit(client.sample_all([Request([group], 1, 1.0, 0, group) for group in (4, 4, 5, 5, 6)])).result()

sender = endpoint.call_args.args[0]
for url, first_rank in zip(workers, (1, 3), strict=True):
    bodies = {route: body for called, route, body in calls if called == url}
    order = "pause?mode=keep start_weight_update update_weights collective_rpc finish_weight_update "
    order += "reset_prefix_cache?reset_running_requests=true resume"
    assert list(bodies)[3:-1] == order.split()
    info = nccl.NCCLWeightTransferEngine.init_info_cls(**bodies["init_weight_transfer_engine"]["init_info"])
    assert (info.rank_offset, info.world_size, info.packed, info.packed_buffer_size_bytes) == (
        first_rank,
        4,
        True,
        1234,
    )
    assert (info.master_address, info.master_port, 4) == (sender.master_address, sender.master_port, sender.world_size)
    update = nccl.NCCLWeightTransferEngine.update_info_cls(**bodies["update_weights"]["update_info"])
    assert (update.names, update.dtype_names, update.shapes) == (list(weights), ["bfloat16"] * 2, [[5, 3], [3]])
assert broadcast.call_args.kwargs["buffer_size_bytes"] == 1234
torch.testing.assert_close(dict(sent), {name: weight.bfloat16() for name, weight in weights.items()})
routed = {(body["prompt"][0], url[-1]) for url, route, body in calls if route == "v1/completions"}
assert routed == {(4, "1"), (5, "2"), (6, "1")}
