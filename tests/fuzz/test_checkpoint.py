"""A mutated checkpoint either loads, or raises a LaunchError or RequestError that names it."""

import json
import os
import random
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import safetensors.torch
import torch

from forerun.errors import LaunchError, RequestError
from forerun.models.safetensors_file import read_header
from forerun.models.snapshot import FileSnapshot
from tests import tiny
from tests.drafters import layouts
from tests.engine.driving import start

SCALE, SEED = int(os.environ.get("FUZZ_SCALE", 1)), int(os.environ.get("FUZZ_SEED", 0))
SETTINGS = {
    "kernel_backend": "torch",
    "max_total_tokens": 256,
    "max_running_requests": 1,
    "speculative_adaptive": False,
}
VALUES = [
    *(None, True, False, -1, 0, 1, 2, 3, 7, 64, 10**4, 10**6, 2**31 - 1, 2**31, 2**63, 10**30, 10**400),
    *(0.5, -0.5, 1e-320, 1e308, float("nan"), float("inf")),
    *("", "?", "\0", "\ud800", "x" * 5000, ".", "..", "config.json", "F32", "I32", "C64", "F4", "yarn", "llama3"),
    *([], [0], [-1], [2**62, 2**62], [10**9, 0, 0], [[1]], [None], ["?"], ["sliding_attention"], [1] * 20),
    *({}, {"?": 1}, {"rope_type": "yarn", "factor": 4.0}, {"quant_method": "fp8", "weight_block_size": [1.5, 32.0]}),
    json.loads("[" * 600 + "]" * 600),
]
# Optional keys, which replacing the values of a saved config would never set.
OPTIONAL_KEYS = [
    *("head_dim", "num_labels", "id2label", "rope_scaling", "rope_theta", "partial_rotary_factor", "layer_types"),
    *("sliding_window", "factor", "torch_dtype", "quantization_config", "text_config", "num_nextn_predict_layers"),
    *("mtp_num_hidden_layers", "auto_map", "rope_type", "draft_num_hidden_layers", "draft_vocab_size", "block_size"),
    *("taps", "markov_rank", "attention_factor", "per_layer_config", "original_max_position_embeddings"),
    *("num_local_experts", "attribute_map", "to_dict", "__class__", "self"),
]


def list_containers(value):
    if isinstance(value, dict | list):
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from list_containers(child)


def mutate_json(content, rng):
    """Returns the new content and a description of the mutation."""
    if rng.random() < 0.1:
        offset = rng.randrange(len(content))
        inserted = rng.choice([b"", b"\xff", b"[" * 10**5, b"9" * 5000, rng.randbytes(1)])
        return content[:offset] + inserted + content[offset + rng.choice([0, 1, len(content)]) :], (
            offset,
            inserted[:9],
        )
    root = json.loads(content)
    container = rng.choice([root, rng.choice([item for item in list_containers(root) if item])])
    key = rng.choice(list(container)) if isinstance(container, dict) else rng.randrange(len(container))
    action = rng.choices(["replace", "delete", "insert"], [6, 1, 2])[0]
    if action == "insert" and isinstance(container, dict):
        key = rng.choice(OPTIONAL_KEYS)
    value = rng.choice(VALUES)
    if action == "delete":
        del container[key]
    else:
        container[key] = value
    return json.dumps(root).encode(), (action, key, repr(value)[:80])


def mutate_safetensors(content, rng):
    header_end = 8 + int.from_bytes(content[:8], "little")
    if rng.random() < 0.1:
        size = rng.choice([0, 1, header_end, len(content), 10**8, 2**63, 2**64 - 1])
        return size.to_bytes(8, "little") + content[8:], ("header size", size)
    if rng.random() < 0.1:
        size = rng.choice([0, 7, header_end, len(content) - 1, len(content) + 1])
        return content.ljust(size)[:size], ("file size", size)
    header, description = mutate_json(content[8:header_end], rng)
    return len(header).to_bytes(8, "little") + header + content[header_end:], description


@contextmanager
def mutate_file(path, rng):
    original = path.read_bytes()
    content, description = (mutate_safetensors if path.suffix == ".safetensors" else mutate_json)(original, rng)
    path.write_bytes(content)
    try:
        yield
    except (LaunchError, RequestError) as error:
        assert str(path.parent) in str(error) or path.name in str(error), (path, description)
    except Exception as error:
        error.add_note(f"{path}: {description}")
        raise
    finally:
        path.write_bytes(original)


def load_model(directory, **settings):
    start(directory, "cpu", **SETTINGS, **settings).close()


@pytest.fixture(scope="module")
def sharded_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sharded")
    tiny.save_model(tmp_path_factory.mktemp("whole")).save_pretrained(directory, max_shard_size="200kB")
    return directory


def test_safetensors_headers_agree_with_the_reference_parser(tmp_path):
    rng, path = random.Random(SEED), tmp_path / "model.safetensors"
    tensors = {"a": torch.randn(3, 5), "b": torch.arange(7), "empty": torch.ones(0, 2), "scalar": torch.tensor(True)}
    original = safetensors.torch.save(tensors)
    for _ in range(200 * SCALE):
        content, description = mutate_safetensors(original, rng)
        path.write_bytes(content)
        try:
            expected = safetensors.torch.load(content)
        except Exception:
            expected = None
        try:
            actual = {name: tensor() for name, tensor in read_header(FileSnapshot(), path).items()}
        except LaunchError as error:
            assert str(path) in str(error) and expected is None, description
        else:  # the reference also rejects invalid values under keys that no reader uses
            torch.testing.assert_close(actual, expected or {name: tensors[name] for name in actual}, atol=0, rtol=0)


def test_mutated_sharded_checkpoint(sharded_directory):
    rng, paths = random.Random(SEED), sorted(sharded_directory.iterdir())
    with closing(start(sharded_directory, "cpu", speculative_algorithm="NONE", **SETTINGS)) as core:
        for _ in range(6 * SCALE):
            with mutate_file(rng.choice(paths), rng):
                load_model(sharded_directory, speculative_algorithm="NONE")
            with mutate_file(rng.choice(paths), rng):
                core.update_weights_from_disk(str(sharded_directory))


@pytest.mark.parametrize("family", ["mistral", "qwen3_moe", "qwen3_5_moe", "gemma3"])
def test_mutated_target_config(tmp_path, family):
    rng = random.Random(f"{SEED} {family}")
    tiny.save_model(tmp_path, family)
    for _ in range(3 * SCALE):
        with mutate_file(tmp_path / "config.json", rng):
            load_model(tmp_path, speculative_algorithm="NONE")


def test_mutated_draft_config(tmp_path):
    rng, model = random.Random(SEED), layouts.save_target(tmp_path / "target")
    kinds = [layouts.eagle, layouts.eagle3, layouts.eagle3_speculators, layouts.dflash2, layouts.dspark]
    pairs = [layout(model).save(tmp_path / layout.__name__) for layout in (*kinds, layouts.standalone)]
    for _ in range(8 * SCALE):
        settings = rng.choice(pairs).settings
        with mutate_file(Path(settings["speculative_draft_model_path"], "config.json"), rng):
            load_model(tmp_path / "target", **settings)
