"""A stand-in for a device's graphs on the CPU: the operators of one run, taped and played again without their Python.

As in a real graph, host values are frozen, and neither reading a tensor on the host nor copying one from it is allowed.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from forerun.ops.torch.backend import TorchOps

aten = torch.ops.aten


class NoHostValues(TorchFunctionMode):
    """These never reach the dispatcher as what they are."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("tolist", "numpy", "cpu", "tensor", "as_tensor"), f"{function} in a graph"
        return function(*args, **kwargs or {})


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.plays = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if operator in (aten.index.Tensor, aten.index_put_.default, aten.index_put.default):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))
        assert not waits, f"{operator} would wait for the device"
        result = operator(*args, **kwargs)
        self.calls.append((operator, args, kwargs, result))
        return result

    def play(self):
        self.plays += 1
        fresh = {}
        for operator, args, kwargs, taped in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: fresh.get(id(tensor), tensor), (args, kwargs))
            fresh.update(zip(map(id, tree_leaves(taped)), tree_leaves(operator(*args, **kwargs)), strict=True))


def tape_graphs(monkeypatch):
    """Makes the torch kernels pad and replay as they do on an accelerator. Returns a list that gains each tape."""
    tapes, make = [], TorchOps.__init__

    def make_as_on_a_device(ops, *args):
        make(ops, *args)
        ops._graphs = tapes

    def capture(ops, work):
        with NoHostValues(), Tape() as tape:
            work()
        tapes.append(tape)
        return tape.play

    monkeypatch.setattr(TorchOps, "__init__", make_as_on_a_device)
    monkeypatch.setattr(TorchOps, "capture", capture)
    return tapes
