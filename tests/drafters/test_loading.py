"""A draft that is broken, or does not fit its target, fails at launch with the name of what is wrong."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun.config.resolve import check_given
from forerun.engine.launch import gather_facts
from forerun.errors import LaunchError
from tests import tiny
from tests.drafters import layouts
from tests.drafters.layouts import REDUCED
from tests.engine.driving import job, together

WITH_FILES = [layouts.eagle, layouts.eagle3, layouts.dflash2, layouts.dspark, layouts.standalone]


@pytest.fixture
def refused(launch, tmp_path):
    def refused(pairing, *words, **settings):
        with pytest.raises(LaunchError, match=".*".join(map(re.escape, words))):
            launch(**pairing.save(tmp_path).settings, speculative_adaptive=False, **settings)

    return refused


@pytest.mark.parametrize("layout", [*WITH_FILES, layouts.eagle3_speculators])
def test_each_tensor_missing_or_misshapen(refused, model, layout):
    pairing = layout(model)
    whole, pairing.pickled = pairing.draft.tensors, False
    optional = {"t2d", "fc.bias", *["embed_tokens.weight"] * (layout is layouts.eagle)}
    for name in (name for name in whole.keys() - {"t2d"} if "layers.1." not in name):
        pairing.draft.tensors = whole | {name: whole[name][..., None].repeat_interleave(2, -1)}
        refused(pairing, name.removeprefix("model."), "is needed")
        # Without these two a draft looks like another kind, and fails on some other name.
        if name not in optional and name not in ("midlayer.hidden_norm.weight", "fc.weight"):
            pairing.draft.tensors = {other: tensor for other, tensor in whole.items() if other != name}
            refused(pairing, "lacks", name.removeprefix("model."))


@pytest.mark.parametrize("layout", WITH_FILES)
def test_an_unknown_tensor(refused, model, layout):
    pairing = layout(model)
    pairing.draft.tensors["layers.0.surprise.weight"] = torch.ones(3)
    refused(pairing, "layers.0.surprise.weight")


@pytest.mark.parametrize("change", ["missing", "misshapen", "unknown"])
def test_a_broken_mtp_module(launch, target, tmp_path, change):
    shutil.copytree(target, tmp_path, dirs_exist_ok=True)
    tensors = load_file(target / "model.safetensors")
    name = f"mtp_layers.1.{'surprise' if change == 'unknown' else 'input_proj'}.weight"
    tensors.pop(f"model.{name}", None)
    save_file(
        tensors | ({} if change == "missing" else {f"model.{name}": torch.ones(2)}), tmp_path / "model.safetensors"
    )
    with pytest.raises(LaunchError, match=name):
        launch(tmp_path, enable_multi_layer_eagle=True)


@pytest.mark.parametrize(
    ("offsets", "words"),
    [(REDUCED + 200, "outside"), (REDUCED * 0 - 1, "outside"), (REDUCED * 0.0, "list of token ids")],
    ids=["high", "negative", "floats"],
)
def test_a_bad_vocabulary_map(refused, model, offsets, words):
    pairing = layouts.eagle3(model)
    pairing.draft.tensors["d2t"] = offsets
    refused(pairing, "d2t", words)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ([1, 999], "outside"),
        ([], "list of token ids"),
        ([0.5], "list of token ids"),
        ({"a": 1}, "list"),
        ([8], "none of"),
    ],
)
def test_a_bad_token_map(refused, model, tmp_path, content, words):
    torch.save(content, tmp_path / "hot.pt")
    refused(layouts.eagle3(model), "hot.pt", words, speculative_token_map=str(tmp_path / "hot.pt"))


@pytest.mark.parametrize(
    ("layout", "config", "words"),
    [
        (layouts.eagle, {"hidden_size": 32}, "hidden size 32"),
        (layouts.eagle3, {"target_hidden_size": 128}, "hidden size 128"),
        (layouts.eagle3, {"vocab_size": 32000}, "share a tokenizer"),
        (layouts.standalone, {"vocab_size": 32000}, "share a tokenizer"),
        (layouts.eagle3, {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 15, 28]}}, "has 8 layers"),
        (layouts.eagle3, {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3]}}, "fc.weight"),
        (layouts.eagle3, {"fc_norm": True}, "fc_norm.0.weight"),
        (layouts.eagle3_specforge_normed, {"fc_norm": False}, "fc_norm.0.weight"),
        (layouts.eagle3_speculators, {"speculators_model_type": "peagle"}, "'peagle'"),
        (layouts.eagle3, {"model_type": "gpt2"}, "'gpt2'"),
        (layouts.dflash, {"num_target_layers": 36}, "36 layers"),
        (layouts.dflash, {"dflash_config": {}}, "mask_token_id"),
        (layouts.dflash, {"dflash_config": {"mask_token_id": 151669}}, "mask_token_id"),
        (layouts.dflash, {"projector_type": "domino"}, "projector_type"),
        (layouts.dflash, {"attention_sink_bias": True}, "attention_sink_bias"),
        (layouts.dflash, {"layer_types": ["sliding_attention"] * 2}, "sliding_window"),
        (layouts.dflash, {"block_size": 1}, "block"),
        (layouts.dflash, {"conv_kernel_size": 2, "conv_group_size": 7}, "conv_group_size"),
        (layouts.dspark_deepspec, {"markov_head_type": "lstm"}, "markov_head_type"),
        (layouts.dspark_of_rank_zero, {"enable_confidence_head": True}, "confidence_head.proj.weight"),
    ],
)
def test_a_misfit(refused, model, layout, config, words):
    pairing = layout(model)
    pairing.config = pairing.config | config
    refused(pairing, words)


def test_another_tokenizer(refused, model, target, tmp_path):
    tokenizer = json.loads((target / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"a": tokenizer["model"]["vocab"]["b"], "b": tokenizer["model"]["vocab"]["a"]}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    refused(layouts.standalone(model), "different tokenizers")


@pytest.mark.parametrize("layout", [layouts.eagle3_specforge_normed, layouts.dflash2, layouts.dspark_speculators])
def test_any_malformed_value_is_named(launch, model, tmp_path, layout):
    """Or else it is of no use to a draft, and does no harm."""
    pairing = layout(model).save(tmp_path)
    harmless = {"bos_token_id", "eos_token_id", "use_sliding_window", "max_position_embeddings"}

    def spoilt(config, value):
        for key in config.keys() - harmless:
            yield key, config | {key: value}
            if isinstance(config[key], dict):
                yield from ((name, config | {key: inner}) for name, inner in spoilt(config[key], value))

    for value in "?", -2, [[1.5]]:
        for key, config in spoilt(pairing.config, value):
            (tmp_path / "config.json").write_text(json.dumps(config))
            with pytest.raises(LaunchError, match=f"{key}|{re.escape(repr(value))}"):
                launch(**pairing.settings, speculative_adaptive=False)


@pytest.mark.parametrize("overrides", [{"taps": 3}, {"taps": [1, 2, 99]}, {"norm_output": "no"}, {"rope_theta": 0}])
def test_a_bad_override(refused, model, overrides):
    refused(layouts.eagle3(model), *overrides, speculative_draft_override_args=overrides)


def test_overrides_reach_a_standalone_draft(refused, model):
    refused(layouts.standalone(model), "[97, 64]", speculative_draft_override_args={"intermediate_size": 97})


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_recognised_and_built_from_its_config_alone(launch, pair, target, tmp_path, layout):
    pairing, settings = pair(layout), dict(pair(layout).settings)
    if pairing.config is None:
        settings |= {"speculative_algorithm": pairing.algorithm, "load_format": "dummy"}
    else:
        assert gather_facts(check_given(settings | {"model_path": str(target)})).draft.algorithm == pairing.algorithm
        (tmp_path / "config.json").write_text(json.dumps(pairing.config))
        settings |= {"speculative_draft_model_path": str(tmp_path), "speculative_draft_load_format": "dummy"}
    core = launch(**settings, speculative_adaptive=False)
    assert core.settings.speculative_drafters[-1] == pairing.algorithm
    (answer,) = together(core, [job(0, range(tiny.END - 9, tiny.END), 4)])
    assert answer.updates[1].guesses
    assert core.stats()["spec_nan_guesses"] == 0


def test_a_checkpoint_without_mtp_modules_can_replace_one_with_them(launch, tmp_path):
    rope = {"rope_type": "default", "rope_theta": layouts.TARGET_THETA}
    sizes = {"num_hidden_layers": layouts.LAYERS, "tie_word_embeddings": False, "rope_parameters": rope}
    tiny.save_model(tmp_path, "qwen2", seed=1, **sizes)
    core, jobs = launch(speculative_algorithm="NEXTN", speculative_adaptive=False), [job(0, [1, 2, 3], 8)]
    core.update_weights_from_disk(str(tmp_path))
    assert together(core, jobs) == together(launch(tmp_path, speculative_algorithm="NONE"), jobs)
