"""The public port in front of mock replicas that crash or freeze."""

import asyncio
import contextlib
from types import SimpleNamespace

import httpx
import pytest
from aiohttp import web

from forerun.server.front import make_front, open_session
from forerun.server.keys import Keys
from forerun.server.origins import HostPolicy
from forerun.server.replicas import Fleet

KEYS = Keys("test-key")


class MockReplica:
    """Crashes on a request whose body is "crash", and sends no response while `running` is clear.

    With `answers_health_checks`, only its model process is frozen.
    """

    def __init__(self):
        self.name, self.ending, self.process = "replica", None, self
        self.bodies = []
        self.transports = set()
        self.running = asyncio.Event()
        self.running.set()
        self.answers_health_checks = False

    async def start(self):
        web_server = web.Server(self.handle_request, handler_cancellation=True)
        self.server = await asyncio.get_running_loop().create_server(web_server, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self.server.sockets[0].getsockname()[1]}"

    async def handle_request(self, request):
        self.transports.add(request.transport)
        if request.path == "/health" and self.answers_health_checks:
            return web.Response()
        if request.path != "/health" and request.headers.get("x-api-key") != KEYS.api:
            return web.Response(status=401)
        if body := await request.text():
            self.bodies.append(body)
        if body == "crash":
            self.kill()
        await self.running.wait()
        return web.json_response({"internal_states": [{}]})

    def close_sockets(self):
        self.server.close()
        for transport in self.transports:
            transport.abort()

    def kill(self):
        self.close_sockets()
        self.ending = "replica was killed"


@contextlib.asynccontextmanager
async def start_fleet(routable_count=2):
    """The mock router tries the first `routable_count` replicas in order."""
    replicas = [MockReplica(), MockReplica()]

    async def assign(forward_request, prompt):
        for replica in replicas[:routable_count]:
            if await forward_request(replica.url):
                return True
        return False

    async with asyncio.timeout(60), contextlib.AsyncExitStack() as stack:
        session = await stack.enter_async_context(open_session())
        for replica in replicas:
            await replica.start()
            stack.callback(replica.close_sockets)
        fleet = Fleet(replicas, SimpleNamespace(assign=assign), KEYS)

        def start_monitor(replica, timeout_seconds):
            stack.callback(asyncio.create_task(fleet.monitor_replica(replica, session, timeout_seconds)).cancel)

        transport = httpx.ASGITransport(make_front(fleet, session, KEYS, HostPolicy.from_settings({})))
        headers = {"x-api-key": KEYS.api}
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1", headers=headers) as client:
            yield client, replicas, start_monitor


@pytest.mark.parametrize("method", ["POST", "PUT"])  # aiohttp itself retries a PUT, and then fails to connect.
def test_a_request_that_kills_a_replica_is_not_replayed(method):
    async def run_test():
        async with start_fleet() as (client, replicas, _):
            assert (await client.post("/generate", content="first")).status_code == 200
            response = await client.request(method, "/generate", content="crash")
            assert response.status_code == 503 and "replica was lost" in response.text
            assert (await client.post("/generate", content="last")).status_code == 200
            assert [replica.bodies for replica in replicas] == [["first", "crash"], ["last"]]

    asyncio.run(run_test())


@pytest.mark.parametrize("routable_count", [2, 1], ids=["chosen by the router", "excluded by the router"])
def test_a_request_that_was_never_sent_goes_to_another_replica(routable_count):
    async def run_test():
        async with start_fleet(routable_count) as (client, replicas, _):
            replicas[0].close_sockets()
            assert (await client.post("/generate", content="request")).status_code == 200
            assert [replica.bodies for replica in replicas] == [[], ["request"]]

    asyncio.run(run_test())


def test_a_frozen_replica_is_killed_and_its_requests_fail():
    async def run_test():
        async with start_fleet() as (client, replicas, start_monitor):
            replicas[0].running.clear()
            request = asyncio.create_task(client.post("/generate", content="request"))
            while not replicas[0].bodies:
                await asyncio.sleep(0.001)
            start_monitor(replicas[0], timeout_seconds=0.05)
            assert (await request).status_code == 503
            assert replicas[0].ending and not replicas[1].bodies

    asyncio.run(run_test())


@pytest.mark.parametrize("answers_health_checks", [False, True], ids=["HTTP process", "model process"])
def test_a_frozen_replica_is_bypassed_but_misses_no_management_request(monkeypatch, answers_health_checks):
    monkeypatch.setattr("forerun.server.replicas._UNRESPONSIVE_SECONDS", {"/health": 0.01, "/get_load": 0.01})

    async def get_ranks(client):
        return [state["dp_rank"] for state in (await client.get("/server_info")).json()["internal_states"]]

    async def run_test():
        async with start_fleet() as (client, replicas, start_monitor):
            replicas[0].running.clear()
            replicas[0].answers_health_checks = answers_health_checks
            start_monitor(replicas[0], timeout_seconds=600)
            assert await get_ranks(client) == [1]
            assert (await client.post("/generate", content="request")).status_code == 200
            flush = asyncio.create_task(client.post("/flush_cache", content="flush"))
            while not replicas[0].bodies:
                await asyncio.sleep(0.001)
            assert not flush.done()
            replicas[0].running.set()
            assert (await flush).status_code == 200
            assert [replica.bodies for replica in replicas] == [["flush"], ["request", "flush"]]
            while await get_ranks(client) != [0, 1]:
                await asyncio.sleep(0.001)

    asyncio.run(run_test())
