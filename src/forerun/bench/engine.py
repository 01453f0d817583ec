"""Forerun's Engine as a contestant, with no HTTP in between."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from forerun import Engine
from forerun.bench.contestant import Contestant, Profile
from forerun.bench.figures import Trace
from forerun.bench.workload import Wave


class EngineContestant:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def run(self, wave: Wave) -> list[Trace]:
        ids = [prompt.ids for prompt in wave.prompts]
        common = {
            "max_new_tokens": wave.max_new_tokens,
            "temperature": wave.temperature,
            "top_p": wave.top_p,
            "ignore_eos": wave.ignore_eos,
        }
        parameters = [common | {"sampling_seed": wave.seed + index} for index in range(len(ids))]
        events: list[list[tuple[float, int]]] = [[] for _ in ids]
        last: list[dict[str, Any]] = [{} for _ in ids]
        began = time.perf_counter()
        for chunk in self._engine.generate(input_ids=ids, sampling_params=parameters, stream=True):
            last[chunk["index"]] = meta = chunk["meta_info"]
            events[chunk["index"]].append((time.perf_counter() - began, meta["completion_tokens"]))
        return [
            Trace(meta["prompt_tokens"], arrivals, meta.get("spec_verify_ct", meta["completion_tokens"] - 1))
            for meta, arrivals in zip(last, events, strict=True)
        ]

    def flush(self) -> bool:
        return self._engine.flush_cache(timeout=30)

    def profile(self) -> Profile:
        info = self._engine.get_server_info()
        peak = torch.cuda.max_memory_reserved(info["base_gpu_id"]) if info["device"] == "cuda" else None
        return replace(Profile.from_server_info(info), peak_bytes=peak)


@contextmanager
def start(given: Mapping[str, Any]) -> Iterator[Contestant]:
    with Engine(**{"incremental_streaming_output": True, **given}) as engine:
        yield EngineContestant(engine)
