"""Replacing a loaded model's weights in place, since graphs hold their addresses."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from forerun.errors import LaunchError, RequestError
from forerun.models.architecture import Architecture
from forerun.models.checkpoint import Checkpoint
from forerun.models.decoder import MTP_PREFIXES, has_own_head
from forerun.models.families import overridden, read_architecture
from forerun.models.staging import StagedWeights, open_staging_buffer
from forerun.models.weights import Ledger, Loaded, StoredWeights, form_of, is_within, short_name, unfused
from forerun.ops.contract import Ops
from forerun.ops.quantize import Matrix, widen
from forerun.ops.records import Linear


class WeightUpdater:
    def __init__(self, ops: Ops, own: Ledger, copies: Ledger) -> None:
        """`own` is what the target took from its files, and `copies` what drafters took from the same files."""
        self._ops, self._all, self._left = ops, [*own.made, *copies.made], own.left | copies.left
        self._shapes = {name: shape for loaded in self._all for name, shape in loaded.shapes.items()}
        self._forms = {name: form for loaded in self._all for name, form in loaded.forms.items()}
        # The target's unrounded products, from which a tensor that an update leaves out can be read back.
        self._holders = {
            name: loaded
            for loaded in own.made
            if isinstance(loaded.result, Linear) and loaded.result.format == "full"
            for name in loaded.shapes
        }

    def from_tensors(self, given: Mapping[str, Tensor]) -> None:
        """Any of the model's tensors, by their names in its checkpoint."""
        for name, tensor in given.items():
            dense = isinstance(tensor, Tensor) and not tensor.is_meta and not tensor.is_sparse
            if not dense or not tensor.is_floating_point() or tensor.itemsize == 1:
                raise RequestError(f"{name} must be a dense floating-point tensor, of 16 bits or more.")
        tensors = {short_name(name): tensor for name, tensor in unfused(given).items()}
        tensors = {name: tensor for name, tensor in tensors.items() if not is_within(name, self._left)}
        if "lm_head.weight" in tensors and "lm_head.weight" not in self._shapes:  # a tied model's state has both names
            tensors.setdefault("embed_tokens.weight", tensors.pop("lm_head.weight"))
        for name, tensor in tensors.items():
            self._check(name, tensor)
        touched = [loaded for loaded in self._all if any(name in tensors for name in loaded.shapes)]
        for loaded in touched:
            if missing := [name for name in loaded.shapes if name not in tensors and name not in self._holders]:
                raise RequestError(f"{min(missing)} is fused with tensors in this update, so it must be given too.")
        for loaded in touched:
            parts = {name: tensors[name] if name in tensors else self._current(name) for name in loaded.shapes}
            _refill(loaded, {name: part.detach().to(self._ops.device) for name, part in parts.items()})

    @contextmanager
    def stage_checkpoint(
        self,
        name: str,
        download_dir: str | None,
        sizes: Architecture,
        overrides: Mapping[str, Any],
        max_memory_bytes: int,
    ) -> Iterator[tuple[StagedWeights, list[int]]]:
        """Yields this rank's new weights, validated and packed, and the checksums of the files that they came from.

        Committing them reads no checkpoint file. Up to `max_memory_bytes` they are held in host memory, else on disk.
        """
        byte_count = sum(field.nbytes for loaded in self._all for field in _fields(loaded.result))
        with open_staging_buffer(byte_count, max_memory_bytes) as staged:
            try:
                checkpoint = Checkpoint.find(name, None, download_dir)
                self._check_config(checkpoint, sizes, overrides)
                snapshot = checkpoint.snapshot
                checksums = {path: snapshot.compute_checksum(path) for path in checkpoint.weight_files()}
                self._stage_tensors(checkpoint, sizes, staged)
                for path, checksum in checksums.items():
                    snapshot.check_checksum(path, checksum)
                snapshot.check_unchanged()
            except (LaunchError, OSError) as error:
                raise RequestError(str(error)) from error
            except (MemoryError, RuntimeError) as error:  # PyTorch reports a failed allocation as a RuntimeError
                raise RequestError(f"Cannot stage the weights of {name}: {error!r}") from error
            yield staged, list(checksums.values())

    @staticmethod
    def _check_config(checkpoint: Checkpoint, sizes: Architecture, overrides: Mapping[str, Any]) -> None:
        if checkpoint.has_file("config.json"):
            config = overridden(checkpoint.read_json("config.json"), overrides)
            if differing := sizes.differences(read_architecture(config, checkpoint.name)):
                raise RequestError(f"The config of {checkpoint.name} differs in {', '.join(differing)}.")

    def _stage_tensors(self, checkpoint: Checkpoint, sizes: Architecture, staged: StagedWeights) -> None:
        weights = StoredWeights(checkpoint)
        if "lm_head.weight" not in self._shapes and has_own_head(weights, sizes):
            raise RequestError(f"{checkpoint.name} has a head of its own, but the model's is its embedding.")
        for module in self._left:
            weights.leave(module)
        # transformers saves no MTP modules. The old ones then go on drafting, which cannot change the output.
        bare = not any(weights.has(tensor) for tensor in self._shapes if tensor.startswith(MTP_PREFIXES))
        for loaded in self._all:
            if bare and next(iter(loaded.shapes)).startswith(MTP_PREFIXES):
                continue
            tensors = {name: weights.take(name, *shape) for name, shape in loaded.shapes.items()}
            for name, tensor in tensors.items():
                try:
                    self._check(name, tensor)
                except RequestError as error:
                    raise RequestError(f"In {checkpoint.name}, {error}") from None
            for destination, values in _build_fields(loaded, tensors):
                staged.add_tensor(destination, values)
        weights.check_all_taken(but=MTP_PREFIXES)

    def _check(self, name: str, tensor: Matrix) -> None:
        if name not in self._shapes:
            raise RequestError(f"The model has no tensor {name}.")
        if isinstance(tensor, Tensor) and not tensor.is_floating_point():
            raise RequestError(f"{name} must be a dense floating-point tensor.")
        if tensor.shape != self._shapes[name]:
            raise RequestError(f"{name} is {list(tensor.shape)}, but {list(self._shapes[name])} is needed.")
        if form_of(tensor) != self._forms[name]:
            raise RequestError(
                f"{name} is {form_of(tensor)}, but the model's is {self._forms[name]}. "
                "Update from a checkpoint that is stored like the first."
            )
        values = widen(tensor if isinstance(tensor, Tensor) else tensor.to(self._ops.device), self._ops.dtype)
        if not torch.stack(values.detach().aminmax()).isfinite().all():
            raise RequestError(f"{name} holds values that are not finite in {self._ops.dtype}.")

    def _current(self, name: str) -> Tensor:
        """One of the tensors that were stacked into a product, with zeros where another rank holds it."""
        loaded, suffix = self._holders[name], name.rpartition(".")[2]
        assert isinstance(loaded.result, Linear)
        stacked = self._ops.unpack(loaded.result)[suffix == "bias"]
        if stacked is None:
            return torch.zeros(loaded.shapes[name])
        cuts = {part: cut for part, cut in loaded.cuts.items() if part.endswith(suffix)}
        sizes = [len(torch.arange(loaded.shapes[part][0])[cut[0]]) for part, cut in cuts.items()]
        whole = stacked.new_zeros(loaded.shapes[name])
        whole[cuts[name]] = dict(zip(cuts, stacked.split(sizes), strict=True))[name]
        return whole


def _refill(loaded: Loaded, tensors: Mapping[str, Matrix]) -> None:
    for old, new in _build_fields(loaded, tensors):
        old.copy_(new)


def _build_fields(loaded: Loaded, tensors: Mapping[str, Matrix]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each live tensor of `loaded`, paired with its new values."""
    return zip(_fields(loaded.result), _fields(loaded.build(tensors)), strict=True)


def _fields(result: Linear | Tensor) -> Iterable[Tensor]:
    return [result] if isinstance(result, Tensor) else [field for field in result if isinstance(field, Tensor)]
