"""The scheduler's accounts for layers that do not keep every position: sliding windows and recurrent states."""

from collections.abc import Iterable, Sequence

from forerun.cache.companions import Companions
from forerun.engine.plan import Mark, Order, Restore, WindowPage
from forerun.engine.request import Request, Seat

# A recurrent state is saved this often in an answer, and in a long prompt at most this often.
_ANSWER_INTERVAL, _PROMPT_INTERVAL = 256, 512
# A chat's next turn may rewrite the few tokens that opened the answer, so a prompt's state is saved before them.
_TEMPLATE_TAIL = 8
_WORTH_A_SNAPSHOT = 32


class Keeper:
    """For a model with full attention alone, which needs nothing but pages. `Seat.companions` is a keeper's to fill."""

    def __init__(self, count: int = 0) -> None:
        self.companions = Companions(count)
        self._orders: list[Order] = []

    def usable(self, cached: Sequence[int]) -> int:
        """How many pages of a cached prefix a request can resume after."""
        return len(cached)

    def has_room(self, request: Request, seats: Iterable[Seat]) -> bool:
        return True

    def seat(self, seat: Seat, matched: int) -> None:
        """The seat holds the usable pages of the `matched` ones."""

    def prepare(self, seat: Seat, chunk: int, seats: Iterable[Seat]) -> int:
        """Provide for the seat's next tree, or for as many rows of its `chunk` as are returned."""
        return chunk

    def wants_publishing(self, seat: Seat) -> bool:
        return False

    def publish(self, seat: Seat, cached: Sequence[int]) -> None:
        """These are the prefix cache's pages for the seat's committed tokens."""

    def advance(self, seat: Seat) -> None:
        """A step has landed."""

    def release(self, seat: Seat) -> None:
        for companion in seat.companions.values():
            self.companions.release(companion)

    def take_orders(self) -> list[Order]:
        orders, self._orders = self._orders, []
        return orders


