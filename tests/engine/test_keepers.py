"""The scheduler over a pretend device, whose window pages and snapshots hold the very text that they stand for."""

import random
from collections import deque

import pytest

from forerun.cache.pool import PagePool
from forerun.engine.keepers import SnapshotKeeper, WindowKeeper, window_claim
from forerun.engine.plan import Launched, Mark, Restore, Result, WindowPage
from forerun.engine.scheduler import Policy, Scheduler
from tests.engine.driving import job

WINDOW, LOOKAHEAD, CHUNK = 20, 5, 48


class Device:
    def __init__(self, rng, page_size, windowed):
        self.rng, self.page_size, self.windowed = rng, page_size, windowed
        self.text, self.length, self.limit = {}, {}, {}  # by row
        self.twins, self.slots = {}, {}
        self.state, self.marks, self.snapshots = {}, {}, {}

    def run(self, plan):
        for row, request, tokens, length, *_ in plan.admissions:
            self.text[row], self.length[row] = tokens, length
            self.limit[row] = len(request.prompt) + request.max_new_tokens
        for order in plan.orders:
            match order:
                case WindowPage(row, index, _, twin):
                    self.twins[row, index] = twin
                case Restore(row, snapshot):
                    self.state[row], self.marks[row] = self.snapshots[snapshot] if snapshot else (), (0, 0)
                case Mark(row, position, snapshot):
                    self.marks[row] = position, snapshot
        steps = [(tree.row, 0, True) for tree in plan.trees] + [(it.row, it.size, it.last) for it in plan.chunks]
        return [self.step(*step) for step in steps]

    def step(self, row, chunk, emits):
        text, start = self.text[row], self.length[row]
        advance = chunk or min(self.rng.randint(1, LOOKAHEAD - 1), self.limit[row] - start - 1)
        known = len(text)
        while emits and len(text) <= start + advance:
            text.append(hash(tuple(text)) % 5)
        for position in range(start, start + advance):
            (self.attend if self.windowed else self.recur)(row, tuple(text[: position + 1]))
        if self.windowed and not chunk:  # rejected guesses
            for position in range(start + advance, start + LOOKAHEAD):
                self.slots[self.slot(row, position)] = None
        self.length[row] += advance
        return Result(advance, text[known:], 0, [None] * (len(text) - known), [], [])

    def slot(self, row, position):
        return self.twins[row, position // self.page_size], position % self.page_size

    def attend(self, row, text):
        self.slots[self.slot(row, len(text) - 1)] = hash(text)
        for position in max(len(text) - WINDOW, 0), self.rng.randrange(max(len(text) - WINDOW, 0), len(text)):
            assert self.slots[self.slot(row, position)] == hash(text[: position + 1])

    def recur(self, row, text):
        assert self.state[row] == text[:-1]
        self.state[row] = text
        if self.marks[row][0] == len(text):
            self.snapshots[self.marks[row][1]] = text


def serve(scheduler, device, jobs, overlap, abort=lambda: None):
    updates, flying = [], deque()
    for request in jobs:
        scheduler.submit(request)
    while not scheduler.idle:
        if plan := scheduler.schedule():
            flying.append(device.run(plan))
            scheduler.depart(plan, Launched(len(plan.trees), LOOKAHEAD - 1, False))
        assert flying, "nothing runs, and requests wait"
        while len(flying) > (overlap and plan is not None):
            updates += scheduler.land(flying.popleft())
        abort()
        scheduler.audit()
    return updates


def scheduler_of(keeper, pages, page_size, shift):
    return Scheduler(PagePool(pages, page_size), Policy(4, CHUNK, LOOKAHEAD, shift, True, True), keeper)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("windowed", [False, True], ids=["recurrent", "windowed"])
def test_every_request_reads_its_own_text(seed, windowed):
    rng = random.Random(seed)
    page_size, shift, overlap = rng.choice([1, 4, 16]), rng.choice([0, 1, 3]), seed % 2
    if windowed:
        pages = window_claim(WINDOW, page_size, LOOKAHEAD, shift) * rng.choice([1, 3, 20])
        keeper = WindowKeeper(pages, WINDOW, page_size, LOOKAHEAD, shift, CHUNK)
    else:
        keeper = SnapshotKeeper(rng.choice([0, 1, 3, 40]), page_size, shift)
    scheduler, device = scheduler_of(keeper, 640 // page_size, page_size, shift), Device(rng, page_size, windowed)
    texts = [[]]
    for turn in range(4):
        prompts = [
            rng.choice(texts)[: rng.choice([50, 90, 200])] + rng.choices(range(5), k=rng.randint(1, 70))
            for _ in range(6)
        ]
        jobs = [
            job(6 * turn + i, prompt, rng.choice([1, 20, 300]), top_logprobs=None) for i, prompt in enumerate(prompts)
        ]
        serve(scheduler, device, jobs, overlap, lambda: scheduler.abort(rng.randrange(900)))
        texts += [text[:] for text in device.text.values()]
    scheduler.flush()
    scheduler.audit()
    assert keeper.companions.available == keeper.companions.count


def test_a_long_request_holds_only_its_window():
    pages = window_claim(WINDOW, 4, LOOKAHEAD, 0)
    scheduler = scheduler_of(WindowKeeper(pages, WINDOW, 4, LOOKAHEAD, 0, CHUNK), 300, 4, 0)
    updates = serve(scheduler, Device(random.Random(0), 4, True), [job(0, [1] * 500, 500, top_logprobs=None)], True)
    assert pages * 4 < 60
    assert sum(len(update.tokens) for update in updates) == 500


def test_a_shared_opening_is_saved_where_prompts_part():
    scheduler, device = scheduler_of(SnapshotKeeper(8, 4, 1), 300, 4, 1), Device(random.Random(0), 4, False)
    jobs = [job(i, [9] * 140 + [i] * 60, 1, top_logprobs=None) for i in range(4)]
    assert [update.cached_tokens for update in serve(scheduler, device, jobs, True)] == [0, 0, 139, 139]
