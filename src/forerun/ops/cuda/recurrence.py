"""The gated delta layer, as launches of Triton kernels."""

import torch
from torch import Tensor

from forerun.ops.cuda import recurrence_rows as rows
from forerun.ops.cuda import recurrence_scan as scan
from forerun.ops.cuda.launch import cdiv, power_of_two
from forerun.ops.records import MAX_WIDTH, Batch, Entries, Outcome, Shape
from forerun.ops.recurrence import DeltaWeights, Heads, Memory, Walk


class CudaRecurrence:
    def __init__(self, ops: object) -> None:
        self.stages = 5  # of the scan's pipeline of loads

    def plot(self, walk: Walk, batch: Batch, shape: Shape, past_root: bool) -> None:
        places = walk.parent.shape[1]
        width = power_of_two(min(places, MAX_WIDTH))
        stride = walk.route.stride(0)
        scan.plot((shape.trees,), walk, batch, stride, int(past_root), PLACES=places, WIDTH=width, warps=cdiv(width, 8))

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
        queries, operands, mixed = (
            projected.new_empty((shape.rows, size), dtype=torch.float32)
            for size in (heads.all_keys, heads.operands, heads.all_values)
        )
        trees, group, sizes = shape.trees * pending, heads.value_heads // heads.key_heads, _sizes(heads, memory)
        rows.prepare(
            (shape.rows, heads.key_heads),
            projected,
            logits,
            weights.filter,
            weights.log_rate,
            weights.time_bias,
            memory.window,
            memory.inputs,
            memory.operands,
            queries,
            operands,
            memory.walk,
            batch,
            trees,
            **sizes,
            STRIDE=projected.shape[1],
            PARTS=len(logits),
            LOGITS_STRIDE=logits.stride(1),
            KEY_BLOCK=power_of_two(heads.key_size),
            VALUE_BLOCK=power_of_two(group * heads.value_size),
            HEAD_BLOCK=power_of_two(group),
            warps=1,
        )
        if trees:
            given = memory.state, memory.operands, queries, mixed, memory.walk, batch, memory.walk.route.stride(0)
            scan.explore((_parts(heads), trees), *given, **sizes, STAGES=self.stages, warps=1)
        if in_place := shape.trees + shape.chunks - trees:
            self._advance(heads, memory, batch, trees, in_place, (projected, operands, queries, mixed), (None, None, 0))

        out, block = torch.empty_like(mixed, dtype=projected.dtype), power_of_two(heads.value_size)
        at_once = min(max(1024 // block, 1), power_of_two(heads.value_heads))
        rows.gate(
            (shape.rows, cdiv(heads.value_heads, at_once)),
            mixed,
            projected[:, heads.channels :],
            weights.norm,
            out,
            batch.request,
            weights.eps,
            STRIDE=projected.stride(0),
            HEADS=heads.value_heads,
            SIZE=heads.value_size,
            BLOCK=block,
            AT_ONCE=at_once,
        )
        return out

    def commit(
        self, heads: Heads, memory: Memory, entries: Entries, batch: Batch, shape: Shape, outcome: Outcome
    ) -> None:
        paths = outcome.advance, outcome.path, outcome.path.stride(0)
        self._advance(heads, memory, batch, 0, shape.trees, (memory.inputs, memory.operands, None, None), paths)

    def _advance(
        self, heads: Heads, memory: Memory, batch: Batch, first: int, count: int, tokens: tuple, paths: tuple
    ) -> None:
        scan.advance(
            (_parts(heads) + cdiv(heads.channels, scan.SLID.value), count, len(memory.state)),
            memory.state,
            memory.window,
            *tokens,
            memory.mark,
            batch,
            *paths,
            first,
            memory.inputs.shape[1],
            memory.state.shape[1],
            **_sizes(heads, memory),
            STRIDE=tokens[0].shape[-1],
            STAGES=self.stages,
            warps=1,
        )


def _sizes(heads: Heads, memory: Memory) -> dict[str, int]:
    sizes = {name.upper(): size for name, size in heads._asdict().items()}
    return sizes | {"LINE": heads.operands, "PLACES": memory.inputs.shape[2]}


def _parts(heads: Heads) -> int:
    return heads.value_heads * cdiv(heads.value_size, scan.COLUMNS.value)
