import dataclasses
import json
import typing

import pytest

from forerun.config.overrides import Override
from forerun.config.resolve import PASSES, resolve
from forerun.config.view import Choice
from forerun.errors import LaunchError
from tests.config.facts import CPU, GIB, GPU, NPU, QWEN, facts, resolved, settings

OLD_GPU = dataclasses.replace(GPU, bfloat16=False, triton=False, fp8=False)


def test_the_input_is_untouched_and_the_result_is_frozen():
    given = {"model_path": "m", "chunked_prefill_size": "-1", "json_model_override_args": {"a": [1]}}
    before = json.dumps(given)
    result = resolve(given, facts())
    result.settings.json_model_override_args["a"].append(2)
    assert json.dumps(given) == json.dumps(dict(result.given)) == before
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.settings.port = 1


def test_the_trail_says_who_decided():
    result = resolved(chunked_prefill_size=-1, port=5, attention_backend="fa3")
    history = [(d.source, d.value) for d in result.trail if d.name == "chunked_prefill_size"]
    assert history == [("default", None), ("user", -1), ("pass batching", 40960)]
    assert (result.decisions["port"].source, result.decisions["host"].source) == ("user", "default")
    assert all(d.reason for d in result.trail if d.source.startswith("pass"))
    assert [line.split(":")[0] for line in result.warnings] == ["--attention-backend has no effect"]


@pytest.mark.parametrize("device", [CPU, GPU])
def test_only_optional_settings_stay_unset(device):
    result = settings(facts(device))
    for item in dataclasses.fields(result):
        assert getattr(result, item.name) is not None or type(None) in typing.get_args(item.type), item.name


def test_a_pass_cannot_write_to_its_view():
    def writes(view):
        view["port"] = 1

    def edits(view):
        view["json_model_override_args"]["a"] = 1
        return {}

    with pytest.raises(TypeError):
        resolve({"model_path": "m"}, facts(), pipeline=[writes])
    assert resolve({"model_path": "m"}, facts(), pipeline=[edits, *PASSES]).settings.json_model_override_args == {}


@pytest.mark.parametrize("reply", [None, [], {"port": 1}, {"prot": Choice(1, "why")}])
def test_a_pass_must_return_choices_for_known_fields(reply):
    with pytest.raises(TypeError, match="pass <lambda>"):
        resolve({"model_path": "m"}, facts(), pipeline=[lambda view: reply])


def test_overrides_apply_in_order_beneath_the_user():
    constants = {
        "page_size": Choice(4, "c"),
        "sampling_backend": Choice("pytorch", "c"),
        "dtype": Choice("float16", "c"),
    }
    doubled = Override(constants, [lambda view: {"page_size": Choice(2 * view["page_size"], "f")}])
    result = resolve({"model_path": "m", "dtype": "float32"}, facts(), overrides={QWEN.architecture: doubled})
    assert (result.settings.page_size, result.settings.sampling_backend) == (8, "pytorch")
    assert result.settings.dtype == "float32"
    assert result.decisions["page_size"].source == "override Qwen3ForCausalLM"


def test_overrides_are_bound_by_the_whitelist():
    with pytest.raises(TypeError, match="may not set host"):
        resolve({"model_path": "m"}, facts(), overrides={QWEN.architecture: Override({"host": Choice("h", "c")})})


@pytest.mark.parametrize(
    ("device", "expected"),
    [(CPU, ("numba", "numba", 64, 128, True, 6)), (GPU, ("triton", "triton", 256, 8192, False, 16))],
)
def test_defaults_follow_the_device(device, expected):
    s = settings(facts(device))
    assert (s.kernel_backend, s.sampling_backend, s.max_running_requests, s.chunked_prefill_size) == expected[:4]
    assert (s.disable_overlap_schedule, s.cpu_threads) == expected[4:]


def test_overlap_can_be_asked_for_on_a_cpu():
    assert not settings(facts(CPU), disable_overlap_schedule=False).disable_overlap_schedule


@pytest.mark.parametrize("device", [CPU, GPU])
@pytest.mark.parametrize("free", [0.5, 3, 20])
def test_the_memory_share_is_within_what_is_free(device, free):
    share = settings(facts(dataclasses.replace(device, free_bytes=int(free * GIB)))).mem_fraction_static
    assert 0.4 * free < share * device.memory_bytes / GIB < 0.8 * free


@pytest.mark.parametrize(
    ("device", "own", "expected"),
    [
        (GPU, "float32", "float32"),
        (GPU, "float16", "float16"),
        (GPU, None, "float32"),
        (CPU, "bfloat16", "bfloat16"),
        (OLD_GPU, "bfloat16", "float32"),
    ],
)
def test_precision_is_never_lowered_unasked(device, own, expected):
    assert settings(facts(device, dtype=own)).dtype == expected


@pytest.mark.parametrize(
    ("given", "plain", "deterministic"),
    [
        ({}, "triton", "triton"),
        ({"kernel_backend": "torch"}, "pytorch", "pytorch"),
        ({"sampling_backend": "ascend"}, "ascend", "ascend"),
        ({"sampling_backend": "flashinfer"}, None, "triton"),
    ],
)
def test_the_sampler(given, plain, deterministic):
    s = settings(**given, enable_deterministic_inference=True)
    assert (s.sampling_backend, s.default_sampling_seed) == (deterministic, 42)
    if plain:
        assert (settings(**given).sampling_backend, settings(**given).default_sampling_seed) == (plain, None)


