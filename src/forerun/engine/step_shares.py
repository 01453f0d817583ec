"""Dividing one step's tokens among the running sequences."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from heapq import nsmallest

from forerun.engine.request import Seat

# Beside a much smaller request, a large one gets this fraction of `chunk_size` in a step, which keeps steps short.
_THROTTLE_DIVISOR = 8
# A step with fewer decoding sequences than this is limited by memory bandwidth, so skipping some would save no time.
_MIN_DECODE_SHARE = 16


class StepShares:
    """The limits of one step, for the `running` sequences in admission order."""

    def __init__(self, running: Sequence[Seat], chunk_size: int) -> None:
        self._chunk_size, self._throttled_size = chunk_size, -(-chunk_size // _THROTTLE_DIVISOR)
        self._prefilling: list[Seat] = []
        self._decoding: list[Seat] = []
        for seat in running:
            if seat.length < seat.prefill_end:
                self._prefilling.append(seat)
            elif not seat.will_finish:
                self._decoding.append(seat)
        groups = {seat.group for seat in (*self._prefilling, *self._decoding)}
        smallest = min(groups, key=lambda group: group.token_count, default=None)
        self._large_groups = {group for group in groups if smallest and group.is_larger_than(smallest)}

    def select_decodes(self) -> list[Seat]:
        """Return the sequences that decode. Those of a large group take turns, the shortest completions first."""
        limit = max(self._throttled_size, _MIN_DECODE_SHARE)
        by_group = defaultdict[object, list[Seat]](list)
        for seat in self._decoding:
            if seat.group.running_count > limit and seat.group in self._large_groups:
                by_group[seat.group].append(seat)
        selected = {seat for seats in by_group.values() for seat in nsmallest(limit, seats, _count_generated_tokens)}
        return [seat for seat in self._decoding if seat.group not in by_group or seat in selected]

    def allocate_chunks(self, prepare_chunk: Callable[[Seat, int], int]) -> Iterator[tuple[Seat, int]]:
        """Yield each sequence that prefills, with its chunk's size. `prepare_chunk` may reduce the size offered."""
        if not self._prefilling:
            return
        remaining = self._chunk_size
        throttled: list[tuple[Seat, int]] = []
        decode_counts = Counter(it.group for it in self._decoding if it.group in self._large_groups)
        for seat in sorted(self._prefilling, key=lambda seat: -seat.group.priority):
            size = min(seat.prefill_end - seat.length, remaining)
            if is_throttled := self._is_throttled(seat):
                # Sequences of similar size share one throttled chunk, and do not wait for much larger ones.
                used = sum(tokens for other, tokens in throttled if not other.group.is_larger_than(seat.group))
                size = min(size, self._throttled_size - used - decode_counts[seat.group])
            if size > 0 and (size := prepare_chunk(seat, size)):
                remaining -= size
                throttled += [(seat, size)] * is_throttled
                yield seat, size

    def _is_throttled(self, seat: Seat) -> bool:
        is_long = seat.prefill_end - seat.request.cached_tokens >= 2 * self._chunk_size
        return seat.group in self._large_groups or (
            is_long and any(it.group is not seat.group for it in self._decoding)
        )


def _count_generated_tokens(seat: Seat) -> int:
    return seat.length + len(seat.flights) - len(seat.request.job.prompt)
