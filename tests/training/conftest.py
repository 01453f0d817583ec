import gc
import json
import random

import pytest
import torch

from tests import tiny


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """Random layers are chaotic. With theirs turned down, the next token follows mostly from the last few."""
    folder = tmp_path_factory.mktemp("target")
    model = tiny.save_model(folder, tokenizer=True, num_hidden_layers=4)
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.data *= 0.03
        if name == "lm_head.weight":
            weight.data *= 3
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    rng, path = random.Random(0), tmp_path_factory.mktemp("data") / "prompts.jsonl"
    texts = ("".join(rng.choices("abcdefghijklmnopqrstuvwxyz 0123456789", k=rng.randint(3, 20))) for _ in range(96))
    path.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    return path


@pytest.fixture(scope="session")
def command(target, prompts, tmp_path_factory):
    """The words of a short run. All runs share the target's answers."""
    answers = tmp_path_factory.mktemp("answers") / "answers.jsonl"

    def command(output, **flags):
        usual = {"model_path": target, "data": prompts, "output": output, "answers": answers, "max_new_tokens": 48}
        usual |= {"steps": 4, "batch_tokens": 256, "guesses": 3, "learning_rate": 0.03, "device": "cpu"}
        usual |= {
            "speculative_algorithm": "NONE",
            "max_total_tokens": 4096,
            "cpu_threads": 1,
            "skip_server_warmup": True,
        }
        named = {f"--{name.replace('_', '-')}": value for name, value in (usual | flags).items() if value is not None}
        return ["train", *(name if value is True else f"{name}={value}" for name, value in named.items())]

    return command


@pytest.fixture(autouse=True)
def state_directory(tmp_path_factory, monkeypatch):
    """Keeps the default completions file out of the user's home directory."""
    directory = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(directory))
    return directory


@pytest.fixture(scope="module", autouse=True)
def quick_collection(target):
    """Closing a core collects garbage, which would otherwise walk all of the imported libraries each time."""
    gc.freeze()
    yield
    gc.unfreeze()
