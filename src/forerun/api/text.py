"""An answer's text, built a token at a time. The work for a token does not grow with the answer."""

import codecs
from collections import deque

from forerun.api.params import Params
from forerun.api.stop_patterns import PatternSearch
from forerun.api.stop_strings import StringSearch
from forerun.api.tokenizer import Tokenizer


class TextStream:
    """Gives out whole characters, and holds back any that may turn out to begin a stop."""

    def __init__(self, tokenizer: Tokenizer, params: Params) -> None:
        self.matched: str | None = None
        self._tokenizer = tokenizer
        self._searches: list[StringSearch | PatternSearch] = [StringSearch(params.stops)] if params.stops else []
        if params.stop_patterns:
            self._searches.append(PatternSearch(params.stop_patterns))
        self._keep_stop = params.keep_stop
        self._skipped = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        self._markers = params.markers
        if params.keep_stop:
            # no_stop_trim keeps a stop that the request names, even if it is a special token.
            special_stops = (
                tokenizer.special_tokens[stop] for stop in params.stops if stop in tokenizer.special_tokens
            )
            self._markers = params.markers.union(special_stops, tokenizer.special_ids.intersection(params.stop_tokens))
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._held: deque[str] = deque()
        self._released_length = 0

    def add(self, token: int) -> str:
        """The text that this token releases. If it completes a stop, `matched` is set and the text has ended."""
        if token in self._skipped and token not in self._markers:
            return ""
        return self._release(self._characters.decode(self._tokenizer.token_bytes(token)))

    def end(self) -> str:
        """What is still held, when the answer ends without a stop."""
        return "".join(self._held) + self._characters.decode(b"", final=True)

    def _release(self, new: str) -> str:
        if not self._searches:
            return new
        self._held.append(new)
        matches, partial_starts = [], []
        for search in self._searches:
            matches += search.feed_token(new)
            partial_starts.append(search.partial_start)
        if not matches:
            return self._pop_text(min(partial_starts))
        start, end, self.matched = min(matches)
        return self._pop_text(end if self._keep_stop else start)

    def _pop_text(self, end: int) -> str:
        """Remove and return the held text before position `end` of the whole text."""
        text = ""
        length, self._released_length = end - self._released_length, end
        while len(text) < length:
            text += self._held.popleft()
        if len(text) > length:
            self._held.appendleft(text[length:])
        return text[:length]
