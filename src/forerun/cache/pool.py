"""Page accounting. A page id names the same slots in the target's KV and in every draft's."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np


class PagePool:
    """A page is free, or held by requests, by the prefix cache or by both. Page 0 takes padding and is never lent."""

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages, self.page_size = pages, page_size
        # Freed pages are lent again first, so that memory which was never needed is never touched.
        self._free = list(range(pages, 0, -1))
        self._users = [0] * (pages + 1)
        self._cached = [False] * (pages + 1)
        self._drafted = [False] * (pages + 1)
        self.evictable = 0  # pages that only the prefix cache holds

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        return self.free + self.evictable

    @property
    def all_slots(self) -> int:
        return (self.pages + 1) * self.page_size

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def slots(self, pages: Sequence[int]) -> np.ndarray:
        return (np.array(pages, np.int32)[:, None] * self.page_size + np.arange(self.page_size, dtype=np.int32)).ravel()

    def allocate(self, count: int) -> list[int]:
        pages = [self._free.pop() for _ in range(count)]
        for page in pages:
            self._users[page], self._drafted[page] = 1, False
        return pages

    def share(self, cached_pages: Iterable[int]) -> None:
        for page in cached_pages:
            self.evictable -= not self._users[page]
            self._users[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            assert self._users[page], f"page {page} was released twice"
            self._users[page] -= 1
            if self._users[page]:
                continue
            if self._cached[page]:
                self.evictable += 1
            else:
                self._free.append(page)

    def cache(self, held_pages: Iterable[int]) -> None:
        for page in held_pages:
            self._cached[page] = True

    def uncache(self, pages: Sequence[int]) -> None:
        self.share(pages)
        for page in pages:
            self._cached[page] = False
        self.release(pages)

    def mark_drafted(self, pages: Iterable[int]) -> None:
        """These pages also hold the KV of a draft that runs behind the target."""
        for page in pages:
            self._drafted[page] = True

    def drafted_tokens(self, pages: Sequence[int]) -> int:
        return self.page_size * next((index for index, page in enumerate(pages) if not self._drafted[page]), len(pages))

    def audit(self, held: Iterable[int], cached: Iterable[int]) -> None:
        """Check the accounts against what requests and the prefix cache say that they hold."""
        users, cached = Counter(held), Counter(cached)
        assert all(self._users[page] == count for page, count in users.items()), "a page has the wrong user count"
        assert all(self._cached[page] and count == 1 for page, count in cached.items()), "a page is cached wrongly"
        assert self.evictable == len(cached.keys() - users.keys()), "the evictable count is wrong"
        assert self.available + len(users) == self.pages, "pages have leaked"
