"""`stop`: finding strings in a growing text, in amortised constant time for each character."""

from bisect import bisect_left

# The start and the end of a match in the whole text, and the stop string or pattern.
StopMatch = tuple[int, int, str]


class StringSearch:
    """The search of one sequence's text. It ends with the first token that gives a match."""

    def __init__(self, stops: list[str]) -> None:
        self.partial_start = 0  # No future match starts before this position.
        self._stops = tuple(sorted(stops))
        self._initials = {stop[0] for stop in stops}
        self._partial = ""  # the text from `partial_start` on: its longest suffix that is a prefix of a stop

    def feed_token(self, text: str) -> list[StopMatch]:
        """Append the `text` of a token, and return the first match of each stop."""
        if not self._partial and self._initials.isdisjoint(text):
            self.partial_start += len(text)
            return []
        window = self._partial + text
        for end in range(len(self._partial) + 1, len(window) + 1):
            if window.endswith(self._stops, 0, end):
                starts = ((self.partial_start + window.find(stop), stop) for stop in self._stops if stop in window)
                return [(start, start + len(stop), stop) for start, stop in starts]
        start = 0
        while start < len(window) and not (window[start] in self._initials and self._is_prefix(window[start:])):
            start += 1
        self._partial = window[start:]
        self.partial_start += start
        return []

    def _is_prefix(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
