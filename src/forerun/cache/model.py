"""One model's caches, and which layer uses which."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from forerun.cache.kv import FullCache, WindowCache
from forerun.cache.recurrent import RecurrentCache
from forerun.ops.records import Entries, Outcome
from forerun.runtime.layout import Layout


@dataclass(frozen=True)
class ModelCache:
    full: FullCache
    recurrent: RecurrentCache | None = None
    recurrent_layers: tuple[int, ...] = ()
    window: WindowCache | None = None
    window_layers: tuple[int, ...] = ()

    def by_layer(self, layout: Layout) -> Iterator[tuple[Any, Layout]]:
        """Each layer's KV or recurrent memory, and the batch in the slots of that cache."""
        sliding = self.window.translate(layout) if self.window else layout
        full = 0
        for layer in range(len(self.full.kv) + len(self.window_layers) + len(self.recurrent_layers)):
            if self.recurrent and layer in self.recurrent_layers:
                yield self.recurrent.layer(self.recurrent_layers.index(layer)), layout
            elif self.window and layer in self.window_layers:
                yield self.window.kv[self.window_layers.index(layer)], sliding
            else:
                yield self.full.kv[full], layout
                full += 1

    def commit(self, entries: Entries, layout: Layout, outcome: Outcome) -> None:
        for cache in self.full, self.window, self.recurrent:
            if cache:
                cache.commit(entries, layout, outcome)

    def clear(self, row: int) -> None:
        """The table row starts again from position 0."""
        if self.recurrent:
            self.recurrent.clear(row)

    def drafting(self, past_root: bool = False) -> "ModelCache":
        """For passes over guesses, which must leave the committed state as it is."""
        return replace(self, recurrent=self.recurrent.drafting(past_root)) if self.recurrent else self
