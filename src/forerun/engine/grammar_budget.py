"""Bounds the share of the step loop's time that grammars take from other requests.

The jobs of one request share one account of thread CPU time. A request that overdraws it first loses its draft tokens,
and then has its jobs deferred: they skip steps until the debt is repaid. Neither changes its output. Only rank 0
measures time. The other ranks repeat its matcher calls, because llguidance's limits depend on a matcher's caches.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from time import monotonic, thread_time
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from forerun.engine.messages import Job
from forerun.runtime.ranks import Ranks

if TYPE_CHECKING:
    from forerun.engine.grammar import Constraint

Result = TypeVar("Result")

FREE_SECONDS = 0.001  # for each request in each step; an ordinary JSON schema needs less
# Beyond that, all requests share a pool of half the time that the rest of a step takes, within these bounds.
MIN_POOL_SECONDS, MAX_POOL_SECONDS = 0.02, 0.04
SOLO_POOL_FACTOR = 2.5  # multiplies both bounds while only one request is running
# A mask cannot be interrupted, so a job fails after one that takes longer. With 128,000 tokens, real ones take 10 ms.
MAX_MASK_SECONDS = 0.5


@dataclass
class _Account:
    debt_seconds: float = 0.0
    step_seconds: float = 0.0  # used in the current step
    has_deferred_jobs: bool = False


class _LastMask(NamedTuple):
    """Jobs get their masks in this order, so that neither cheap jobs nor long-deferred ones wait for the others."""

    used_pool: bool = False
    step_index: int = 0


class GrammarBudget:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._accounts: dict[int, _Account] = {}  # by group
        self._pool_seconds = self._share_seconds = MIN_POOL_SECONDS
        self._pool_used_seconds = self._grammar_wall_seconds = 0.0
        self._step_start: float | None = None
        self._step_index = 0
        self._last_masks: dict[int, _LastMask] = {}  # by job

    def start_step(self, running_jobs: list[Job], constraints: Mapping[int, "Constraint"]) -> set[int]:
        """Compute as many next masks of `running_jobs` as the budget allows. Return the ids of jobs that lack one."""
        jobs = [job for job in running_jobs if job.grammar is not None]
        self._reset_pool(running_jobs if jobs else [])
        self._repay_debts(jobs)
        pending = {job.id: job for job in jobs if not constraints[job.id].has_root_mask}
        if not pending:
            return set()
        durations = self._compute_root_masks(list(pending.values()), constraints) if self._ranks.rank == 0 else []
        for job_id, seconds in self._ranks.decide("grammar masks", durations):
            constraint = constraints[pending.pop(job_id).id]
            constraint.compute_root_mask()
            if seconds > MAX_MASK_SECONDS:
                constraint.fail(f"one token mask took more than the limit of {MAX_MASK_SECONDS:g} s of CPU time")
        return set(pending)

    def run_traversal(self, job: Job, traverse: Callable[[Callable[[], bool]], Result]) -> Result:
        """Call `traverse` with a predicate that says whether it may visit one more draft token."""
        if self._ranks.rank:
            visit_limit, visit_indices = self._ranks.decide("grammar visits", 0), count()
            return traverse(lambda: next(visit_indices) < visit_limit)
        account, visit_count = self._get_account(job), 0
        pool_seconds = min(self._share_seconds - account.debt_seconds, self._pool_seconds - self._pool_used_seconds)
        deadline = thread_time() + max(FREE_SECONDS - account.step_seconds, pool_seconds)

        def may_visit() -> bool:
            nonlocal visit_count
            is_allowed = thread_time() < deadline
            visit_count += is_allowed
            return is_allowed

        with self._charge_time(account):
            result = traverse(may_visit)
        self._ranks.decide("grammar visits", visit_count)
        return result

    def _reset_pool(self, running_jobs: list[Job]) -> None:
        now = monotonic()
        other_seconds = 0.0 if self._step_start is None else now - self._step_start - self._grammar_wall_seconds
        self._step_start, self._step_index = now if running_jobs else None, self._step_index + 1
        factor = SOLO_POOL_FACTOR if len({job.get_group_id() for job in running_jobs}) == 1 else 1
        self._pool_seconds = min(max(other_seconds / 2, factor * MIN_POOL_SECONDS), factor * MAX_POOL_SECONDS)
        self._pool_used_seconds = self._grammar_wall_seconds = 0.0

    def _repay_debts(self, jobs: list[Job]) -> None:
        self._last_masks = {job.id: self._last_masks.get(job.id, _LastMask()) for job in jobs}
        accounts = {job.get_group_id(): self._get_account(job) for job in jobs}
        contender_count = sum(it.has_deferred_jobs or it.debt_seconds > FREE_SECONDS for it in accounts.values())
        self._share_seconds = self._pool_seconds / max(contender_count, 1)
        self._accounts = {
            group_id: _Account(max(account.debt_seconds - FREE_SECONDS - self._share_seconds, 0))
            for group_id, account in accounts.items()
        }

    def _compute_root_masks(self, jobs: list[Job], constraints: Mapping[int, "Constraint"]) -> list[tuple[int, float]]:
        """Return the id of each job that got a mask, with the mask's CPU time."""
        durations = []
        for job in sorted(jobs, key=lambda job: self._last_masks[job.id]):
            account = self._get_account(job)
            if account.debt_seconds < self._share_seconds and self._pool_used_seconds < self._pool_seconds:
                previous_seconds = account.step_seconds
                with self._charge_time(account):
                    constraints[job.id].compute_root_mask()
                seconds = account.step_seconds - previous_seconds
                durations.append((job.id, seconds))
                self._last_masks[job.id] = _LastMask(account.step_seconds > FREE_SECONDS, self._step_index)
            else:
                account.has_deferred_jobs = True
        return durations

    @contextmanager
    def _charge_time(self, account: _Account) -> Iterator[None]:
        start, wall_start = thread_time(), monotonic()
        yield
        self._grammar_wall_seconds += monotonic() - wall_start
        seconds = thread_time() - start
        self._pool_used_seconds += max(seconds - max(FREE_SECONDS - account.step_seconds, 0), 0)
        account.step_seconds += seconds
        account.debt_seconds += seconds

    def _get_account(self, job: Job) -> _Account:
        return self._accounts.setdefault(job.get_group_id(), _Account())
