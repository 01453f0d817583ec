"""The Python API."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from functools import partial
from typing import Any, Self

from forerun.api import checks, wire
from forerun.api.frontend import Frontend
from forerun.api.generation import Generation, convert_pieces
from forerun.api.hosts import Host, ProcessHost, ThreadHost
from forerun.api.logs import start_logging
from forerun.api.native import PER_PROMPT, UNSUPPORTED, NativeRequest, Reply
from forerun.api.pump import MAX_FLUSH_WAIT, load_core
from forerun.config.given import check_given, convert_all, refuse_replicas
from forerun.errors import LaunchError, RequestError

OPTIONS = {*PER_PROMPT, *UNSUPPORTED, "stream", "return_text_in_logprobs", "require_reasoning"}


class Engine:
    """A model that generates. The keywords are the settings; it is ready when this returns.

    Any number of threads and tasks may use one engine, and their requests are batched together.
    """

    def __init__(self, model_path: Any = None, **settings: Any) -> None:
        given = settings if model_path is None else {"model_path": model_path, **settings}
        start_logging(given, "warning")
        self._frontend = Frontend(_host(given))
        self._close = weakref.finalize(self, self._frontend.close)  # It also runs at exit.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def generate(self, prompt: Any = None, sampling_params: Any = None, input_ids: Any = None, **options: Any) -> Any:
        """Continue a text, a list of token ids, or a batch of either.

        Returns a dict with `text`, `output_ids` and `meta_info`, or a list of them for a batch or for `n` above 1.
        With `stream=True` it returns an iterator of such dicts, and dropping that aborts the request. Other options:
        `return_logprob`, `logprob_start_len`, `top_logprobs_num`, `token_ids_logprob`, `return_text_in_logprobs`,
        `require_reasoning`, `cache_salt`, `priority` and `rid`.
        """
        return self._run(self._request(prompt, sampling_params, input_ids, options))

    async def async_generate(
        self, prompt: Any = None, sampling_params: Any = None, input_ids: Any = None, **options: Any
    ) -> Any:
        """As `generate`. With `stream=True`, await it and then iterate over the result with `async for`."""
        request = await asyncio.to_thread(self._request, prompt, sampling_params, input_ids, options)
        try:
            generation = self._frontend.dispatcher.submit(request.answers, request.streaming)
            if request.streaming:
                stream = self._async_stream(request, generation)
                weakref.finalize(stream, generation.abort)
                return stream
            return await convert_pieces(request.whole, await generation.async_whole())
        except BaseException:
            self._frontend.dispatcher.abort_answers(request.answers)
            raise

    def chat(self, messages: Any, sampling_params: Any = None, chat_template_kwargs: Any = None, **options: Any) -> Any:
        """Answer a conversation. As `generate`, but by default with no cap, and with the model's own sampling."""
        self._frontend.dispatcher.check_process()
        # As in `generate`, a list holds the sampling parameters of each prompt.
        prompt_params = sampling_params[0] if isinstance(sampling_params, list) and sampling_params else sampling_params
        length_params = {"max_new_tokens": checks.fields("sampling_params", prompt_params).get("max_new_tokens")}
        max_new_tokens = self._frontend.params(length_params, self._frontend.chat_defaults).max_new_tokens
        tokens = self._frontend.encode_chat(messages, chat_template_kwargs, max_new_tokens=max_new_tokens)
        return self._run(self._request(None, sampling_params, tokens, options, chat=True))

    def flush_cache(self, timeout: float = 0.0) -> bool:
        """Forget cached prefixes and what drafters have learned. False if requests outlast `timeout` seconds."""
        return self._frontend.dispatcher.flush(checks.number("timeout", timeout, 0, MAX_FLUSH_WAIT)).result()

    def update_weights_from_tensor(
        self,
        named_tensors: Mapping[str, Any] | Iterable[tuple[str, Any]],
        load_format: str | None = None,
        flush_cache: bool = True,
        *,
        weight_version: str | None = None,
    ) -> tuple[bool, str]:
        """Replace weights, named as in the checkpoint. Running requests finish first, and new ones wait.

        A failure raises RequestError and leaves the old weights serving. Caches are always flushed; `load_format`,
        `flush_cache` and the result are there for code written for SGLang.
        """
        _check_load_format(load_format)
        tensors = dict(named_tensors)
        if self._frontend.settings["tp_size"] > 1:
            wire.check_sendable(tensors)
        self._frontend.update_weights(tensors, weight_version).result()
        return True, "The weights were updated"

    def update_weights_from_disk(
        self, model_path: str | os.PathLike[str], load_format: str | None = None, *, weight_version: str | None = None
    ) -> tuple[bool, str, int]:
        """As `update_weights_from_tensor`, from a checkpoint of the same shape. The number is of paused requests."""
        _check_load_format(load_format)
        self._frontend.update_weights(os.fspath(model_path), weight_version).result()
        return True, "The weights were updated", 0

    def get_server_info(self) -> dict[str, Any]:
        return self._frontend.server_info(self._frontend.dispatcher.stats().result())

    def get_model_info(self) -> dict[str, Any]:
        return self._frontend.model_info()

    def shutdown(self) -> None:
        """Release the model. Requests that are still running raise EngineError."""
        self._close()

    def _request(
        self, prompt: Any, sampling_params: Any, input_ids: Any, options: dict[str, Any], chat: bool = False
    ) -> NativeRequest:
        self._frontend.dispatcher.check_process()
        if unknown := options.keys() - OPTIONS:
            raise RequestError(f"{min(unknown)} is not an option; sampling parameters go in sampling_params")
        given = options | {"text": prompt, "sampling_params": sampling_params, "input_ids": input_ids}
        return NativeRequest(self._frontend, given, chat=chat)

    def _run(self, request: NativeRequest) -> Any:
        try:
            generation = self._frontend.dispatcher.submit(request.answers, request.streaming)
            if request.streaming:
                stream = self._stream(request, generation)
                weakref.finalize(stream, generation.abort)  # A generator that never started runs no clean-up.
                return stream
            return request.whole(generation.whole())
        except BaseException:  # KeyboardInterrupt can arrive at any line, even before `submit` has returned.
            self._frontend.dispatcher.abort_answers(request.answers)
            raise

    # These are methods so that a stream keeps its engine alive.
    def _stream(self, request: NativeRequest, generation: Generation) -> Generator[Reply, None, None]:
        with contextlib.closing(generation.pieces()) as batches:
            self._frontend.dispatcher.check_process()
            for pieces in batches:
                for piece in pieces:
                    yield from request.events(piece)
                self._frontend.dispatcher.check_process()  # The caller may fork between any two chunks.

    async def _async_stream(self, request: NativeRequest, generation: Generation) -> AsyncGenerator[Reply, None]:
        async with contextlib.aclosing(generation.async_pieces()) as batches:
            self._frontend.dispatcher.check_process()
            async for pieces in batches:
                for events in await convert_pieces(lambda ready: list(map(request.events, ready)), pieces):
                    for event in events:
                        yield event
                self._frontend.dispatcher.check_process()


def _host(given: dict[str, Any]) -> Host:
    """Several ranks each get a process, rank 0 too: one that is stuck in a collective can only be killed."""
    refuse_replicas(given, "Engine")
    spread = convert_all(given.items())
    if spread.get("node_rank"):
        raise LaunchError("An Engine runs on machine 0. Start the others with `forerun serve --node-rank N`")
    if spread.get("tp_size") in (None, 1):
        return ThreadHost(partial(load_core, given))
    return ProcessHost(check_given(given), "warning")


def _check_load_format(load_format: Any) -> None:
    if load_format not in (None, "auto", "safetensors"):
        raise RequestError(f"load_format must be auto or safetensors, not {checks.shown(load_format)}")
