"""The HTTP routes."""

import asyncio
import time
from collections.abc import Callable
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any, Protocol

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from forerun import __version__
from forerun.api import checks
from forerun.api.answer import Answer, Piece
from forerun.api.frontend import Frontend
from forerun.api.lazy import BATCH_VALUES, LazyList
from forerun.api.pump import MAX_FLUSH_WAIT
from forerun.errors import RequestError
from forerun.server import anthropic, bodies, tokens
from forerun.server.dialects import dialect_of, json_response
from forerun.server.generate import GenerateRequest
from forerun.server.guards import add_guards
from forerun.server.keys import Keys
from forerun.server.metrics import Metrics
from forerun.server.openai import CompletionRequest
from forerun.server.openai_chat import ChatRequest
from forerun.server.origins import HostPolicy
from forerun.server.preparation import JsonRoute, Preparer, prepare_request
from forerun.server.responses import EventStream, build_json_response, tied_to_client
from forerun.server.unsupported import reject_prompt_fields

MAX_LOGPROBS = 1 << 23  # in one response; each takes about 12 bytes until it is sent
MAX_PATH_LENGTH = 4096

PLAYGROUND = {
    "/": ("index.html", "text/html"),
    "/playground.js": ("playground.js", "text/javascript"),
    "/playground.css": ("playground.css", "text/css"),
}
PLAYGROUND_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


class Exchange(Protocol):
    """A checked request in one of the formats, which knows how to word its reply."""

    answers: list[Answer]
    streaming: bool

    def whole(self, pieces: list[Piece]) -> Any: ...

    def events(self, piece: Piece) -> list[Any]: ...


def make_app(frontend: Frontend, keys: Keys) -> FastAPI:
    app = FastAPI(
        title="Forerun",
        version=__version__,
        docs_url=None,  # FastAPI's documentation pages load scripts from other sites.
        redoc_url=None,
        responses={
            "4XX": {"description": "The request is refused"},
            503: {"description": "The engine is full or lost"},
        },
    )
    app.router.route_class = JsonRoute
    app.state.preparer = Preparer()
    add_guards(app, keys, HostPolicy.from_settings(frontend.settings))
    _add_generation(app, frontend)
    _add_tokenising(app, frontend)
    _add_information(app, frontend)
    _add_monitoring(app, frontend)
    _add_management(app, frontend, keys)
    for path, (name, media_type) in PLAYGROUND.items():
        _add_file(app, path, files("forerun.server").joinpath("playground", name).read_bytes(), media_type)
    return app


async def respond(frontend: Frontend, http: Request, body: bodies.Body, read: Callable[[], Exchange]) -> Response:
    """`read` checks and tokenises the request."""
    exchange = await prepare_request(http, body, read)
    generation = frontend.dispatcher.submit(exchange.answers, exchange.streaming, MAX_LOGPROBS)
    if exchange.streaming:
        return EventStream(generation, exchange.events, dialect_of(http.scope))
    with tied_to_client(generation, http.receive):
        pieces = await generation.async_whole()
    return await build_json_response(exchange.whole(pieces))


async def _stats(frontend: Frontend) -> dict[str, Any]:
    return await asyncio.wrap_future(frontend.dispatcher.stats())


def _add_generation(app: FastAPI, frontend: Frontend) -> None:
    @app.post("/v1/chat/completions")
    async def chat_completions(body: bodies.ChatBody, http: Request) -> Response:
        return await respond(frontend, http, body, lambda: ChatRequest(frontend, body))

    @app.post("/v1/completions")
    async def completions(body: bodies.CompletionBody, http: Request) -> Response:
        return await respond(frontend, http, body, lambda: CompletionRequest(frontend, body))

    @app.post("/v1/messages")
    async def messages(body: bodies.MessagesBody, http: Request) -> Response:
        return await respond(frontend, http, body, lambda: anthropic.MessagesRequest(frontend, body))

    @app.post("/generate")
    @app.put("/generate")
    async def generate(body: bodies.GenerateBody, http: Request) -> Response:
        return await respond(frontend, http, body, lambda: GenerateRequest(frontend, body))


def _add_tokenising(app: FastAPI, frontend: Frontend) -> None:
    async def run_handler(handler: Callable[[Frontend, Any], Any], body: bodies.Body, http: Request) -> Response:
        reject_prompt_fields(body)
        content = await prepare_request(http, body, lambda: handler(frontend, body))
        if body.count_sequences() > 1:  # Every list in the response has one item for each prompt.
            content |= {name: LazyList(value, BATCH_VALUES) for name, value in content.items() if type(value) is list}
        return await build_json_response(content)

    @app.post("/tokenize")
    @app.post("/v1/tokenize", include_in_schema=False)
    async def tokenize(body: bodies.TokenizeBody, http: Request) -> Response:
        return await run_handler(tokens.tokenize, body, http)

    @app.post("/detokenize")
    @app.post("/v1/detokenize", include_in_schema=False)
    async def detokenize(body: bodies.DetokenizeBody, http: Request) -> Response:
        return await run_handler(tokens.detokenize, body, http)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(body: bodies.CountTokensBody, http: Request) -> Response:
        return await run_handler(anthropic.count_tokens, body, http)


