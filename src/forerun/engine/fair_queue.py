"""The waiting queue, and the accounting that shares the engine fairly between API requests."""

from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import count

from forerun.engine.messages import Job
from forerun.engine.request import Request

# A group counts as larger than another when it has at least this many times its tokens.
SIZE_RATIO = 4
# Sequences that share a prompt of at least this many tokens run together, up to this count, to hold its KV only once.
_MIN_SHARED_PROMPT_TOKENS, _MAX_COSCHEDULED_COUNT = 128, 16


@dataclass(eq=False)
class RequestGroup:
    """The unfinished sequences of one API request (its prompts times `n`) that have the same priority."""

    priority: int
    arrival_index: int  # renewed when its last running sequence ends, so that groups get slots round-robin
    waiting: OrderedDict[int, Request] = field(default_factory=OrderedDict)  # by job id, in admission order
    running_count: int = 0
    token_count: int = 0  # prompt and generated tokens of its unfinished sequences
    bypass_token_count: int = 0  # tokens that smaller groups were admitted with since it reached the queue's head
    has_shared_prompt: bool = False

    def get_queue_rank(self) -> int:
        """Return `running_count`, or 0 while the next waiting sequence should join those that share its prompt."""
        is_joining = self.has_shared_prompt and self.running_count < _MAX_COSCHEDULED_COUNT
        return 0 if is_joining and not next(iter(self.waiting.values())).preemptions else self.running_count

    def is_larger_than(self, other: "RequestGroup") -> bool:
        return self.token_count >= SIZE_RATIO * other.token_count

    def can_preempt(self, other: "RequestGroup") -> bool:
        """Return whether a waiting sequence of this group may replace a running one of `other`.

        At equal priority, the replacement must not reverse the order of the two running counts, so it cannot oscillate.
        """
        if self.priority != other.priority:
            return self.priority > other.priority
        is_coscheduled = other.has_shared_prompt and other.running_count <= _MAX_COSCHEDULED_COUNT
        return other.running_count > self.running_count + 1 and (not is_coscheduled or other.is_larger_than(self))


_SortKey = tuple[int, int, int, RequestGroup]  # the third field, `arrival_index`, is unique


class FairQueue:
    """Orders waiting sequences by priority, then by their group's `get_queue_rank`, then by arrival.

    A much smaller group may bypass the head of the queue, up to the head's own size in tokens. So a short request does
    not wait for a backlog of long prompts, and a long prompt is not starved.
    """

    def __init__(self) -> None:
        self._groups: dict[tuple[int, int], RequestGroup] = {}  # by group id and priority
        self._group_by_job: dict[int, RequestGroup] = {}  # waiting and running
        self._arrival_indices = count()
        self._waiting_count = 0
        # Sorted indexes of the groups that have waiting sequences, and each such group's key in both.
        self._by_running_count: list[_SortKey] = []
        self._by_size: list[_SortKey] = []
        self._sort_keys: dict[RequestGroup, tuple[_SortKey, _SortKey]] = {}

    def __len__(self) -> int:
        return self._waiting_count

    def get_group(self, job: Job) -> RequestGroup:
        return self._group_by_job[job.id]

    def add_request(self, request: Request) -> None:
        key = _get_group_key(request.job)
        if key not in self._groups:
            self._groups[key] = RequestGroup(request.job.priority, next(self._arrival_indices))
        group = self._group_by_job[request.job.id] = self._groups[key]
        if group.waiting and len(request.tokens) >= _MIN_SHARED_PROMPT_TOKENS:
            group.has_shared_prompt |= request.job.prompt == next(reversed(group.waiting.values())).job.prompt
        group.waiting[request.job.id] = request
        group.token_count += len(request.tokens)
        self._waiting_count += 1
        self._update_indexes(group)

    def get_candidates(self) -> list[Request]:
        """Return the sequences that may be admitted next, best first: one that may bypass the head, and the head."""
        if not self._waiting_count:
            return []
        head, smallest = self._by_running_count[0][-1], self._by_size[0][-1]
        first = next(iter(head.waiting.values()))
        bypassing = next(iter(smallest.waiting.values()))
        if bypassing.preemptions and smallest.running_count > head.running_count:
            return [first]  # It would take back the slot that it was preempted from, and be preempted again.
        within_limit = head.bypass_token_count + smallest.token_count <= len(first.tokens)
        if (within_limit or smallest.running_count < head.running_count) and head.is_larger_than(smallest):
            return [bypassing, first]
        return [first]

    def mark_running(self, request: Request) -> None:
        group, head = self.get_group(request.job), self._by_running_count[0][-1]
        head.bypass_token_count = 0 if group is head else head.bypass_token_count + len(request.tokens)
        del group.waiting[request.job.id]
        group.running_count += 1
        self._waiting_count -= 1
        self._update_indexes(group)

    def mark_preempted(self, request: Request) -> None:
        """Put a running sequence back at the front of its group."""
        group = self.get_group(request.job)
        group.waiting[request.job.id] = request
        group.waiting.move_to_end(request.job.id, last=False)
        group.running_count -= 1
        self._waiting_count += 1
        self._update_indexes(group)

    def get_waiting(self, job_id: int) -> Request | None:
        group = self._group_by_job.get(job_id)
        return group.waiting.get(job_id) if group else None

    def remove_request(self, request: Request) -> None:
        """Forget a waiting or running sequence that has finished or was aborted."""
        group = self._group_by_job.pop(request.job.id)
        if group.waiting.pop(request.job.id, None):
            self._waiting_count -= 1
        else:
            group.running_count -= 1
            if not group.running_count:
                group.arrival_index = next(self._arrival_indices)
        group.token_count -= len(request.tokens)
        if not group.waiting and not group.running_count:
            del self._groups[_get_group_key(request.job)]
        self._update_indexes(group)

    def _update_indexes(self, group: RequestGroup) -> None:
        indexes = self._by_running_count, self._by_size
        for index, key in zip(indexes, self._sort_keys.pop(group, ()), strict=False):
            del index[bisect_left(index, key)]
        if group.waiting:
            self._sort_keys[group] = keys = (
                (-group.priority, group.get_queue_rank(), group.arrival_index, group),
                (-group.priority, group.token_count, group.arrival_index, group),
            )
            for index, key in zip(indexes, keys, strict=True):
                insort(index, key)


def _get_group_key(job: Job) -> tuple[int, int]:
    return job.get_group_id(), job.priority
