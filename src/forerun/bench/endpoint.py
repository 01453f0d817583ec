"""Any OpenAI-compatible server as a contestant."""

import asyncio
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import httpx

from forerun.bench.contestant import Profile
from forerun.bench.figures import Trace
from forerun.bench.workload import Wave
from forerun.errors import EngineError, RequestError

Dialect = Literal["sglang", "llama.cpp", "openai"]  # Forerun speaks SGLang's
Line = tuple[float, str]  # seconds since the wave began, and a line of the reply

_TIMEOUT = httpx.Timeout(1800, connect=10)  # the last of many long prompts can wait that long for a CPU

# Each turns the server's default filters off, and asks for running token counts and the number of steps.
_EXTRAS: dict[Dialect, dict[str, Any]] = {
    "sglang": {
        "top_k": -1,
        "min_p": 0,
        "repetition_penalty": 1,
        "return_spec_tokens_details": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    },
    "llama.cpp": {"top_k": 0, "min_p": 0, "repeat_penalty": 1, "cache_prompt": False, "timings_per_token": True},
    "openai": {},
}


class Endpoint:
    def __init__(self, url: str, known: Profile | None = None) -> None:
        """`known` stands in where the server says nothing of itself."""
        self._url = url.rstrip("/").removesuffix("/v1")
        with self._talking():
            model = self._call("GET", "/v1/models").raise_for_status().json()["data"][0]
            info = self._call("GET", "/server_info")
            self._model = model["id"]
            self._profile = Profile.from_server_info(info.json()) if info.is_success else known or Profile()
        self._dialect: Dialect = (
            "sglang" if info.is_success else "llama.cpp" if model.get("owned_by") == "llamacpp" else "openai"
        )

    def _call(self, method: str, path: str) -> httpx.Response:
        return httpx.request(method, self._url + path, timeout=_TIMEOUT, trust_env=False)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL, json.JSONDecodeError, LookupError, TypeError) as error:
            raise EngineError(f"{self._url} does not answer as an OpenAI-compatible server: {error!r}") from None

    def run(self, wave: Wave) -> list[Trace]:
        async def together() -> list[list[Line]]:
            limits = httpx.Limits(max_connections=None)
            async with httpx.AsyncClient(
                base_url=self._url, timeout=_TIMEOUT, limits=limits, trust_env=False
            ) as client:
                began = time.perf_counter()
                return await asyncio.gather(*(self._stream(client, wave, i, began) for i in range(len(wave.prompts))))

        with self._talking():
            return [read_stream(lines, self._dialect) for lines in asyncio.run(together())]

    async def _stream(self, client: httpx.AsyncClient, wave: Wave, index: int, began: float) -> list[Line]:
        """Lines are only stamped here. Parsing them now would take a core from the server."""
        prompt = wave.prompts[index]
        body = {
            "model": self._model,
            **({"messages": prompt.messages} if prompt.messages else {"prompt": prompt.ids}),
            "max_tokens": wave.max_new_tokens,
            "temperature": wave.temperature,
            "top_p": wave.top_p,
            "seed": wave.seed + index,
            "stream": True,
            "stream_options": {"include_usage": True},
            **({"ignore_eos": True} if wave.ignore_eos else {}),
            **_EXTRAS[self._dialect],
        }
        route = "/v1/chat/completions" if prompt.messages else "/v1/completions"
        async with client.stream("POST", route, json=body) as response:
            if not response.is_success:
                await response.aread()
                raise RequestError(f"{route} answered {response.status_code}: {response.text:.300}")
            return [(time.perf_counter() - began, line) async for line in response.aiter_lines() if line]

    def flush(self) -> bool:
        with self._talking():
            return self._dialect == "sglang" and self._call("POST", "/flush_cache?timeout=30").is_success

    def profile(self) -> Profile:
        return self._profile


def read_stream(lines: Sequence[Line], dialect: Dialect) -> Trace:
    """Where a server gives no running count, the first event is one token and the rest are spread evenly."""
    stamps: list[tuple[float, int | None]] = []
    usage = steps = accepted = finished = None
    for seconds, line in lines:
        field, _, data = line.partition(":")
        if field != "data" or data.strip() == "[DONE]":
            continue
        event = json.loads(data)
        if "error" in event:
            raise EngineError(f"the stream failed: {event['error']!s:.300}")
        usage = event.get("usage") or usage
        timings = event.get("timings") or {}
        accepted = timings.get("draft_n_accepted", accepted)
        steps = ((event.get("sglext") or {}).get("spec_tokens_details") or {}).get("spec_verify_ct", steps)
        for choice in event.get("choices") or ():
            count = (event.get("usage") or {}).get("completion_tokens") or timings.get("predicted_n")
            delta = choice.get("delta") or {}
            if count or choice.get("text") or delta.get("content") or delta.get("reasoning_content"):
                stamps.append((seconds, count))
            if choice.get("finish_reason"):
                finished = seconds
    if usage is None or finished is None:
        raise EngineError("the stream ended without a finish reason and token usage")

    total, gaps = usage["completion_tokens"], max(len(stamps) - 1, 1)
    events: list[tuple[float, int]] = []
    for index, (seconds, count) in enumerate(stamps):
        count = count or (1 + (total - 1) * index // gaps if len(stamps) > 1 else total)
        if not events or count > events[-1][1]:
            events.append((seconds, count))
    if not events or events[-1][1] < total:
        events.append((finished, total))  # an end token has no text
    if steps is None and dialect != "openai":
        steps = total - 1 - (accepted or 0)
    return Trace(usage["prompt_tokens"], events, steps)
