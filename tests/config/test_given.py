import json
from pathlib import Path

import numpy as np
import pytest

from forerun.config.resolve import check_given
from forerun.errors import LaunchError


def check(**given):
    return check_given({"model_path": "m", **given})


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("context_length", "32k", 32000),
        ("context_length", "32Ki", 32768),
        ("max_total_tokens", "1.5M", 1_500_000),
        ("max_total_tokens", 1e6, 1_000_000),
        ("random_seed", 2**63 - 1, 2**63 - 1),
        ("page_size", np.int64(3), 3),
        ("chunked_prefill_size", "-1", -1),
        ("dtype", "HALF", "float16"),
        ("dtype", "torch.bfloat16", "bfloat16"),
        ("model_path", Path("a/b"), "a/b"),
        ("speculative_algorithm", "eagle3", "EAGLE3"),
        ("speculative_adaptive", "off", False),
        ("json_model_override_args", '{"a": [1]}', {"a": [1]}),
    ],
)
def test_values_are_converted_once_and_for_all(name, typed, value):
    checked = check(**{name: typed})
    assert checked[name] == value and type(checked[name]) is type(value)
    assert check_given(json.loads(json.dumps(checked))) == checked


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("page_size", 0),
        ("page_size", True),
        ("page_size", 1.5),
        ("page_size", "9" * 5000),
        ("context_length", "32K"),  # 32000 or 32768?
        ("chunked_prefill_size", -2),
        ("port", 65536),
        ("mem_fraction_static", "nan"),
        ("mem_fraction_static", 80),
        ("watchdog_timeout", 0),
        ("dtype", "int8"),
        ("device", "cuda:1"),
        ("model_path", " "),
        ("disable_radix_cache", "maybe"),
        ("json_model_override_args", "[1]"),
        ("json_model_override_args", {"a": object()}),
        ("speculative_num_draft_tokens", 129),
        ("speculative_num_steps", 33),
    ],
    ids=lambda value: f"{value!s:.20}".partition(" ")[0],
)
def test_a_bad_value_names_its_field(name, typed):
    with pytest.raises(LaunchError, match=f"^{name} .* must be") as error:
        check(**{name: typed})
    assert len(str(error.value)) < 250


def test_none_and_auto_mean_not_given():
    assert check(revision=None, dtype="auto", device="auto", api_key=None) == {"model_path": "m"}


def test_the_model_is_required():
    with pytest.raises(LaunchError, match="--model-path"):
        check_given({"port": 1})


def test_a_misspelling_gets_a_suggestion():
    with pytest.raises(LaunchError, match="did you mean context_length"):
        check(contex_lenght=5)


def test_derived_settings_cannot_be_given():
    with pytest.raises(LaunchError, match="unknown setting"):
        check(speculative_drafters=["NGRAM"])


def test_aliases_must_agree():
    assert check(speculative_dflash_block_size=8, speculative_block_size="8")["speculative_block_size"] == 8
    with pytest.raises(LaunchError, match="given twice"):
        check(speculative_dflash_block_size=8, speculative_block_size=4)


@pytest.mark.parametrize(
    ("name", "neutral", "other"),
    [
        ("pp_size", 1, 2),
        ("speculative_accept_threshold_acc", "1.0", 0.9),
        ("enable_lora", False, True),
        ("lora_paths", [], ["a"]),
    ],
)
def test_what_is_lacking_is_refused_unless_neutral(name, neutral, other):
    checked = check(**{name: neutral})
    assert check_given(checked) == checked
    with pytest.raises(LaunchError, match=f"^{name} .* not supported"):
        check(**{name: other})
