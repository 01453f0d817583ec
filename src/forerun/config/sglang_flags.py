"""SGLang's flags that have no setting here. One that only tunes is accepted; one that asks for more is refused."""

from dataclasses import dataclass
from typing import Any

from forerun.config.kinds import SWITCH, Kind, integer, number


@dataclass(frozen=True)
class Foreign:
    why: str
    kind: Kind
    neutral: tuple[Any, ...] | None = None  # the only values accepted; None accepts all
    aliases: tuple[str, ...] = ()


ANY = Kind("a value", "VALUE", str)
LIST = Kind("a list of values", "VALUE", str)


def _each(why: str, kind: Kind, *names: str, neutral: tuple[Any, ...] | None = None) -> dict[str, Foreign]:
    return {name: Foreign(why, kind, neutral) for name in names}


_KERNELS = "there is one set of kernels for each device"
_GRAPHS = "graph sizes follow --cuda-graph-max-bs"
_SCHEDULER = "requests run by priority and then in fair shares, with prompt chunks mixed into decoding steps"
_ONE_RULE = "there is one verification rule, and it is exact"
_LOOKUP = "lookup sizes its own tree"
_RECURRENT = "recurrent state is kept in fp32, for each running request and for prefix hits"
_COLLECTIVES = "ranks always gather their parts and sum them in order"
_LAYOUT = "a model is split only by --tp-size, and copied whole by --dp-size"

FOREIGN: dict[str, Foreign] = {
    **_each(
        _KERNELS,
        ANY,
        "attention_backend",
        "prefill_attention_backend",
        "decode_attention_backend",
        "speculative_attention_mode",
        "speculative_draft_attention_backend",
        "linear_attn_backend",
        "linear_attn_prefill_backend",
        "linear_attn_decode_backend",
        "mamba_backend",
        "moe_runner_backend",
        "speculative_moe_runner_backend",
        "fp8_gemm_backend",
    ),
    **_each(_KERNELS, SWITCH, "enable_torch_compile", "disable_flashinfer_autotune"),
    **_each(_KERNELS, ANY, "torch_compile_max_bs"),
    **_each(_GRAPHS, ANY, "cuda_graph_backend_decode", "cuda_graph_backend_prefill", "cuda_graph_config"),
    **_each(_GRAPHS, SWITCH, "disable_prefill_cuda_graph", "disable_cuda_graph_padding"),
    "cuda_graph_bs": Foreign(_GRAPHS, LIST, aliases=("cuda_graph_bs_decode",)),
    **_each(_SCHEDULER, ANY, "schedule_policy", "schedule_conservativeness"),
    **_each(_SCHEDULER, SWITCH, "enable_mixed_chunk", "enable_priority_scheduling"),
    **_each("--chunked-prefill-size bounds a step's prompt tokens", ANY, "max_prefill_tokens"),
    **_each(
        _RECURRENT,
        ANY,
        "mamba_scheduler_strategy",
        "mamba_radix_cache_strategy",
        "mamba_full_memory_ratio",
        "mamba_track_interval",
        "mamba_ssm_dtype",
        "max_mamba_cache_size",
    ),
    **_each("window layers size their own pages", ANY, "swa_full_tokens_ratio"),
    **_each("window layers size their own pages", SWITCH, "disable_hybrid_swa_memory"),
    **_each("only a checkpoint's text model is loaded", ANY, "mm_attention_backend"),
    **_each("the router follows cached prefixes while loads are close", ANY, "load_balance_method"),
    "ep_size": Foreign(
        "experts are always spread over all the ranks", integer(1), aliases=("ep", "expert_parallel_size")
    ),
    **_each("llguidance enforces every grammar", ANY, "grammar_backend"),
    **_each("the log has no periodic line", ANY, "decode_log_interval"),
    **_each("--log-requests has one form, and is the only access log", ANY, "log_requests_level", "log_level_http"),
    **_each("an idle engine always sleeps", SWITCH, "sleep_on_idle"),
    **_each(
        _COLLECTIVES,
        SWITCH,
        "disable_custom_all_reduce",
        "enable_p2p_check",
        "enable_flashinfer_allreduce_fusion",
        "enable_symm_mem",
    ),
    **_each(_COLLECTIVES, ANY, "moe_a2a_backend"),
    **_each("ranks on one machine meet at a free port", ANY, "nccl_port"),
    **_each("cached tokens are always reported", SWITCH, "enable_cache_report"),
    **_each(_ONE_RULE, SWITCH, "speculative_use_rejection_sampling", "speculative_use_block_verification"),
    **_each("the planner measures its own costs", ANY, "speculative_adaptive_config"),
    **_each("a draft's KV has the target's precision", ANY, "speculative_draft_kv_cache_dtype"),
    **_each("a draft's window keeps no sink", ANY, "speculative_draft_sink_size"),
    **_each(
        _LOOKUP,
        ANY,
        "speculative_ngram_min_bfs_breadth",
        "speculative_ngram_max_bfs_breadth",
        "speculative_ngram_match_type",
        "speculative_ngram_max_trie_depth",
        "speculative_ngram_capacity",
    ),
    **_each(
        "lossy acceptance would change the output",
        number(),
        "speculative_accept_threshold_single",
        "speculative_accept_threshold_acc",
        neutral=(1,),
    ),
    "pp_size": Foreign(_LAYOUT, integer(1), (1,), ("pipeline_parallel_size",)),
    **_each(_LAYOUT, integer(1), "attn_dp_size", neutral=(1,)),
    **_each(_LAYOUT, SWITCH, "enable_dp_attention", neutral=(False,)),
    **_each("there are no LoRA adapters", SWITCH, "enable_lora", neutral=(False,)),
    **_each("there are no LoRA adapters", LIST, "lora_paths", "uno_lora_path", neutral=("[]",)),
}
