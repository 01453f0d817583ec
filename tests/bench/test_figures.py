import json
import random
from dataclasses import astuple

import pytest

from forerun.bench.endpoint import read_stream
from forerun.bench.figures import Figures, Trace, measure, over_tasks
from forerun.errors import EngineError


def test_one_stream_by_hand():
    figures = measure([[Trace(100, [(0.5, 1), (0.75, 4), (1.0, 7)], steps=2)]])
    assert figures == Figures(12, 7, 200, 0.5, 3, 0.25)


def test_tokens_of_the_first_event_earn_no_credit():
    assert measure([[Trace(1, [(1.0, 5), (2.0, 8)], None)]]).decode_rate == 3
    assert measure([[Trace(1, [(1.0, 5)], None)]]).decode_rate is None


def test_streams_are_timed_from_when_all_have_begun():
    early = Trace(10, [(1.0, 1), (2.0, 2), (3.0, 3), (4.0, 4)], 3)
    late = Trace(30, [(2.0, 1), (3.0, 2), (4.0, 3), (5.0, 4)], 3)
    assert measure([[early, late]]) == Figures(5 / 3, 8 / 5, 20, 1.5, 1, 1)


def test_step_time_and_length_are_recovered_from_any_steady_run():
    generator = random.Random(0)
    for _ in range(50):
        step, length, steps = generator.choice([0.25, 0.5, 2.0]), generator.randint(1, 5), generator.randint(5, 30)
        delays = [generator.randint(1, 4) for _ in range(generator.randint(1, 6))]
        wave = [Trace(9, [((d + n) * step, 1 + n * length) for n in range(steps + 1)], steps) for d in delays]
        figures = measure([wave, wave])
        assert (figures.step_seconds, figures.tokens_per_step) == pytest.approx((step, length))


def test_the_mean_is_geometric_and_hides_no_gap():
    mean = over_tasks([Figures(1, 2, 3, 4, 5, None), Figures(100, 8, 3, 9, 5, 1)])
    assert astuple(mean)[:5] == pytest.approx((10, 4, 3, 6, 5)) and mean.step_seconds is None


def chunk(content=None, finish=None, **more):
    return {"choices": [{"delta": {"content": content}, "finish_reason": finish}], **more}


def usage(count):
    return {"usage": {"prompt_tokens": 9, "completion_tokens": count}}


def stream(*events):
    lines = [f"data: {json.dumps(event)}" for event in events] + [": keep-alive", "data: [DONE]"]
    return list(enumerate(lines, 1))


def test_running_counts_of_an_sglang_stream():
    last = {"choices": [], **usage(8), "sglext": {"spec_tokens_details": {"spec_verify_ct": 2}}}
    lines = stream(chunk("", **usage(0)), chunk("a", **usage(3)), chunk("b", "stop", **usage(8)), last)
    assert read_stream(lines, "sglang") == Trace(9, [(2, 3), (3, 8)], 2)


def test_running_counts_of_a_llama_stream():
    counted = [chunk("a", timings={"predicted_n": n}) for n in (1, 2, 4)]
    last = {"choices": [], **usage(5), "timings": {"predicted_n": 5, "draft_n_accepted": 1}}
    trace = read_stream(stream(chunk(), *counted, chunk(finish="stop"), last), "llama.cpp")
    assert trace == Trace(9, [(2, 1), (3, 2), (4, 4), (5, 5)], 3)


def test_a_stream_without_running_counts():
    lines = stream(chunk(), chunk("a"), chunk("bc"), chunk("de"), chunk(finish="length"), {"choices": [], **usage(5)})
    assert read_stream(lines, "openai") == Trace(9, [(2, 1), (3, 3), (4, 5)], None)


@pytest.mark.parametrize("last", [chunk("b"), {"error": {"message": "lost"}}])
def test_a_broken_stream_is_not_a_measurement(last):
    with pytest.raises(EngineError):
        read_stream(stream(chunk("a", **usage(1)), last), "sglang")
