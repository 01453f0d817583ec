"""Any family of target can be read, and gets a dense draft."""

from math import gcd

import numpy as np
import pytest
import torch
from transformers import AutoConfig, Qwen3Config

from forerun.training.configs import draft_config
from forerun.training.options import Options
from forerun.training.recipe import choose_recipe
from forerun.training.run import prepare_device
from forerun.training.target import Target, TargetFiles
from forerun.training.team import Team
from forerun.training.texts import Text
from forerun.training.trainer import Trainer
from tests import tiny


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_its_states_are_those_of_transformers_and_a_draft_learns_from_them(tmp_path, family):
    model, rng = tiny.save_model(tmp_path, family), np.random.default_rng(0)
    given = {"model_path": str(tmp_path), "device": "cpu", "kernel_backend": "torch", "dtype": "float32"}
    target = Target(TargetFiles(prepare_device(given | {"cpu_threads": 1, "chunked_prefill_size": 64}, Team())[1], 64))
    texts = [Text(0, rng.integers(256, size=size, dtype=np.int32), ()).answered(range(9)) for size in (5, 30, 17)]
    for text, states in zip(texts, target.read(texts, [1]), strict=True):
        with torch.no_grad():
            expected = model(torch.tensor(text.tokens)[None].long(), output_hidden_states=True).hidden_states[1][0]
        torch.testing.assert_close(states[:, 0], expected, atol=1e-3, rtol=1e-3)

    trainer = Trainer(
        target, choose_recipe(Options(data=tmp_path, output=tmp_path), target.files, 1, 100), texts, 100, 0, Team()
    )
    assert trainer.step(1, 0.03)[0] > trainer.step(2, 0.03)[0]


@pytest.mark.parametrize(("hidden", "heads", "head_size"), [(960, 15, 64), (4096, 32, 128), (5120, 24, 256)])
@pytest.mark.parametrize("steps", [1, 10**6])
def test_transformers_takes_the_config_of_a_draft_for_real_sizes(tmp_path, hidden, heads, head_size, steps):
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "head_dim": head_size}
    Qwen3Config(**sizes, num_key_value_heads=gcd(heads, 12), num_hidden_layers=8).save_pretrained(tmp_path)
    given = {"model_path": str(tmp_path), "device": "cpu", "load_format": "dummy", "cpu_threads": 1}
    files = TargetFiles(prepare_device(given, Team())[1], 64)
    for algorithm in "EAGLE3", "DFLASH", "DSPARK":
        recipe = choose_recipe(
            Options(data=tmp_path, output=tmp_path, algorithm=algorithm, steps=steps), files, 1, 10**12
        )
        config = AutoConfig.for_model(**draft_config(recipe, files.sizes, 0))
        assert config.num_attention_heads % config.num_key_value_heads == 0
