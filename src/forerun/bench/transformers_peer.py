"""The `generate` of transformers as a contestant. A wave is one left-padded batch."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from forerun.bench.contestant import Contestant, Profile
from forerun.bench.figures import Trace
from forerun.bench.machine import choose_device
from forerun.bench.workload import Wave
from forerun.errors import LaunchError


class _Clock:
    """A streamer that notes when each step's tokens reach the host. Its first call brings the prompts."""

    def __init__(self) -> None:
        self.began = time.perf_counter()
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter() - self.began)

    def end(self) -> None:
        pass


class TransformersContestant:
    def __init__(self, model: Any) -> None:
        self._model = model
        ends = model.generation_config.eos_token_id
        self._ends = [ends] if isinstance(ends, int) else list(ends or ())
        model.generation_config = transformers.GenerationConfig()  # the checkpoint's filters and penalties are unwanted

    def run(self, wave: Wave) -> list[Trace]:
        rows = [prompt.ids or [] for prompt in wave.prompts]
        width, device = max(map(len, rows)), self._model.device
        ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
        ends = [] if wave.ignore_eos else self._ends
        sampling = {"do_sample": True, "temperature": wave.temperature, "top_p": wave.top_p, "top_k": 0}
        torch.manual_seed(wave.seed)
        clock = _Clock()
        output = self._model.generate(
            ids,
            attention_mask=mask,
            max_new_tokens=wave.max_new_tokens,
            eos_token_id=ends or None,
            pad_token_id=0,
            streamer=clock,
            **(sampling if wave.temperature else {"do_sample": False}),
        )
        traces = []
        for row, answer in zip(rows, output[:, width:].tolist(), strict=True):
            length = next((count for count, token in enumerate(answer, 1) if token in ends), len(answer))
            traces.append(Trace(len(row), [(clock.times[count], count) for count in range(1, length + 1)], length - 1))
        return traces

    def flush(self) -> bool:
        return True  # it keeps nothing between calls

    def profile(self) -> Profile:
        model, device = self._model, self._model.device
        embedding = model.get_input_embeddings().weight
        only_looked_up = 0 if embedding is model.get_output_embeddings().weight else embedding.nbytes
        weight_bytes = sum(parameter.nbytes for parameter in model.parameters()) - only_looked_up
        peak = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else None
        return Profile(device.type, weight_bytes, peak_bytes=peak)


@contextmanager
def start(given: Mapping[str, Any]) -> Iterator[Contestant]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = choose_device(given)
    path, models = given["model_path"], transformers.AutoModelForCausalLM
    files = {
        "revision": given.get("revision"),
        "cache_dir": given.get("download_dir"),
        "trust_remote_code": given.get("trust_remote_code", False),
    }
    try:
        config = transformers.AutoConfig.from_pretrained(path, **files, **given.get("json_model_override_args", {}))
        dtype = given.get("dtype", config.dtype)
        if given.get("load_format") == "dummy":
            with device:
                model = models.from_config(config, dtype=dtype)
        else:
            model = models.from_pretrained(path, config=config, dtype=dtype, **files).to(device)
    except (OSError, ValueError) as error:
        raise LaunchError(f"transformers cannot load {path}: {error}") from None
    yield TransformersContestant(model.eval())
