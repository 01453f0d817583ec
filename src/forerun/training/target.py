"""All that training does with the target: it loads it, and reads texts with the device's fastest kernels."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from forerun.config.settings import Settings
from forerun.engine.launch import end_tokens, target_config
from forerun.models.checkpoint import Checkpoint
from forerun.models.decoder import head_name, load_target
from forerun.models.families import read_architecture
from forerun.models.precision import Precision
from forerun.models.weights import Loader, open_weights
from forerun.ops.backends import load_backend
from forerun.ops.records import Entries, Shape
from forerun.ops.torch.backend import TorchOps
from forerun.runtime.devices import open_device
from forerun.runtime.layout import Layout
from forerun.runtime.tables import make_tables
from forerun.runtime.transfer import upload
from forerun.training.texts import Text

_TEXTS_AT_ONCE = 32
_WIDE = 256  # on a CPU, a narrower product gains nothing from fewer bits
_SAMPLES, _SAMPLE_BYTES = 64, 4096  # of each weight file, for its fingerprint


class TargetFiles:
    """What is known without loading the weights."""

    def __init__(self, settings: Settings, max_length: int) -> None:
        self.settings, self.dtype = settings, getattr(torch, settings.dtype)
        self.device = open_device(settings.device, settings.base_gpu_id)
        self.ops = load_backend(settings.kernel_backend, "pytorch", self.device, self.dtype)[0]
        self.checkpoint = Checkpoint.find(settings.model_path, settings.revision, settings.download_dir)
        self._config = target_config(self.checkpoint, settings.json_model_override_args)
        self.sizes = read_architecture(self._config, self.checkpoint.name)
        self.end_tokens = end_tokens(self.checkpoint, self._config, self.sizes.vocabulary)
        self.max_length = min(max_length, settings.context_length)
        self.rows = max(self.max_length, settings.chunked_prefill_size)  # the most in one pass
        self._wide_on_cpu = self.device.type == "cpu" and self.sizes.hidden >= _WIDE

    @property
    def precision(self) -> Precision:
        """On a CPU with VNNI, int8 reads half as many texts again, which teaches more than its rounding costs."""
        settings = self.settings
        served = Precision.choose(
            self._config, self.checkpoint.name, settings.quantization, settings.load_format == "dummy"
        )
        quicker = self._wide_on_cpu and settings.kernel_backend == "numba" and torch.cpu._is_vnni_supported()
        return Precision("int8", rounds=True) if quicker and served.format == "full" else served

    @property
    def draft_dtype(self) -> torch.dtype:
        """Of the draft's products. Its weights are kept in fp32, and fp16 would need its loss scaled."""
        if self.device.type == "cpu":
            quicker = self._wide_on_cpu and torch.cpu._is_avx512_bf16_supported()
        else:
            quicker = torch.get_device_module(self.device).is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if quicker else torch.float32

    @property
    def memory_bytes(self) -> int:
        """Its weights, the draft's copy of its embedding and head, and the cache for one pass."""
        sizes, recurrent = self.sizes, self.sizes.recurrent_shape
        weights = self.precision.own_bytes(sizes, self.ops)
        shared = sizes.vocabulary * sizes.hidden * (2 - sizes.tied) * self.draft_dtype.itemsize
        states = (_TEXTS_AT_ONCE + 1) * recurrent.state_bytes(self.dtype) if recurrent else 0
        return weights + shared + states + self.rows * sizes.kv_shape.token_bytes(self.dtype)

    @property
    def work_per_token(self) -> int:
        """The floating-point operations of reading one."""
        return 2 * self.sizes.active_parameters

    def fingerprint(self) -> str:
        """Tells models apart without reading all of their weights, wherever they are kept."""
        digest = hashlib.sha256(json.dumps([self._config, self.settings.quantization], sort_keys=True).encode())
        for path in self.checkpoint.weight_files() if self.settings.load_format != "dummy" else ():
            with self.checkpoint.snapshot.open_file(path) as file:
                size = file.seek(0, os.SEEK_END)
                for sample in range(_SAMPLES):
                    file.seek(size * sample // _SAMPLES)
                    digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()[:16]


class Target:
    def __init__(self, files: TargetFiles) -> None:
        self.files, self._ops = files, files.ops
        self._weights = open_weights(files.checkpoint, files.settings.load_format, files.ops)
        loader = Loader(files.ops, self._weights, *files.precision, fine=True)
        self.decoder = load_target(loader, files.sizes, files.max_length + 1)
        self._cache = self.decoder.plain_cache(files.rows + 1, _TEXTS_AT_ONCE + 1)

    def embedding_and_head(self, ops: TorchOps) -> tuple[Tensor, Tensor]:
        """As plain matrices [V, H]."""
        sizes, loader = self.files.sizes, Loader(ops, self._weights)
        names = "embed_tokens", head_name(self._weights, sizes)
        matrices = {name: loader.scores(name, sizes.vocabulary, sizes.hidden, sizes.vocabulary) for name in set(names)}
        return matrices[names[0]].weight, matrices[names[1]].weight

    @torch.no_grad()
    def read(self, texts: Sequence[Text], taps: Sequence[int]) -> Iterator[Tensor]:
        """For each text, the states [tokens, taps, H] in fp32."""
        together: list[Text] = []
        for text in texts:
            rows = sum(len(it.tokens) for it in (*together, text))
            if len(together) == _TEXTS_AT_ONCE or (together and rows > self.files.settings.chunked_prefill_size):
                yield from self._pass(together, taps)
                together = []
            together.append(text)
        if together:
            yield from self._pass(together, taps)

    def _pass(self, texts: Sequence[Text], taps: Sequence[int]) -> Sequence[Tensor]:
        ops, device, lengths = self._ops, self._ops.device, [len(text.tokens) for text in texts]
        count, span, rows = len(texts), 1 << (max(lengths) - 1).bit_length(), sum(lengths)
        context = min(ops.context_bucket(max(lengths) + 1), self.files.max_length + 1)
        tables = make_tables(count + 1, self.files.max_length + 1, 1, device)
        for row, (text, slot) in enumerate(zip(texts, accumulate(lengths, initial=1), strict=False), 1):
            self._cache.clear(row)
            tables.tokens[row, : len(text.tokens)] = upload(text.tokens, torch.int32, device)
            tables.slots[row, : len(text.tokens)] = torch.arange(slot, slot + len(text.tokens), device=device)
        entries = Entries(upload(range(1, count + 1), torch.int32, device), upload(lengths, torch.int32, device))
        shape = Shape(0, 1, 1, count, span, ops.row_bucket(rows), count, context)
        layout = Layout(ops.lay_out(tables, entries, tables.length, shape, None), shape, tables.slots)
        _, states = self.decoder.forward(layout, self._cache, taps)
        return torch.stack([states[tap][:rows].float() for tap in taps], 1).split(lengths)
