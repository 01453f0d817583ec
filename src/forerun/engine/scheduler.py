"""Who runs in the next step, and who holds which pages. It needs no device."""

from collections import deque
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from forerun.cache.pool import PagePool
from forerun.cache.radix import RadixCache
from forerun.engine.fair_queue import FairQueue, RequestGroup
from forerun.engine.keepers import Keeper
from forerun.engine.messages import Job, Update
from forerun.engine.plan import Admission, ChunkEntry, Growth, Launched, Plan, Result, TreeEntry
from forerun.engine.request import Flight, Request, Seat
from forerun.engine.step_shares import StepShares

if TYPE_CHECKING:
    from forerun.engine.grammar import Constraint

# Admission leaves each running request room for this many more tokens, so that it is not preempted at once.
_HEADROOM = 64
# A request waits for another's prefill if that will save it this many tokens.
_WORTH_SHARING = 32


@dataclass(frozen=True)
class Policy:
    max_running: int
    chunk_size: int
    lookahead: int  # slots that one step can write, from its root's on
    shift: int  # positions that a prefix hit backs off
    prefix_cache: bool
    drafts_resume: bool  # a lagging drafter needs nothing but cached pages


class Scheduler:
    def __init__(self, pool: PagePool, policy: Policy, keeper: Keeper) -> None:
        self.pool, self._policy, self.keeper = pool, policy, keeper
        self._radix = RadixCache(pool, keeper.companions.forget)
        self.waiting = FairQueue()
        self.running: dict[int, Seat] = {}  # by job, oldest first
        self._in_flight: deque[tuple[Launched, list[Seat]]] = deque()
        self._free_rows = list(range(policy.max_running, 0, -1))
        self._seat_at: dict[int, Seat] = {}  # by row; includes those that are leaving
        self._growth: list[Growth] = []  # reserved, and not yet in a plan
        self._admissions: dict[int, Admission] = {}  # by row; not yet in a plan
        self.preemptions = 0

    @property
    def idle(self) -> bool:
        return not self.waiting and not self._seat_at

    def submit(self, job: Job, constraint: "Constraint | None" = None) -> None:
        self.waiting.add_request(Request(job, list(job.prompt), constraint))

    def abort(self, job_id: int) -> None:
        if request := self.waiting.get_waiting(job_id):
            self.waiting.remove_request(request)
        elif job_id in self.running:
            self._finish_request(self.running[job_id])

    def flush(self) -> None:
        self._radix.evict(self.pool.pages)

    def audit(self) -> None:
        seats = self._seat_at.values()
        self.pool.audit((page for seat in seats for page in seat.pages), self._radix.pages())
        self.keeper.companions.audit((held for seat in seats for held in seat.companions.values()), self._radix.pages())

    def check_idle_accounts(self) -> None:
        """Check in constant time that the idle scheduler holds nothing. `audit` checks every page."""
        assert self.pool.available == self.pool.pages, "pages have leaked"
        assert self.pool.evictable == self._radix.page_count, "the pool and the prefix cache disagree"
        assert self.keeper.companions.available == self.keeper.companions.count, "auxiliary blocks have leaked"

    def schedule(self, deferred_ids: Container[int] = ()) -> Plan | None:
        """The next step; None if there is nothing to do until the step in flight has landed.

        The jobs in `deferred_ids` keep their pages, but do not run in this step.
        """
        while not all(self._reserve(seat) for seat in self.running.values() if not seat.will_finish):
            if self._in_flight:
                return None
            self._preempt(_select_victim(self.running.values()))
        while any(map(self._admit, self.waiting.get_candidates())):
            pass

        runnable = [seat for job_id, seat in self.running.items() if job_id not in deferred_ids]
        shares, seats = StepShares(runnable, self._policy.chunk_size), self._seat_at.values()
        trees, chunks = [], []
        for seat in shares.select_decodes():
            self.keeper.prepare(seat, 0, seats)
            trees.append(TreeEntry(seat.row, seat.request.job, seat.length, seat.slack, seat.backlog, seat.pace))
        for seat, size in shares.allocate_chunks(lambda seat, size: self.keeper.prepare(seat, size, seats)):
            length, unscored = seat.length, seat.request.unscored
            scored = range(max(unscored.start - length, 0), min(unscored.stop - length, size))
            is_last = length + size == seat.prefill_end
            chunks.append(ChunkEntry(seat.row, seat.request.job, length, size, is_last, scored))
        if not trees and not chunks:
            return None
        admissions, growth, self._admissions, self._growth = list(self._admissions.values()), self._growth, {}, []
        rows_in_flight = sum(launched.rows for launched, _ in self._in_flight)
        return Plan(admissions, growth, self.keeper.take_orders(), trees, chunks, rows_in_flight, bool(self.waiting))

    def depart(self, plan: Plan, launched: Launched) -> None:
        seats = [self._seat_at[entry.row] for entry in plan.entries]
        sizes = [0] * len(plan.trees) + [chunk.size for chunk in plan.chunks]
        for seat, size in zip(seats, sizes, strict=True):
            seat.flights.append(Flight(size, launched))
        self._in_flight.append((launched, seats))

    def land(self, results: list[Result]) -> list[Update]:
        """Take in the results of the oldest step in flight."""
        updates = []
        for seat, result in zip(self._in_flight.popleft()[1], results, strict=True):
            flight = seat.land(result.advance)
            if seat.leaving:
                self._leave(seat)
                continue
            seat.is_cacheable &= result.finite_count is None
            if flight.chunk:
                seat.request.prompt_scores += result.prompt_scores
            if result.tokens:
                known_count = len(seat.request.tokens)
                updates.append(seat.request.take(result, from_chunk=bool(flight.chunk)))
                seat.group.token_count += len(seat.request.tokens) - known_count
                if updates[-1].finish:
                    self._finish_request(seat)
                    continue
            if flight.chunk or self.keeper.wants_publishing(seat):
                self._publish(seat)
            self.keeper.advance(seat)
        return updates

    def _reserve(self, seat: Seat) -> bool:
        """Hold pages for the whole prompt, the step in flight and the next. A reservation never shrinks."""
        root = min(max(seat.length + seat.slack, seat.prefill_end), seat.request.limit)
        missing = self.pool.pages_for(root + self._policy.lookahead) - len(seat.pages)
        if missing > self.pool.available:
            return False
        if missing > 0:
            self._radix.evict(missing)
            self._grow(seat, self.pool.allocate(missing))
        return True

    def _grow(self, seat: Seat, pages: list[int]) -> None:
        self._growth.append(Growth(seat.row, len(seat.pages), pages))
        seat.reserve(pages)

    def _admit(self, request: Request) -> bool:
        """Start a waiting request if it can run now, preempting sequences that it has precedence over."""
        group = self.waiting.get_group(request.job)
        if self._count_prefill_ahead(group) >= self._policy.chunk_size:
            return False
        while (victims := self._find_preemptible(group)) or self._free_rows:
            matched = self._radix.match(request.job.cache_salt, request.tokens[: request.reusable])
            cached = matched[: self.keeper.usable(matched)]
            # Another's prefill may be about to lengthen the match, or to make all of it usable.
            coming = [len(matched) + self.pool.pages_for(_WORTH_SHARING)]
            coming += [len(matched)] * (len(cached) < len(matched))
            if any(self._shares_a_prefill(request, pages) for pages in coming):
                break
            if self._free_rows and self._acquire_prefix(request, cached):
                self._start_request(request, len(matched), cached)
                return True
            if not victims:
                break
            self._preempt(_select_victim(victims))
        return False

    def _count_prefill_ahead(self, group: RequestGroup) -> int:
        """Count the unscheduled prompt tokens that a new sequence of `group` would wait for."""
        return sum(
            max(seat.prefill_end - seat.length, 0)
            for seat in self.running.values()
            if seat.prefill_end > seat.committed
            and seat.group.priority >= group.priority
            and not seat.group.is_larger_than(group)
        )

    def _find_preemptible(self, group: RequestGroup) -> list[Seat]:
        if len(self._seat_at) > len(self.running):
            return []  # A sequence that is leaving frees its row and pages as soon as its step has been read.
        return [
            seat
            for seat in self.running.values()
            if group.can_preempt(seat.group) and not seat.will_finish and seat.row not in self._admissions
        ]

    def _acquire_prefix(self, request: Request, cached: list[int]) -> bool:
        """Take references to the `cached` pages, if the rest of the request fits beside them."""
        if not self.keeper.has_room(request, self._seat_at.values()):
            return False
        self.pool.share(cached)
        needed = self.pool.pages_for(len(request.tokens) + self._policy.lookahead) - len(cached)
        fits = needed + self._headroom() <= self.pool.available
        if not fits:
            self.pool.release(cached)
        return fits

    def _start_request(self, request: Request, matched_count: int, cached: list[int]) -> None:
        self.waiting.mark_running(request)
        hit = len(cached) * self.pool.page_size
        length = max(hit - self._policy.shift, 0)
        if not request.preemptions:
            request.cached_tokens = length
        drafted = self.pool.drafted_tokens(cached) if self._policy.drafts_resume else 0
        group = self.waiting.get_group(request.job)
        seat = Seat(request, group, self._free_rows.pop(), len(request.tokens), length, drafted)
        self.running[request.job.id] = self._seat_at[seat.row] = seat
        self._grow(seat, cached)
        self.keeper.seat(seat, matched_count)
        self._reserve(seat)
        self._admissions[seat.row] = Admission(seat.row, request.job, request.tokens[:], length, hit, seat.drafted)

    def _headroom(self) -> int:
        left = (seat.request.limit - len(seat.request.tokens) for seat in self.running.values())
        return sum(self.pool.pages_for(min(tokens, _HEADROOM)) for tokens in left)

    def _shares_a_prefill(self, request: Request, pages: int) -> bool:
        end = pages * self.pool.page_size
        return (
            self._policy.prefix_cache
            and end <= request.reusable
            and any(
                seat.committed < end <= seat.prefill_end
                and seat.request.job.cache_salt == request.job.cache_salt
                and seat.request.tokens[:end] == request.tokens[:end]
                for seat in self.running.values()
            )
        )

    def _preempt(self, seat: Seat) -> None:
        """Its pages go to the prefix cache, so it resumes from whatever of them survives."""
        self._leave(seat)
        seat.request.preemptions += 1
        self.preemptions += 1
        self.waiting.mark_preempted(seat.request)

    def _finish_request(self, seat: Seat) -> None:
        self._leave(seat)
        self.waiting.remove_request(seat.request)

    def _leave(self, seat: Seat) -> None:
        if not seat.leaving:
            seat.leaving = True
            del self.running[seat.request.job.id]
            self._publish(seat)
        if not seat.flights:
            self.pool.release(seat.pages)
            self.keeper.release(seat)
            self._growth = [growth for growth in self._growth if growth.row != seat.row]
            self._admissions.pop(seat.row, None)
            del self._seat_at[seat.row]
            self._free_rows.append(seat.row)

    def _publish(self, seat: Seat) -> None:
        if self._policy.prefix_cache and seat.is_cacheable:
            tokens = seat.request.tokens[: seat.committed]
            self.keeper.publish(seat, self._radix.insert(seat.request.job.cache_salt, tokens, seat.pages))
            self.pool.mark_drafted(seat.pages[: min(seat.drafted, len(tokens)) // self.pool.page_size])


def _select_victim(seats: Iterable[Seat]) -> Seat:
    """Select the last admitted sequence of the group with the lowest priority and the most running sequences."""
    return max(reversed(list(seats)), key=lambda seat: (-seat.group.priority, seat.group.running_count))
