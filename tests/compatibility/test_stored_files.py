"""Files that release 0.1.0 wrote still open. Never regenerate `version_1/`.

That directory holds a tiny random target and, for each algorithm, the output of TRAIN_COMMAND: the finished draft and
the state after an interruption at step 36. The expected values are what release 0.1.0 gave.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from forerun import Engine
from forerun.cli.main import main

ALGORITHMS = ["eagle3", "dflash", "dspark"]
ACCEPTED_COUNTS = {"eagle3": 90, "dflash": 76, "dspark": 85}
SMALL_ENGINE = {"device": "cpu", "max_total_tokens": 4096, "cpu_threads": 1, "skip_server_warmup": True}
TRAIN_COMMAND = (
    "train target --data prompts.jsonl --max-new-tokens 32 --steps 40 --batch-tokens 256 --guesses 3 --reuse 1 "
    "--learning-rate 0.03 --device cpu --speculative-algorithm NONE --max-total-tokens 4096 --cpu-threads 1 "
    "--skip-server-warmup"
)


@pytest.fixture(autouse=True)
def stored_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "version_1"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_stored_draft_is_accepted_as_often_as_when_it_was_written(algorithm):
    settings = {"speculative_algorithm": algorithm, "speculative_draft_model_path": f"{algorithm}-draft"}
    settings |= {"speculative_adaptive": False, "dtype": "float32", "speculative_draft_model_quantization": "unquant"}
    sampling_params = {"temperature": 0, "max_new_tokens": 32, "ignore_eos": True}
    with Engine("target", **settings, **SMALL_ENGINE) as engine:
        conversations = [[{"role": "user", "content": text}] for text in ("abc", "the cat", "0 1 2", "zz top")]
        outputs = [engine.chat(messages, sampling_params) for messages in conversations]
    accepted_count = sum(output["meta_info"]["spec_num_correct_drafts"] for output in outputs)
    assert accepted_count == pytest.approx(ACCEPTED_COUNTS[algorithm], abs=2)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_stored_training_state_resumes_with_its_stored_completions(algorithm, capsys, monkeypatch):
    Path("output").mkdir()
    shutil.copy(f"{algorithm}.training.state", "output/training.state")
    shutil.copy("answers.jsonl", "output")
    monkeypatch.delattr("forerun.training.answers.Core")  # so that generating a completion again would fail
    assert main([*TRAIN_COMMAND.split(), "--algorithm", algorithm, "--output", "output"]) == 0
    assert "resuming at step 36" in capsys.readouterr().out

    actual, expected = (Path(directory) for directory in ("output", f"{algorithm}-draft"))
    assert json.loads((actual / "config.json").read_text()) == json.loads((expected / "config.json").read_text())
    actual_record, expected_record = (json.loads((path / "training.json").read_text()) for path in (actual, expected))
    assert actual_record.keys() == expected_record.keys()
    assert actual_record["recipe"] == expected_record["recipe"]
    assert actual_record["progress"] | {"seconds": 0} == expected_record["progress"] | {"seconds": 0}
    actual_weights, expected_weights = (load_file(path / "model.safetensors") for path in (actual, expected))
    assert actual_weights.keys() == expected_weights.keys()
    errors = torch.cat([(actual_weights[name].float() - it.float()).flatten() for name, it in expected_weights.items()])
    assert errors.abs().mean() < 3e-4  # Losing the optimizer's momentum gives 7e-4 or more.


def test_stored_run_whose_data_spells_control_tokens_resumes(capsys):
    """Such text is now encoded differently. The stored state is from the first step of a DFLASH run."""
    Path("output").mkdir()
    shutil.copy("control-tokens.training.state", "output/training.state")
    arguments = ["--data", "control-tokens.jsonl", "--algorithm", "dflash", "--steps", "2", "--output", "output"]
    assert main([*TRAIN_COMMAND.split(), *arguments]) == 0
    assert "resuming at step 1" in capsys.readouterr().out


def test_stored_yaml_config_resolves_to_the_same_settings(capsys):
    assert main(["config", "--config", "serve.yaml", "--json"]) == 0
    expected = {
        "model_path": "target",
        "speculative_draft_model_path": "dflash-draft",
        "speculative_algorithm": "DFLASH",
        "speculative_block_size": 4,
        "speculative_adaptive": False,
        "speculative_draft_override_args": {"taps": [1, 2, 3]},
        "dtype": "float32",
        "context_length": 256,
        "max_total_tokens": 4096,
        "cuda_graph_max_bs": 32,
        "revision": None,
        "json_model_override_args": {"rms_norm_eps": 1e-6},
        "preferred_sampling_params": {"temperature": 0},
    }
    settings = json.loads(capsys.readouterr().out)["settings"]
    assert {name: settings[name] for name in expected} == expected
