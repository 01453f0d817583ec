"""Several whole servers on this machine, each with devices of its own, behind one router."""

import asyncio
import contextlib
import logging
import math
import os
import socket
import sys
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import aiohttp

from forerun.api.watchdog import WatchdogTimer, get_heartbeat_timeout
from forerun.config.settings import OPTIONS
from forerun.errors import EngineError, LaunchError
from forerun.runtime.cgroups import apply_cpu_quota
from forerun.server.children import Child
from forerun.server.front import make_front, open_session
from forerun.server.keys import Keys
from forerun.server.listener import LOOPBACK, bind, url_of
from forerun.server.origins import HostPolicy
from forerun.server.router import Errand, Router
from forerun.server.run import serve

_ROUTER_SECONDS = 60
_HEALTH_PATH = "/health"  # answered by a replica's HTTP process
_LOAD_PATH = "/get_load"  # answered by its model process, between steps
# Seconds without a response on each path, after which other replicas are preferred.
_UNRESPONSIVE_SECONDS = {_HEALTH_PATH: 2.0, _LOAD_PATH: 5.0}
_PROBE_INTERVAL_SECONDS = 1.0

logger = logging.getLogger("forerun")


class Replica(Child):
    def __init__(self, index: int, given: dict[str, Any], cpus: list[int], keys: Keys) -> None:
        with bind(LOOPBACK, 0) as listener:
            self._address = listener.getsockname()
            self.url = url_of(*self._address)
            orders = {"given": given, "keys": asdict(keys), "listener": listener.fileno(), "cpus": cpus}
            super().__init__(f"replica {index}", "forerun.server.process", orders, [listener.fileno()])

    async def listens(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(self._address) == 0


class Fleet:
    """The replicas and their router, once they are all ready."""

    def __init__(self, replicas: Sequence[Replica], router: Router, keys: Keys) -> None:
        self._serving = dict(enumerate(replicas))
        self._router = router
        self._probe_headers = {"x-api-key": keys.api} if keys.api else {}
        self._overdue_probes: set[tuple[str, str]] = set()  # the replica's URL and the path

    @property
    def urls(self) -> dict[int, str]:
        """Not those of lost replicas, whose ports another program may have taken."""
        for rank, replica in list(self._serving.items()):
            if replica.ending:
                del self._serving[rank]
                logger.error("%s; replicas still serving: %d", replica.ending, len(self._serving))
        return {rank: replica.url for rank, replica in self._serving.items()}

    @property
    def responsive_urls(self) -> dict[int, str]:
        urls, unresponsive_urls = self.urls, {url for url, _ in self._overdue_probes}
        return {rank: url for rank, url in urls.items() if url not in unresponsive_urls} or urls

    @property
    def failure(self) -> str | None:
        if self._router.ending:
            return f"The {self._router.ending}"
        return None if self.urls else "Every replica is lost"

    async def assign(self, errand: Errand, prompt: str) -> None:
        async def unless_lost(url: str) -> bool:
            return url in self.responsive_urls.values() and await errand(url)

        if await self._router.assign(unless_lost, prompt):
            return
        # The router's circuit breaker excludes a replica for some seconds after it has become responsive again.
        for url in self.urls.values():
            if await unless_lost(url):
                return
        raise EngineError("No replica could take the request")

    async def monitor_replica(self, replica: Replica, session: aiohttp.ClientSession, timeout_seconds: float) -> None:
        """Kill `replica` if it leaves a health check unanswered for `timeout_seconds`, which fails its requests."""
        await asyncio.gather(
            self._probe_replica(replica, session, _HEALTH_PATH, timeout_seconds),
            # A step or a weight update may be slow, so only the replica's own watchdog ends its model process.
            self._probe_replica(replica, session, _LOAD_PATH, math.inf),
        )

    async def _probe_replica(
        self, replica: Replica, session: aiohttp.ClientSession, path: str, timeout_seconds: float
    ) -> None:
        timer = WatchdogTimer(timeout_seconds)
        while not replica.ending:
            probe = asyncio.create_task(_send_probe(session, replica.url + path, self._probe_headers))
            try:
                while not (await asyncio.wait([probe], timeout=timer.interval_seconds))[0]:
                    timer.count_interval()
                    if timer.elapsed_seconds > _UNRESPONSIVE_SECONDS[path]:
                        self._overdue_probes.add((replica.url, path))
                    if timer.expired:
                        logger.error("Killing %s: no health check response in %g s", replica.name, timeout_seconds)
                        replica.process.kill()
                        return
            finally:
                probe.cancel()
            timer.reset()
            self._overdue_probes.discard((replica.url, path))
            await asyncio.sleep(_PROBE_INTERVAL_SECONDS)

    def close(self) -> None:
        serving, self._serving = self._serving, {}
        for child in self._router, *serving.values():
            child.close()


async def serve_replicas(given: dict[str, Any], listener: socket.socket, keys: Keys) -> None:
    """Serves until a signal comes, or the router or the last replica is lost."""
    given = given | {"port": listener.getsockname()[1]}
    async with contextlib.AsyncExitStack() as stack:
        replicas = [
            stack.enter_context(contextlib.closing(Replica(index, own, cpus, keys)))
            for index, (own, cpus) in enumerate(share_out(given, physical_cores()))
        ]
        for replica in replicas:
            await _until(replica.listens, replicas)
        session = await stack.enter_async_context(open_session())
        router = stack.enter_context(contextlib.closing(Router([replica.url for replica in replicas], session)))
        await stack.enter_async_context(router.standing_in())
        await _until(router.ready, [router, *replicas], _ROUTER_SECONDS)
        logger.info("The router's own metrics are at %s", router.metrics_url)
        fleet = Fleet(replicas, router, keys)
        timeout_seconds = get_heartbeat_timeout(given.get("watchdog_timeout", OPTIONS["watchdog_timeout"].default))
        for replica in replicas:
            stack.callback(asyncio.create_task(fleet.monitor_replica(replica, session, timeout_seconds)).cancel)
        front = make_front(fleet, session, keys, HostPolicy.from_settings(given))
        await serve(front, listener, fleet, f"Serving {len(replicas)} replicas")


def share_out(given: dict[str, Any], cores: Sequence[list[int]]) -> list[tuple[dict[str, Any], list[int]]]:
    """Each replica's settings, and the CPUs that it keeps to; none, if there are too few cores to go round."""
    count, ranks = given["dp_size"], given.get("tp_size", 1)
    each = len(cores) // count
    thread_count = max(apply_cpu_quota(len(cores)) // (count * ranks), 1)
    shares = []
    for index in range(count):
        own, cpus = given | {"base_gpu_id": given.get("base_gpu_id", 0) + index * ranks}, []
        if "random_seed" in given:  # Otherwise unseeded requests would get the same answers from every replica.
            own["random_seed"] ^= index
        if each >= ranks * given.get("cpu_threads", 1):
            own.setdefault("cpu_threads", thread_count)
            cpus = [cpu for core in cores[index * each : (index + 1) * each] for cpu in core]
        shares.append((own, cpus))
    return shares


def physical_cores() -> list[list[int]]:
    """The logical CPUs of each core that this process may use, socket by socket. Only Linux tells."""
    if sys.platform != "linux":
        return []
    cores: dict[tuple[int, ...], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        place = (-1, cpu)
        with contextlib.suppress(OSError):  # Sandboxes hide it.
            place = int((topology / "physical_package_id").read_text()), int((topology / "core_id").read_text())
        cores.setdefault(place, []).append(cpu)
    return [cores[place] for place in sorted(cores)]


async def _send_probe(session: aiohttp.ClientSession, url: str, headers: dict[str, str]) -> None:
    """Return on any response or connection error: a replica whose engine has failed exits by itself."""
    with contextlib.suppress(aiohttp.ClientError):
        async with session.get(url, headers=headers):
            pass


async def _until(
    condition: Callable[[], Awaitable[bool]], children: Sequence[Child], seconds: float = math.inf
) -> None:
    timer = WatchdogTimer(seconds)
    while not await condition():
        if ending := next(filter(None, (child.ending for child in children)), None):
            raise LaunchError(f"{ending} during the launch; its lines above have the cause")
        if timer.expired:
            raise LaunchError(f"The router was not ready after {seconds} s")
        await asyncio.sleep(timer.interval_seconds)
        timer.count_interval()
