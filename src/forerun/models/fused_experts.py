"""Checkpoints that keep all of a layer's experts in one tensor, read as if each expert had its own."""

import re
from collections.abc import Sequence

_FUSED = re.compile(r"(.*\bexperts)\.(gate_up_proj|down_proj)(_\w+)?")

MAX_EXPERTS = 1 << 14

Index = tuple[int | slice, ...]


def split_fused(name: str, shape: Sequence[int]) -> dict[str, Index]:
    """The names that a tensor stands for, each with its index into the tensor. Most stand only for themselves."""
    found = _FUSED.fullmatch(name)
    if found is None or len(shape) != 3 or shape[0] > MAX_EXPERTS:
        return {name: ()}
    prefix, kind, suffix = found.groups("")  # a suffix such as _scale_inv marks the scales of quantised weights
    half = shape[1] // 2
    parts = (
        {"down_proj": slice(None)} if kind == "down_proj" else {"gate_proj": slice(half), "up_proj": slice(half, None)}
    )
    return {
        f"{prefix}.{expert}.{part}.weight{suffix}": (expert, rows)
        for expert in range(shape[0])
        for part, rows in parts.items()
    }