def window_claim(window: int, page_size: int, lookahead: int, shift: int) -> int:
    """The most window pages that a decoding request holds."""
    return -(-(_held_behind(window, page_size, lookahead, shift) + 2 * lookahead) // page_size) + 2


def _held_behind(window: int, page_size: int, lookahead: int, shift: int) -> int:
    """More than the window, so that the last whole page of an answer can be resumed after."""
    return window + page_size + lookahead + shift


class WindowKeeper(Keeper):
    """Companions are window pages, by the index of the page that they stand beside.

    Admission sets aside all that a request will need for decoding, so these pages never force a preemption. Prompt
    chunks borrow what nobody has claimed.
    """

    def __init__(self, pages: int, window: int, page_size: int, lookahead: int, shift: int, chunk_size: int) -> None:
        super().__init__(pages)
        self._window, self._page_size, self._lookahead, self._shift = window, page_size, lookahead, shift
        self._behind = _held_behind(window, page_size, lookahead, shift)
        self._most_claimed = window_claim(window, page_size, lookahead, shift)
        self._for_chunks = min(chunk_size // page_size, pages // 4)

    def usable(self, cached: Sequence[int]) -> int:
        best = run_start = 0
        for end, page in enumerate(cached, 1):
            if self.companions.of(page) is None:
                run_start = end
            elif run_start <= self._first_seen(end):
                best = end
        return best

    def has_room(self, request: Request, seats: Iterable[Seat]) -> bool:
        spare = self._spare(seats)
        return spare == self.companions.count or spare >= self._claim(request) + self._for_chunks

    def seat(self, seat: Seat, matched: int) -> None:
        for index in range(self._first_seen(len(seat.pages)), len(seat.pages)):
            companion = self.companions.of(seat.pages[index])
            assert companion is not None
            self.companions.hold(companion)
            self._give(seat, index, companion)

    def prepare(self, seat: Seat, chunk: int, seats: Iterable[Seat]) -> int:
        have = next(reversed(seat.companions), -1) + 1
        if chunk:
            allowed = self._spare(seats) + max(self._claim(seat.request) - len(seat.companions), 0)
            chunk = min(chunk, (have + allowed) * self._page_size - self._lookahead - seat.length)
        end = min(seat.length + seat.slack + chunk, seat.request.limit) + self._lookahead
        for index in range(have, -(-end // self._page_size)):
            self._give(seat, index, self.companions.allocate())
        return chunk

    def publish(self, seat: Seat, cached: Sequence[int]) -> None:
        for index, companion in seat.companions.items():
            if index < len(cached):
                self.companions.keep(cached[index], companion)

    def advance(self, seat: Seat) -> None:
        for index in range(next(iter(seat.companions)), (seat.committed - self._behind) // self._page_size):
            self.companions.release(seat.companions.pop(index))

    def _give(self, seat: Seat, index: int, companion: int) -> None:
        seat.companions[index] = companion
        self._orders.append(WindowPage(seat.row, index, seat.pages[index], companion))

    def _first_seen(self, pages: int) -> int:
        """The first page in the window of a request that resumes after so many."""
        return max(pages * self._page_size - self._shift - self._window + 1, 0) // self._page_size

    def _claim(self, request: Request) -> int:
        return min(self._most_claimed, -(-(request.limit + self._lookahead) // self._page_size))

    def _spare(self, seats: Iterable[Seat]) -> int:
        return self.companions.count - sum(max(self._claim(seat.request), len(seat.companions)) for seat in seats)


class SnapshotKeeper(Keeper):
    """Companions are snapshots of the recurrent state, by the count of pages that a hit on them takes.

    The device writes a snapshot when a request's state passes its mark, and holds one mark for each request. Marks go
    where a later request is likely to resume: near the prompt's end, where the prompt left a cached one, and now and
    then in between and in the answer. Without a free snapshot a mark is skipped.
    """

    def __init__(self, snapshots: int, page_size: int, shift: int) -> None:
        super().__init__(snapshots)
        self._page_size, self._shift = page_size, shift
        self._forks: dict[int, int] = {}  # by row: the pages that its prompt shares with a cached one, if not usable
        self._marked: dict[int, int] = {}  # by row: the position of its latest mark or hit
        self._in_answer: dict[int, tuple[int, int]] = {}  # by row: the page and snapshot that its next one replaces

    def usable(self, cached: Sequence[int]) -> int:
        return next((end for end in range(len(cached), 0, -1) if self.companions.of(cached[end - 1])), 0)

    def seat(self, seat: Seat, matched: int) -> None:
        snapshot = self.companions.of(seat.pages[-1]) if seat.pages else None
        if snapshot:  # it counts as used
            self.companions.hold(snapshot)
            self.companions.release(snapshot)
        self._orders.append(Restore(seat.row, snapshot))
        self._marked[seat.row] = seat.length
        self._forks[seat.row] = matched if self._position(matched) >= seat.length + _WORTH_A_SNAPSHOT else 0
        self._in_answer.pop(seat.row, None)

    def prepare(self, seat: Seat, chunk: int, seats: Iterable[Seat]) -> int:
        if self._marked[seat.row] > seat.length or not self.companions.available:
            return chunk
        if not chunk:
            self._mark(seat, self._pages_by(seat.length + seat.slack + _ANSWER_INTERVAL))
            return chunk
        end, fork, last = seat.length + chunk, self._forks[seat.row], self._pages_by(seat.prefill_end - _TEMPLATE_TAIL)
        if seat.length < self._position(fork) <= end:
            self._mark(seat, fork)
            room_for_both = self._position(fork) + _WORTH_A_SNAPSHOT <= self._position(last) <= end
            return self._position(fork) - seat.length if room_for_both else chunk
        pages = min(self._pages_by(end), last)
        if pages == last or self._position(pages) >= self._marked[seat.row] + _PROMPT_INTERVAL:
            self._mark(seat, pages)
        return chunk

    def wants_publishing(self, seat: Seat) -> bool:
        return any(pages * self._page_size <= seat.committed for pages in seat.companions)

    def publish(self, seat: Seat, cached: Sequence[int]) -> None:
        for pages in [pages for pages in seat.companions if pages <= len(cached)]:
            page, snapshot = cached[pages - 1], seat.companions.pop(pages)
            if self.companions.keep(page, snapshot) and self._position(pages) > seat.prefill_end:
                older = self._in_answer.get(seat.row)
                if older and older[0] != page and self.companions.of(older[0]) == older[1]:
                    self.companions.forget(older[:1])
                self._in_answer[seat.row] = page, snapshot
            self.companions.release(snapshot)

    def _mark(self, seat: Seat, pages: int) -> None:
        position = self._position(pages)
        if seat.length + seat.slack < position < seat.request.limit - self._shift:
            seat.companions[pages] = self.companions.allocate()
            self._marked[seat.row] = position
            self._orders.append(Mark(seat.row, position, seat.companions[pages]))

    def _position(self, pages: int) -> int:
        """Where a request resumes after a hit of so many pages."""
        return pages * self._page_size - self._shift

    def _pages_by(self, position: int) -> int:
        return (position + self._shift) // self._page_size
