"""What resolution is told about the checkpoints and the machine. It looks nothing up itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class ModelFacts:
    architecture: str
    model_type: str
    dtype: str | None  # as the checkpoint's config names it, such as "bfloat16"
    context_length: int
    vocab_size: int
    weight_bytes: int  # estimated, for 2-byte weights
    mtp_modules: int
    has_tokenizer: bool
    state_bytes: int = 0  # that recurrent layers keep for each running request
    stored_format: str | None = None  # of a quantised checkpoint: fp8, int8 or int4
    kv_token_bytes: int = 0  # the KV cache of one token in all attention layers, for 2-byte values
    has_experts: bool = False


@dataclass(frozen=True)
class DraftFacts:
    algorithm: str  # recognised from its files: STANDALONE, EAGLE, EAGLE3, DFLASH or DSPARK
    block_size: int | None  # its config's own


@dataclass(frozen=True)
class DeviceFacts:
    kind: Literal["cpu", "cuda", "npu"]
    name: str
    memory_bytes: int
    free_bytes: int
    cores: int
    bfloat16: bool
    triton: bool
    flashinfer: bool = False
    fp8: bool = False


@dataclass(frozen=True)
class Facts:
    model: ModelFacts
    draft: DraftFacts | None
    device: DeviceFacts
    environment: Mapping[str, str] = field(default_factory=dict)
    plugin_drafters: tuple[str, ...] = ()
