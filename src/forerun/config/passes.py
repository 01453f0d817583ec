"""The passes for the model, the device and the sampler."""

from forerun.config.view import Choice, Choices, View
from forerun.errors import LaunchError

GIB = 2**30
WEIGHT_SIZES = {"fp8": 0.52, "int8": 0.54, "int4": 0.31}  # against 2-byte weights, with their scales
_USUAL_REQUESTS = {"cpu": 64, "cuda": 256, "npu": 256}
_LONGER_CONTEXT = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
_ORIGINAL_LOGPROB = "SGLANG_RETURN_ORIGINAL_LOGPROB"


def names(view: View) -> Choices:
    path = view["model_path"]
    return view.fill("tokenizer_path", path, "the model path") | view.fill("served_model_name", path, "the model path")


def tokenizer(view: View) -> Choices:
    if view.facts.model.has_tokenizer or view["skip_tokenizer_init"]:
        return {}
    if view["tokenizer_path"] != view["model_path"]:
        raise LaunchError(f"--tokenizer-path {view['tokenizer_path']!r} holds no tokenizer")
    reason = "the checkpoint has no tokenizer, so token ids go in and out"
    return {"skip_tokenizer_init": Choice(True, reason, warn=view["load_format"] != "dummy")}


def context(view: View) -> Choices:
    own, asked = view.facts.model.context_length, view["context_length"]
    if asked is None or asked <= own:
        return view.fill("context_length", own, "the model's own")
    if not _is_variable_set(view, _LONGER_CONTEXT):
        raise LaunchError(f"--context-length {asked} is above the model's {own}; {_LONGER_CONTEXT}=1 allows that")
    return {"context_length": Choice(asked, f"above the model's {own}, so long answers may be poor", warn=True)}


