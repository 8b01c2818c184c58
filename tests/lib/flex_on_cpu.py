"""FlexAttention's path on a CPU, backward included: dynamo traces it as on a GPU, and the graph runs uncompiled."""

import contextlib
from unittest import mock

import torch
from torch.nn.attention import flex_attention as torch_flex
from transformers.integrations import flex_attention as transformers_flex

from runtime.model import hardware


@contextlib.contextmanager
def enabled():
    """Gives the list of the graphs that dynamo has compiled."""
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch._dynamo.reset()
    compiled = torch.compile(torch_flex.flex_attention, backend=backend)
    real_obstacle = hardware.attention_obstacle

    def obstacle(attention, *rest):
        return None if attention == "flex_attention" else real_obstacle(attention, *rest)

    with (
        mock.patch.object(torch_flex, "_validate_device", lambda *_: None),
        mock.patch.object(transformers_flex, "WrappedFlexAttention", lambda training: lambda: compiled),
        mock.patch.object(hardware, "attention_obstacle", obstacle),
    ):
        yield graphs
