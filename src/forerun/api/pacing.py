"""Sharing a budget of events among streams. An event costs the same, however many tokens it carries."""

from forerun.api.generation import Generation

LONGEST_WAIT = 0.25


class Pacer:
    """Streams are told together, once a round. A round is as long as its events take at the allowed rate."""

    def __init__(self, events_per_second: int) -> None:
        self._rate = events_per_second
        self._owed: set[Generation] = set()
        self._told = 0.0

    def owe(self, generation: Generation) -> None:
        self._owed.add(generation)

    def release(self, now: float, idle: bool) -> set[Generation]:
        """After each step: the streams to tell now."""
        wait = min(len(self._owed) / self._rate, LONGEST_WAIT)
        if not self._owed or (now - self._told < wait and not idle):
            return set()
        owed, self._owed, self._told = self._owed, set(), now
        return owed
