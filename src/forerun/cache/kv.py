"""Where keys and values are kept. Each kind of cache commits an accepted path in its own way."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.ops.contract import Ops
from forerun.ops.records import Entries, Outcome
from forerun.runtime.layout import Layout
from forerun.runtime.tables import zeros


class KVShape(NamedTuple):
    layers: int
    heads: int
    size: int

    def token_bytes(self, dtype: torch.dtype) -> int:
        return self.layers * 2 * self.heads * self.size * dtype.itemsize

    def allocate(self, slots: int, ops: Ops, dtype: torch.dtype | None = None) -> Tensor:
        return zeros((self.layers, 2, self.heads, slots, self.size), dtype or ops.dtype, ops.device)


@dataclass(frozen=True)
class FullCache:
    """Keeps every position. A sliding layer that uses it masks what lies behind its window."""

    ops: Ops
    kv: Tensor

    def commit(self, entries: Entries, layout: Layout, outcome: Outcome) -> None:
        if layout.shape.width > 1:
            self.ops.move(self.kv, layout.slots, entries, layout.batch, layout.shape, outcome)


@dataclass(frozen=True)
class WindowCache(FullCache):
    """Has pages of its own, which a request gives back once they are behind its window."""

    slots: Tensor  # [R, P] like `Tables.slots`
    twin: Tensor  # [slots of the full cache] where the same position is kept here, while it may be written

    def translate(self, layout: Layout) -> Layout:
        batch = layout.batch
        trail = self.twin.index_select(0, batch.trail.flatten()).view_as(batch.trail)
        return Layout(batch._replace(slot=self.twin.index_select(0, batch.slot), trail=trail), layout.shape, self.slots)

    def commit(self, entries: Entries, layout: Layout, outcome: Outcome) -> None:
        super().commit(entries, layout._replace(slots=self.slots), outcome)
