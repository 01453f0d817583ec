"""Checkpoints as they come: sharded, in old layouts, incomplete or damaged."""

import json
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun.errors import LaunchError
from tests import tiny
from tests.engine.driving import job, start, together


@pytest.fixture
def model(tmp_path):
    return tiny.save_model(tmp_path / "model")


@pytest.fixture
def folder(tmp_path, model):
    return tmp_path / "model"


def answer(folder, **settings):
    with closing(start(folder, "cpu", speculative_algorithm="NONE", **settings)) as core:
        return together(core, [job(0, range(100), 5)])


def edit_config(folder, **changes):
    file = folder / "config.json"
    config = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


def test_shards_pickles_and_old_configs_load_alike(tmp_path, model, folder):
    expected = answer(folder)
    model.bfloat16().save_pretrained(tmp_path / "shards", max_shard_size="50kB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    assert answer(tmp_path / "shards") == expected

    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    scaling = {key: value for key, value in tiny.LLAMA3_ROPE.items() if key != "rope_theta"}
    edit_config(folder, rope_parameters=None, rope_scaling=scaling, rope_theta=5e5, dtype=None, torch_dtype="bfloat16")
    assert answer(folder) == expected


def test_dummy_weights_need_only_a_config(folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(LaunchError, match="has no weights"):
        answer(folder)
    (first,), (second,) = answer(folder, load_format="dummy"), answer(folder, load_format="dummy")
    assert first == second
    assert torch.tensor(first.logprobs).isfinite().all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model type 'gpt2'. Supported: llama"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "'dynamic' RoPE"),
        ({"hidden_size": "wide"}, "config of .* is invalid"),
        ({"num_key_value_heads": 0}, "num_key_value_heads"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be an integer from 0 to 1024"),
        ({"max_position_embeddings": 2**31 - 1}, "Lower --context-length"),
        ({"hidden_size": 8192, "head_dim": None}, "head size .* is 2048"),
        ({"architectures": 7}, "architectures must be a list"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 0}}, "non-finite"),
        ({"num_hidden_layers": 3}, "lacks the tensor layers.2."),
        ({"num_hidden_layers": 1}, "no use for: layers.1."),
        ({"intermediate_size": 97}, r"gate_proj.weight in .* is \[96, 64\], but \[97, 64\]"),
    ],
)
def test_a_config_that_does_not_fit(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(LaunchError, match=message):
        answer(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_truncated_file(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(LaunchError, match=f"Cannot read .*{name}"):
        answer(folder)


def test_a_pickle_runs_no_code(folder, tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    (folder / "model.safetensors").unlink()
    torch.save({"weight": Touch()}, folder / "pytorch_model.bin")
    with pytest.raises(LaunchError, match="as plain tensors"):
        answer(folder)
    assert not (tmp_path / "touched").exists()


def test_a_stored_head_wins_over_a_tied_config(folder):
    expected = answer(folder)
    edit_config(folder, tie_word_embeddings=True)
    assert answer(folder) == expected
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items() if "lm_head" not in name},
        folder / "model.safetensors",
    )
    assert answer(folder) != expected


def test_a_missing_folder(tmp_path):
    with pytest.raises(LaunchError, match="is not a folder"):
        answer(tmp_path / "nothing")
