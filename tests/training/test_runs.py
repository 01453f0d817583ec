"""Stopping, resuming, refusing, and running in several processes."""

import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from forerun.cli.main import main
from forerun.training import answers
from forerun.training.folder import STATE, Folder
from forerun.training.trainer import Trainer
from tests import tiny


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def summary(folder):
    return json.loads((folder / "training.json").read_text())


@pytest.fixture
def refused(capsys):
    def refused(words):
        capsys.readouterr()
        assert main(words) == 1
        return capsys.readouterr().err

    return refused


@pytest.fixture(scope="module")
def finished(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert main(command(folder, reuse=1)) == 0
    return folder


@pytest.fixture(scope="module")
def interrupted(command, finished, tmp_path_factory):
    folder, step = tmp_path_factory.mktemp("interrupted"), Trainer.step

    def interrupting(self, number, rate):
        if number == 2:
            signal.raise_signal(signal.SIGTERM)
        return step(self, number, rate)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", interrupting)
        assert main(command(folder, reuse=1)) == 130
    return folder


@pytest.fixture
def unfinished(interrupted, tmp_path):
    return shutil.copytree(interrupted, tmp_path / "draft")


def test_a_resumed_run_ends_as_an_unbroken_one_and_writes_no_answer_twice(
    command, finished, unfinished, capsys, monkeypatch
):
    monkeypatch.delattr(answers, "Core")
    assert main(command(unfinished)) == 0
    assert "resuming at step 2" in capsys.readouterr().out
    assert contents(unfinished)["model.safetensors"] == contents(finished)["model.safetensors"]
    assert contents(unfinished).keys() == contents(finished).keys()


def test_a_killed_run_resumes(command, finished, tmp_path):
    words = [sys.executable, "-m", "forerun", *command(tmp_path, steps=10**6, save_every=0.01)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL) as process:
        while not (tmp_path / STATE).exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    (tmp_path / ".unfinished" / STATE).write_text("half of a save")
    saved = Folder(tmp_path).saved_notes()["progress"]
    assert main(command(tmp_path, steps=saved["steps"] + 1)) == 0
    assert saved["tokens"] < summary(tmp_path)["progress"]["tokens"] < saved["tokens"] + 400
    assert contents(tmp_path).keys() == contents(finished).keys()


def test_a_run_ends_with_its_minutes(command, finished, tmp_path):
    assert main(command(tmp_path, steps=None, minutes=0.003)) == 0
    assert summary(tmp_path)["progress"]["seconds"] >= 0.18


def test_a_failing_disk_leaves_the_last_state(command, unfinished, refused):
    before, limits = contents(unfinished), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[STATE]) // 2, limits[1]))
    try:
        message = refused(command(unfinished))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write" in message and "last saved state is intact" in message
    assert contents(unfinished) == before


def test_needs_come_first(command, tmp_path, capsys, monkeypatch, refused):
    monkeypatch.delattr(answers, "Core")
    assert main(command(tmp_path / "draft", answers=None, dry_run=True)) == 0
    assert {"Memory", "Disk"} <= {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert not contents(tmp_path)
    assert "Too little memory" in refused(command(tmp_path / "draft", answers=None, batch_tokens="100G"))
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=10**5)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    assert "too little room" in refused(command(tmp_path / "draft", answers=None))


def test_a_finished_draft_is_replaced_only_when_asked(command, finished, tmp_path, refused):
    folder = shutil.copytree(finished, tmp_path / "draft")
    assert "--overwrite" in refused(command(folder))
    assert contents(folder) == contents(finished)
    assert main(command(folder, algorithm="dflash", overwrite=True)) == 0
    assert summary(folder)["recipe"]["algorithm"] == "DFLASH"


def test_a_model_is_never_replaced(command, target, refused):
    assert "did not write" in refused(command(target, overwrite=True))


def test_a_folder_takes_one_run_at_a_time(command, tmp_path, refused):
    with ExitStack() as held:
        Folder(tmp_path).claim(False, held)
        assert "Another run" in refused(command(tmp_path))


