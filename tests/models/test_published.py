"""Quantised checkpoints as their own libraries write them, against what those libraries read back."""

import functools
import json
import shutil
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun.errors import LaunchError, RequestError
from forerun.models.checkpoint import Checkpoint
from forerun.models.published import read_scheme
from forerun.models.weights import Cut, Loader, StoredWeights
from forerun.ops.records import Role
from tests import tiny
from tests.engine.driving import job, start, together
from tests.ops.conftest import FUSED, REFERENCE

HIDDEN, INNER = 256, 384
GROUPED_INT8 = {"weights": {"num_bits": 8, "type": "int", "strategy": "group", "group_size": 32}}
# By compressed-tensors' name for a preset, or ours for the rest: the format that holds it.
FORMATS = {
    "FP8": "fp8",
    "FP8_DYNAMIC": "fp8",
    "FP8_BLOCK": "fp8",
    "W8A8": "int8",
    "W8A16": "int8",
    "W4A16": "int4",
    "W4A16_ASYM": "int8",
    "grouped int8": "int8",
    "fp8 blocks": "fp8",
    "fp8 tensors": "fp8",
}


def compress(model, folder, name):
    ct = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import utils

    groups = {"all": {"targets": ["Linear"], **GROUPED_INT8}} if name == "grouped int8" else {name: ["Linear"]}
    config = ct.QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*o_proj"])
    ct.apply_quantization_config(model, config, show_progress=False)
    for module in filter(utils.is_module_quantized, model.modules()):
        rows, columns = (module.weight_scale.shape * 2)[:2]
        blocks = module.weight.view(rows, -1, columns, module.weight.shape[1] // columns)
        scale, zero = utils.calculate_qparams(
            blocks.amin((1, 3)), blocks.amax((1, 3)), module.quantization_scheme.weights
        )
        module.weight_scale.data = scale.view_as(module.weight_scale).bfloat16().float()
        module.weight_zero_point.data = zero.view_as(module.weight_zero_point)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(model.state_dict(), folder / "model.safetensors")
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: tensor for name, tensor in model.state_dict().items() if name.endswith(".weight")}


def to_fp8(model, folder, block):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block)
    quantizer, stored, weights = SimpleNamespace(quantization_config=config), model.state_dict(), model.state_dict()
    for name in weights:
        if "_proj" in name and "o_proj" not in name:
            stored |= Fp8Quantize(quantizer)._quantize_one(name, weights[name])
            weights[name] = Fp8Dequantize(quantizer)._dequantize_one(stored[name], stored[f"{name}_scale_inv"])
    save_file(stored, folder / "model.safetensors")
    edit(folder, quantization_config=config.to_dict())
    return weights


