"""Accounting for what a prefix hit needs besides its pages: a window's KV, or a recurrent state."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class Companions:
    """Ids from 1 up. Each is free, or held by requests, or kept for a cached page, or both of those."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._free = list(range(count, 0, -1))
        self._users = Counter[int]()
        self._of_page: dict[int, int] = {}
        self._page_of: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # kept and not held, least recently used first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def of(self, page: int) -> int | None:
        return self._of_page.get(page)

    def allocate(self) -> int:
        if not self._free:
            self.forget([self._page_of[next(iter(self._idle))]])
        companion = self._free.pop()
        self.hold(companion)
        return companion

    def hold(self, companion: int) -> None:
        self._idle.pop(companion, None)
        self._users[companion] += 1

    def release(self, companion: int) -> None:
        assert self._users[companion], f"companion {companion} was released twice"
        self._users[companion] -= 1
        if self._users[companion]:
            return
        del self._users[companion]
        if companion in self._page_of:
            self._idle[companion] = None
        else:
            self._free.append(companion)

    def keep(self, page: int, held: int) -> bool:
        """Attach it to a cached page, unless either is spoken for."""
        if page in self._of_page or held in self._page_of:
            return False
        self._of_page[page], self._page_of[held] = held, page
        return True

    def forget(self, pages: Iterable[int]) -> None:
        for page in pages:
            if (companion := self._of_page.pop(page, None)) is not None:
                self.hold(companion)
                del self._page_of[companion]
                self.release(companion)

    def audit(self, held: Iterable[int], cached: Iterable[int]) -> None:
        assert Counter(held) == self._users, "a companion has the wrong user count"
        assert not self._of_page or self._of_page.keys() <= set(cached), "a companion has outlived its page"
        assert self.available + len(self._users) == self.count, "companions have leaked"
