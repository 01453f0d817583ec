"""Requests that are abandoned, cores that fail, and engines that close."""

import asyncio
import itertools
import logging
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import forerun
from forerun.api.pacing import Pacer
from forerun.errors import EngineError, QueueFullError, RequestError
from tests.api.scripted import ScriptedCore, eventually, ids
from tests.ranks.checks import check_forked_child_is_isolated
from tests.tiny import END


@pytest.fixture
def endless(scripted):
    engine, core = scripted()
    core.runs = [ids("a")]
    return engine, core


@pytest.mark.parametrize("started", [False, True])
def test_dropping_a_stream_aborts_it(endless, started):
    engine, core = endless
    stream = engine.generate("x", {"n": 2}, stream=True)
    if started:
        next(stream)
    assert not engine.flush_cache()
    del stream
    assert engine.flush_cache()
    assert (len(core.jobs), core.flushes) == (2, 1)


def test_cancelling_a_task_or_dropping_its_stream_aborts(endless):
    engine, core = endless

    async def main():
        task = asyncio.create_task(engine.async_generate("x"))
        while not core.jobs:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])
        assert engine.flush_cache()
        async for chunk in await engine.async_generate("x", stream=True):
            assert chunk["text"] == "a"
            break
        assert engine.flush_cache()

    asyncio.run(main())


def test_ctrl_c_aborts(endless):
    engine, core = endless
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    with pytest.raises(KeyboardInterrupt):
        engine.generate("x")
    signal.signal(signal.SIGUSR1, previous)
    assert engine.flush_cache() and len(core.jobs) == 1


def interrupt_call(call, event_index):
    """Raise KeyboardInterrupt at one of the points in `call` where a signal handler can run, or else where it blocks.

    Return whether it got as far as blocking.
    """
    event_counter, has_blocked = itertools.count(), False

    def profile(frame, event, argument):
        nonlocal has_blocked
        module = frame.f_globals["__name__"]
        is_wait = event == "call" and frame.f_code.co_name in ("wait", "news")
        has_blocked = is_wait and frame.f_back.f_globals["__name__"].startswith("forerun.")
        is_candidate = event in ("call", "c_return") and module in ("forerun.api.engine", "forerun.api.dispatcher")
        if has_blocked or (is_candidate and next(event_counter) == event_index):
            raise KeyboardInterrupt  # This also removes the profile function.

    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(profile)
        call()
    return has_blocked


@pytest.mark.parametrize("method", ["generate", "stream", "async_generate"])
def test_ctrl_c_at_any_point_leaves_nothing_running(endless, method):
    engine, core = endless
    call = {
        "generate": lambda: engine.generate("x", {"n": 2}),
        "stream": lambda: list(engine.generate("x", {"n": 2}, stream=True)),
        "async_generate": lambda: asyncio.run(engine.async_generate("x", {"n": 2})),
    }[method]
    for event_index in itertools.count():
        has_blocked = interrupt_call(call, event_index)
        assert engine.flush_cache() and not core.running
        assert not engine._frontend.dispatcher.busy  # Otherwise the watchdog would stop the idle engine.
        if has_blocked:
            break
    assert event_index > 3


def test_a_forked_child_gets_an_error_instead_of_hanging(endless):
    engine, _ = endless
    new_stream, started_stream = (engine.generate("x", stream=True) for _ in range(2))
    next(started_stream)
    check_forked_child_is_isolated(
        engine,
        lambda: next(new_stream),
        lambda: next(started_stream),
        lambda: engine.chat([{"role": "user", "content": "x"}]),
        lambda: asyncio.run(engine.async_generate("x")),
        lambda: engine.update_weights_from_disk("second"),
        engine.flush_cache,
        engine.get_server_info,
    )


def test_a_slow_reader_gets_one_piece_and_a_flush_can_wait(scripted):
    engine, core = scripted()
    core.runs = [ids("a")] * 50 + [[END]]
    stream = engine.generate("x", stream=True)
    assert engine.flush_cache(timeout=20)
    assert [chunk["text"] for chunk in stream] == ["a" * 50]


