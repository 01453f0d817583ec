"""The planner in a whole engine, on a clock that charges known prices. No test depends on real time."""

import logging
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from forerun.engine.budget import Stage, Timing, Trace
from forerun.engine.costs import CostModel
from forerun.engine.odds import Odds
from forerun.engine.plan import Plan, TreeEntry
from forerun.engine.planner import Costs, Planner
from forerun.models.decoder import Decoder
from forerun.ops.records import COST_PER_BIT
from forerun.runtime import transfer
from tests.engine import scripted
from tests.engine.driving import job, one_by_one, start, together

FREE_ROWS, DRAFT_SECONDS, CAP = 16, 0.2, 480
# A replay would not tick the clock.
ROOMY = {"disable_cuda_graph": True, "max_running_requests": 32, "max_total_tokens": 16384}


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture(scope="module")
def plain(target):
    with closing(start(target, "cpu", speculative_algorithm="NONE", **ROOMY)) as core:
        yield core


@pytest.fixture
def clock(monkeypatch):
    """A step takes a second up to FREE_ROWS rows, and in proportion beyond."""
    clock = SimpleNamespace(now=0.0, drafts=0)
    forward, propose = Decoder.forward, scripted.Scripted.propose

    def timed_forward(self, layout, *rest):
        clock.now += max(layout.shape.rows / FREE_ROWS, 1)
        return forward(self, layout, *rest)

    def timed_propose(*arguments):
        clock.now += DRAFT_SECONDS
        clock.drafts += 1
        propose(*arguments)

    monkeypatch.setattr(Decoder, "forward", timed_forward)
    monkeypatch.setattr(scripted.Scripted, "propose", timed_propose)
    monkeypatch.setattr(transfer, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


@pytest.fixture(params=[False, True], ids=["in-turn", "overlapped"])
def core(request, launch, clock):
    settings = scripted.PINNED | {"speculative_adaptive": True, "disable_overlap_schedule": not request.param}
    return launch(**settings, **ROOMY)


@pytest.fixture
def speedup(core, plain, clock, caplog):
    caplog.set_level(logging.WARNING, "forerun")

    def speedup(streams, right, cap=CAP):
        jobs = [job(id, [id], cap, temperature=2.0) for id in range(streams)]
        begin = clock.now
        expected = together(plain, jobs)
        middle = clock.now
        for request, answer in zip(jobs, expected, strict=True):
            scripted.teach(core, request, answer.tokens, right(request.id))
        assert together(core, jobs) == expected
        return (middle - begin) / (clock.now - middle)

    return speedup


def test_it_stops_drafting_where_that_loses_and_starts_again_where_it_pays(speedup, caplog):
    assert speedup(1, lambda id: 6) > 0.9 * 7 / (1 + DRAFT_SECONDS)
    speedup(1, lambda id: 0)
    assert speedup(1, lambda id: 0) > 0.97
    speedup(1, lambda id: 6)
    assert speedup(1, lambda id: 6) > 0.9 * 7 / (1 + DRAFT_SECONDS)
    assert "guessed the next token in only" not in caplog.text


def test_a_draft_that_never_guesses_costs_little_and_is_named(speedup, caplog):
    assert speedup(1, lambda id: 0) > 0.97
    assert speedup(4, lambda id: 0) > 0.97
    assert caplog.text.count("The SCRIPTED drafter guessed the next token in only 0 of") == 1


def test_it_does_not_speculate_when_rows_are_the_limit(speedup):
    assert speedup(32, lambda id: 1, cap=200) > 0.97


def test_an_easy_request_does_not_slow_the_hard_ones(speedup):
    assert speedup(8, lambda id: -1 if id else 6, cap=300) > 0.97


@pytest.mark.parametrize("overlap", [False, True], ids=["in-turn", "overlapped"])
def test_while_requests_wait_the_rows_go_to_those_that_have_guesses(launch, plain, clock, overlap):
    settings = scripted.PINNED | ROOMY | {"speculative_adaptive": True, "max_running_requests": 8}
    core = launch(**settings, disable_overlap_schedule=not overlap)
    jobs = [job(id, [id], 200 if id else CAP, temperature=2.0) for id in range(9)]
    for request, answer in zip(jobs, one_by_one(plain, jobs), strict=True):
        scripted.teach(core, request, answer.tokens, -1 if request.id else 6)
    assert together(core, jobs)[0].tokens_per_step > 5


@pytest.mark.parametrize(("keys", "dearer", "least"), [(100, 3, 1.35), (30_000, 3, 0.97), (30_000, 10, 0.97)])
def test_it_takes_fewer_rows_where_a_long_context_makes_them_dear(keys, dearer, least):
    """The planner alone, with guesses that are right two times in five. Attention is dearer than first thought."""

    def seconds(rows):
        return max(rows / 8, 1) + keys * (1e-4 + 0.5e-4 * dearer * rows)

    rng, stage, drafting = np.random.default_rng(0), Stage(0, 0, 0, 0, False), Timing(0.1, True)
    costs = Costs(CostModel({1: 1, 8: 1, 32: 4}, 1e-4, 4e-4), {stage.kind: CostModel({1: 0.1}, 1e-5, 1e-5)}, 0)
    planner, tree = Planner(costs, 16, 1, int), TreeEntry(1, job(0, [0], 10**6), keys, 0, 0, 1.0)
    chain = np.array([[[16, *(np.arange(16) * -np.log2(0.4) * COST_PER_BIT)]]], int)
    tokens = spent = 0
    for _ in range(400):
        budget = None if planner.rests(1) else planner.budget(Plan([], [], [], [tree], [], 0, False))
        drafts = bool(budget and budget.allows(stage, None, True))
        rows = budget.rows(None, lambda rows: True) if drafts else 1
        gained, timing = min(rng.geometric(0.6), rows), Timing(seconds(rows), True)
        if budget:
            budget.learn(Trace([stage] * drafts, [drafting] * drafts, chain if drafts else None, rows, timing, gained))
        tokens, spent = tokens + gained, spent + timing.seconds + drafts * drafting.seconds
    assert tokens * seconds(1) / spent > least


def test_costs_are_learned_from_noisy_steps():
    def truth(rows, requests, keys):
        return 0.05 + 0.002 * max(rows - 12, 0) + keys * (4e-6 + 1e-6 * rows / requests)

    rng, model = np.random.default_rng(0), CostModel({1: 0.1, 32: 0.15}, 1e-4, 1e-4)
    steps = [
        (requests * rng.integers(1, 9), requests, requests * rng.integers(2000)) for requests in rng.integers(1, 9, 900)
    ]
    for index, step in enumerate(steps[:800]):
        model.record(*step, truth(*step) * rng.normal(1, 0.03) * (10 if index % 50 == 7 else 1))
    assert [model.seconds(*step) for step in steps[800:]] == pytest.approx(
        [truth(*step) for step in steps[800:]], rel=0.1
    )


def test_chances_are_calibrated_to_what_is_accepted():
    truth = {0x0E: 0.3, 0x40: 0.6, 0x4E: 0.97, 0x1E: 0.02}  # an overconfident voter, and a modest one
    rng, odds = np.random.default_rng(0), Odds(2)
    for _ in range(60):
        votes = rng.choice(list(truth), 60)
        odds.tally(votes, rng.random(60) < [truth[vote] for vote in votes])
        odds.fit()
    assert np.exp2(-odds.prices()[list(truth)] / COST_PER_BIT) == pytest.approx(list(truth.values()), abs=0.05)