@pytest.mark.parametrize(("flags", "words"), [({"algorithm": "DSPARK"}, "--algorithm"), ({"limit": 50}, "the data")])
def test_another_runs_state_is_not_resumed(command, unfinished, refused, flags, words):
    assert f"differs in {words}" in refused(command(unfinished, **flags))


def test_newer_and_damaged_files_are_refused(command, target, finished, unfinished, tmp_path, refused):
    with safe_open(unfinished / STATE, "pt") as file:
        notes = json.loads(file.metadata()["forerun"]) | {"format": 2}
    save_file({"x": torch.zeros(1)}, unfinished / STATE, {"forerun": json.dumps(notes)})
    assert "format version 2" in refused(command(unfinished))
    (unfinished / STATE).write_bytes(b"damage")
    assert "is damaged" in refused(command(unfinished))

    config = shutil.copytree(finished, tmp_path / "newer") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"forerun_format": 2}))
    assert "format version 2" in refused(["config", str(target), f"--speculative-draft-model-path={config.parent}"])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"data": None}, "--data is required"),
        ({"algorithm": "NGRAM"}, "one of EAGLE3"),
        ({"minutes": 0}, "--minutes: must be"),
        ({"temperature": -1}, "--temperature: must be"),
        ({"taps": "1,2,4"}, "below the target's 4 layers"),
        ({"layers": 2}, "one layer"),
        ({"algorithm": "DFLASH", "draft_vocab_size": 100}, "whole head"),
    ],
)
def test_bad_flags_are_named(command, tmp_path, refused, flags, words):
    assert words in refused(command(tmp_path, **flags))


def test_help_loads_no_large_library():
    code = "import sys; from forerun.cli.train import _parser; _parser().format_help(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "numpy", "transformers"} & set(loaded)


def test_a_wide_target_trains_in_fewer_bits_on_answers_that_came_with_the_data(command, tmp_path):
    tiny.save_model(tmp_path / "target", "qwen3", tokenizer=True, hidden_size=256)
    rows = [{"prompt": f"Count from {n}.", "response": " ".join(map(str, range(n, n + 8)))} for n in range(9)]
    (tmp_path / "data.json").write_text(json.dumps(rows))
    flags = {"model_path": tmp_path / "target", "data": tmp_path / "data.json", "algorithm": "DSPARK", "steps": 2}
    assert main(command(tmp_path / "draft", batch_tokens=32, max_new_tokens=8, **flags)) == 0
    assert summary(tmp_path / "draft")["answer_tokens"] >= 8 * 16
    weights = load_file(tmp_path / "draft" / "model.safetensors")
    assert all(weight.isfinite().all() and weight.any() for weight in weights.values())


def test_two_processes_share_the_answering_and_keep_the_same_weights(command, finished, tmp_path):
    """Each also saves its own weights, which the command itself leaves to the first."""
    (script := tmp_path / "script.py").write_text(
        "import os, sys, torch\n"
        "from forerun.cli.main import main\n"
        "from forerun.training.trainer import Trainer\n"
        "def measure(self, readings, measure=Trainer.measure):\n"
        "    torch.save(self.draft(), __file__ + os.environ['RANK'])\n"
        "    return measure(self, readings)\n"
        "Trainer.measure = measure\n"
        "sys.exit(main())\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    words = [*launch, f"--master-port={port}", script, *command(tmp_path / "draft", answers=None)]
    done = subprocess.run(
        words, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("The draft is ready") == 1

    saved = load_file(tmp_path / "draft" / "model.safetensors")
    for rank in "01":
        torch.testing.assert_close(torch.load(f"{script}{rank}"), saved, atol=0, rtol=0)
    both, one = summary(tmp_path / "draft"), summary(finished)
    assert both["progress"]["tokens"] == pytest.approx(2 * one["progress"]["tokens"], rel=0.1)
    assert both["answer_tokens"] == one["answer_tokens"]
