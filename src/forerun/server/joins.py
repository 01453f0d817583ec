"""The routes that concern every replica, and how the replicas' replies become one."""

import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from forerun.server.dialects import json_response
from forerun.server.keys import MANAGEMENT_PATHS

Replies = dict[int, Response]  # by the replica's number


def _first(replies: Replies) -> Response:
    return next(iter(replies.values()))


def _listed(field: str | None) -> Callable[[Replies], Response]:
    """The first reply, with every replica's entries in the list under `field`. With None, the reply is the list."""

    def join(replies: Replies) -> Response:
        bodies: dict[int, Any] = {rank: json.loads(bytes(reply.body)) for rank, reply in replies.items()}
        entries = [
            entry | {"dp_rank": rank} for rank, body in bodies.items() for entry in (body[field] if field else body)
        ]
        return json_response(bodies[min(bodies)] | {field: entries} if field else entries)

    return join


def _metrics(replies: Replies) -> Response:
    families: dict[str, Metric] = {}
    for rank, reply in replies.items():
        for family in text_string_to_metric_families(bytes(reply.body).decode()):
            joined = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            for sample in family.samples:
                joined.add_sample(sample.name, sample.labels | {"dp_rank": str(rank)}, sample.value)
    return Response(generate_latest(SimpleNamespace(collect=families.values)), media_type=CONTENT_TYPE_LATEST)


JOINS: dict[str, Callable[[Replies], Response]] = {
    **dict.fromkeys(MANAGEMENT_PATHS, _first),
    **dict.fromkeys(("/server_info", "/get_server_info"), _listed("internal_states")),
    "/v1/loads": _listed("loads"),
    "/get_load": _listed(None),
    "/metrics": _metrics,
}
