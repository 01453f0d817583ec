"""Parts of a response that are built on demand, so that a large response never exists as Python objects all at once."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

BATCH_VALUES = 256


@dataclass(slots=True)
class LazyList:
    """A list whose `items` are consumed once. `item_size` is the approximate number of values in each item."""

    items: Iterable[Any]
    item_size: int = 1

    def iter_batches(self) -> Iterator[list[Any]]:
        """Yield non-empty batches of about `BATCH_VALUES` values, or of one item if that is larger."""
        items, batch_size = iter(self.items), max(1, BATCH_VALUES // self.item_size)
        while batch := list(islice(items, batch_size)):
            yield batch


def materialize_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each `LazyList` in `fields` with a list and each callable with its result, in order. Not recursive."""
    return {
        name: list(value.items) if isinstance(value, LazyList) else value() if callable(value) else value
        for name, value in fields.items()
    }
