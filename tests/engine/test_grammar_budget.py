"""The budget's policy, on a simulated clock."""

from collections import Counter, deque
from dataclasses import replace
from types import SimpleNamespace

import pytest

from forerun.engine import grammar_budget
from forerun.engine.grammar_budget import GrammarBudget
from forerun.runtime.ranks import Ranks
from tests.engine.driving import job

MODEL_SECONDS = 0.02


class FakeConstraint:
    def __init__(self, clock, mask_seconds):
        self.clock, self.mask_seconds = clock, mask_seconds
        self.has_root_mask, self.error = False, None

    def compute_root_mask(self):
        self.clock.seconds += 0 if self.has_root_mask else self.mask_seconds
        self.has_root_mask = True

    def fail(self, reason):
        self.error = reason

    def traverse(self, may_visit):
        """Return how many of 8 draft tokens got a mask."""
        for visit_count in range(8):
            if not may_visit():
                return visit_count
            self.clock.seconds += self.mask_seconds
        return 8


class Simulation:
    def __init__(self, clock, requests, ranks=None):
        """`requests` has the sequence count and the seconds per mask of each request."""
        self.clock, self.budget, self.jobs, self.constraints = clock, GrammarBudget(ranks or Ranks()), [], {}
        for group_id, (sequence_count, mask_seconds) in enumerate(requests):
            for _ in range(sequence_count):
                self.jobs.append(replace(job(len(self.jobs), [1], 9), group_id=group_id, grammar=""))
                self.constraints[self.jobs[-1].id] = FakeConstraint(clock, mask_seconds)

    def run_step(self):
        """Return the draft token count of each job that ran, by id."""
        deferred_ids, draft_counts = self.budget.start_step(self.jobs, self.constraints), {}
        for request in self.jobs:
            if request.id not in deferred_ids:
                constraint = self.constraints[request.id]
                draft_counts[request.id] = self.budget.run_traversal(request, constraint.traverse)
                constraint.has_root_mask = False
        self.clock.seconds += MODEL_SECONDS * bool(draft_counts)
        return draft_counts


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(grammar_budget, "thread_time", lambda: clock.seconds)
    monkeypatch.setattr(grammar_budget, "monotonic", lambda: clock.seconds)
    return clock


@pytest.mark.parametrize(
    "slow_requests",
    [[(1, 0.15)], [(128, 0.15)], [(128, 0.006)], [(128, 0.0009)], [(1, 0.05)] * 64],
    ids=["one-job", "n-128", "n-128-moderate", "n-128-each-cheap", "many-requests"],
)
def test_slow_grammars_take_a_bounded_share_and_never_starve(clock, slow_requests):
    simulation, step_counts = Simulation(clock, [*slow_requests, (1, 0.00002)]), Counter()
    for _ in range(1100):
        step_counts.update(simulation.run_step().keys())
    assert clock.seconds / step_counts[simulation.jobs[-1].id] < 10 * MODEL_SECONDS
    assert len(step_counts) == len(simulation.jobs)
    assert not any(constraint.error for constraint in simulation.constraints.values())


@pytest.mark.parametrize("slow_seconds", [0.0009, 0.006, 0.15])
def test_a_request_with_a_moderate_grammar_does_not_queue_behind_128_jobs(clock, slow_seconds):
    simulation = Simulation(clock, [(128, slow_seconds), (1, 0.006)])
    step_count = sum(128 in simulation.run_step() for _ in range(100))
    assert clock.seconds / step_count < 10 * (MODEL_SECONDS + 0.006)


def test_ordinary_grammars_are_never_limited(clock):
    simulation = Simulation(clock, [(1, 0.0001)] * 256 + [(64, 0.00002)])
    for _ in range(5):
        assert simulation.run_step() == dict.fromkeys(range(320), 8)


def test_speculation_stops_before_a_job_is_deferred(clock):
    simulation = Simulation(clock, [(1, 0.05)])
    steps = [simulation.run_step() for _ in range(20)]
    assert sum(step.get(0, 0) for step in steps) < sum(map(len, steps))
    assert sum(map(len, steps)) > 10


def test_another_rank_repeats_the_decisions_of_rank_0(clock):
    messages = deque()
    leader = SimpleNamespace(rank=0, decide=lambda topic, value: messages.append(value) or value)
    follower = SimpleNamespace(rank=1, decide=lambda topic, value: messages.popleft())
    first = Simulation(clock, [(8, 0.004), (1, 0.6), (2, 0.0001)], leader)
    second = Simulation(clock, [(8, 0.0), (1, 0.0), (2, 0.9)], follower)
    for _ in range(30):
        assert first.run_step() == second.run_step()
    for simulation in (first, second):
        assert [job_id for job_id, constraint in simulation.constraints.items() if constraint.error] == [8]
