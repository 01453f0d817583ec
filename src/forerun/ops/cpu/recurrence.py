"""The gated delta layer, as launches of Numba kernels."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from forerun.ops.cpu import recurrence_rows as rows
from forerun.ops.cpu import recurrence_scan as scan
from forerun.ops.records import Batch, Entries, Outcome, Shape
from forerun.ops.recurrence import DeltaWeights, Heads, Memory, Walk

if TYPE_CHECKING:
    from forerun.ops.cpu.backend import CpuOps


class CpuRecurrence:
    def __init__(self, ops: "CpuOps") -> None:
        self._launcher = launcher = ops.launcher
        flat, square = launcher.nothing(torch.int32, 1), launcher.nothing(torch.int32, 2)
        self._no_outcome = Outcome(flat, flat, square, square)
        self._no_rows = launcher.nothing(torch.uint8, 2), *[launcher.nothing(torch.float32, 2)] * 3

    def plot(self, walk: Walk, batch: Batch, shape: Shape, past_root: bool) -> None:
        self._launcher.launch(scan.plot, shape.trees, walk, batch, past_root)

    def mix(
        self,
        projected: Tensor,
        logits: Tensor,
        weights: DeltaWeights,
        heads: Heads,
        memory: Memory,
        batch: Batch,
        shape: Shape,
        pending: bool,
    ) -> Tensor:
        launch, empty, count = self._launcher.launch, self._launcher.empty, shape.rows
        queries, operands, mixed = (
            empty(torch.float32, count, size) for size in (heads.all_keys, heads.operands, heads.all_values)
        )
        out = empty(projected.dtype, count, heads.all_values)
        trees, kept, weights = shape.trees * pending, _as_bytes(memory), weights._replace(eps=float(weights.eps))
        in_place = shape.trees + shape.chunks - trees

        given = projected, logits, weights, heads, memory, batch
        launch(rows.prepare, count * heads.key_heads, *given, trees, queries, operands)
        launch(scan.explore, trees * _tiles(heads), heads, kept, batch, queries, mixed)
        tokens = projected.view(torch.uint8), operands, queries, mixed
        launch(scan.advance, in_place * _tiles(heads), heads, kept, batch, trees, self._no_outcome, *tokens)
        launch(rows.gate, count, mixed, projected[:, heads.channels :], weights.norm, weights.eps, batch.request, out)
        return out

    def commit(
        self, heads: Heads, memory: Memory, entries: Entries, batch: Batch, shape: Shape, outcome: Outcome
    ) -> None:
        tasks = shape.trees * len(memory.state) * _tiles(heads)
        self._launcher.launch(scan.advance, tasks, heads, _as_bytes(memory), batch, 0, outcome, *self._no_rows)


def _tiles(heads: Heads) -> int:
    return heads.value_heads * -(-heads.value_size // scan.COLUMNS)


def _as_bytes(memory: Memory) -> Memory:
    """So that one kernel serves every dtype."""
    return memory._replace(window=memory.window.view(torch.uint8), inputs=memory.inputs.view(torch.uint8))
