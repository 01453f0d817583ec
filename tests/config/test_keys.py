"""An API key is either used as typed or refused, and no error message contains it."""

import contextlib
import logging
import random
import string
from unittest.mock import Mock

import pytest

from forerun.cli.main import main
from forerun.config.flags import make_parser, parse
from forerun.errors import LaunchError

SECRET = "s3cret"
PARSER = make_parser("forerun", "")


@pytest.fixture
def parse_yaml(tmp_path):
    def parse_content(content, *arguments):
        (tmp_path / "c.yaml").write_text(content)
        return parse(PARSER, ["--config", str(tmp_path / "c.yaml"), *arguments])[0]

    return parse_content


@pytest.mark.parametrize("flag_name", ["api-key", "admin-api-key", "API_KEY"])
@pytest.mark.parametrize("value", ["", "#s3cret", "&s3cret", "~", "null", "!!null s3cret", "''", "|", "!s3cret"])
def test_a_key_without_a_value_is_refused(parse_yaml, flag_name, value):
    with pytest.raises(LaunchError, match=flag_name.lower().replace("-", "_")) as error:
        parse_yaml(f"port: 1\n{flag_name}: {value}\n")
    assert SECRET not in str(error.value)


def test_a_flag_overrides_an_empty_key_and_other_settings_may_be_empty(parse_yaml):
    assert parse_yaml("api-key:\nrevision: #none\nhost: ~\n", "--api-key", SECRET) == {"api_key": SECRET}


@pytest.mark.parametrize(
    "key", ["007", "1e5", "0x1F", "1_000", "12:30", "no", "True", "2020-13-45", ".inf", "=", "a#b"]
)
def test_a_key_that_resembles_another_yaml_type_stays_text(parse_yaml, key):
    assert parse_yaml(f"api-key: {key}\n") == {"api_key": key}


@pytest.mark.parametrize(
    "content",
    [
        "api-key: *s3cret",
        "api-key: !s3cret!x",
        "api-key: [!s3cret x]",
        "api-key: [!!int s3cret]",
        "api-key: [!!bool s3cret]",
        "api-key: [!!timestamp s3cret]",
        "api-key:s3cret:",
        "[api-key, s3cret]: 1",
        "page-size: 1\n  api-key:s3cret",
        "page-size:\n  api-key: s3cret",
        "model: a\nmodel-path: api-key=s3cret",
        "api-key: s3cret\0",
        pytest.param("api-key: " + "[" * 600 + SECRET, id="deep nesting"),
    ],
)
def test_file_errors_do_not_quote_the_file(parse_yaml, content):
    with pytest.raises(LaunchError, match=r"c\.yaml: ") as error:
        parse_yaml(f"port: 1\n{content}\n")
    assert SECRET not in str(error.value)


def test_random_keys_are_used_as_typed_or_refused_without_being_quoted(parse_yaml):
    rng = random.Random(0)
    for _ in range(300):
        prefix, suffix = ("".join(rng.choices(string.punctuation, k=rng.randrange(3))) for _ in range(2))
        key = prefix + SECRET + suffix
        assert parse_yaml("api-key: '{}'".format(key.replace("'", "''"))) == {"api_key": key}
        try:
            settings = parse_yaml(f"api-key: {key}\nport: 1\n")
        except LaunchError as error:
            assert SECRET not in str(error)
        else:
            assert settings == {"api_key": key, "port": 1} or key[0] == key[-1] in "'\""


@pytest.mark.parametrize(
    "arguments",
    [
        ["m", "--api-key", ""],
        ["m", "--admin-api-key="],
        ["m", "--config", ""],
        ["m", "--api-key=", SECRET],
        ["m", "--api-key", "first", SECRET],
        ["m", f"--api-key:{SECRET}"],
        ["m", f"--api-key {SECRET}"],
        ["--model", "m", f"--api-key {SECRET}"],
    ],
)
def test_malformed_key_flags_are_refused_without_being_quoted(arguments):
    with pytest.raises(LaunchError) as error:
        parse(PARSER, arguments)
    assert SECRET not in str(error.value)


@pytest.mark.parametrize(
    ("address", "arguments", "expect_warning"),
    [
        ("0.0.0.0", [], True),
        ("::", ["--admin-api-key", SECRET], True),
        ("0.0.0.0", ["--api-key", SECRET], False),
        ("127.0.0.2", [], False),
        ("::1", [], False),
    ],
)
def test_listening_beyond_loopback_without_a_key_warns(monkeypatch, caplog, address, arguments, expect_warning):
    listener = Mock(getsockname=lambda: (address, 30000))
    monkeypatch.setattr("forerun.cli.serve.bind", lambda host, port: contextlib.nullcontext(listener))
    monkeypatch.setattr("forerun.cli.serve.prepare_process", Mock())
    monkeypatch.setattr("forerun.cli.serve.serve_model", Mock())
    with caplog.at_level(logging.WARNING, "forerun"):
        assert main(["serve", "m", "--host", address, *arguments]) == 0
    assert ("without --api-key" in caplog.text) == expect_warning
