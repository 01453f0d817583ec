"""`forerun serve`: a model behind OpenAI's, Anthropic's and SGLang's HTTP routes."""

import asyncio
from importlib.util import find_spec

from forerun.api.hosts import follow
from forerun.config.flags import make_parser, parse
from forerun.config.given import check_given
from forerun.config.settings import OPTIONS, SERVER_QUEUE
from forerun.errors import LaunchError
from forerun.runtime.host_memory import check_resource_limits
from forerun.server.keys import Keys
from forerun.server.listener import bind
from forerun.server.process import defer_sigterm, prepare_process, serve_model


def run(argv: list[str]) -> int:
    typed, _ = parse(make_parser("forerun serve", "Serve a model over HTTP."), argv)
    given = {"max_queued_requests": SERVER_QUEUE} | check_given(typed)
    keys = Keys(typed.get("api_key"), typed.get("admin_api_key"))
    check_resource_limits()
    prepare_process(given)
    if given.get("node_rank"):
        follow(given, on_ready=defer_sigterm)
        return 0
    with bind(*(given.get(name, OPTIONS[name].default) for name in ("host", "port"))) as listener:
        keys.warn_if_exposed(listener.getsockname()[0])
        if given.get("dp_size", 1) == 1:
            serve_model(given, listener, keys)
        elif find_spec("sglang_router") is None:
            raise LaunchError("--dp-size needs sglang-router: pip install 'forerun[router]'")
        else:
            from forerun.server.replicas import serve_replicas

            asyncio.run(serve_replicas(given, listener, keys))
    return 0
