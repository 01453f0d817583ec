"""Arrivals, aborts, preemption and the accounting of pages."""

import random
import sys
from collections import defaultdict

import pytest

from forerun.engine.request import Seat
from forerun.errors import LaunchError
from tests.engine import scripted
from tests.engine.driving import Answer, job, one_by_one, together, varied_jobs


def assert_nothing_held(core):
    assert core.idle
    core.scheduler.audit()
    core.flush()
    assert core.scheduler.pool.free == core.scheduler.pool.pages


@pytest.fixture
def writers(monkeypatch):
    """The functions that set each length of a running request, once it has been made."""
    found = defaultdict(set)

    def watch(seat, name, value):
        caller = sys._getframe(1).f_code.co_qualname
        if name in ("committed", "drafted", "pages") and not caller.endswith("__init__"):
            found[name].add(caller)
        object.__setattr__(seat, name, value)

    monkeypatch.setattr(Seat, "__setattr__", watch)
    return found


@pytest.mark.parametrize("seed", range(12))
def test_random_traffic(launch, plain, writers, seed):
    rng = random.Random(seed)
    jobs = varied_jobs(24, seed, longest_prompt=50, cap=110)
    expected = one_by_one(plain, jobs)
    core = launch(
        **scripted.PINNED,
        max_total_tokens=rng.choice([192, 300, 2000]),
        max_running_requests=rng.choice([1, 3, 7]),
        page_size=rng.choice([1, 3, 16]),
        chunked_prefill_size=rng.choice([5, 64]),
        disable_overlap_schedule=seed % 2 == 0,
        disable_radix_cache=seed % 3 == 2,
    )
    for request, answer in zip(jobs, expected, strict=True):
        positions = len(request.prompt) + len(answer.tokens)
        scripted.teach(core, request, answer.tokens, [rng.choice([-1, 0, 1, 3, 6]) for _ in range(positions)])

    answers, aborted, unborn, held = defaultdict(Answer), set(), jobs[::-1], {}
    while unborn or not core.idle:
        while unborn and rng.random() < 0.2:
            core.submit(unborn.pop())
        if rng.random() < 0.03 and len(unborn) < len(jobs):
            aborted.add(victim := rng.randrange(len(jobs) - len(unborn)))
            core.abort(victim)
        for update in core.step():
            assert update.id not in aborted
            answers[update.id].add(update)
        core.scheduler.audit()
        for seat in core.scheduler.running.values():
            committed, pages = held.get(seat, (0, []))
            assert seat.committed >= committed
            assert seat.pages[: len(pages)] == pages
            assert len(seat.pages) * core.settings.page_size >= min(seat.length + seat.slack, seat.request.limit)
            held[seat] = seat.committed, list(seat.pages)

    for id, answer in enumerate(expected):
        if id in aborted:
            assert answers[id].tokens == answer.tokens[: len(answers[id].tokens)]
        else:
            assert answers[id] == answer
    assert_nothing_held(core)
    assert writers["committed"] == {"Seat.land"}
    assert writers["pages"] == {"Seat.reserve"}


@pytest.mark.parametrize("overlap", [False, True], ids=["in-turn", "overlapped"])
@pytest.mark.parametrize("steps", [0, 2, 9], ids=["queued", "in-prefill", "decoding"])
def test_an_abort_stops_the_work_at_once(launch, overlap, steps):
    core = launch(chunked_prefill_size=8, disable_overlap_schedule=not overlap)
    core.submit(job(0, range(40), 400))
    updates = [update for _ in range(steps) for update in core.step()]
    assert bool(updates) == (steps == 9)
    core.abort(0)
    assert core.step() == []
    assert_nothing_held(core)


def test_a_pool_that_holds_one_request_serves_many(launch, plain):
    core = launch(max_total_tokens=128, speculative_algorithm="NGRAM", disable_overlap_schedule=False)
    jobs = [job(id, [id] * 9, core.ready.context_length - 9) for id in range(5)]
    assert together(core, jobs) == one_by_one(plain, jobs)
    assert_nothing_held(core)


@pytest.mark.parametrize("algorithm", ["NONE", "NGRAM", "AUTO"])
def test_usable_context_of_a_small_pool_does_not_depend_on_the_drafter(launch, plain, algorithm):
    core = launch(max_total_tokens=64, speculative_algorithm=algorithm)
    assert (core.ready.context_length, core.ready.pool_tokens) == (64, 64)
    jobs = [job(0, range(40), 24)]
    assert together(core, jobs) == together(plain, jobs)


def test_requests_that_arrive_together_prefill_a_shared_prompt_once(launch):
    answers = together(launch(), [job(id, range(100), 2) for id in range(4)])
    assert [answer.updates[0].cached_tokens for answer in answers] == [0, 96, 96, 96]


def test_a_long_prompt_takes_small_chunks_while_another_request_decodes(launch):
    core = launch(speculative_algorithm="NONE", chunked_prefill_size=64, disable_overlap_schedule=True)
    core.submit(job(0, [1], 100))
    core.step()
    core.submit(job(1, range(200), 1))
    steps = [[update.id for update in core.step()] for _ in range(200 // 8)]
    assert steps == [[0]] * 24 + [[0, 1]]


def test_a_salt_partitions_the_prefix_cache(launch):
    jobs = [job(id, range(40), 2, cache_salt=salt) for id, salt in enumerate([None, "a", "b", "a", None])]
    assert [answer.updates[0].cached_tokens for answer in one_by_one(launch(), jobs)] == [0, 0, 0, 32, 32]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_total_tokens": 10**13}, "Too little memory for a KV pool of 10000000000000 tokens"),
        ({"mem_fraction_static": 1e-9}, r"--mem-fraction-static 0\.\d\d would fit"),
        (
            {"json_model_override_args": {"num_hidden_layers": 1000, "hidden_size": 2**16, "intermediate_size": 2**16}},
            "The weights take",
        ),
    ],
)
def test_too_little_memory_fails_at_launch(launch, settings, message):
    with pytest.raises(LaunchError, match=message):
        launch(**settings)