def test_a_full_queue_refuses_and_recovers(scripted):
    engine, core = scripted(max_queued_requests=1)
    core.runs = [ids("a")]
    stream = engine.generate("x", {"n": 3}, stream=True)
    with pytest.raises(QueueFullError):
        engine.generate("x")
    del stream
    engine.flush_cache()
    assert engine.generate("x", {"max_new_tokens": 1})["text"] == "a"


def test_new_weights_wait_for_running_requests_and_later_ones_wait_for_them(endless):
    engine, core = endless
    running = engine.generate("x", stream=True)
    assert next(running)["meta_info"]["weight_version"] == "default"
    with ThreadPoolExecutor() as pool:
        update = pool.submit(engine.update_weights_from_disk, "second", weight_version="2")
        eventually(lambda: engine._frontend.dispatcher._calls)
        later = engine.generate("x", {"max_new_tokens": 1}, stream=True)
        dropped = engine.generate("x", stream=True)
        assert engine.get_server_info()["internal_states"][0]["num_waiting_reqs"] == 2
        assert (core.weights, len(core.jobs)) == ("first", 1)
        del dropped, running
        assert update.result(20)[0] is True
    assert next(later)["meta_info"]["weight_version"] == "2"
    with pytest.raises(RequestError, match="broken has no weights"):
        engine.update_weights_from_disk("broken", weight_version="3")
    assert engine.generate("x", {"max_new_tokens": 1})["meta_info"]["weight_version"] == "2"
    assert list(core.served_by.values()) == ["first", "second", "second"]
    assert engine.get_model_info()["model_path"] == "second"


@pytest.mark.parametrize(("streams", "rounds"), [(1, 100), (32, 7), (1000, 4)])
def test_streams_share_a_budget_of_events(streams, rounds):
    pacer, told = Pacer(250), []
    for step in range(100):  # one second
        for stream in range(streams):
            pacer.owe(stream)
        told.append(len(pacer.release(0.0101 * (step + 1), idle=False)))
    assert [count for count in told if count] == [streams] * rounds


def test_a_core_that_fails_ends_waiting_and_later_requests(endless):
    engine, core = endless
    core.fault = MemoryError("no room")
    for _ in range(2):
        with pytest.raises(EngineError, match="MemoryError: no room"):
            engine.generate("x")
    assert core.closed


def test_the_watchdog_spares_an_idle_core_and_catches_a_stuck_one(scripted):
    engine, core = scripted(watchdog_timeout=0.02)
    threading.Event().wait(0.3)
    assert engine._frontend.dispatcher.failure is None
    core.unstuck.clear()
    with pytest.raises(EngineError, match=r"no progress in 0\.02 s"):
        engine.generate("x")


def test_shutdown_ends_running_requests_and_its_threads(scripted):
    before = set(threading.enumerate())
    engine, core = scripted()
    core.runs = [ids("a")]
    with engine:
        stream = engine.generate("x", stream=True)
    with pytest.raises(EngineError, match="shut down"):
        list(stream)
    assert core.closed
    eventually(lambda: set(threading.enumerate()) <= before)


def test_an_engine_lives_as_long_as_its_stream(monkeypatch):
    core = ScriptedCore(None)
    monkeypatch.setattr("forerun.api.engine.load_core", lambda given: core)
    assert list(forerun.Engine().generate(input_ids=[1], stream=True))[-1]["output_ids"][-1] == END
    assert core.closed


def test_a_requests_id_stays_on_one_line_of_the_log(scripted, caplog):
    engine, _ = scripted(log_requests=True)
    with caplog.at_level(logging.INFO, "forerun"):
        engine.generate("x", rid="a\n\x1b[2J")
    assert caplog.messages[0].startswith(r"Request 'a\n\x1b[2J': 1 tokens in")
