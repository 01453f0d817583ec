import io
from contextlib import contextmanager
from xml.etree import ElementTree

import pytest
from rich.console import Console

from forerun.bench import report
from forerun.bench.chart import draw
from forerun.bench.contestant import Entry, Profile
from forerun.bench.figures import Trace
from forerun.bench.prompts import SAMPLES, read_prompts
from forerun.bench.race import race
from forerun.bench.workload import Sweep, plan
from forerun.errors import LaunchError, RequestError

HARDWARE = {"device": "cpu", "read_bytes_per_second": 1000}


class Scripted:
    """Takes `step` seconds a token, and fails the test if it is timed on a prompt that it remembers."""

    def __init__(self, name, log, step, flushes, length):
        self.name, self.log, self.step, self.flushes, self.length = name, log, step, flushes, length
        self.memory, self.warm = set(), False

    def run(self, wave):
        keys = {prompt.key for prompt in wave.prompts}
        if self.step is None:
            raise RequestError("too long")
        if wave.task == "warm-up":
            self.warm = True
        else:
            assert self.warm and not keys & self.memory
            self.log.append(self.name)
        self.memory |= keys
        return [Trace(10, [(1 + n * self.step, 1 + n) for n in range(5)], 4) for _ in wave.prompts]

    def flush(self):
        if self.flushes:
            self.memory.clear()
        return self.flushes

    def profile(self):
        return Profile("cpu", 100, simulated_length=self.length)


def entry(name, log, step=0.5, flushes=True, **more):
    @contextmanager
    def start(length):
        log.append(f"+{name}")
        try:
            yield Scripted(name, log, step, flushes, length)
        finally:
            log.append(f"-{name}")

    return Entry(name, "", start, **more)


def run(entries, **sweep):
    stages = plan(Sweep(**{"rounds": 1} | sweep), read_prompts(SAMPLES, tasks=["chat", "code"]), None)
    return [report.records(results, HARDWARE) for results in race(entries, stages, lambda *_: None)]


def test_contestants_take_turns_and_are_compared_with_the_first():
    log = []
    (rows,) = run([entry("a", log), entry("b", log, 0.25), entry("c", log, 0.125, rival="b")])
    assert " ".join(log) == "+a +b +c a b c b c a -c -b -a"
    figures = [row[key] for key in ("decode_ratio", "bandwidth_share") for row in rows]
    assert figures == pytest.approx([1, 2, 4, 0.2, 0.4, 0.8])
    assert (rows[2]["rival_ratio"], rows[2]["total_ratio"]) == pytest.approx((2, 2))


def test_one_that_cannot_flush_is_restarted_before_a_prompt_repeats():
    log = []
    run([entry("a", log), entry("b", log, flushes=False)], streams=[1, 8], rounds=2)
    assert (log.count("+a"), log.count("+b")) == (1, 3)


def test_one_that_can_neither_flush_nor_restart_is_refused_before_any_timing():
    log = []
    with pytest.raises(LaunchError, match=r"^b: it has no /flush_cache"):
        run([entry("a", log), entry("b", log, flushes=False, restartable=False)], temperatures=[0, 1])
    assert log == ["+b", "-b"]


def test_a_failure_names_the_contestant_and_stops_them_all():
    log = []
    with pytest.raises(RequestError, match=r"^b: too long"):
        run([entry("a", log), entry("b", log, step=None)])
    assert log == ["+a", "+b", "-b", "-a"]


@pytest.mark.parametrize("lengths", [[2.5], [2.5, 4]])
def test_simulated_figures_are_labelled_everywhere(tmp_path, lengths):
    log = []
    points = run([entry("[b]$x$<", log), entry("b", log, simulates=True)], simulated_lengths=lengths)
    assert [[row["simulated_length"] for row in rows] for rows in points] == [[None, length] for length in lengths]
    console = Console(file=io.StringIO(), width=200)
    console.print(report.table(points[0]))
    assert {"(simulated", "2.5)", "[b]$x$<"} <= set(console.file.getvalue().split())
    draw(points, "a CPU", tmp_path / "c.svg")
    words = [element.text for element in ElementTree.parse(tmp_path / "c.svg").iterfind(".//{*}text")]
    assert "[b]$x$<" in words and any(word.startswith("b (simulated") for word in words)
