"""What stands before the routes: browser checks, keys, upload limits, and one format for every error."""

import base64
import contextlib
import hmac
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from forerun.errors import EngineError, QueueFullError, RequestError
from forerun.server.dialects import error_response, get_error_status
from forerun.server.keys import MANAGEMENT_PATHS, Keys
from forerun.server.origins import HostPolicy, OriginCheck
from forerun.server.uploads import UploadLimits


def add_guards(app: FastAPI, keys: Keys, hosts: HostPolicy) -> None:
    def handle(kind: type[Exception], explain: Callable[[Any], tuple[int, str]]) -> None:
        async def handler(request: Request, error: Exception) -> Response:
            status, message = explain(error)
            response = error_response(request.scope, status, message)
            if isinstance(error, HTTPException):
                response.headers.update(error.headers or {})
            return response

        app.add_exception_handler(kind, handler)

    app.add_middleware(UploadLimits)
    if keys.api or keys.admin:
        app.add_middleware(KeyCheck, keys)
    app.add_middleware(OriginCheck, hosts, keys)
    for error_class in RequestError, QueueFullError, EngineError:
        handle(error_class, lambda error: (get_error_status(error), str(error)))
    handle(RequestValidationError, lambda error: (400, _explain(error)))
    handle(HTTPException, lambda error: (error.status_code, error.detail))
    handle(ClientDisconnect, lambda error: (400, "The body was cut off"))
    handle(Exception, lambda error: (500, "The server failed on this request; its log has the cause"))


async def departure(receive: Receive) -> None:
    """Returns when the client has left."""
    while (await receive())["type"] != "http.disconnect":
        pass


class KeyCheck:
    """It stands before routing, so a new route is closed unless it is listed as open. No body is read without a key."""

    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        managing = path in MANAGEMENT_PATHS
        wanted = self._keys.opening(path)
        offered = _offered(Headers(scope=scope), from_browser=not managing)
        if wanted is None or any(hmac.compare_digest(key, wanted.encode()) for key in offered):
            await self._app(scope, receive, send)
            return
        needed = "admin key" if managing and self._keys.admin else "API key"
        response = error_response(scope, 401, f"Unauthorized: send the {needed} as Authorization: Bearer KEY")
        # For the playground, a browser asks for the key as a password, and then sends it with each request.
        response.headers["WWW-Authenticate"] = 'Basic realm="The API key, as the password"' if path == "/" else "Bearer"
        await response(scope, receive, send)


def _offered(headers: Headers, from_browser: bool) -> list[bytes]:
    scheme, _, value = headers.get("authorization", "").encode("latin-1").partition(b" ")
    keys = [headers.get("x-api-key", "").encode("latin-1")]
    if scheme.lower() == b"bearer":
        keys.append(value.strip())
    elif scheme.lower() == b"basic" and from_browser:
        with contextlib.suppress(ValueError):
            keys.append(base64.b64decode(value).partition(b":")[2])
    return keys


def _explain(error: RequestValidationError) -> str:
    problems = error.errors()
    first = problems[0]
    if first["type"] == "json_invalid":
        return f"The body is not valid JSON: {first['ctx']['error']} at character {first['loc'][1]}"
    if len(first["loc"]) == 1 and first["type"] == "value_error":
        return f"The body is not valid: {first['ctx']['error']}"
    if len(first["loc"]) == 1:
        return "The body must be a JSON object, sent with Content-Type: application/json"
    field = first["loc"][1]
    # A field that may have several types has a problem for each.
    reasons = dict.fromkeys(problem["msg"] for problem in problems if problem["loc"][1] == field)
    return f"{field}: {', or '.join(reason[0].lower() + reason[1:] for reason in reasons)}"
