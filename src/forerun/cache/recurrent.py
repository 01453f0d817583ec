"""The state of recurrent layers: one for each table row, snapshots for prefix hits, and the nodes of pending trees."""

import copy
from typing import NamedTuple

import torch

from forerun.ops.contract import Ops
from forerun.ops.records import MAX_DEPTH, MAX_WIDTH, Entries, Outcome, Shape
from forerun.ops.recurrence import Heads, Memory, Walk
from forerun.runtime.layout import Layout
from forerun.runtime.tables import zeros


class RecurrentShape(NamedTuple):
    layers: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def heads(self) -> Heads:
        return Heads(*self[1:])

    def state_bytes(self, dtype: torch.dtype) -> int:
        """Of one state, or one snapshot."""
        heads = self.heads
        return self.layers * (heads.all_values * self.key_size * 4 + (self.taps - 1) * heads.channels * dtype.itemsize)

    def row_bytes(self, dtype: torch.dtype, places: int) -> int:
        """Of one table row: its state, and the nodes of its pending tree."""
        nodes = self.layers * places * (self.heads.channels * dtype.itemsize + self.heads.operands * 4)
        return self.state_bytes(dtype) + nodes + (places + _most_turns(places) + 4) * 4


def _most_turns(places: int) -> int:
    return min(places, MAX_WIDTH) * min(places, MAX_DEPTH + 1)


class LayerMemory(NamedTuple):
    """One layer's share of the cache."""

    memory: Memory
    leads: bool  # it runs first in a pass, and plots the walk that all layers take
    drafting: bool = False
    past_root: bool = False

    def leaves_pending(self, shape: Shape) -> bool:
        """Whether a batch's trees wait for `commit`. A lone root is sure to be accepted, so it advances in place."""
        if shape.width > self.memory.inputs.shape[2]:
            raise ValueError(f"a tree of {shape.width} nodes does not fit {self.memory.inputs.shape[2]} places")
        if self.drafting and shape.chunks:
            raise ValueError("a chunk would change the committed state, which drafting must leave alone")
        return shape.trees > 0 and (self.drafting or shape.width > 1)


class RecurrentCache:
    """A row's state covers its committed positions. `rows` counts the padding row, and places are below `places`."""

    def __init__(self, ops: Ops, shape: RecurrentShape, rows: int, snapshots: int, places: int) -> None:
        def ints(*sizes: int) -> torch.Tensor:
            return zeros((rows, *sizes), torch.int32, ops.device)

        heads, kept, pending = shape.heads, (shape.layers, rows + snapshots), (shape.layers, rows, places)
        self._ops, self._heads, self._rows, self._snapshots = ops, heads, rows, snapshots
        self._memory = memory = Memory(
            state=zeros((*kept, heads.value_heads, heads.key_size * heads.value_size), torch.float32, ops.device),
            window=zeros((*kept, heads.taps - 1, heads.channels), ops.dtype, ops.device),
            inputs=zeros((*pending, heads.channels), ops.dtype, ops.device),
            operands=zeros((*pending, heads.operands), torch.float32, ops.device),
            mark=ints(2),
            walk=Walk(ints(places), ints(), ints(), ints(_most_turns(places))),
        )
        by_layer = zip(
            *(it.split(1) for it in (memory.state, memory.window, memory.inputs, memory.operands)), strict=True
        )
        self._layers = [
            LayerMemory(Memory(state, window, inputs, operands, memory.mark, memory.walk), leads=index == 0)
            for index, (state, window, inputs, operands) in enumerate(by_layer)
        ]

    def layer(self, index: int) -> LayerMemory:
        return self._layers[index]

    def drafting(self, past_root: bool = False) -> "RecurrentCache":
        """The same memory, for passes that leave even a lone root pending. Verification overwrites their nodes.

        `past_root` is for a network that has already run each root in place, and now runs the nodes below it.
        """
        view = copy.copy(self)
        view._layers = [layer._replace(drafting=True, past_root=past_root) for layer in self._layers]
        return view

    def commit(self, entries: Entries, layout: Layout, outcome: Outcome) -> None:
        if self._layers[0].leaves_pending(layout.shape):
            self._ops.recurrence.commit(self._heads, self._memory, entries, layout.batch, layout.shape, outcome)

    def clear(self, row: int) -> None:
        self._memory.state[:, row].zero_()
        self._memory.window[:, row].zero_()
        self._memory.mark[row].zero_()

    def restore(self, row: int, snapshot: int) -> None:
        for kept in self._memory.state, self._memory.window:
            kept[:, row].copy_(kept[:, self._row_of(snapshot)])
        self._memory.mark[row].zero_()

    def mark(self, row: int, position: int, snapshot: int) -> None:
        """Have the row's state copied when it grows to cover exactly `position` positions. 0 drops the mark.

        A lone root advances the state even at its request's limit, so the position must be below that.
        """
        self._memory.mark[row, 1].fill_(self._row_of(snapshot) if position else 0)
        self._memory.mark[row, 0].fill_(position)

    def _row_of(self, snapshot: int) -> int:
        if not 0 <= snapshot < self._snapshots:
            raise IndexError(f"there is no snapshot {snapshot} among {self._snapshots}")
        return self._rows + snapshot
