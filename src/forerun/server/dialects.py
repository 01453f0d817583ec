"""How each family of routes words its errors and its streams."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from fastapi import Response
from starlette.types import Scope

from forerun.errors import NonFiniteLogitsError, RequestError
from forerun.server.serialization import iter_json

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}


@dataclass(frozen=True)
class Dialect:
    error: Callable[[int, str], dict[str, Any]]
    format_prefix: Callable[[Any], str]  # the text before an event's JSON
    farewell: str

    def iter_frame(self, event: Any) -> Iterator[str]:
        return chain((self.format_prefix(event),), iter_json(event), ("\n\n",))

    def frame(self, event: Any) -> str:
        return "".join(self.iter_frame(event))


def _openai_error(status: int, message: str) -> dict[str, Any]:
    """OpenAI's clients read the nested form, and SGLang's the flat one."""
    error = {
        "message": message,
        "type": ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error"),
        "param": None,
        "code": status,
    }
    return {"object": "error", **error, "error": error}


def _anthropic_error(status: int, message: str) -> dict[str, Any]:
    types = ERROR_TYPES | {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
    return {"type": "error", "error": {"type": types.get(status, "invalid_request_error"), "message": message}}


_OPENAI = Dialect(_openai_error, lambda event: "data: ", "data: [DONE]\n\n")
_ANTHROPIC = Dialect(_anthropic_error, lambda event: f"event: {event['type']}\ndata: ", "")


def dialect_of(scope: Scope) -> Dialect:
    return _ANTHROPIC if scope["path"].startswith("/v1/messages") else _OPENAI


def get_error_status(error: Exception) -> int:
    """Return the HTTP status for a `RequestError`, `QueueFullError` or `EngineError`."""
    if isinstance(error, NonFiniteLogitsError):
        return 500
    return 400 if isinstance(error, RequestError) else 503


def json_response(content: Any, status: int = 200) -> Response:
    return Response("".join(iter_json(content)), status, media_type="application/json")


def error_response(scope: Scope, status: int, message: str) -> Response:
    return json_response(dialect_of(scope).error(status, message), status)
