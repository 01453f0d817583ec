"""A batch, with all that a network needs to run it."""

from typing import NamedTuple

from torch import Tensor

from forerun.ops.records import Batch, Shape


class Layout(NamedTuple):
    batch: Batch
    shape: Shape
    slots: Tensor  # `Tables.slots`

    def first_in(self, window: int | None) -> Tensor | None:
        """Each row's first visible position under a sliding window."""
        return None if window is None else (self.batch.position - (window - 1)).clamp(min=0)

    def sampled(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.batch.sampled) if self.shape.chunks else rows
