import io
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

import forerun
from forerun.cli.config import show
from forerun.cli.main import main
from forerun.config.flags import make_parser, parse
from forerun.config.reference import reference
from forerun.errors import LaunchError
from tests.config.facts import resolved


def given(line):
    return parse(make_parser("forerun", ""), line.split())[0]


@pytest.fixture
def with_file(tmp_path):
    def read(content, line="", encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(content.encode(encoding))
        return given(f"--config {tmp_path / 'c.yaml'} {line}")

    return read


def test_an_sglang_launch_line():
    line = """--model m --tp 1 --dp 1 --mem-frac 0.7 --context-len 8Ki --speculative-algo dflash --trust-remote-code
        --speculative-draft-model d --speculative-dflash-block-size 8 --cuda-graph-bs 1 2 4 --cuda-graph-max-bs 32
        --chunked-prefill-size -1 --no-speculative-adaptive --stream-output"""
    assert given(line) == {
        "model_path": "m",
        "tp_size": 1,
        "dp_size": 1,
        "mem_fraction_static": 0.7,
        "context_length": 8192,
        "speculative_algorithm": "DFLASH",
        "trust_remote_code": True,
        "speculative_draft_model_path": "d",
        "speculative_block_size": 8,
        "cuda_graph_bs": "['1', '2', '4']",
        "cuda_graph_max_bs": 32,
        "chunked_prefill_size": -1,
        "speculative_adaptive": False,
        "incremental_streaming_output": True,
    }


def test_a_command_keeps_its_own_flags():
    parser = make_parser("forerun", "")
    parser.add_argument("--rounds", type=int)
    settings, own = parse(parser, ["--rounds", "3", "m", "--port", "1"])
    assert (settings, vars(own)) == ({"model_path": "m", "port": 1}, {"rounds": 3})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --page-sise 4", "did you mean --page-size"),
        ("m --speculative-num 4", "ambiguous"),
        ("m --model-path n", "given twice"),
        ("m n", "unexpected argument 'n'"),
        ("m --port", "expected one argument"),
        ("m --pp-size 2", "--pp-size"),
        ("--config nowhere.yaml", "nowhere.yaml"),
    ],
)
def test_bad_lines(line, message):
    with pytest.raises(LaunchError, match=message):
        given(line)


def test_flags_beat_the_file(with_file):
    content = "model: a\nport: 1\npage_size: 4\nlog-requests: true\ndtype: half\nrevision:\n"
    merged = with_file(content, "b --port 2 --no-log-requests --dtype auto")
    assert merged == {"model_path": "b", "port": 2, "page_size": 4, "log_requests": False}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_means_what_was_typed(with_file, encoding):
    content = "revision: 1.10\r\nrandom-seed: 010\r\nhost: é\r\njson-model-override-args:\r\n  rms_norm_eps: 1e-05\r\n"
    assert with_file(content, encoding=encoding) == {
        "revision": "1.10",
        "random_seed": 10,
        "host": "é",
        "json_model_override_args": {"rms_norm_eps": 1e-5},
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("- a", "must be a mapping"),
        ("port: 1\nport: 2", "given twice"),
        ("prot: 1", "did you mean port"),
        ("port: [1", "line 1"),
        ("host: !!python/object/apply:builtins.str [a]", "line 1: host contains an unsupported YAML tag"),
    ],
)
def test_bad_files(with_file, content, message):
    with pytest.raises(LaunchError, match=f"c.yaml: .*{message}"):
        with_file(content)


def test_an_error_is_one_line(capsys):
    assert main(["config", "m", "--config", "a\nb\x1b"]) == 1
    error = capsys.readouterr().err
    assert error.startswith("forerun: error: --config") and error[:-1].isprintable()
    assert main(["--version"]) == 0 and capsys.readouterr().out == f"forerun {forerun.__version__}\n"
    assert main(["sevre"]) == 1 and "did you mean serve" in capsys.readouterr().err


@pytest.mark.parametrize("words", [[], ["serve"], ["config"], ["bench"]])
def test_help_imports_nothing_heavy(words):
    command = [sys.executable, "-X", "importtime", "-m", "forerun", *words, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "usage: forerun" in result.stdout and "forerun.errors" in imported
    assert not imported & {"torch", "transformers", "pydantic", "fastapi"}


def test_the_table_says_who_and_why():
    console = Console(file=io.StringIO())
    show(resolved(chunked_prefill_size=-1, served_model_name="[bold]x", pp_size=1), console)
    lines = {line.split()[0]: " ".join(line.split()[1:]) for line in console.file.getvalue().splitlines()}
    assert lines["chunked_prefill_size"] == "40960 pass batching -1 means the context length (given: -1)"
    assert lines["served_model_name"] == '"[bold]x" user'
    assert lines["warning:"].startswith("--pp-size has no effect")


def test_the_flags_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "flags.md"
    assert page.read_text() == reference(), "run: python -m forerun.config.reference > docs/flags.md"
