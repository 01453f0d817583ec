"""Checkpoints that are published quantised: `quant_method` fp8, and compressed-tensors.

The config says which layouts may occur, and each matrix's own tensors say which one it has. So lists of layers to
ignore need no reading: such a layer has no scales.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forerun.errors import LaunchError
from forerun.ops.quantize import BITS, SMALLEST_GROUP, Matrix, Quantized, widen
from forerun.ops.records import FP8, WeightFormat

Reader = Callable[[], Tensor]

_STORAGE = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision")
_FORMATS: dict[tuple[str, int], WeightFormat] = {("float", 8): "fp8", ("int", 8): "int8", ("int", 4): "int4"}
_PARTS = ("weight", "weight_packed", "weight_shape", "weight_scale", "weight_scale_inv", "weight_zero_point")
# Calibration for activations and KV. Rows are scaled by their own values, and the KV not at all.
_UNUSED = (
    "input_scale",
    "input_zero_point",
    "activation_scale",
    "output_scale",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
)


class _Unsupported(Exception):
    """Its text says what the checkpoint has."""


class _Layout(NamedTuple):
    format: WeightFormat
    rows: int  # that share a scale; 0 for all
    columns: int
    symmetric: bool = True

    @property
    def held_as(self) -> WeightFormat:
        """Less their zero points, 4-bit levels run from -15 to 15."""
        return self.format if self.symmetric else "int8"


@dataclass(frozen=True)
class Scheme:
    owner: str
    layouts: tuple[_Layout, ...]

    @property
    def format(self) -> WeightFormat:
        """The widest that its quantised matrices are held in."""
        return max((layout.held_as for layout in self.layouts), key=BITS.__getitem__)

    def fold(self, readers: Mapping[str, Reader]) -> dict[str, Callable[[], Matrix]]:
        """The readers of a checkpoint, with one `weight` in place of each quantised matrix's tensors."""
        folded: dict[str, Callable[[], Matrix]] = dict(readers)
        for name in readers:
            module, _, leaf = name.rpartition(".")
            if leaf in _UNUSED:
                del folded[name]
            elif leaf == "weight_g_idx":
                raise LaunchError(f"{self.owner} has {name}: groups in activation order are not supported.")
            elif leaf in ("weight_scale", "weight_scale_inv"):  # both multiply the levels
                parts = {part: readers[f"{module}.{part}"] for part in _PARTS if f"{module}.{part}" in readers}
                for part in parts:
                    folded.pop(f"{module}.{part}", None)
                folded[f"{module}.weight"] = partial(self._read, module, parts)
        return folded

    def _read(self, module: str, readers: Mapping[str, Reader]) -> Matrix:
        parts = {part: reader() for part, reader in readers.items()}
        scale = parts.get("weight_scale", parts.get("weight_scale_inv"))
        assert scale is not None
        if not scale.is_floating_point() or not scale.float().isfinite().all():
            raise LaunchError(f"The scales of {module} in {self.owner} are not finite floating-point numbers.")
        for layout in self.layouts:
            if (matrix := _decode(layout, parts, scale.float())) is not None:
                return widen(matrix, torch.float32) if module.endswith("embed_tokens") else matrix
        found = ", ".join(f"{part} {tensor.dtype} {list(tensor.shape)}" for part, tensor in parts.items())
        raise LaunchError(f"{module} in {self.owner} does not fit its quantization_config: it has {found}.")


def read_scheme(config: Mapping[str, Any], owner: str) -> Scheme | None:
    text = config.get("text_config")
    given = config.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config"))
    if not given:
        return None
    try:
        method = given.get("quant_method")
        if method not in _METHODS:
            raise _Unsupported(f"the method {method!r}, and not {' or '.join(_METHODS)}")
        layouts = tuple(dict.fromkeys(_METHODS[method](given)))
        for layout in layouts:
            if layout.rows < 0 or layout.columns < 0 or layout.columns % SMALLEST_GROUP:
                raise _Unsupported(f"groups of {layout.columns} inputs, and not of a multiple of {SMALLEST_GROUP}")
    except _Unsupported as error:
        raise LaunchError(f"{owner} is quantised in a way that is not supported: it has {error}.") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LaunchError(f"The quantization_config of {owner} is invalid ({error!r}).") from error
    return Scheme(owner, layouts) if layouts else None


