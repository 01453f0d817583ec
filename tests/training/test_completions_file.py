"""The target's completions stay out of the output directory, which users publish."""

import json
import shutil
import signal
import stat

import pytest

from forerun.cli.main import main
from forerun.training import answers
from forerun.training.trainer import Trainer

FLAGS = {"answers": None, "limit": 8, "max_new_tokens": 8, "steps": 2, "batch_tokens": 32}
DRAFT_FILES = {"config.json", "model.safetensors", "README.md", "training.json"}


def list_names(directory):
    return {path.name for path in directory.iterdir()}


@pytest.fixture(scope="module")
def interrupted_run(command, tmp_path_factory):
    """A directory that holds `draft`, the output of an interrupted run, and `state`, its XDG_STATE_HOME."""
    root, step = tmp_path_factory.mktemp("interrupted"), Trainer.step
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(root / "state"))
        patch.setattr(Trainer, "step", lambda *args: signal.raise_signal(signal.SIGTERM) or step(*args))
        assert main(command(root / "draft", **FLAGS)) == 130
    return root


@pytest.fixture
def output_directory(interrupted_run, tmp_path):
    return shutil.copytree(interrupted_run / "draft", tmp_path / "renamed")


@pytest.fixture
def completions_path(interrupted_run):
    (path,) = (interrupted_run / "state" / "forerun" / "answers").iterdir()
    return path


def test_completions_are_private_and_outside_the_output_directory(interrupted_run, completions_path):
    assert list_names(interrupted_run / "draft") == {"training.state"}
    assert stat.S_IMODE(completions_path.stat().st_mode) == 0o600


def test_renamed_output_directory_resumes_without_generating_and_names_no_local_path(
    command, interrupted_run, output_directory, target, prompts, tmp_path, monkeypatch
):
    model_path, step = shutil.copytree(target, tmp_path / "model"), Trainer.step
    published = (output_directory / "training.state").read_bytes()
    monkeypatch.setenv("XDG_STATE_HOME", str(interrupted_run / "state"))
    monkeypatch.delattr(answers, "Core")
    monkeypatch.setattr(Trainer, "step", lambda *args: shutil.rmtree(model_path) or step(*args))
    assert main(command(output_directory, model_path=model_path, **FLAGS)) == 0
    assert list_names(output_directory) == DRAFT_FILES
    published += b"".join(path.read_bytes() for path in output_directory.iterdir())
    longest_prompt = max((json.loads(line)["prompt"] for line in prompts.read_text().splitlines()[:8]), key=len)
    assert tmp_path.parent.name.encode() not in published and longest_prompt.encode() not in published


def test_completions_in_the_output_directory_are_reused_and_moved_out(
    command, output_directory, completions_path, state_directory, monkeypatch
):
    legacy_path = shutil.copyfile(completions_path, output_directory / "answers.jsonl")
    monkeypatch.delattr(answers, "Core")
    assert main(command(output_directory, dry_run=True, **FLAGS)) == 0
    assert legacy_path.exists() and not list_names(state_directory)
    assert main(command(output_directory, **FLAGS)) == 0
    assert list_names(output_directory) == DRAFT_FILES
    moved_path = state_directory / "forerun" / "answers" / completions_path.name
    assert moved_path.read_bytes() == completions_path.read_bytes()
    assert stat.S_IMODE(moved_path.stat().st_mode) == 0o600


def test_unrelated_answers_file_is_left_alone(command, output_directory, completions_path):
    (path := output_directory / "answers.jsonl").write_text('{"prompt": "Hello"}')
    assert main(command(output_directory, **FLAGS | {"answers": completions_path})) == 0
    assert path.read_text() == '{"prompt": "Hello"}'


def test_missing_completions_of_a_resumed_run_are_reported(command, output_directory, state_directory, capsys):
    assert main(command(output_directory, dry_run=True, **FLAGS)) == 0
    (warning,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("warning"))
    assert str(state_directory) in warning and "lacks 8 completions" in warning
