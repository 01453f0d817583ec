"""Two replicas behind the real router."""

import contextlib
import ipaddress
import json
import re
import socket
import sys

import anthropic
import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from forerun import Engine
from forerun.cli.main import main
from forerun.errors import LaunchError
from forerun.server.listener import MAX_BODY_BYTES
from forerun.server.replicas import share_out
from tests.api.scripted import eventually, ids
from tests.server.launch import ended, events, launched

KEY, ADMIN_KEY = "key-for-users", "key-for-admins"
ADMIN = {"x-api-key": ADMIN_KEY}
SEEDED = {"sampling_seed": 3, "max_new_tokens": 6, "ignore_eos": True}
PROMPT = {"text": "ab", "sampling_params": SEEDED}
LONG = {"text": "a", "sampling_params": {"ignore_eos": True, "max_new_tokens": 500, "n": 32}}
CHAT = {"model": "m", "max_tokens": 6, "messages": [{"role": "user", "content": "Hi"}]}


def check_listeners_and_keys(server, family, replicas):
    listeners = [c.laddr for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert len(listeners) == 6 and all(ipaddress.ip_address(address.ip).is_loopback for address in listeners)
    shown = server.log.read_text() + "".join(repr((process.cmdline(), process.environ())) for process in family)
    assert KEY not in shown and ADMIN_KEY not in shown

    with httpx.Client() as keyless:
        for url in server.url, *replicas:
            assert keyless.get(f"{url}/health").status_code == keyless.get(f"{url}/health_generate").status_code == 200
            for path in "/generate", "/v1/models", "/metrics", "/server_info":
                assert keyless.get(url + path).status_code == 401
            assert keyless.post(f"{url}/flush_cache", headers={"x-api-key": KEY}).status_code == 401
        router = next(child for child in family if "forerun.server.router" in child.cmdline())
        ports = {c.laddr.port for c in router.net_connections() if c.status == psutil.CONN_LISTEN}
        (port,) = (port for port in ports if f":{port}\n" not in server.log.read_text())  # not that of its metrics
        assert keyless.post(f"http://127.0.0.1:{port}/workers").status_code == 401


def check_requests_mean_the_same(client, replicas):
    def from_each(path, body):
        routed, *direct = (client.post(f"{url}{path}", json=body) for url in ("", *replicas))
        return routed.json(), *(reply.json() for reply in direct)

    # The router itself would drop or refuse something in each of these.
    biased = SEEDED | {"logit_bias": {str(ids("z")[0]): 100}, "stop_regex": "z{3}", "no_stop_trim": True}
    assert [
        [reply["text"] for reply in batch]
        for batch in from_each("/generate", {"text": ["a", "b"], "sampling_params": biased})
    ] == [["zzz", "zzz"]] * 3
    ask = CHAT | {"json_schema": {"const": 17}, "n": 11, "return_token_ids": True}
    routed, *direct = from_each("/v1/chat/completions", ask)
    assert routed["choices"][10]["token_ids"][:2] == ids("17") and all(
        r["choices"] == routed["choices"] for r in direct
    )
    with client.stream("POST", "/v1/chat/completions", json=ask | {"n": 1, "stream": True}) as response:
        assert "".join(event["choices"][0]["delta"].get("content") or "" for event in events(response)) == "17"
    with (
        anthropic.Anthropic(base_url=str(client.base_url), api_key=KEY) as other,
        other.messages.stream(**CHAT) as stream,
    ):
        assert stream.get_final_message().usage.output_tokens

    def cached(salt):
        return client.post("/generate", json=PROMPT | {"text": "abc" * 30, "cache_salt": salt}).json()["meta_info"][
            "cached_tokens"
        ]

    # With three tenants, two share a replica.
    assert [cached(salt) for salt in "xyzxyz"] == [0, 0, 0, 80, 80, 80]
    assert client.post("/flush_cache", headers=ADMIN).is_success and [cached(salt) for salt in "xyz"] == [0, 0, 0]

    for method, path, body in (
        ("POST", "/generate", "{"),
        ("POST", "/v1/messages", "[]"),
        ("GET", "/", ""),
        ("PUT", "/metrics", ""),
        ("GET", "/v1/models/a%2Fb?c", ""),
        ("GET", "/workers", ""),
    ):
        routed, direct = (client.request(method, url + path, content=body) for url in ("", replicas[0]))
        assert (routed.status_code, routed.text) == (direct.status_code, direct.text)
        assert routed.headers.keys() == direct.headers.keys()
    assert client.post("/generate", content=b" " * (MAX_BODY_BYTES + 1)).status_code == 413


def check_loads_and_aborts(client):
    def loads():
        return [load["num_running_reqs"] + load["num_waiting_reqs"] for load in client.get("/v1/loads").json()["loads"]]

    def aborted():
        families = text_string_to_metric_families(client.get("/metrics").text)
        (family,) = (family for family in families if family.name == "sglang:num_aborted_requests")
        return {sample.labels["dp_rank"]: sample.value for sample in family.samples}

    with contextlib.ExitStack() as stack:
        for count, stream in enumerate((True, False, False), 1):
            body = json.dumps(LONG | {"stream": stream, "sampling_params": LONG["sampling_params"] | {"n": 8}})
            head = f"POST /generate HTTP/1.1\r\nHost: x\r\nx-api-key: {KEY}\r\nContent-Type: application/json\r\n"
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", client.base_url.port)))
            connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            eventually(lambda count=count: sum(loads()) == 8 * count)
        assert sorted(loads()) == [8, 16]  # The same prompt stays on one replica until that is two ahead.
    eventually(lambda: sum(aborted().values()) == 24)
    assert sorted(aborted()) == ["0", "1"] and sorted(aborted().values()) == [8, 16]

    with client.stream("POST", "/generate", json=LONG | {"stream": True, "rid": "r"}) as response:
        assert client.post("/abort_request", json={"rid": "r"}, headers=ADMIN).is_success
        assert events(response)[-1]["meta_info"]["finish_reason"]["type"] == "abort"


def test_two_replicas_serve_as_one_outlive_a_loss_and_drain(folder, tmp_path):
    (tmp_path / "keys.yaml").write_text(f"api-key: {KEY}\nadmin-api-key: {ADMIN_KEY}\n")
    flags = ["--dp-size", "2", "--config", str(tmp_path / "keys.yaml"), "--enable-metrics"]
    with (
        launched(folder, *flags, "--speculative-algorithm", "NONE", "--max-total-tokens", "16384") as server,
        httpx.Client(base_url=server.url, headers={"x-api-key": KEY}, timeout=60) as client,
    ):
        front = psutil.Process(server.process.pid)
        family, processes = front.children(recursive=True), front.children()
        replicas = [url for _, url in sorted(re.findall(r"\[replica (\d)\].* at (http\S+)", server.log.read_text()))]
        check_listeners_and_keys(server, [front, *family], replicas)
        check_requests_mean_the_same(client, replicas)
        check_loads_and_aborts(client)
        update = {"model_path": str(folder), "weight_version": "v2"}
        assert client.post("/update_weights_from_disk", json=update, headers=ADMIN).json()["success"]
        assert [client.get(f"{url}/model_info").json()["weight_version"] for url in replicas] == ["v2", "v2"]
        info = client.get("/server_info").json()
        assert (info["dp_size"], info["port"], len(info["internal_states"])) == (2, client.base_url.port, 2)

        answer = client.post("/generate", json=PROMPT).json()["output_ids"]
        with client.stream(
            "POST", "/generate", json=LONG | PROMPT | {"sampling_params": LONG["sampling_params"], "stream": True}
        ) as response:
            (busy,) = (load["dp_rank"] for load in client.get("/get_load").json() if load["num_reqs"])
            processes[busy].suspend()
            eventually(lambda: len(client.get("/server_info").json()["internal_states"]) == 1, 60)
            assert client.post("/generate", json=PROMPT).json()["output_ids"] == answer
            processes[busy].kill()
            assert "replica was lost" in response.read().decode().split("\n\n")[-3]
        assert all(client.post("/generate", json=PROMPT).json()["output_ids"] == answer for _ in range(4))
        assert client.get("/health").is_success and f"replica {busy} was killed by signal 9" in server.log.read_text()

        (core,) = (child for child in processes[1 - busy].children() if "forerun.api.worker" in child.cmdline())
        core.suspend()  # Held still, it cannot finish before the signal arrives.
        with client.stream("POST", "/generate", json=PROMPT | {"stream": True}) as response:
            for process in *front.children(recursive=True), front:  # as systemd does
                process.terminate()
            eventually(lambda: "Finishing running requests" in server.log.read_text())
            core.resume()
            assert events(response)[-1]["output_ids"] == answer
        assert server.process.wait(30) == 0 and "Traceback" not in server.log.read_text()
        eventually(lambda: all(map(ended, family)))


def test_a_child_that_holds_its_interpreter_follows_a_killed_parent(tmp_path):
    (tmp_path / "stuck.py").write_text(
        "from forerun.server.children import read_orders\nread_orders()\nprint('busy', flush=True)\nsum(range(10**11))"
    )
    script = "from forerun.server.children import Child; child = Child('child', 'stuck', {}); input()"
    with psutil.Popen(
        [sys.executable, "-c", script], stdin=-1, stderr=-1, text=True, env={"PYTHONPATH": str(tmp_path)}
    ) as parent:
        assert parent.stderr.readline() == "[child] busy\n"
        family = parent.children(recursive=True)
        parent.kill()
    eventually(lambda: all(map(ended, family)))


def test_replicas_have_devices_and_seeds_of_their_own():
    cores = [[core, core + 5] for core in range(5)]
    (first, first_cpus), (second, second_cpus) = share_out({"dp_size": 2, "tp_size": 2, "random_seed": 7}, cores)
    assert (first_cpus, second_cpus) == ([0, 5, 1, 6], [2, 7, 3, 8])
    assert [(own["base_gpu_id"], own["cpu_threads"]) for own in (first, second)] == [(0, 1), (2, 1)]
    assert first["random_seed"] != second["random_seed"]
    assert [cpus for _, cpus in share_out({"dp_size": 2, "cpu_threads": 3}, cores)] == [[], []]


def test_an_engine_refuses_replicas(folder):
    with pytest.raises(LaunchError, match=r"dp_size .* forerun serve"):
        Engine(folder, dp_size=2, kernel_backend="torch")


def test_the_missing_extra_is_named(folder, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sglang_router", None)
    monkeypatch.setattr("forerun.cli.serve.prepare_process", lambda given: None)
    assert main(["serve", str(folder), "--dp-size", "2", "--port", "0"]) == 1
    assert "pip install 'forerun[router]'" in capsys.readouterr().err
