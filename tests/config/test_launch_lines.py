"""Launch lines in the style of SGLang's and DFlash's documentation, from the words to the resolved settings."""

import shlex
from dataclasses import asdict

import pytest

from forerun.config.flags import make_parser, parse
from forerun.config.resolve import resolve
from tests.config.facts import facts

LINES = [
    (
        """--model-path org/m --tp 4 --ep-size 4 --reasoning-parser qwen3 --tool-call-parser qwen3_coder
        --speculative-algo NEXTN --speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4
        --mamba-scheduler-strategy extra_buffer --mamba-ssm-dtype bfloat16 --moe-runner-backend triton
        --enable-flashinfer-allreduce-fusion""",
        facts(mtp_modules=1, state_bytes=2**26),
        {"tp_size": 4, "speculative_drafters": ("NEXTN",), "speculative_num_steps": 3, "tool_call_parser": "qwen"},
        {"ep_size", "mamba_scheduler_strategy", "mamba_ssm_dtype", "moe_runner_backend"}
        | {"enable_flashinfer_allreduce_fusion"},
    ),
    (
        "--model-path org/m --host 0.0.0.0 --port 8000 --tp 1 --trust-remote-code --mem-fraction-static 0.8",
        facts(),
        {"host": "0.0.0.0", "port": 8000, "mem_fraction_static": 0.8, "served_model_name": "org/m"},
        set(),
    ),
    (
        """org/m --tool-call-parser qwen25 --reasoning-parser qwen3-thinking --grammar-backend xgrammar --api-key k
        --enable-metrics --enable-cache-report --stream-interval 4 --context-len 32k --served-model-name short
        --default-chat-template-kwargs '{"enable_thinking": false}'""",
        facts(),
        {"tool_call_parser": "qwen", "reasoning_parser": "deepseek-r1", "enable_metrics": True, "stream_interval": 4}
        | {"context_length": 32000, "default_chat_template_kwargs": {"enable_thinking": False}},
        {"grammar_backend", "enable_cache_report"},
    ),
    (
        """--model org/m --speculative-algorithm EAGLE3 --speculative-draft-model-path org/d --speculative-num-steps 5
        --speculative-eagle-topk 8 --speculative-num-draft-tokens 32 --mem-fraction 0.6 --cuda-graph-max-bs 2
        --dtype float16""",
        facts(draft="EAGLE3"),
        {"speculative_algorithm": "EAGLE3", "speculative_num_steps": 5, "speculative_eagle_topk": 8}
        | {"speculative_num_draft_tokens": 32, "mem_fraction_static": 0.6, "dtype": "float16"},
        set(),
    ),
    (
        """--model-path org/m --speculative-algorithm DFLASH --speculative-draft-model-path org/d
        --speculative-num-draft-tokens 16 --tp-size 1 --attention-backend trtllm_mha
        --speculative-draft-attention-backend fa4 --mem-fraction-static 0.75
        --mamba-scheduler-strategy extra_buffer --trust-remote-code""",
        facts(draft="DFLASH", block=16),
        {"speculative_algorithm": "DFLASH", "speculative_block_size": 16, "speculative_num_draft_tokens": 16},
        {"attention_backend", "speculative_draft_attention_backend", "mamba_scheduler_strategy"},
    ),
    (
        "--model org/m --speculative-algo dflash --speculative-draft-model org/d --speculative-dflash-block-size 8",
        facts(draft="DFLASH", block=16),
        {"speculative_algorithm": "DFLASH", "speculative_block_size": 8},
        set(),
    ),
    (
        "org/m --disable-custom-all-reduce --dist-timeout 60 --sleep-on-idle --log-requests --log-requests-level 0",
        facts(),
        {"log_requests": True, "dist_timeout": 60},
        {"disable_custom_all_reduce", "sleep_on_idle", "log_requests_level"},
    ),
    (
        "org/m --speculative-algo NGRAM --speculative-num-draft-tokens 16 --speculative-ngram-max-bfs-breadth 9",
        facts(),
        {"speculative_drafters": ("NGRAM",), "speculative_num_draft_tokens": 16},
        {"speculative_ngram_max_bfs_breadth"},
    ),
]


@pytest.mark.parametrize(("line", "found", "expected", "idle"), LINES)
def test_a_line_resolves(line, found, expected, idle):
    resolved = resolve(parse(make_parser("forerun serve", ""), shlex.split(line))[0], found)
    settings = asdict(resolved.settings)
    assert {name: settings[name] for name in expected} == expected
    assert resolved.no_effect.keys() == idle
    assert "api_key" not in {*settings, *resolved.given, *resolved.decisions}
