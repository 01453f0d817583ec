"""Deterministic limits on the work and the memory of one request's regex searches."""

from collections.abc import Callable

# A step is one visit to an NFA node, or other work of about that duration.
BURST_STEPS = 100_000
STEPS_PER_TOKEN = 256
MAX_CACHE_ENTRIES = 50_000  # An entry takes up to about 200 bytes.


class BudgetExceededError(Exception):
    """A search needs more steps than its WorkBudget has."""


class WorkBudget:
    """A token bucket that all sequences of a request share, so that `n` and batching do not multiply the burst."""

    def __init__(self) -> None:
        self.remaining_steps = BURST_STEPS
        self.cache_entry_count = 0
        self._clear_callbacks: set[Callable[[], None]] = set()

    def credit_token(self) -> None:
        self.remaining_steps = min(self.remaining_steps + STEPS_PER_TOKEN, BURST_STEPS)

    def spend_steps(self, step_count: int) -> None:
        self.remaining_steps -= step_count
        if self.remaining_steps < 0:
            raise BudgetExceededError

    def reserve_cache(self, entry_count: int, clear_cache: Callable[[], None]) -> None:
        """Count new entries of the cache that `clear_cache` empties. At MAX_CACHE_ENTRIES, empty every cache."""
        if self.cache_entry_count + entry_count > MAX_CACHE_ENTRIES:
            while self._clear_callbacks:
                self._clear_callbacks.pop()()
            self.cache_entry_count = 0
        self.cache_entry_count += entry_count
        self._clear_callbacks.add(clear_cache)
