"""Targets that are rounded at load."""

from contextlib import closing

import pytest
import torch

from forerun.errors import RequestError
from forerun.models.checkpoint import Checkpoint
from forerun.models.decoder import load_target
from forerun.models.families import read_architecture
from forerun.models.precision import Precision
from forerun.models.weights import Loader, StoredWeights
from forerun.ops.cpu.backend import CpuOps
from tests import tiny
from tests.engine.driving import PINNED_TREE, job, one_by_one, start, together, varied_jobs
from tests.ops.conftest import NEEDS_GPU

PLAIN = {"speculative_algorithm": "NONE"}
JOBS = varied_jobs(5, cap=24)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By family: llama has a head of its own, and qwen2's is tied."""
    folders = {family: tmp_path_factory.mktemp(family) for family in ("llama", "qwen2")}
    return {family: (folder, tiny.save_model(folder, family)) for family, folder in folders.items()}


def on_gpu(family, **settings):
    return pytest.param(family, "cuda", settings, marks=NEEDS_GPU)


@pytest.mark.parametrize(
    ("family", "device", "settings"),
    [
        ("llama", "cpu", {"quantization": "int8"}),
        ("qwen2", "cpu", {"quantization": "int4"}),
        on_gpu("llama", quantization="int4"),
        on_gpu("qwen2", quantization="int8"),
        on_gpu("qwen2", quantization="fp8"),
        on_gpu("llama", quantization="fp8", kv_cache_dtype="fp8_e4m3"),
    ],
)
def test_same_tokens_and_near_logits(models, family, device, settings):
    folder, model = models[family]
    with closing(start(folder, device, **PLAIN, **settings, disable_radix_cache=True)) as core:
        expected = one_by_one(core, JOBS)
        (first,) = together(core, [job(9, range(50), 1, top_logprobs=32)])
    drafting = {"speculative_algorithm": "SELF", "chunked_prefill_size": 32, **PINNED_TREE}
    with closing(start(folder, device, **drafting, **settings)) as core:
        answers = together(core, JOBS)
    assert answers == expected
    assert answers[0].tokens_per_step > 1.5

    tokens, logprobs = torch.tensor(first.top_logprobs[0]).T
    exact = model(torch.arange(50)[None]).logits[0, -1].log_softmax(0)[tokens.long()]
    low, high = (0.005, 0.1) if settings["quantization"] == "int8" else (0.05, 1.2)
    assert low < (logprobs - exact).abs().mean() < high


@pytest.mark.parametrize(("family", "embedding"), [("llama", "full"), ("qwen2", "int8")])
def test_formats_and_their_sizes(models, family, embedding):
    checkpoint, ops = Checkpoint.find(str(models[family][0])), CpuOps(torch.device("cpu"), torch.bfloat16)
    config = checkpoint.read_json("config.json")
    sizes, precision = read_architecture(config, family), Precision.choose(config, family, "int4", dummy=False)
    loader = Loader(ops, StoredWeights(checkpoint), *precision)
    model = load_target(loader, sizes, 16)
    assert (model.embedding.format, model.head.format) == (embedding, "int8")
    assert (model.embedding is model.head) == sizes.tied
    matrices = [loaded.result for loaded in loader.loaded.made if not isinstance(loaded.result, torch.Tensor)]
    assert {matrix.format for matrix in matrices if matrix.outputs != sizes.vocabulary} == {"int4"}
    assert precision.own_bytes(sizes, ops) == pytest.approx(sum(it.weight.nbytes for it in matrices), rel=0.08)


def test_an_update_is_rounded_like_a_load(models, tmp_path):
    tensors = tiny.save_model(tmp_path, "qwen2", seed=1).state_dict()
    old, new = (closing(start(it, "cpu", **PLAIN, quantization="int4")) for it in (models["qwen2"][0], tmp_path))
    with old as core, new as fresh:
        name = "model.layers.0.self_attn.q_proj.weight"
        with pytest.raises(RequestError, match=r"k_proj.bias is fused with tensors in this update"):
            core.update_weights({name: tensors[name]})
        assert together(core, JOBS) != together(fresh, JOBS)
        core.update_weights(tensors)
        assert together(core, JOBS) == together(fresh, JOBS)