def edit(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Gives a scheme's folder, and the weights that it stands for."""

    @functools.cache
    def publish(name, seed=0):
        folder = tmp_path_factory.mktemp("published")
        model = tiny.save_model(folder, seed=seed, hidden_size=HIDDEN, intermediate_size=INNER, num_hidden_layers=1)
        if name.startswith("fp8"):
            return folder, to_fp8(model, folder, (128, 128) if name == "fp8 blocks" else None)
        return folder, compress(model, folder, name)

    return publish


@pytest.mark.parametrize("backend", [REFERENCE[0], *FUSED])
@pytest.mark.parametrize("name", FORMATS)
def test_the_kernels_hold_the_stored_values(published, backend, name):
    (folder, weights), ops = published(name), backend.ops()
    stored = StoredWeights(Checkpoint.find(str(folder)))
    loader = Loader(ops, stored, FORMATS[name], rounds=False).under("layers.0")
    shuffled, columns = torch.randperm(INNER, generator=torch.Generator().manual_seed(0))[:40], slice(64, 224)
    rows = {"mlp.gate_proj": Cut(INNER, shuffled), "mlp.up_proj": Cut(INNER, slice(120, 144))}
    matrix = loader.linear(rows, Cut(HIDDEN, columns), Role.SCORES)
    assert matrix.format == ("full" if FORMATS[name] == "fp8" and backend.kernels == "numba" else FORMATS[name])
    expected = torch.cat([weights[f"model.layers.0.{part}.weight"][cut.kept, columns] for part, cut in rows.items()])
    got = ops.linear(torch.eye(160, device=ops.device), matrix).T.cpu()
    torch.testing.assert_close(got, expected, rtol=1e-6, atol=0)
    assert loader.linear({"self_attn.o_proj": HIDDEN}, HIDDEN, Role.PARTIAL).format == "full"


def test_what_no_kernel_holds_is_widened(published):
    (folder, weights), ops = published("W4A16"), FUSED[0].values[0].ops()
    loader = Loader(ops, StoredWeights(Checkpoint.find(str(folder))), "int4", rounds=False).under("layers.0.self_attn")
    query, output = (weights[f"model.layers.0.self_attn.{name}_proj.weight"] for name in "qo")
    mixed = loader.linear({"q_proj": HIDDEN, "o_proj": HIDDEN}, HIDDEN, Role.PLAIN)
    assert torch.equal(ops.unpack(mixed)[0], torch.cat([query, output]))
    split_groups = loader.linear({"q_proj": HIDDEN}, Cut(HIDDEN, slice(112, 256)), Role.PLAIN)
    assert torch.equal(ops.unpack(split_groups)[0], query[:, 112:])


def answer(core):
    return together(core, [job(0, range(60), 1, top_logprobs=32)])[0].top_logprobs[0]


def launch(folder, **settings):
    return closing(start(folder, "cpu", speculative_algorithm="NONE", dtype="float32", **settings))


@pytest.mark.parametrize(("name", "kernels"), [("fp8 blocks", "numba"), ("W4A16", "torch")])
def test_an_engine_agrees_with_transformers(published, tmp_path, name, kernels):
    """In these two cases no activation is rounded."""
    folder, weights = published(name)
    model = tiny.save_model(tmp_path, hidden_size=HIDDEN, intermediate_size=INNER, num_hidden_layers=1)
    model.load_state_dict(weights)
    with launch(folder, kernel_backend=kernels) as core, torch.no_grad():
        tokens, logprobs = torch.tensor(answer(core)).T
        expected = model(torch.arange(60)[None]).logits[0, -1].log_softmax(0)
    assert (logprobs - expected[tokens.long()]).abs().max() < 1e-3


def test_updates_must_be_stored_alike(published):
    (old, weights), (new, _) = published("W4A16"), published("W4A16", seed=1)
    with launch(old) as core, launch(new, quantization="int4") as fresh:
        before = answer(core)
        with pytest.raises(RequestError, match="is int8 in groups of 32, but the model's is int4 in groups of 128"):
            core.update_weights_from_disk(str(published("grouped int8")[0]))
        with pytest.raises(RequestError, match="is floating-point, but the model's is int4"):
            core.update_weights(weights)
        core.flush()
        assert answer(core) == before
        core.update_weights_from_disk(str(new))
        assert answer(core) == answer(fresh) != before


def group(format="pack-quantized", **changes):
    weights = GROUPED_INT8["weights"] | changes
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"all": {"weights": weights}}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "gptq"}, "method 'gptq'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": 128}, "invalid"),
        ("fp8", "invalid"),
        (group("nvfp4-pack-quantized"), "format 'nvfp4-pack-quantized'"),
        (group(num_bits=3), "3-bit int"),
        (group(symmetric=False), "asymmetric 8-bit"),
        (group(actorder="group"), "activation order"),
        (group(group_size=16), "groups of 16"),
        (group(strategy="tensor_group"), "strategy 'tensor_group'"),
        (group("naive-quantized", type="float"), "without FP8 activations"),
        (group() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_schemes_are_refused_by_name(config, message):
    with pytest.raises(LaunchError, match=message):
        read_scheme({"text_config": {"quantization_config": config}}, "it")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scale: None, "float8_e4m3fn, which needs scales"),
        (lambda scale: scale.T.contiguous(), r"does not fit .* weight_scale_inv torch.float32 \[2, 3\]"),
        (lambda scale: scale / 0, "not finite"),
    ],
)
def test_scales_that_do_not_fit(published, tmp_path, change, message):
    shutil.copytree(published("fp8 blocks")[0], tmp_path, dirs_exist_ok=True)
    tensors, name = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.up_proj.weight_scale_inv"
    tensors[name] = change(tensors[name])
    save_file({key: it.clone() for key, it in tensors.items() if it is not None}, tmp_path / "model.safetensors")
    with pytest.raises(LaunchError, match=message):
        StoredWeights(Checkpoint.find(str(tmp_path))).take("layers.0.mlp.up_proj.weight", INNER, HIDDEN)