def test_a_longer_context_must_be_allowed():
    allowed = facts(environment={"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"})
    assert settings(allowed, context_length="64k").context_length == 64000


def test_flashinfer_is_never_the_default_and_comes_with_a_warning():
    found = facts(dataclasses.replace(GPU, flashinfer=True))
    assert settings(found).sampling_backend == "triton"
    (warning,) = resolved(found, sampling_backend="flashinfer").warnings
    assert warning.startswith("--sampling-backend is flashinfer: seeds will not reproduce")


def test_an_npu_gets_the_torch_kernels_with_graphs():
    result = resolved(facts(NPU), enable_deterministic_inference=True)
    s = result.settings
    assert (s.device, s.kernel_backend, s.sampling_backend, s.disable_cuda_graph) == ("npu", "torch", "ascend", False)
    assert s.speculative_drafters == ("NGRAM",) and "never been run" in result.warnings[0]


def test_ranks_and_replicas_share_a_cpu_but_have_a_gpu_each():
    alone, shared = settings(facts(CPU)), settings(facts(CPU), tp_size=2, dp_size=3)
    assert shared.mem_fraction_static == pytest.approx(alone.mem_fraction_static / 6, abs=0.001)
    assert shared.cpu_threads == 1 and settings(facts(CPU), tp_size=2).cpu_threads == 3
    assert settings(tp_size=2, dp_size=3).mem_fraction_static == settings().mem_fraction_static


def test_recurrent_state_and_the_self_draft_are_judged_for_one_rank():
    found = facts(weight_bytes=32 * GIB, state_bytes=GIB // 8)
    requests = [settings(found, mem_fraction_static=0.5, tp_size=ranks).max_running_requests for ranks in (1, 2, 8)]
    assert requests == [16, 96, 256]
    assert settings(found, mem_fraction_static=0.1).max_running_requests == 1
    assert settings(found, max_running_requests=300).max_running_requests == 300
    assert "SELF" not in settings(found, mem_fraction_static=0.5).speculative_drafters
    assert "SELF" in settings(found, mem_fraction_static=0.5, tp_size=2).speculative_drafters


@pytest.mark.parametrize(
    ("device", "stored", "asked", "self_drafts"),
    [
        (GPU, None, "fp8", False),
        (GPU, "int8", None, False),
        (CPU, "int8", None, True),
        (CPU, "int8", "int4", False),
        (CPU, "fp8", "fp8", True),
    ],
)
def test_a_small_target_gets_no_self_draft(device, stored, asked, self_drafts):
    result = resolved(facts(device, stored_format=stored), quantization=asked)
    assert ("SELF" in result.settings.speculative_drafters) == self_drafts
    assert any("held in full size" in warning for warning in result.warnings) == (stored == "fp8")


def test_ids_go_in_and_out_without_a_tokenizer():
    result = resolved(facts(has_tokenizer=False), load_format="dummy")
    assert result.settings.skip_tokenizer_init and not result.warnings


@pytest.mark.parametrize(
    ("found", "given", "message"),
    [
        (facts(), {"sampling_backend": "flashinfer"}, r"pip install 'forerun\[flashinfer\]'"),
        (facts(CPU), {"sampling_backend": "flashinfer"}, "does not run on --device cpu"),
        (facts(CPU), {"quantization": "fp8"}, "--quantization fp8 needs a GPU"),
        (facts(OLD_GPU), {"kv_cache_dtype": "fp8_e4m3"}, "--kv-cache-dtype fp8_e4m3 needs a GPU"),
        (facts(NPU), {"kernel_backend": "triton"}, "does not run on --device npu"),
        (facts(), {"tp_size": 3, "nnodes": 2}, "multiple of --nnodes"),
        (facts(), {"node_rank": 1}, "below --nnodes"),
        (facts(), {"tp_size": 2, "nnodes": 2}, "needs --dist-init-addr"),
        (facts(), {"dp_size": 2, "nnodes": 2}, "on one machine"),
        (facts(), {"ep_size": 2}, "must divide --tp-size"),
        (facts(), {"sampling_backend": "numba"}, "needs the numba kernels"),
        (facts(), {"sampling_backend": "triton", "kernel_backend": "torch"}, "needs the triton kernels"),
        (facts(), {"kernel_backend": "numba"}, "does not run on"),
        (facts(), {"device": "npu"}, "not available"),
        (facts(), {"context_length": "64k"}, "above the model's 40960"),
        (facts(CPU), {"device": "cuda"}, "not available"),
        (facts(OLD_GPU), {"dtype": "bfloat16"}, "has no bfloat16"),
        (facts(OLD_GPU), {"kernel_backend": "triton"}, "needs the triton package"),
        (facts(has_tokenizer=False), {"tokenizer_path": "t"}, "holds no tokenizer"),
    ],
)
def test_refusals(found, given, message):
    with pytest.raises(LaunchError, match=message):
        resolved(found, **given)


@pytest.mark.parametrize(
    ("thread_count", "has_experts", "expected"), [(2, False, 128), (16, False, 256), (64, False, 512), (2, True, 512)]
)
def test_cpu_chunk_size_follows_threads_and_experts(thread_count, has_experts, expected):
    assert settings(facts(CPU, has_experts=has_experts), cpu_threads=thread_count).chunked_prefill_size == expected
