"""The precision of a target: what the user asked for, or else what its checkpoint has."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from forerun.models.architecture import Architecture
from forerun.models.published import read_scheme
from forerun.ops.contract import Ops
from forerun.ops.quantize import BITS
from forerun.ops.records import WeightFormat

_SCALE_BITS = 0.5  # for each weight, at the most: 16 bits for a group of 32


class Precision(NamedTuple):
    format: WeightFormat
    rounds: bool  # if not, each matrix stays as it is stored

    @classmethod
    def choose(cls, config: Mapping[str, Any], owner: str, asked: WeightFormat | None, dummy: bool) -> "Precision":
        scheme = read_scheme(config, owner)
        stored = scheme.format if scheme else "full"
        return cls(asked or stored, rounds=dummy or asked not in (None, stored))

    def own_bytes(self, sizes: Architecture, ops: Ops) -> int:
        """About what this rank's weights will take."""
        embedding = 0 if sizes.tied else sizes.vocabulary * sizes.hidden
        return self._bytes(sizes.own_parameters - embedding, sizes, ops) + embedding * ops.dtype.itemsize

    def step_bytes(self, sizes: Architecture, ops: Ops) -> int:
        """About what one token's step reads of the weights."""
        return self._bytes(sizes.active_parameters, sizes, ops)

    def _bytes(self, parameters: int, sizes: Architecture, ops: Ops) -> int:
        """The head is among the `parameters`."""
        head = sizes.vocabulary * sizes.hidden
        head_format: WeightFormat = "int8" if self.rounds and self.format != "full" else "full"
        return int((parameters - head) * _bytes_each(self.format, ops) + head * _bytes_each(head_format, ops))


def _bytes_each(format: WeightFormat, ops: Ops) -> float:
    if format == "fp8":
        return 1 if ops.has_fp8 else ops.dtype.itemsize
    return ops.dtype.itemsize if format == "full" else (BITS[format] + _SCALE_BITS) / 8
