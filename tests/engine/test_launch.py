"""What a launch makes of its memory budget and of a checkpoint's files, and what it leaves ready."""

import json
import logging
import re
from math import inf

import pytest

from forerun.engine import memory, warmup
from forerun.errors import LaunchError
from forerun.models.families import read_architecture
from tests import tiny
from tests.engine.driving import job, together

TOTAL = 64 << 20


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in ("gemma3", "qwen3_5")}
    tiny.save_model(folders["gemma3"], "gemma3", sliding_window=400)
    tiny.save_model(folders["qwen3_5"], "qwen3_5", mtp_num_hidden_layers=1)
    return folders


@pytest.fixture
def small_device(monkeypatch):
    monkeypatch.setattr(memory, "free_and_total", lambda device: (TOTAL, TOTAL))
    monkeypatch.setattr(memory, "used", lambda device: 0)


def cache_bytes(core):
    verifier = core.launcher.verifier
    cache, tensors = verifier.cache, list(verifier.speculator.kvs)
    tensors += [it.kv for it in (cache.full, cache.window) if it]
    if cache.recurrent:
        tensors += [it for layer in (0, 1) for it in cache.recurrent.layer(layer).memory[:4]]
    return sum(tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_the_advised_budget_fits_and_covers_every_cache(launch, folders, draft, small_device, family):
    settings = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(draft)}
    settings |= {"speculative_adaptive": False, "max_total_tokens": 20000, "max_running_requests": 32}
    with pytest.raises(LaunchError, match="would fit") as refusal:
        launch(folders[family], **settings, mem_fraction_static=0.05)
    fraction = float(re.search(r"([\d.]+) would fit", str(refusal.value))[1])
    core = launch(folders[family], **settings, mem_fraction_static=fraction)
    assert (fraction - 0.03) * TOTAL < cache_bytes(core) <= fraction * TOTAL


def test_the_advised_number_of_recurrent_states_fits(launch, folders, small_device):
    settings = {"speculative_algorithm": "NONE", "mem_fraction_static": 0.1}
    with pytest.raises(LaunchError, match="recurrent states of 500 requests") as refusal:
        launch(folders["qwen3_5"], **settings, max_running_requests=500)
    requests = int(re.search(r"(\d+) would fit", str(refusal.value))[1])
    assert requests > 8
    launch(folders["qwen3_5"], **settings, max_running_requests=requests)


def test_mtp_modules_that_a_fine_tune_has_dropped(launch, folders):
    """transformers keeps their count in the config, and saves none of their tensors."""
    assert json.loads((folders["qwen3_5"] / "config.json").read_text())["mtp_num_hidden_layers"] == 1
    assert "NEXTN" not in launch(folders["qwen3_5"], speculative_adaptive=False).settings.speculative_drafters
    with pytest.raises(LaunchError, match="NEXTN needs MTP modules, and the target has none"):
        launch(folders["qwen3_5"], speculative_algorithm="NEXTN")


def test_windows_and_bases_in_the_older_layouts_of_published_configs():
    text = {"num_hidden_layers": 4, "sliding_window": 9, "sliding_window_pattern": 3, "head_dim": 4}
    text |= {"rope_local_base_freq": 100, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    gemma = read_architecture({"model_type": "gemma3", "text_config": text}, "gemma")
    assert (gemma.windows, gemma.local_layers, gemma.tied) == ((9, 9, None, 9), (0, 1, 3), True)
    assert gemma.rope.frequencies.tolist() == pytest.approx([1 / 8, 1 / 8000])
    assert gemma.local_rope.frequencies.tolist() == pytest.approx([1, 0.1])

    mixed = {"num_hidden_layers": 2, "sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]}
    assert read_architecture(mixed | {"model_type": "mistral"}, "ministral").windows == (None, 9)


def test_each_phase_is_timed_and_the_first_request_records_no_graph(launch, caplog, monkeypatch):
    monkeypatch.setattr(warmup, "_QUICK_SECONDS", inf)
    with caplog.at_level(logging.INFO, "forerun"):
        core = launch(speculative_algorithm="SELF", max_running_requests=2, skip_server_warmup=False)
    phases = re.findall(r"(Loaded /|Loaded the SELF|Compiled).* in \d+\.\d s", caplog.text)
    assert phases == ["Loaded /", "Loaded the SELF", "Compiled"]
    monkeypatch.setattr(core.launcher.verifier.ops, "capture", None)
    (answer,) = together(core, [job(0, range(20), 8, top_logprobs=None, speculate=False)])
    assert len(answer.tokens) == 8


def test_a_draft_keeps_its_own_precision_beside_a_quantised_target(launch, draft):
    settings = {"speculative_draft_model_path": str(draft), "speculative_draft_model_quantization": "unquant"}
    core = launch(quantization="int8", speculative_algorithm="STANDALONE", speculative_adaptive=False, **settings)
    verifier = core.launcher.verifier
    made = verifier.speculator.lineup.drafters[0].setup.draft.loader.loaded.made
    assert {it.result.format for it in made if hasattr(it.result, "format")} == {"full"}
    assert verifier.model.head.format == "int8"
