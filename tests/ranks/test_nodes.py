"""Two machines, played by two `forerun serve` on the loopback."""

import contextlib
import shutil
import socket
import subprocess
import sys

import httpx
import psutil

from forerun.config.settings import flag
from tests import tiny
from tests.api.scripted import eventually
from tests.engine.driving import PINNED_TREE
from tests.ranks import checks
from tests.server.launch import SERVING, ended, pause_processes

# On Linux all of 127/8 is the loopback, so this shows that rank 0 listens where it is told.
ADDRESS = "127.0.0.2" if sys.platform == "linux" else "127.0.0.1"


@contextlib.contextmanager
def two_nodes(tmp_path, *each):
    """The second starts first. Gives each one's process and log."""
    with socket.create_server((ADDRESS, 0)) as free:
        shared = checks.EXACT | {"tp_size": 2, "nnodes": 2, "dist_init_addr": f"{ADDRESS}:{free.getsockname()[1]}"}
    nodes = []
    with contextlib.ExitStack() as stack:
        for node_rank in 1, 0:
            settings = shared | {"node_rank": node_rank, "host": ADDRESS, "port": 0} | each[node_rank]
            flags = [
                flag(name if value else f"no_{name}") if isinstance(value, bool) else f"{flag(name)}={value}"
                for name, value in settings.items()
            ]
            log = tmp_path / f"{node_rank}.log"
            sink = stack.enter_context(log.open("w"))
            process = stack.enter_context(
                subprocess.Popen([sys.executable, "-m", "forerun", "serve", *flags], stderr=sink)
            )
            stack.callback(process.kill)
            nodes.insert(0, (process, log))
        yield nodes


def test_two_machines_serve_with_a_learned_draft_until_rank_0_is_killed(tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    tiny.save_model(here / "target")
    tiny.save_disturbed(here / "target", here / "draft")
    shutil.copytree(here, there)
    expected = checks.one_rank(here / "target")
    # A planner would rarely run a draft for so small a model.
    drafting = PINNED_TREE | {"speculative_draft_model_quantization": "unquant", "watchdog_timeout": 30}
    each = [
        drafting | {"model_path": root / "target", "speculative_draft_model_path": root / "draft"}
        for root in (here, there)
    ]
    with two_nodes(tmp_path, *each) as ((server, log), (follower, follower_log)):
        eventually(lambda: server.poll() is not None or SERVING.search(log.read_text()), 300)
        found = SERVING.search(log.read_text())
        assert found, log.read_text()
        ranks = [psutil.Process(node.pid).children()[0] for node in (server, follower)]
        checks.check_listens_only_on([psutil.Process(server.pid), ranks[0]], ADDRESS)
        checks.check_listens_only_on([psutil.Process(follower.pid), ranks[1]], "127.0.0.1")

        with httpx.Client(base_url=found[1], timeout=60) as client:

            def generate(**body):
                return client.post("/generate", json=body).raise_for_status().json()

            checks.check_close(generate, expected)
            checks.check_same_tokens(generate, "NGRAM", "STANDALONE")

            pause_processes(ranks, seconds=6.5)  # The heartbeat timeout is 6 s.
            for process in follower, *ranks:
                process.terminate()
            eventually(lambda: "for node 0 to shut down" in follower_log.read_text())
            assert generate(input_ids=[1], sampling_params={"max_new_tokens": 1})["output_ids"]

        ranks[0].kill()
        assert server.wait(30) == follower.wait(30) == 1
        assert "the process of rank 0 was killed by signal 9" in log.read_text().splitlines()[-1]
        assert "rank 0 was lost" in follower_log.read_text().splitlines()[-1]
        assert all(map(ended, ranks))


def test_a_launch_error_on_another_machine_is_shown_on_both(tmp_path):
    tiny.save_model(tmp_path / "model")
    with two_nodes(tmp_path, {"model_path": tmp_path / "model"}, {"model_path": tmp_path / "absent"}) as nodes:
        for process, log in nodes:
            assert process.wait(120) == 1
            assert f"Rank 1: {tmp_path / 'absent'} is not a folder" in log.read_text().splitlines()[-1]
            assert "Traceback" not in log.read_text()
