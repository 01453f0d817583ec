"""Every setting, defined once. A field yields its flag, YAML key, Engine keyword, validation and documentation."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from forerun.config.kinds import HOST_NAMES, JSON_OBJECT, KEY, NAME, PATH, SWITCH, TEXT, Kind, choice, integer, number

MAX_DRAFT_TOKENS = 128
MAX_DRAFT_DEPTH = 32
SERVER_QUEUE = 8192

MODEL, SERVING, DEVICE, SPECULATION = "Model", "Serving", "Device and memory", "Speculation"


@dataclass(frozen=True)
class Option:
    """How a user gives one setting."""

    group: str
    kind: Kind
    help: str
    default: Any = None
    decided: str | None = None  # the default in words, where a pass chooses it
    aliases: tuple[str, ...] = ()
    overridable: bool = False  # whether a model override may set it


def option(group: str, kind: Kind, help: str, default: Any = None, **more: Any) -> Any:
    return field(metadata={"option": Option(group, kind, help, default, **more)})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


_LOAD_FORMAT = choice("auto", "safetensors", "dummy")
_DTYPE = choice(
    "auto",
    "bfloat16",
    "float16",
    "float32",
    synonyms={"auto": None, "bf16": "bfloat16", "half": "float16", "fp16": "float16"}
    | {"float": "float32", "fp32": "float32"}
    | {f"torch.{name}": name for name in ("bfloat16", "float16", "float32")},
)
_SEED = integer(0)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The resolved values. Only `forerun.config.resolve.resolve` builds one."""

    model_path: str = option(MODEL, PATH, "A checkpoint folder or hub name.", decided="required", aliases=("model",))
    tokenizer_path: str = option(MODEL, PATH, "Where the tokenizer is.", decided="the model path")
    revision: str | None = option(MODEL, TEXT, "The model's hub branch, tag or commit.")
    download_dir: str | None = option(MODEL, PATH, "Where hub files are kept.", decided="the hub's cache")
    trust_remote_code: bool = option(MODEL, SWITCH, "Let a checkpoint's config and tokenizer run its code.", False)
    skip_tokenizer_init: bool = option(
        MODEL, SWITCH, "Take and return token ids only.", False, decided="on if there is no tokenizer"
    )
    load_format: Literal["auto", "safetensors", "dummy"] = option(
        MODEL, _LOAD_FORMAT, "`dummy` makes random weights from the config alone.", "auto"
    )
    dtype: Literal["bfloat16", "float16", "float32"] = option(
        MODEL, _DTYPE, "Precision of weights, activations and KV.", decided="the checkpoint's", overridable=True
    )
    quantization: Literal["fp8", "int8", "int4"] | None = option(
        MODEL,
        choice("unquant", "fp8", "int8", "int4", synonyms={"unquant": None}),
        "[Round the target's weights](quantisation.md) at load, which changes its output. `fp8` needs a GPU.",
        decided="as stored",
    )
    kv_cache_dtype: Literal["auto", "fp8_e4m3"] = option(
        MODEL, choice("auto", "fp8_e4m3"), "The precision of the target's KV. `fp8_e4m3` needs a GPU.", "auto"
    )
    context_length: int = option(
        MODEL, integer(2), "The most tokens of a prompt and its answer together.", decided="the model's"
    )
    json_model_override_args: dict[str, Any] = option(  # noqa: RUF009 (resolution copies the default)
        MODEL, JSON_OBJECT, "Values laid over the model's config.", {}
    )

    host: str = option(SERVING, TEXT, "The address to listen on.", "127.0.0.1")
    port: int = option(SERVING, integer(0, 65535), "The port to listen on.", 30000)
    allowed_hosts: tuple[str, ...] | None = option(
        SERVING,
        HOST_NAMES,
        "Further [host names](operating.md#browsers) of this server, with commas between. * is any.",
    )
    served_model_name: str = option(SERVING, TEXT, "The model's name in the API.", decided="the model path")
    chat_template: str | None = option(SERVING, PATH, "A Jinja chat template file.", decided="the tokenizer's")
    sampling_defaults: Literal["model", "openai"] = option(
        SERVING,
        choice("model", "openai"),
        "What fills a chat request's unset sampling values: the model's generation config, or OpenAI's defaults.",
        "model",
    )
    default_chat_template_kwargs: dict[str, Any] = option(  # noqa: RUF009 (resolution copies the default)
        SERVING, JSON_OBJECT, "Variables of the chat template that a request leaves unset.", {}
    )
    preferred_sampling_params: dict[str, Any] = option(  # noqa: RUF009 (resolution copies the default)
        SERVING, JSON_OBJECT, "Sampling parameters that a request leaves unset.", {}
    )
    tool_call_parser: str = option(
        SERVING,
        choice(
            "auto",
            "none",
            "qwen",
            "llama3",
            "mistral",
            synonyms=dict.fromkeys(("qwen25", "qwen3_coder", "hermes"), "qwen"),
        ),
        "How the model writes calls. `auto` reads the chat template; `qwen25`, `qwen3_coder` and `hermes` are `qwen`.",
        "auto",
    )
    reasoning_parser: str = option(
        SERVING,
        choice("auto", "none", "qwen3", "deepseek-r1", "mistral", synonyms={"qwen3-thinking": "deepseek-r1"}),
        "How the model marks its reasoning. `auto` reads the chat template; `qwen3-thinking` is `deepseek-r1`.",
        "auto",
    )
    weight_version: str = option(SERVING, TEXT, "A label for the weights, which replies carry.", "default")
    enable_metrics: bool = option(SERVING, SWITCH, "Serve Prometheus metrics at /metrics.", False)
    max_queued_requests: int | None = option(
        SERVING,
        integer(1),
        "Refuse requests while this many are waiting.",
        decided=f"{SERVER_QUEUE} in a server, else no limit",
    )
    schedule_low_priority_values_first: bool = option(
        SERVING, SWITCH, "Schedule requests with lower `priority` values first, as vLLM does.", False
    )
    return_original_logprob: bool = option(
        SERVING,
        SWITCH,
        "Return output logprobs from before temperature and penalties in /generate and Engine too.",
        False,
        decided="SGLANG_RETURN_ORIGINAL_LOGPROB, else off",
    )
    stream_interval: int = option(SERVING, integer(1), "The fewest tokens in a stream's event.", 1)
    max_stream_events: int = option(
        SERVING,
        integer(1),
        "Events a second over all streams, beyond which each event carries more tokens.",
        2048,
        decided="2048 with a GPU, 128 on a CPU",
    )
    incremental_streaming_output: bool = option(
        SERVING, SWITCH, "Stream only what is new from /generate and Engine.", False, aliases=("stream_output",)
    )
    allow_auto_truncate: bool = option(SERVING, SWITCH, "Trim a request that is too long, and serve it.", False)
    watchdog_timeout: float = option(SERVING, number(0), "Seconds after which a step counts as stuck.", 300.0)
    log_level: Literal["debug", "info", "warning", "error", "critical"] = option(
        SERVING,
        choice("debug", "info", "warning", "error", "critical", synonyms={"warn": "warning"}),
        "How much is logged.",
        "info",
    )
    log_requests: bool = option(SERVING, SWITCH, "Log each request.", False)
    random_seed: int | None = option(SERVING, _SEED, "Seeds the seeds of requests that bring none.")
    enable_deterministic_inference: bool = option(
        SERVING, SWITCH, "Give unseeded requests a fixed seed, and use only a reproducible sampler.", False
    )
    default_sampling_seed: int | None = option(
        SERVING, _SEED, "The seed of a request that brings none.", decided="random; 42 in deterministic mode"
    )

    device: Literal["cpu", "cuda", "npu"] = option(
        DEVICE,
        choice("auto", "cpu", "cuda", "npu", synonyms={"auto": None, "cuda:0": "cuda", "npu:0": "npu"}),
        "Where the model runs. `npu` is [an Ascend NPU](devices.md), and has never been run on one.",
        decided="a GPU or NPU if there is one",
    )
    base_gpu_id: int = option(DEVICE, integer(0), "The first GPU. Further ranks and replicas take the next ones.", 0)
    tp_size: int = option(DEVICE, integer(1, 1024), "Ranks that share the model.", 1, aliases=("tensor_parallel_size",))
    dp_size: int = option(
        DEVICE, integer(1, 1024), "[Replicas](replicas.md) behind a router.", 1, aliases=("data_parallel_size",)
    )
    nnodes: int = option(DEVICE, integer(1, 1024), "Machines that the ranks are spread over.", 1)
    node_rank: int = option(DEVICE, integer(0), "Which of those machines this is. Only 0 serves requests.", 0)
    dist_init_addr: str | None = option(DEVICE, TEXT, "HOST:PORT of machine 0, where the ranks meet.")
    dist_timeout: float = option(DEVICE, number(0), "Seconds that ranks wait for each other at launch.", 1800.0)
    cpu_threads: int = option(
        DEVICE,
        integer(1, 4096),
        "A rank's threads for the CPU kernels.",
        decided="the cores, shared among ranks and replicas",
    )
    mem_fraction_static: float = option(
        DEVICE,
        number(0, 1),
        "A rank's weights and KV, as a share of its device's memory.",
        decided="what is free, less a reserve",
    )
    max_total_tokens: int | None = option(DEVICE, integer(1), "Tokens in the KV pool.", decided="as many as fit")
    max_cache_bytes: int | None  # derived: the default bound on a CPU rank's KV pool and recurrent state
    max_running_requests: int = option(
        DEVICE,
        integer(1, 65536),
        "The most requests in a step.",
        decided="256 on a GPU, 64 on a CPU; fewer if recurrent state needs it",
    )
    chunked_prefill_size: int = option(
        DEVICE,
        integer(1, also=-1),
        "The most prompt tokens in a step; -1 means the context length.",
        decided="2048 to 16384 by GPU memory, 128 to 512 on a CPU",
        overridable=True,
    )
    page_size: int = option(DEVICE, integer(1, 65536), "Tokens in a KV page.", 16, overridable=True)
    disable_radix_cache: bool = option(DEVICE, SWITCH, "Do not reuse prompt prefixes.", False, overridable=True)
    disable_overlap_schedule: bool = option(
        DEVICE, SWITCH, "Read each step before launching the next.", False, decided="on for a CPU", overridable=True
    )
    disable_cuda_graph: bool = option(
        DEVICE, SWITCH, "Capture no graphs, on any device.", False, aliases=("disable_decode_cuda_graph",)
    )
    cuda_graph_max_bs: int | None = option(
        DEVICE,
        integer(1, 65536),
        "The most requests in a captured step, whatever their number of draft tokens.",
        decided="steps of up to 512 tokens are captured",
        aliases=("cuda_graph_max_bs_decode",),
    )
    skip_server_warmup: bool = option(
        DEVICE, SWITCH, "Record graphs when they are first needed, for a quicker launch and slower first steps.", False
    )
    kernel_backend: Literal["numba", "triton", "torch"] = option(
        DEVICE,
        choice("numba", "triton", "torch"),
        "The kernels. `torch` is the slow reference.",
        decided="numba on a CPU, triton on a GPU, torch on an NPU",
        overridable=True,
    )
    sampling_backend: Literal["numba", "triton", "pytorch", "ascend", "flashinfer"] = option(
        DEVICE,
        choice("numba", "triton", "pytorch", "ascend", "flashinfer"),
        "The [sampler](devices.md#samplers). A fused one needs its own kernels. `flashinfer` ignores seeds.",
        decided="the kernels' fused sampler, else ascend on an NPU, else pytorch",
        overridable=True,
    )

    speculative_algorithm: str = option(
        SPECULATION,
        NAME,
        "AUTO, NONE, NGRAM, STANDALONE, SELF, EAGLE, EAGLE3, NEXTN, DFLASH, DSPARK or a plugin's name, in any case.",
        "AUTO",
    )
    speculative_drafters: tuple[str, ...]  # those that run, derived from the algorithm and the checkpoints
    speculative_draft_model_path: str | None = option(
        SPECULATION, PATH, "A draft checkpoint folder or hub name.", aliases=("speculative_draft_model",)
    )
    speculative_draft_model_revision: str | None = option(SPECULATION, TEXT, "The draft's hub branch, tag or commit.")
    speculative_draft_load_format: Literal["auto", "safetensors", "dummy"] = option(
        SPECULATION, _LOAD_FORMAT, "How the draft is loaded.", decided="as the target"
    )
    speculative_draft_model_quantization: Literal["unquant", "int8", "int4"] = option(
        SPECULATION,
        choice("unquant", "int8", "int4"),
        "Precision of the draft's weights. It changes speed, never output.",
        decided="int4 for SELF, and for STANDALONE on a CPU; else int8 (unquant on the torch kernels)",
        overridable=True,
    )
    speculative_draft_override_args: dict[str, Any] = option(  # noqa: RUF009 (resolution copies the default)
        SPECULATION,
        JSON_OBJECT,
        "Values laid over the draft's config; `taps` lists the layers whose inputs it reads.",
        {},
    )
    speculative_num_steps: int = option(
        SPECULATION,
        integer(1, MAX_DRAFT_DEPTH),
        "The most levels that a neural drafter adds to a tree.",
        decided="by algorithm",
        overridable=True,
    )
    speculative_eagle_topk: int = option(
        SPECULATION,
        integer(1, MAX_DRAFT_TOKENS - 1),
        "The most branches at a level; 1 makes a chain.",
        decided="by algorithm",
        overridable=True,
    )
    speculative_num_draft_tokens: int = option(
        SPECULATION,
        integer(2, MAX_DRAFT_TOKENS),
        "The most rows verified for a request in a step, its last token included.",
        decided="by algorithm",
        overridable=True,
    )
    speculative_block_size: int | None = option(
        SPECULATION,
        integer(1, MAX_DRAFT_DEPTH + 1),
        "A block drafter's block. DFLASH counts the last token and the guesses; DSPARK counts only the guesses.",
        decided="the draft's own",
        aliases=("speculative_dflash_block_size", "speculative_dspark_block_size"),
    )
    speculative_token_map: str | None = option(SPECULATION, PATH, "A file of the token ids that the draft may guess.")
    speculative_draft_window_size: int | None = option(SPECULATION, integer(1), "The most context that a draft reads.")
    speculative_adaptive: bool = option(
        SPECULATION, SWITCH, "Size each step's tree from measured costs. Off, every step has the full shape.", True
    )
    enable_multi_layer_eagle: bool = option(
        SPECULATION, SWITCH, "Draft each level with a module of its own.", False, overridable=True
    )
    speculative_chain_modules: bool = option(
        SPECULATION,
        SWITCH,
        "In multi-layer EAGLE, each module reads the one before it, and not the target.",
        False,
        overridable=True,
    )
    speculative_share_lookup: bool = option(
        SPECULATION, SWITCH, "Let requests without a `cache_salt` share what lookup learns.", False
    )
    speculative_simulate_acc_len: float | None = option(
        SPECULATION,
        number(),
        "Force this mean number of tokens per step. For timing only: the output is false.",
        decided="SGLANG_SIMULATE_ACC_LEN, else off",
    )
    speculative_simulate_acc_method: Literal["match-expected", "multinomial"] = option(
        SPECULATION,
        choice("match-expected", "multinomial"),
        "How each step's simulated length is drawn.",
        "match-expected",
        decided="SGLANG_SIMULATE_ACC_METHOD, else match-expected",
    )
    speculative_simulate_acc_token_mode: Literal["fixed", "real-draft-token"] = option(
        SPECULATION,
        choice("fixed", "real-draft-token"),
        "Which tokens a simulated step commits.",
        "fixed",
        decided="SGLANG_SIMULATE_ACC_TOKEN_MODE, else fixed",
    )


# Only the server's own process reads these. They are not in Settings, which is logged, served and sent to the core.
KEYS = {
    "api_key": Option(SERVING, KEY, "The key that every route but the health checks needs."),
    "admin_api_key": Option(SERVING, KEY, "The only key that management routes take. It allows weight updates."),
}

NAMES = tuple(item.name for item in fields(Settings))
OPTIONS: dict[str, Option] = {item.name: item.metadata["option"] for item in fields(Settings) if item.metadata}
OPTIONS |= KEYS
