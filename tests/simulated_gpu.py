"""Runs the GPU code path on a CPU, with a model of CUDA graphs."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cutline.utils import cuda_graphs, device_batches, torch_devices

SYNCHRONIZING_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2"}


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it replays operators on fixed tensors and runs none of the Python."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten, self.replay_count = [], [], 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        name = operator.overloadpacket.__name__
        assert name not in SYNCHRONIZING_OPERATORS, f"{name} synchronizes during capture"
        if operator._schema.is_mutable:
            self.overwritten += [(target, target.clone()) for target in tree_leaves(arguments[0])]
        result = operator(*arguments, **keywords or {})
        assert name != "lift_fresh" or not result.ndim, "a copy from the host during capture"
        if not operator.is_view:
            self.calls.append((operator, arguments, keywords or {}, result))
        return result

    def replay(self):
        self.replay_count += 1
        with torch.autocast("cpu", enabled=False), torch.no_grad():
            for operator, arguments, keywords, recorded in self.calls:
                result = operator(*arguments, **keywords)
                if not operator._schema.is_mutable:
                    for target, value in zip(*map(tree_leaves, (recorded, result)), strict=True):
                        if target is not None:
                            target.copy_(value)


def simulate_gpu(monkeypatch, batch_size=8):
    """Make "cpu" a float32 accelerator. Return the list that collects its captured graphs."""
    graphs = []

    def capture_graph(function, device, pool):
        with RecordedGraph() as graph:
            result = function()
        for tensor, value in reversed(graph.overwritten):  # capture runs no kernel
            tensor.detach().copy_(value)
        graphs.append(graph)
        return graph, result

    monkeypatch.setitem(device_batches.DEVICE_BATCH_SIZES, "cpu", batch_size)
    monkeypatch.setattr(torch_devices, "has_fast_bfloat16", lambda device: False)
    monkeypatch.setattr(cuda_graphs, "has_graph_support", lambda device: True)
    monkeypatch.setattr(cuda_graphs, "capture_graph", capture_graph)
    return graphs
