"""The whole command, with real processes and a tiny model."""

import json
import sys
from pathlib import Path

import psutil
import pytest

from forerun.bench.lineup import Lineup, Llama
from forerun.bench.prompts import SAMPLES, read_prompts
from forerun.bench.servers import serve
from forerun.bench.workload import Room, Sweep, plan
from forerun.cli.main import main
from forerun.errors import LaunchError
from tests.tiny import save_model

# Speaks as llama-server does, and spins a thread whenever it is allowed to run.
SPINNING_SERVER = """
import http.server, json, sys, threading

class Handler(http.server.BaseHTTPRequestHandler):
    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.reply(404 if self.path == "/server_info" else 200, '{"data": [{"id": "m", "owned_by": "llamacpp"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        usage = {"prompt_tokens": 3, "completion_tokens": body["max_tokens"]}
        event = {"choices": [{"text": "a", "finish_reason": "length"}], "usage": usage}
        self.reply(200 if body["cache_prompt"] is False else 400, f"data: {json.dumps(event)}\\n\\n")

threading.Thread(target=exec, args=("while True: pass",), daemon=True).start()
http.server.HTTPServer((sys.argv[2], int(sys.argv[4])), Handler).serve_forever()
"""


def children(word):
    found = []
    for child in psutil.Process().children(recursive=True):
        if child.status() != psutil.STATUS_ZOMBIE and word in " ".join(child.cmdline()):
            found.append(child)
    return found


def test_an_idle_server_is_frozen_and_is_stopped_at_the_end():
    (stage,) = plan(Sweep(max_new_tokens=7), read_prompts(SAMPLES), None)
    with serve([sys.executable, "-c", SPINNING_SERVER]) as server:
        (process,) = children("llamacpp")
        assert server.run(stage.waves[0])[0].events[-1][1] == 7
        assert not server.flush()
        with pytest.raises(psutil.TimeoutExpired):
            process.wait(0.3)
        assert process.status() == psutil.STATUS_STOPPED
    assert not process.is_running()


def test_a_server_that_fails_to_start_is_quoted():
    with pytest.raises(LaunchError, match="no such model"), serve([sys.executable, "-c", "exit('no such model')"]):
        pass


def test_the_standard_comparison_with_llama_cpp():
    shared = {"model_path": "m", "speculative_draft_model_path": "d"}
    llama = Llama(Path("llama-server"), Path(__file__), Path("d.gguf"))
    entries = Lineup(shared, Room(4, 500, 1500), {"device": "cpu", "cpu_threads": 3}, llama).entries([])
    peers, ours = entries[:3], entries[3:]
    assert [entry.rival for entry in ours] == [entry.name for entry in peers]
    assert all("--parallel 4 --ctx-size 2000 --kv-unified --threads 3" in entry.description for entry in peers)
    assert ["draft_model_path=d" in entry.description for entry in ours] == [False, False, True]
    assert [entry.simulates for entry in ours] == [False, True, True]


def test_quantised_targets_meet_their_own_files():
    files = ("int8", Path(__file__)), ("int4", SAMPLES)
    llama = Llama(Path("llama-server"), None, None, files)
    entries = Lineup({"model_path": "m"}, Room(1, 500, 500), {"device": "cpu", "cpu_threads": 3}, llama).entries([])
    for (format, file), peer, ours in zip(files, entries[::2], entries[1::2], strict=True):
        assert str(file) in peer.description and "--spec" not in peer.description
        assert (ours.rival, ours.description) == (peer.name, f"server model_path=m quantization={format}")


@pytest.mark.parametrize(("device", "limited"), [("cuda", True), ("cpu", False)])
def test_contestants_leave_each_other_room_on_a_gpu(device, limited):
    entries = Lineup({"model_path": "m"}, Room(4, 500, 1500), {"device": device}).entries([])
    assert ["max_total_tokens=1500" in entry.description for entry in entries] == [limited] * 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_model(folder, tokenizer=True)
    return str(folder)


def bench(tmp_path, *words):
    quick = ["--kernel-backend=torch", "--device=cpu", "--cpu-threads=1", "--rounds=1", "--skip-server-warmup"]
    assert main(["bench", *words, *quick, "--warm-up-tokens", "2", "--json", str(tmp_path / "r.json")]) == 0
    assert not children("spawn_main") and not children("forerun serve")
    return json.loads((tmp_path / "r.json").read_text())


def test_the_engine_the_server_and_transformers_do_the_same_work(model, tmp_path, capsys):
    contestants = ["--transformers", "--engine", "plain=--speculative-algorithm NONE", "--server", "default"]
    work = ["--tasks", "chat", "math", "--streams", "1", "2", "--max-new-tokens", "8", "--ignore-eos"]
    document = bench(tmp_path, model, *contestants, *work)
    rows = document["results"]
    assert [(row["contestant"], row["tokens"]) for row in rows] == [
        ("transformers", 16),
        ("plain", 16),
        ("default", 16),
    ] * 2
    assert [list(row["tasks"]) for row in rows[::3]] == [["chat", "math"], ["mixed"]]
    assert [row["tokens_per_step"] for row in rows[:2]] == [1, 1] and rows[2]["tokens_per_step"] >= 1
    assert rows[1]["weight_bytes"] == rows[2]["weight_bytes"] == pytest.approx(rows[0]["weight_bytes"], rel=0.02)
    assert all(row["total_rate"] > 0 and (row["peak_bytes"] or not psutil.LINUX) for row in rows)
    assert document["command"].startswith("forerun bench") and "decode by task" in capsys.readouterr().out


def test_dummy_weights_at_a_simulated_length(tmp_path):
    save_model(tmp_path / "m")
    flags = ["--load-format", "dummy", "--context", "30", "--simulate", "3", "--max-new-tokens", "13"]
    (row,) = bench(tmp_path, str(tmp_path / "m"), *flags, "--engine", "self=--speculative-algorithm SELF")["results"]
    assert (row["simulated_length"], row["tokens_per_step"]) == pytest.approx((3, 3))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--gguf", "x"], "needs both"),
        (["--streams", "0"], "--streams: must be"),
        (["--tasks", "poetry"], "no task 'poetry'"),
        (["--json", "no/such/folder.json"], "cannot write"),
        (["--context", "9", "--engine", "a", "--engine", "a"], "two contestants"),
        (["--context", "9", "--engine", "a=--page-sise 1"], "did you mean --page-size"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(model, capsys, words, message):
    assert main(["bench", model, *words]) == 1
    assert message in capsys.readouterr().err


def test_a_key_is_refused_and_not_shown(capsys):
    assert main(["bench", "any", "--api-key", "made-up"]) != 0
    error = capsys.readouterr().err
    assert "takes no key" in error and "made-up" not in error
