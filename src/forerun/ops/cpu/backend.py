"""The operations of the contract, as launches of Numba kernels."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from forerun.ops.cpu import attention, layers, products, rows, trees
from forerun.ops.cpu.experts import CpuExperts
from forerun.ops.cpu.graphs import Launcher
from forerun.ops.cpu.packing import Packer
from forerun.ops.cpu.recurrence import CpuRecurrence
from forerun.ops.experts import ExpertOps
from forerun.ops.quantize import Matrix
from forerun.ops.records import (
    Batch,
    Draws,
    Entries,
    Guesses,
    Linear,
    Outcome,
    Picks,
    Places,
    Role,
    Rotary,
    Shape,
    Tables,
    Tree,
    WeightFormat,
)
from forerun.ops.recurrence import RecurrentOps
from forerun.ops.torch.backend import TorchOps

_EXACT_ROWS = 32
_ANY_CONTEXT = 1 << 30


class CpuOps(TorchOps):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.has_fp8 = False
        self.launcher = Launcher()
        self._packer = Packer(self.launcher, dtype)
        flat, square = self.launcher.nothing(torch.int32, 1), self.launcher.nothing(torch.int32, 2)
        no_tree = Tree(flat, flat, square, square, square, square, square, flat, flat)
        self._nothing_grown = no_tree, Places(square, flat), Picks(square, square, flat)

    @cached_property
    def experts(self) -> ExpertOps:
        return CpuExperts(self)

    @cached_property
    def recurrence(self) -> RecurrentOps:
        return CpuRecurrence(self)

    def row_bucket(self, rows: int) -> int:
        if rows <= _EXACT_ROWS:
            return rows
        step = 1 << (rows.bit_length() - 5)  # sixteen sizes per doubling
        return -(-rows // step) * step

    def context_bucket(self, context: int) -> int:
        return _ANY_CONTEXT

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return self.launcher.capture(work)

    def pack(self, weight: Matrix, bias: Tensor | None, role: Role, format: WeightFormat, fine: bool = False) -> Linear:
        return self._packer.pack(weight, bias, role, format, fine)

    def unpack(self, matrix: Linear) -> tuple[Tensor, Tensor | None]:
        return self._packer.unpack(matrix)

    def embed(self, matrix: Linear, tokens: Tensor) -> Tensor:
        return products.embed(self.launcher, matrix, tokens)

    def linear(self, x: Tensor, matrix: Linear) -> Tensor:
        if x.dtype != self.dtype or x.shape[1] != matrix.inputs or not x.is_contiguous():
            raise ValueError(f"a product needs contiguous {self.dtype} rows of {matrix.inputs} values")
        return products.linear(self.launcher, x, matrix)

    def add_norm(self, residual: Tensor, parts: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        total, normed = (self.launcher.empty(dtype, *residual.shape) for dtype in (torch.float32, self.dtype))
        parts = self.launcher.nothing(torch.float32, 3) if parts is None else parts
        self.launcher.launch(layers.add_norm, len(residual), residual, parts, weight, float(eps), total, normed)
        return total, normed

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        out = self.launcher.empty(x.dtype, *x.shape)
        self.launcher.launch(layers.gate, len(x), x, logits, out)
        return out

    def rope_store(self, qkv: Tensor, rotary: Rotary, kv: Tensor, batch: Batch) -> Tensor:
        _, kv_heads, _, size = kv.shape
        query = self.launcher.empty(self.dtype, len(qkv), qkv.shape[1] // size - 2 * kv_heads, size)
        no_norm = self.launcher.nothing(torch.float32, 1)
        query_norm, key_norm = (no_norm if norm is None else norm for norm in (rotary.query_norm, rotary.key_norm))
        rotary = Rotary(rotary.table, query_norm, key_norm, float(rotary.eps))
        self.launcher.launch(layers.rope_store, len(qkv), qkv, rotary, kv, batch.position, batch.slot, query)
        return query

    def attend(
        self, query: Tensor, kv: Tensor, slots: Tensor, batch: Batch, shape: Shape, first: Tensor | None
    ) -> Tensor:
        return attention.attend(self.launcher, query, kv, slots, batch, shape, first)

    def lay_out(
        self, tables: Tables, entries: Entries, starts: Tensor, shape: Shape, grown: tuple[Tree, Places, Picks] | None
    ) -> Batch:
        count, ints = len(entries.request), self._ints
        batch = Batch(
            offset=ints(count + 1),
            start=ints(count),
            request=ints(shape.rows),
            token=ints(shape.rows),
            position=ints(shape.rows),
            slot=ints(shape.rows),
            prefix=ints(shape.rows),
            branch=ints(shape.rows),
            trail=ints(shape.rows, shape.depth),
            node=ints(shape.rows),
            place=ints(shape.rows),
            parent=ints(shape.rows),
            sample_offset=ints(count + 1),
            sampled=ints(shape.samples),
            draws=Draws(ints(shape.samples), ints(shape.samples)),
        )
        self.launcher.launch(
            rows.lay_out, 1, tables, entries, starts, shape.trees, *grown or self._nothing_grown, batch
        )
        return batch

    def accept(
        self, tables: Tables, entries: Entries, emit: Tensor, batch: Batch, shape: Shape, samples: Tensor
    ) -> Outcome:
        count, ints = len(entries.request), self._ints
        outcome = Outcome(ints(count), ints(count), ints(count, shape.depth + 1), ints(count, shape.depth + 1))
        self.launcher.launch(rows.accept, 1, tables, entries.request, emit, batch, shape.trees, samples, outcome)
        return outcome

    def move(self, kv: Tensor, slots: Tensor, entries: Entries, batch: Batch, shape: Shape, outcome: Outcome) -> None:
        raw = kv.view(torch.uint8)
        self.launcher.launch(rows.move, len(kv), raw, slots, entries.request, batch.start, shape.trees, outcome)

    def match(
        self, tables: Tables, request: Tensor, tree: Tree, under: Tensor, rivals: int, depth: int
    ) -> tuple[Tensor, Tensor]:
        tokens, lengths = self._ints(len(request), rivals, depth), self._ints(len(request), rivals)
        self.launcher.launch(trees.match, len(request), tables, request, tree, under, tokens, lengths)
        return tokens, lengths

    def graft(self, tree: Tree, guesses: Guesses, voter: int, chain: bool) -> Tensor:
        grafted = self._ints(*guesses.token.shape)
        self.launcher.launch(trees.graft, len(tree.size), tree, guesses, voter, chain, grafted)
        return grafted

    def rank(self, tree: Tree, places: Places, width: int, fresh: bool, stepwise: bool) -> Picks:
        count = len(tree.size)
        picks = Picks(self._ints(count, width), self._ints(count, width), self._ints(count))
        self.launcher.launch(trees.rank, count, tree, places, fresh, stepwise, picks)
        return picks

    def _ints(self, *shape: int) -> Tensor:
        return self.launcher.empty(torch.int32, *shape)
