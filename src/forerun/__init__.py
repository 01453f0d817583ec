"""Forerun: an LLM inference engine built around exact speculative decoding."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from forerun.api.engine import Engine

__all__ = ["Engine"]
__version__ = "0.1.0"


def __getattr__(name: str) -> "type[Engine]":
    # Engine brings PyTorch with it, which takes seconds to import.
    if name == "Engine":
        from forerun.api.engine import Engine

        return Engine
    raise AttributeError(f"module 'forerun' has no attribute {name!r}")