def device(view: View) -> Choices:
    found = view.facts.device
    if view["device"] not in (None, found.kind):
        raise LaunchError(f"--device {view['device']} is not available on this machine")
    ranks = _local_ranks(view)
    cores = "one per core" if ranks == 1 else f"{found.cores} cores among {ranks} ranks"
    threads = view.fill("cpu_threads", max(found.cores // ranks, 1), cores)
    if found.kind == "npu":
        return threads | {"device": Choice("npu", "this path has never been run on an NPU by its authors", warn=True)}
    return threads | view.fill("device", found.kind, f"found {found.name}")


def _local_ranks(view: View) -> int:
    return view["dp_size"] * view["tp_size"] // view["nnodes"]


def precision(view: View) -> Choices:
    own, found = view.facts.model.dtype, view.facts.device
    lacks_bfloat16 = found.kind != "cpu" and not found.bfloat16  # any CPU can widen it
    if view["dtype"] == "bfloat16" and lacks_bfloat16:
        raise LaunchError(f"{found.name} has no bfloat16; use --dtype float32 or float16")
    if own == "bfloat16" and lacks_bfloat16:
        return view.fill("dtype", "float32", f"{found.name} has no bfloat16, and float16 could overflow", warn=True)
    if own in ("bfloat16", "float16", "float32"):
        return view.fill("dtype", own, "the checkpoint's own")
    return view.fill("dtype", "float32", "the checkpoint names no supported precision, and this one lowers none")


def quantization(view: View) -> Choices:
    found, asked, stored = view.facts.device, view["quantization"], view.facts.model.stored_format
    if found.fp8:
        return {}
    lack = f"needs a GPU of compute capability 8.9 or more, not {found.name}"
    if view["kv_cache_dtype"] != "auto":
        raise LaunchError(f"--kv-cache-dtype {view['kv_cache_dtype']} {lack}")
    if asked == "fp8" and stored != "fp8":
        raise LaunchError(f"--quantization fp8 {lack}; int8 is as small")
    if (asked or stored) == "fp8":
        reason = f"the stored fp8 {lack}, so weights are held in full size; --quantization int8 would halve them"
        return {"quantization": Choice(None, reason, warn=True)}
    return {}


def weight_format(view: View) -> str:
    """What the target's matrices are held in."""
    chosen = view["quantization"] or view.facts.model.stored_format
    return "full" if chosen is None or (chosen == "fp8" and not view.facts.device.fp8) else chosen


def kernels(view: View) -> Choices:
    found, asked = view.facts.device, view["kernel_backend"]
    native = {"cpu": "numba", "cuda": "triton", "npu": "torch"}[found.kind]
    if asked not in (None, native, "torch"):
        raise LaunchError(f"--kernel-backend {asked} does not run on --device {found.kind}; use {native}")
    if native == "triton" and not found.triton:
        if asked == "triton":
            raise LaunchError("--kernel-backend triton needs the triton package")
        return view.fill("kernel_backend", "torch", "Triton is not installed; these kernels are slow", warn=True)
    return view.fill("kernel_backend", native, f"the fastest kernels for {found.kind}")


def limit_cpu_cache(view: View) -> Choices:
    """Bound the caches on a CPU, whose memory other programs share. The prefix cache fills a pool of any size.

    This must run before `memory`, which fills in `mem_fraction_static`.
    """
    if view["device"] != "cpu" or not (view.is_open("mem_fraction_static") and view.is_open("max_total_tokens")):
        return {}
    model, rank_count = view.facts.model, view["tp_size"]
    context_bytes = view["context_length"] * model.kv_token_bytes * (2 if view["dtype"] == "float32" else 1)
    kv_bytes = max(3 * context_bytes, 4 * model.weight_bytes) / rank_count
    # As in `recurrent_state`, running requests' states get four times their size, for draft trees and snapshots.
    state_bytes = 4 * (view["max_running_requests"] or _USUAL_REQUESTS["cpu"]) * model.state_bytes / rank_count
    reason = "the largest of 3 full contexts, 4 times the weights and 1 GiB; --mem-fraction-static removes this bound"
    return {"max_cache_bytes": Choice(int(max(kv_bytes, GIB) + state_bytes), reason)}


def memory(view: View) -> Choices:
    found = view.facts.device
    if found.kind == "cpu":
        reserve, purpose = max(GIB, found.free_bytes / 4), "activations and other programs"
    else:
        reserve, purpose = min(max(2 * GIB, found.memory_bytes / 8), 10 * GIB), "activations and graphs"
    reserve = min(reserve, found.free_bytes / 2)
    sharers = _local_ranks(view) if found.kind == "cpu" else 1
    share = max(round((found.free_bytes - reserve) / sharers / found.memory_bytes, 3), 0.001)
    reason = f"{found.free_bytes / GIB:.1f} GiB are free, less {reserve / GIB:.1f} GiB for {purpose}"
    return view.fill("mem_fraction_static", share, reason + (f", among {sharers} ranks" if sharers > 1 else ""))


def rank_weight_bytes(view: View) -> float:
    """An estimate, at the precision that the target will have."""
    size = WEIGHT_SIZES.get(weight_format(view), 2 if view["dtype"] == "float32" else 1)
    return view.facts.model.weight_bytes * size / view["tp_size"]


def budget_bytes(view: View) -> float:
    return view["mem_fraction_static"] * view.facts.device.memory_bytes


def recurrent_state(view: View) -> Choices:
    state = view.facts.model.state_bytes / view["tp_size"]
    if not state:
        return {}
    fitting = max(int((budget_bytes(view) - rank_weight_bytes(view)) / 4 / state), 1)
    if fitting >= _USUAL_REQUESTS[view["device"]]:
        return {}
    reason = (
        f"each keeps {state / 2**20:.0f} MiB of recurrent state, which may take a quarter of what the weights leave"
    )
    return view.fill("max_running_requests", fitting, reason)


def batching(view: View) -> Choices:
    if view["device"] == "cpu":
        # A new request waits for the step in progress. A dense model is compute-bound at 16 tokens for each thread,
        # but each expert gets only a fraction of a step's tokens.
        chunk = 512 if view.facts.model.has_experts else min(max(16 * view["cpu_threads"], 128), 512)
        reason = f"the default for this model on {view['cpu_threads']} CPU threads"
    else:
        size = view.facts.device.memory_bytes / GIB
        chunk = 2048 if size < 20 else 4096 if size < 60 else 8192 if size < 160 else 16384
        reason = f"the default for a device of {size:.0f} GiB"
    requests = _USUAL_REQUESTS[view["device"]]
    choices = view.fill("max_running_requests", requests, reason) | view.fill("chunked_prefill_size", chunk, reason)
    if view["chunked_prefill_size"] == -1:
        choices["chunked_prefill_size"] = Choice(view["context_length"], "-1 means the context length")
    return choices


def overlap(view: View) -> Choices:
    if view["device"] != "cpu":
        return {}
    return view.fill("disable_overlap_schedule", True, "the step runs on the host's own cores")


def streaming(view: View) -> Choices:
    if view["device"] != "cpu":
        return {}
    return view.fill("max_stream_events", 128, "each event takes time from the model's own cores")


def read_logprob_environment(view: View) -> Choices:
    if not _is_variable_set(view, _ORIGINAL_LOGPROB):
        return {}
    return view.fill("return_original_logprob", True, f"from {_ORIGINAL_LOGPROB}")


def _is_variable_set(view: View, name: str) -> bool:
    """Read a boolean environment variable, with the spellings that SGLang accepts."""
    return view.facts.environment.get(name, "").lower() in ("1", "true")


def default_sampler(view: View) -> Choices:
    return view.fill("sampling_backend", _own_sampler(view), f"it goes with the {view['kernel_backend']} kernels here")


def _own_sampler(view: View) -> str:
    if view["kernel_backend"] != "torch":
        return view["kernel_backend"]
    return "ascend" if view["device"] == "npu" else "pytorch"


def deterministic_mode(view: View) -> Choices:
    if not view["enable_deterministic_inference"]:
        return {}
    choices = view.fill("default_sampling_seed", 42, "SGLang's fixed seed")
    if view["sampling_backend"] == "flashinfer":
        choices["sampling_backend"] = Choice(_own_sampler(view), "flashinfer's draws are not reproducible", warn=True)
    return choices


def check_sampler(view: View) -> Choices:
    sampler = view["sampling_backend"]
    if sampler == "flashinfer":
        if view["device"] != "cuda":
            raise LaunchError(f"--sampling-backend flashinfer does not run on --device {view['device']}")
        if not view.facts.device.flashinfer:
            raise LaunchError("--sampling-backend flashinfer needs its package: pip install 'forerun[flashinfer]'")
        return {"sampling_backend": Choice(sampler, "seeds will not reproduce sampled answers", warn=True)}
    if sampler in ("numba", "triton") and sampler != view["kernel_backend"]:
        raise LaunchError(f"--sampling-backend {sampler} needs the {sampler} kernels, not {view['kernel_backend']}")
    return {}
