import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun.errors import RequestError
from tests import tiny
from tests.engine.driving import together, varied_jobs

JOBS = varied_jobs(4)
SELF = {"speculative_algorithm": "SELF", "speculative_adaptive": False, "speculative_eagle_topk": 1}


@pytest.fixture(params=["llama", "qwen2"])
def models(request, tmp_path):
    """The folders of an old and a new model, and the new one's tensors."""
    tiny.save_model(tmp_path / "old", request.param)
    return tmp_path / "old", tmp_path / "new", tiny.save_model(tmp_path / "new", request.param, seed=1).state_dict()


@pytest.mark.parametrize("way", ["disk", "together", "one by one"])
def test_an_updated_engine_is_like_a_new_one(launch, models, way):
    old, new, tensors = models
    core, expected = launch(old, **SELF), together(launch(new, **SELF), JOBS)
    assert together(core, JOBS) != expected
    if way == "disk":
        core.update_weights_from_disk(str(new))
    for update in {"disk": [], "together": [tensors], "one by one": [dict([item]) for item in tensors.items()]}[way]:
        core.update_weights(update)
    answers = together(core, JOBS)
    assert answers == expected
    assert [answer.runs for answer in answers] == [answer.runs for answer in expected]  # the draft followed


def test_a_stored_copy_of_a_tied_head_follows_the_embedding(launch, tmp_path):
    def store_head(folder, scale):
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * scale
        save_file(tensors, folder / "model.safetensors")

    old, new = tmp_path / "old", tmp_path / "new"
    tiny.save_model(old, tie_word_embeddings=True)
    model = tiny.save_model(new, seed=1, tie_word_embeddings=True)
    store_head(old, 1)
    core = launch(old, speculative_algorithm="NONE")
    first = together(core, JOBS)
    core.update_weights(dict(model.named_parameters()))
    assert together(core, JOBS) == together(launch(new, speculative_algorithm="NONE"), JOBS) != first
    core.update_weights_from_disk(str(old))
    assert together(core, JOBS) == first
    store_head(new, 2)
    with pytest.raises(RequestError, match="a head of its own"):
        core.update_weights_from_disk(str(new))


def test_a_checkpoint_with_other_settings_is_refused(launch, tmp_path):
    tiny.save_model(tmp_path, rms_norm_eps=0.1, rope_parameters={"rope_type": "default", "rope_theta": 77.0})
    with pytest.raises(RequestError, match="differs in eps, rope"):
        launch(speculative_algorithm="NONE").update_weights_from_disk(str(tmp_path))


def test_a_failed_update_leaves_the_old_weights(launch, models):
    old, new, tensors = models
    core = launch(old, **SELF)
    expected = together(core, JOBS)
    norm = tensors["model.norm.weight"]
    for name, tensor, message in [
        ("model.norm.weight", norm[:-1], r"norm.weight is \[63\]"),
        ("model.norm.weight", norm * torch.nan, "not finite"),
        ("model.norm.weight", norm.long(), "floating-point"),
        ("model.other.weight", norm, "no tensor other.weight"),
    ]:
        with pytest.raises(RequestError, match=message):
            core.update_weights(tensors | {name: tensor})
    file = new / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(RequestError, match="Cannot read"):
        core.update_weights_from_disk(str(new))
    core.flush()
    assert together(core, JOBS) == expected


def test_an_update_from_something_that_is_no_checkpoint_is_refused(launch, tmp_path):
    core, pickled = launch(speculative_algorithm="NONE"), tmp_path / "pytorch_model.bin"

    def refused(path, message):
        with pytest.raises(RequestError, match=message):
            core.update_weights_from_disk(str(path))

    for content in b"", b"hello":
        pickled.write_bytes(content)
        refused(tmp_path, "Cannot read")
    for content in [1], {"state_dict": {}}:
        torch.save(content, pickled)
        refused(tmp_path, "tensors by name")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": null}')
    refused(tmp_path, "weight_map")
    refused(tmp_path / ("x" * 5000), "too long|not a folder")
