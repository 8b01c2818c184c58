"""`torch.compile` with a backend that counts. Dynamo traces as ever, and no kernel is built."""

import contextlib
from unittest import mock

import torch


@contextlib.contextmanager
def counted(backend="eager"):
    """Gives the list of the graphs that dynamo has compiled, each with whether it has a backward pass."""
    graphs = []
    real_compile = torch.compile

    def counting(graph, inputs):
        graphs.append((graph, torch.is_grad_enabled()))
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    def compile_and_count(function, **options):
        return real_compile(function, **{"backend": counting} | options)

    torch._dynamo.reset()
    with mock.patch.object(torch, "compile", compile_and_count):
        yield graphs