def _add_information(app: FastAPI, frontend: Frontend) -> None:
    name = frontend.settings["served_model_name"]
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "forerun",
        "root": name,
        "parent": None,
        "max_model_len": frontend.ready.context_length,
    }

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{model:path}")
    async def model(model: str) -> Response:
        if model != name:
            raise HTTPException(404, f"There is no model {checks.shown(model)}; this server has {name}")
        return json_response(card)

    @app.get("/server_info")
    @app.get("/get_server_info", include_in_schema=False)
    async def server_info() -> Response:
        return json_response(frontend.server_info(await _stats(frontend)))

    @app.get("/model_info")
    @app.get("/get_model_info", include_in_schema=False)
    async def model_info() -> Response:
        return json_response(frontend.model_info())


def _add_monitoring(app: FastAPI, frontend: Frontend) -> None:
    @app.get("/health")
    @app.get("/ready")
    async def health() -> Response:
        frontend.dispatcher.probe()
        return Response()

    @app.get("/health_generate")
    async def health_generate() -> Response:
        # A busy engine is under the watchdog already, and a trial would wait in its queue.
        if not frontend.dispatcher.busy:
            await frontend.dispatcher.submit(frontend.trial(), streaming=False).async_whole()
        return Response()

    async def load() -> dict[str, Any]:
        stats, pool = await _stats(frontend), frontend.ready.pool_tokens
        counts = {name: stats[name] for name in ("num_running_reqs", "num_waiting_reqs", "num_used_tokens")}
        used = stats["num_used_tokens"]
        return {
            "dp_rank": 0,
            **counts,
            "num_total_tokens": used,
            "max_total_num_tokens": pool,
            "token_usage": used / pool,
        }

    @app.get("/v1/loads")
    async def loads() -> Response:
        now = datetime.now(UTC).isoformat()
        return json_response({"timestamp": now, "version": app.version, "loads": [await load()]})

    @app.get("/get_load")
    async def get_load() -> Response:
        now = await load()
        older = {"num_reqs": now["num_running_reqs"] + now["num_waiting_reqs"], "num_tokens": now["num_total_tokens"]}
        return json_response([now | older])

    recorded = frontend.dispatcher.observer = Metrics(frontend) if frontend.settings["enable_metrics"] else None

    @app.get("/metrics")
    async def metrics() -> Response:
        if recorded is None:
            raise HTTPException(404, "Metrics are off; start the server with --enable-metrics")
        return Response(recorded.exposition(await _stats(frontend)), media_type=CONTENT_TYPE_LATEST)


def _add_management(app: FastAPI, frontend: Frontend, keys: Keys) -> None:
    @app.get("/flush_cache")
    @app.post("/flush_cache")
    async def flush_cache(timeout: float = 0.0) -> Response:
        if await asyncio.wrap_future(frontend.dispatcher.flush(checks.number("timeout", timeout, 0, MAX_FLUSH_WAIT))):
            return PlainTextResponse("Cache flushed.\n")
        raise RequestError("The cache was not flushed, because requests are running")

    @app.post("/abort_request")
    async def abort_request(body: bodies.AbortBody) -> Response:
        if not (body.rid or body.abort_all):
            raise RequestError("Give rid, or set abort_all")
        frontend.dispatcher.abort_named(None if body.abort_all else body.rid)
        return Response()

    @app.post("/update_weights_from_disk")
    async def update_weights_from_disk(body: bodies.WeightsBody) -> Response:
        if keys.admin is None:
            raise HTTPException(403, "Weights can be replaced over HTTP only if the server has an --admin-api-key")
        done = frontend.update_weights(checks.text("model_path", body.model_path, MAX_PATH_LENGTH), body.weight_version)
        if body.abort_all_requests:
            frontend.dispatcher.abort_named(None)
        await asyncio.wrap_future(done)
        return json_response({"success": True, "message": "The weights were updated", "num_paused_requests": 0})


def _add_file(app: FastAPI, path: str, content: bytes, media_type: str) -> None:
    @app.get(path, include_in_schema=False)
    async def file() -> Response:
        return Response(content, media_type=media_type, headers=PLAYGROUND_HEADERS)