def _fp8(given: Mapping[str, Any]) -> Iterator[_Layout]:
    for key, usual in ("fmt", "e4m3"), ("expert_dtype", "fp8"):
        if given.get(key, usual) != usual:
            raise _Unsupported(f"the {key} {given[key]!r}")
    rows, columns = given.get("weight_block_size") or (128, 128)
    yield from (_Layout("fp8", rows, columns), _Layout("fp8", 1, 0), _Layout("fp8", 0, 0))


def _compressed_tensors(given: Mapping[str, Any]) -> Iterator[_Layout]:
    if given.get("transform_config"):
        raise _Unsupported("a transform_config")
    if (sparse := (given.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _Unsupported(f"the sparse format {sparse!r}")
    for group in (given.get("config_groups") or {}).values():
        if (weights := group.get("weights")) is None:
            continue
        if (storage := group.get("format") or given.get("format")) not in _STORAGE:
            raise _Unsupported(f"the format {storage!r}")
        kind, bits, symmetric = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("symmetric", True)
        format = _FORMATS.get((kind, bits))
        if format is None or not (symmetric or format == "int4"):
            raise _Unsupported(f"{'' if symmetric else 'asymmetric '}{bits}-bit {kind} weights")
        if weights.get("actorder") in (True, "group", "dynamic"):
            raise _Unsupported(f"groups in activation order (actorder {weights['actorder']!r})")
        if format == "fp8" and group.get("input_activations") is None:
            raise _Unsupported("FP8 weights without FP8 activations")
        match strategy := weights.get("strategy"):
            case "tensor":
                rows, columns = 0, 0
            case "channel":
                rows, columns = 1, 0
            case "group":
                rows, columns = 1, weights["group_size"]
            case "block":
                rows, columns = weights["block_structure"]
            case _:
                raise _Unsupported(f"the strategy {strategy!r}")
        yield _Layout(format, rows, columns, symmetric)


_METHODS = {"fp8": _fp8, "compressed-tensors": _compressed_tensors}


def _decode(layout: _Layout, parts: Mapping[str, Tensor], scale: Tensor) -> Quantized | None:
    """The matrix, if its tensors have this layout."""
    bits, zero = BITS[layout.format], parts.get("weight_zero_point")
    levels = parts.get("weight")
    if "weight_packed" in parts and "weight_shape" in parts and layout.format != "fp8":
        levels = _unpack(parts["weight_packed"], bits, int(parts["weight_shape"].flatten()[-1]))
    if levels is None or levels.dim() != 2 or levels.dtype != (FP8 if layout.format == "fp8" else torch.int8):
        return None
    if "weight" in parts and bits == 4 and not -8 <= levels.min() <= levels.max() <= 7:
        return None
    outputs, inputs = levels.shape
    rows, columns = layout.rows or outputs, layout.columns or inputs
    grid = -(-outputs // rows), -(-inputs // columns)
    if scale.shape != grid and (grid[1] > 1 or scale.numel() != grid[0]):
        return None

    def by_row(values: Tensor) -> Tensor:
        return values.reshape(grid).repeat_interleave(rows, 0)[:outputs]

    if not layout.symmetric:
        if zero is not None and zero.dtype == torch.int32 and zero.dim() == 2:  # packed along the outputs
            zero = _unpack(zero.T, bits, grid[0])
            zero = None if zero is None else zero.T
        if zero is None or zero.dtype != torch.int8 or zero.numel() != scale.numel():
            return None
        levels = levels - by_row(zero).repeat_interleave(columns, 1)[:, :inputs]
    elif zero is not None and zero.float().any():
        return None
    return Quantized(levels, by_row(scale), layout.columns if grid[1] > 1 else 0, layout.held_as)


def _unpack(words: Tensor, bits: int, count: int) -> Tensor | None:
    """`count` signed levels from each row of int32 words, which hold them unsigned, from the low bits up."""
    if words.dtype != torch.int32 or words.dim() != 2 or words.shape[1] != -(-count * bits // 32):
        return None
    fields = words.reshape(-1).view(torch.uint8).view(len(words), -1)
    if bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], 2).flatten(1)
    return (fields[:, :count] - (1 << bits - 1)).view(torch.int8)  # wraps around
