"""Refusing requests that a web page of another site makes through a user's browser: DNS rebinding and CSRF."""

import ipaddress
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from forerun.api import checks
from forerun.config.settings import OPTIONS
from forerun.server.dialects import error_response
from forerun.server.keys import MANAGEMENT_PATHS, Keys

_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")
_UNSAFE_GET_PATHS = (*MANAGEMENT_PATHS, "/health_generate")


@dataclass(frozen=True)
class HostPolicy:
    is_loopback: bool
    local_names: frozenset[str]
    allowed_hosts: frozenset[str]

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        host = settings.get("host", OPTIONS["host"].default).strip("[]").lower()
        address, machine_name = _parse_address(host), socket.gethostname().lower()
        return cls(
            is_loopback=address.is_loopback if address else host == "localhost",
            local_names=frozenset((*_LOCAL_NAMES, host, machine_name, f"{machine_name}.local")),
            allowed_hosts=frozenset(name.removesuffix(".") for name in settings.get("allowed_hosts") or ()),
        )

    def allows_host(self, name: str) -> bool:
        """Whether `name` is known to be this server's. An IP address is always allowed: it cannot be rebound."""
        if name in self.local_names or name.endswith(".localhost") or _parse_address(name):
            return True
        return not self.allowed_hosts.isdisjoint((name, "*"))


class OriginCheck:
    """Middleware. It precedes routing, so it covers every route."""

    def __init__(self, app: ASGIApp, hosts: HostPolicy, keys: Keys) -> None:
        self._app = app
        self._hosts = hosts
        self._has_api_key = keys.api is not None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if self._is_unknown_host(headers):
            message = (
                f"The Host header {checks.shown(headers['host'])} is not a known name of this server. "
                "Add the name to --allowed-hosts, or set --api-key"
            )
        elif self._is_cross_origin(scope, headers):
            message = (
                "This route refuses a browser's request that is not known to come from the server's own pages. "
                "Send an Authorization: Bearer header or, behind a proxy, add the public name to --allowed-hosts"
            )
        else:
            await self._app(scope, receive, send)
            return
        await error_response(scope, 403, message)(scope, receive, send)

    def _is_unknown_host(self, headers: Headers) -> bool:
        # A rebound page has no key: a browser stores a password under the host name for which it was entered.
        if self._has_api_key or not headers.get("host"):
            return False
        # Beyond loopback, other programs use names that the server cannot know, such as a Kubernetes service's.
        is_checked = self._hosts.is_loopback or _is_browser(headers)
        return is_checked and not self._hosts.allows_host(_get_host_name(headers["host"]))

    def _is_cross_origin(self, scope: Scope, headers: Headers) -> bool:
        is_get = scope["method"] in ("GET", "HEAD")
        if is_get and scope["path"] not in _UNSAFE_GET_PATHS:
            return False
        if _requires_preflight(headers, scope["path"]):
            return False
        if site := headers.get("sec-fetch-site"):
            return site not in ("same-origin", "none")
        # Browsers send Sec-Fetch-Site only to HTTPS and loopback URLs, and no Origin with a link or an image.
        if "origin" not in headers:
            return is_get and _is_browser(headers)
        authority = headers["origin"].lower().partition("://")[2]
        is_same_origin = authority == headers.get("host", "").lower()
        return not is_same_origin and _get_host_name(authority) not in self._hosts.allowed_hosts


def _requires_preflight(headers: Headers, path: str) -> bool:
    """A page can send these headers only after a CORS preflight, which this server never grants.

    Desktop applications and browser extensions are exempt from CORS, and send them with an Origin of their own.
    A browser adds a stored Basic password by itself, so that proves nothing. Management routes do not rely on the
    content type, since a proxy that grants CORS for generation would open them too.
    """
    is_json = headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
    return (
        (is_json and path not in MANAGEMENT_PATHS)
        or headers.get("authorization", "").partition(" ")[0].lower() == "bearer"
        or "x-api-key" in headers
    )


def _is_browser(headers: Headers) -> bool:
    """The User-Agent of every major browser contains "Gecko". "Mozilla" would also match PowerShell's."""
    return "origin" in headers or "sec-fetch-site" in headers or "Gecko" in headers.get("user-agent", "")


def _get_host_name(authority: str) -> str:
    name = authority[1:].partition("]")[0] if authority.startswith("[") else authority.partition(":")[0]
    return name.lower().removesuffix(".")


def _parse_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
