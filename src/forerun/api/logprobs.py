"""Logprobs in flat arrays: 12 bytes for each alternative, where a tuple of Python objects takes over 100."""

import math
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from operator import itemgetter

# JSON has no infinity. This is what OpenAI reports for a token with no chance.
IMPOSSIBLE = -9999.0


class TopLogprobs:
    """A list of (token id, logprob) pairs for each position."""

    __slots__ = ("_lengths", "_logprobs", "_token_ids")

    def __init__(self) -> None:
        self._lengths, self._token_ids, self._logprobs = array("B"), array("i"), array("d")

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[list[tuple[int, float]]]:
        pairs = zip(self._token_ids, self._logprobs, strict=True)
        return (list(islice(pairs, length)) for length in self._lengths)

    def extend(self, rows: list[list[tuple[int, float]]]) -> None:
        for row in rows:
            self._lengths.append(len(row))
            if row:
                self._token_ids.extend(map(itemgetter(0), row))
                self._logprobs.fromlist(_replace_non_finite(map(itemgetter(1), row)))


@dataclass(slots=True)
class Scores:
    """Logprobs for consecutive positions. `watched` has one value for each position and requested token id."""

    own: "array[float]" = field(default_factory=lambda: array("d"))
    top: TopLogprobs = field(default_factory=TopLogprobs)
    watched: "array[float]" = field(default_factory=lambda: array("d"))

    def extend(
        self,
        own: list[float],
        top: list[list[tuple[int, float]]] | None,
        watched: list[list[float]] | None,
    ) -> None:
        """As many positions as `own` has."""
        self.own.fromlist(_replace_non_finite(own))
        self.top.extend(top[: len(own)] if top else [[]] * len(own))
        if watched:
            self.watched.fromlist(_replace_non_finite(chain.from_iterable(watched[: len(own)])))

    def iter_watched(self, token_ids: list[int]) -> Iterator[list[tuple[int, float]]]:
        """Yield the (token id, logprob) pairs of `token_ids` for each position."""
        for start in range(0, len(self.watched), len(token_ids)):
            yield list(zip(token_ids, self.watched[start : start + len(token_ids)], strict=True))


def _replace_non_finite(logprobs: Iterable[float]) -> list[float]:
    return [logprob if math.isfinite(logprob) else IMPOSSIBLE for logprob in logprobs]
