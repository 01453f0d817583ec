"""Fairness and priority, on a simulated device whose step time is its number of tokens."""

import random
from collections import deque
from dataclasses import replace

import pytest

from forerun.cache.pool import PagePool
from forerun.cache.radix import RadixCache
from forerun.engine.keepers import Keeper
from forerun.engine.messages import Job, Sampling
from forerun.engine.plan import Launched, Result
from forerun.engine.scheduler import Policy, Scheduler
from tests.engine.driving import PINNED_TREE, one_by_one, together, varied_jobs

CHUNK_SIZE, MAX_RUNNING = 256, 64


class Simulator:
    def __init__(self, overlap=False, pool_tokens=2**17, max_running=MAX_RUNNING):
        policy = Policy(max_running, CHUNK_SIZE, 2, 0, True, True)
        self.scheduler = Scheduler(PagePool(pool_tokens // 16, 16), policy, Keeper())
        self.overlap, self.in_flight = overlap, deque()
        self.clock = self.job_count = 0
        self.finish_times, self.output_counts = {}, {}

    def submit_request(self, prompt_lengths, max_new_tokens, priority=0, is_shared=False):
        """Submit one API request with a prompt for each length, distinct unless `is_shared`. Return its job ids."""
        job_ids = list(range(self.job_count, self.job_count + len(prompt_lengths)))
        self.job_count += len(job_ids)
        for job_id, length in zip(job_ids, prompt_lengths, strict=True):
            prompt = [job_ids[0] if is_shared else job_id] * length
            job = Job(job_id, prompt, max_new_tokens, Sampling(0), priority=priority, group_id=job_ids[0])
            self.scheduler.submit(job)
        return job_ids

    def run_steps(self, count):
        for _ in range(count):
            if plan := self.scheduler.schedule():
                self.scheduler.depart(plan, Launched(len(plan.trees), 1, False))
                self.in_flight.append(plan)
            while len(self.in_flight) > (self.overlap and plan is not None):
                self.finish_step(self.in_flight.popleft())

    def finish_step(self, plan):
        sizes = [(1, True)] * len(plan.trees) + [(chunk.size, chunk.last) for chunk in plan.chunks]
        self.clock += sum(size for size, _ in sizes)
        for update in self.scheduler.land([Result(size, [0] * emits, 0, [None], [], []) for size, emits in sizes]):
            self.output_counts[update.id] = self.output_counts.get(update.id, 0) + len(update.tokens)
            if update.finish:
                self.finish_times[update.id] = self.clock

    def run_until_finished(self, job_ids):
        """Return the simulated time that this took."""
        start = self.clock
        for _ in range(20_000):
            if all(job_id in self.finish_times for job_id in job_ids):
                return self.clock - start
            self.run_steps(1)
        raise AssertionError(f"jobs {job_ids} are starved")


LOADS = {
    "n=128": [([10] * 128, 1000)],
    "batch of long prompts": [([2000] * 40, 16)],
    "separate long prompts": [([2000], 16)] * 40,
    "separate medium prompts": [([300], 16)] * 60,
}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("pool_tokens", [2**17, 4200])
@pytest.mark.parametrize("load", LOADS)
def test_short_request_is_not_delayed_by_large_ones(load, pool_tokens, overlap):
    simulator = Simulator(overlap, pool_tokens)
    for prompt_lengths, max_new_tokens in LOADS[load]:
        simulator.submit_request(prompt_lengths, max_new_tokens)
    for _ in range(8):
        simulator.run_steps(5)
        elapsed = simulator.run_until_finished(simulator.submit_request([30], 4))
        # Its own tokens, and a throttled share for the others in each of its steps. Overlap adds steps in flight.
        assert elapsed <= 30 + 4 * (1 + 2 * CHUNK_SIZE // 8) + overlap * 2 * CHUNK_SIZE


def test_large_requests_share_the_running_slots_equally():
    simulator = Simulator()
    first = simulator.submit_request([10] * 128, 1000)
    simulator.run_steps(10)
    second = simulator.submit_request([10] * 128, 1000)
    simulator.run_steps(50)
    running = simulator.scheduler.running.keys()
    assert (len(running & first), len(running & second)) == (32, 32)
    assert simulator.scheduler.preemptions == 32


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("limits", "batch_count", "batch_length", "late_length"),
    [
        ({"max_running": 1}, 1, 10, 30),
        ({"max_running": 4}, 4, 10, 30),
        ({"max_running": 1}, 1, 200, 300),
        ({"max_running": 8}, 1, 200, 300),
        ({"pool_tokens": 1024}, 1, 200, 900),
    ],
)
def test_late_request_does_not_wait_for_whole_batches(limits, batch_count, batch_length, late_length, overlap):
    simulator = Simulator(overlap, **limits)
    for _ in range(batch_count):
        simulator.submit_request([batch_length] * 64, 20, is_shared=True)
    simulator.run_steps(5)
    simulator.run_until_finished(simulator.submit_request([late_length], 4))
    assert len(simulator.finish_times) <= 16


@pytest.mark.parametrize("overlap", [False, True])
def test_sequences_with_a_shared_prompt_run_together(overlap):
    simulator = Simulator(overlap, pool_tokens=4096)
    for _ in range(8):
        simulator.submit_request([1000] * 8, 40, is_shared=True)
    simulator.run_steps(400)  # The pool holds 3 distinct prompts, so one sequence for each would take over 850 steps.
    assert len(simulator.finish_times) == 64
    assert simulator.scheduler.preemptions == 0


def test_preempted_sequence_does_not_bypass_the_request_that_preempted_it():
    simulator = Simulator(overlap=True, max_running=2)
    simulator.submit_request([5] * 2, 100)
    simulator.run_steps(3)
    simulator.run_until_finished(simulator.submit_request([1000], 1))
    assert simulator.scheduler.preemptions == 1


def test_long_prompt_is_not_starved_by_short_requests():
    simulator = Simulator(max_running=2)
    simulator.submit_request([10], 4)
    simulator.submit_request([10], 4)
    simulator.run_steps(1)
    (long_job,) = simulator.submit_request([1000], 1)
    for _ in range(1000):
        simulator.submit_request([10], 4)
    simulator.run_until_finished([long_job])
    assert 100 <= len(simulator.finish_times) <= 120  # its own 1,000 tokens' worth, and a few during its prefill


def test_requests_of_similar_size_start_in_arrival_order_with_full_chunks():
    simulator = Simulator(max_running=4)
    job_ids = [simulator.submit_request([length], 1)[0] for length in (500, 300, 400, 200, 450, 250)]
    simulator.run_steps(1)
    assert simulator.clock == CHUNK_SIZE
    simulator.run_until_finished(job_ids)
    assert list(simulator.finish_times) == job_ids


def test_batch_prefills_in_full_chunks_beside_its_own_decoding_sequences():
    simulator = Simulator()
    simulator.submit_request([10, 4 * CHUNK_SIZE], 100)
    simulator.run_steps(4)
    assert simulator.clock == 4 * CHUNK_SIZE + 3


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("limits", [{"max_running": 2}, {"pool_tokens": 640}], ids=["slots", "memory"])
def test_higher_priority_preempts_and_lower_priority_waits(limits, overlap):
    simulator = Simulator(overlap, **limits)
    default = [simulator.submit_request([200], 100)[0] for _ in range(3)]
    simulator.run_steps(5)
    (low,) = simulator.submit_request([200], 4, priority=-1)
    (high,) = simulator.submit_request([200], 4, priority=1)
    simulator.run_until_finished([low])
    assert next(iter(simulator.finish_times)) == high
    assert simulator.finish_times[low] > max(simulator.finish_times[job_id] for job_id in default[:2])
    assert simulator.scheduler.preemptions == 1


@pytest.mark.parametrize("seed", range(20))
def test_random_traffic_finishes_with_exact_lengths(seed):
    rng = random.Random(seed)
    simulator = Simulator(seed % 2, rng.choice([720, 4000]), rng.choice([1, 5, 64]))
    expected = {}
    for _ in range(15):
        lengths = [rng.choice([1, 20, 600]) for _ in range(rng.choice([1, 1, 3]))] * rng.choice([1, 1, 15])
        max_new_tokens = rng.randint(1, 12)
        job_ids = simulator.submit_request(lengths, max_new_tokens, rng.randint(0, 1), is_shared=rng.random() < 0.5)
        expected |= dict.fromkeys(job_ids, max_new_tokens)
        simulator.run_steps(rng.randrange(8))
        simulator.scheduler.abort(aborted := rng.randrange(simulator.job_count))
        expected.pop(aborted, None)
        simulator.scheduler.audit()
    simulator.run_until_finished(expected)
    simulator.run_steps(2)
    assert {job_id: simulator.output_counts[job_id] for job_id in expected} == expected
    assert simulator.scheduler.idle
    simulator.scheduler.check_idle_accounts()


@pytest.mark.parametrize("overlap", [False, True])
def test_preempted_and_skipped_sequences_keep_their_tokens(launch, plain, overlap):
    jobs = [replace(job, end_tokens=[], max_new_tokens=24) for job in varied_jobs(40, longest_prompt=20)]
    core = launch(max_running_requests=24, disable_overlap_schedule=not overlap, **PINNED_TREE)
    for job in jobs[:30]:
        core.submit(replace(job, group_id=0))
    early = [update for _ in range(5) for update in core.step()]
    assert len(core.scheduler.running) == 24
    late = [replace(job, priority=job.id % 2) for job in jobs[30:]]
    for job in late:
        core.submit(job)
    updates = early + [update for _ in iter(lambda: core.idle, True) for update in core.step()]
    assert core.scheduler.preemptions > 0
    for job, expected in zip(jobs, one_by_one(plain, jobs), strict=True):
        own = [update for update in updates if update.id == job.id]
        assert [token for update in own for token in update.tokens] == expected.tokens
        assert [logprob for update in own for logprob in update.logprobs or ()] == expected.logprobs


def test_going_idle_does_not_walk_the_prefix_cache(launch, monkeypatch):
    core = launch()
    monkeypatch.delattr(RadixCache, "pages")
    together(core, varied_jobs(2))
    core.scheduler.pool.allocate(1)
    with pytest.raises(AssertionError, match="pages have leaked"):
        core.step()
