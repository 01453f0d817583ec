import json
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from forerun.errors import EngineError, RequestError
from forerun.grammar import sandbox as sandbox_module
from forerun.grammar.sandbox import CpuLimitError, Sandbox, Tier
from tests.api.scripted import eventually as wait_until
from tests.grammar.inputs import make_reference_chain

VALID_GRAMMAR = 'start: "a"'
EXPENSIVE_BATCH = [f"start: %json {json.dumps({'enum': list(range(2000))})}"] * 500  # seconds of CPU time


@pytest.fixture
def make_sandbox(monkeypatch):
    sandboxes = []

    def make_sandbox(*tiers):
        monkeypatch.setattr(sandbox_module, "TIERS", tiers or (Tier(60, 1, 0),))
        sandboxes.append(Sandbox())
        return sandboxes[-1]

    yield make_sandbox
    for sandbox in sandboxes:
        sandbox.close()


def validate(sandbox, grammars, **options):
    return sandbox.submit("validate_grammars", grammars, **options).result(60)


def wait_for_child(sandbox):
    wait_until(lambda: sandbox._server and psutil.Process(sandbox._server.process.pid).children())
    return psutil.Process(sandbox._server.process.pid).children()[0]


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_stack_overflow_is_a_request_error(make_sandbox):
    sandbox = make_sandbox()
    rule_chain = "start: r0\n" + "".join(f'r{index}: "a"? r{index + 1}\n' for index in range(20000)) + 'r20000: "b"'
    for grammar in (f"start: %json {json.dumps(make_reference_chain(5000))}", rule_chain):
        with pytest.raises(RequestError, match="nested too deeply"):
            validate(sandbox, [grammar])
    valid, invalid = validate(sandbox, [f"start: %json {json.dumps(make_reference_chain(300))}", "start: missing"])
    assert valid == "" and "missing" in invalid


def test_memory_is_limited(make_sandbox, monkeypatch):
    monkeypatch.setattr(sandbox_module, "MEMORY_BYTES", 16 * 2**20)
    with pytest.raises(RequestError, match="16 MiB of memory"):
        validate(make_sandbox(), [f"start: /{'[ab][ac]' * 100000}/"])


def test_a_call_moves_to_the_next_tier_until_the_last_is_exceeded(make_sandbox):
    sandbox = make_sandbox(Tier(0.001, 1, 0), Tier(60, 1, 1))
    assert validate(sandbox, EXPENSIVE_BATCH[:10]) == [""] * 10
    with pytest.raises(CpuLimitError, match=r"0\.001 s of CPU time"):
        validate(sandbox, EXPENSIVE_BATCH, skip_last_tier=True)


def test_expensive_calls_do_not_block_a_cheap_one(make_sandbox):
    sandbox = make_sandbox(Tier(0.05, 1, 0), Tier(60, 1, 10))
    futures = [sandbox.submit("validate_grammars", EXPENSIVE_BATCH) for _ in range(3)]
    assert validate(sandbox, [VALID_GRAMMAR]) == [""]
    assert all(future.cancel() for future in futures)


def test_cancelling_ends_the_child_and_frees_its_tier(make_sandbox):
    sandbox = make_sandbox()
    future = sandbox.submit("convert_gbnf", "root ::= " + '"a" ' * 2**20)  # far more than the timeout of wait_until
    child = wait_for_child(sandbox)
    assert future.cancel()
    wait_until(lambda: has_exited(child))
    assert validate(sandbox, [VALID_GRAMMAR]) == [""]


def test_a_dead_server_is_restarted_and_a_closed_one_is_not():
    with closing(Sandbox()) as sandbox:
        validate(sandbox, [VALID_GRAMMAR])
        sandbox._server.process.kill()
        sandbox._server.process.wait()
        assert validate(sandbox, [VALID_GRAMMAR]) == [""]
    assert sandbox._server.process.returncode is not None
    with pytest.raises(EngineError):
        validate(sandbox, [VALID_GRAMMAR])


def test_the_server_exits_with_a_parent_that_runs_no_cleanup():
    script = """
import os
from forerun.grammar.sandbox import Sandbox
sandbox = Sandbox()
sandbox.submit("validate_grammars", []).result()
print(sandbox._server.process.pid, flush=True)
input()
os._exit(0)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        server = psutil.Process(int(parent.stdout.readline()))
        parent.stdin.write(b"\n")
    wait_until(lambda: has_exited(server))
