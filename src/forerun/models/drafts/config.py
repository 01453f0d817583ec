"""One view of a draft's config, whichever trainer wrote it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forerun.errors import LaunchError
from forerun.models.architecture import Architecture
from forerun.models.checkpoint import Checkpoint
from forerun.models.drafts.fields import check_fields, check_format
from forerun.models.families import read_architecture

# Of the drafts that `forerun train` writes. It rises when an older release would misread them.
FORMAT, FORMAT_KEY = 1, "forerun_format"

_SECTIONS = ("transformer_layer_config", "eagle_config", "dflash_config", "dspark_config")
_SPECULATORS_TAPS = ("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids")
# What speculators assumes where a key is absent, by `speculators_model_type`.
_SPECULATORS_DEFAULTS: dict[str, dict[str, Any]] = {
    "eagle3": {},
    "dflash": {"block_size": 8},
    "dflash2": {"block_size": 8, "sliding_window_non_causal": True}
    | {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16},
    "dspark": {
        "block_size": 8,
        "markov_rank": 256,
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    },
}
# transformers would drop or check these, and a draft has no use for its own special tokens.
_READ_APART = ("layer_types", "sliding_window", "use_sliding_window", "pad_token_id", "bos_token_id", "eos_token_id")


@dataclass(frozen=True)
class DraftConfig:
    owner: str
    raw: Mapping[str, Any]
    fields: Mapping[str, Any]  # nested sections laid over the top level, and the user's overrides over those

    @classmethod
    def read(cls, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> "DraftConfig":
        return cls.parse(checkpoint.name, checkpoint.read_json("config.json"), overrides)

    @classmethod
    def parse(cls, owner: str, raw: Mapping[str, Any], overrides: Mapping[str, Any]) -> "DraftConfig":
        if raw.get(FORMAT_KEY) is not None:
            check_format(raw[FORMAT_KEY], FORMAT, f"The draft {owner}")
        check_fields(raw, f"the config of the draft {owner}")
        check_fields(overrides, "--speculative-draft-override-args")
        fields = dict(raw)
        if kind := raw.get("speculators_model_type"):
            if kind not in _SPECULATORS_DEFAULTS:
                supported = ", ".join(_SPECULATORS_DEFAULTS)
                raise LaunchError(f"The draft {owner} is of the type {kind!r}. Supported: {supported}.")
            fields = _SPECULATORS_DEFAULTS[kind] | fields | {"model_type": "qwen3"}
        for section in _SECTIONS:
            fields |= raw.get(section) or {}
        fields |= overrides
        for key in "rope_parameters", "rope_scaling":
            if overrides.get("rope_theta") and fields.get(key):
                fields[key] = fields[key] | {"rope_theta": overrides["rope_theta"]}
        return cls(owner, raw, {key: value for key, value in fields.items() if value is not None})

    @property
    def from_speculators(self) -> bool:
        return bool(self.raw.get("speculators_model_type"))

    def get(self, key: str, default: Any = None) -> Any:
        return self.fields.get(key, default)

    def need(self, key: str) -> Any:
        if key not in self.fields:
            raise LaunchError(f"The config of the draft {self.owner} lacks {key}.")
        return self.fields[key]

    def refuse(self, *keys: str) -> None:
        for key in keys:
            if self.get(key):
                raise LaunchError(f"The draft {self.owner} sets {key}, which is not supported.")

    def architecture(self) -> Architecture:
        """The draft's own sizes and RoPE. For its sliding layers, see `window`."""
        self.refuse("attention_sink_bias", "attention_value_scale", "use_gemma_norm", "rope_interleaved")
        self.refuse("attn_output_gate", "gating", "num_experts")
        dropped = {*_SECTIONS, *_READ_APART}
        return read_architecture({key: self.fields[key] for key in self.fields.keys() - dropped}, self.owner)

    def window(self, layer: int) -> int | None:
        sliding = self.get("layer_types", [])[layer : layer + 1] == ["sliding_attention"]
        if sliding and not self.get("sliding_window"):
            raise LaunchError(f"The config of the draft {self.owner} has sliding layers, but no sliding_window.")
        return self.get("sliding_window") if sliding else None

    def taps(self, default: Sequence[int], target: Architecture) -> tuple[int, ...]:
        """As `Decoder` numbers them, by the layer that a state enters. Some trainers name the layer that it left."""
        entered = self.get("taps") or next((self.raw[key] for key in _SPECULATORS_TAPS if self.raw.get(key)), None)
        left = self.get("eagle_aux_hidden_state_layer_ids") or self.get("target_layer_ids")
        taps = tuple(entered or ([layer + 1 for layer in left] if left else default))
        if not all(tap in range(target.layers + 1) for tap in taps):
            raise LaunchError(
                f"The draft {self.owner} taps the states entering layers {list(taps)}, "
                f"but the target has {target.layers} layers."
            )
        return taps

    def check_fits(self, sizes: Architecture, target: Architecture) -> None:
        if (hidden := self.get("target_hidden_size", sizes.hidden)) != target.hidden:
            raise LaunchError(
                f"The draft {self.owner} is for a target of hidden size {hidden}, and this one's is {target.hidden}."
            )
        if (layers := self.get("num_target_layers", target.layers)) != target.layers:
            raise LaunchError(f"The draft {self.owner} is for a target of {layers} layers, not {target.layers}.")
