"""`forerun chat`, with its input piped in."""

import io
import socket

from forerun.cli.main import main
from tests.api.scripted import TOKENIZER, ids
from tests.server.launch import QUICK
from tests.tiny import END


def chat(monkeypatch, typed, *flags):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    return main(["chat", *flags])


def test_model_text_stays_text_and_history_is_kept(scripted, monkeypatch, capsys):
    url, core = scripted()
    said = "a\x1b[2J\x9b[bold]:smile:[/x]\u202e"
    core.runs = [ids("a"), ids(said[1:]), [END]]
    assert chat(monkeypatch, "one\\\nmore\n\ntwo\n/clear\nthree\n", "--url", f"{url}/v1/", "--system", "S") == 0
    shown = capsys.readouterr()
    assert shown.out == (r"a\x1b[2J\x9b[bold]:smile:[/x]\u202e" + "\n") * 3
    assert f"{len(ids(said)) / 2:.2f} tokens per step" in shown.err
    _, second, third = (TOKENIZER.decode(job.prompt, skip_special_tokens=True) for job in core.jobs)
    assert second == f"system\nS\nuser\none\nmore\nassistant\n{said}\nuser\ntwo\nassistant\n"
    assert third == "system\nS\nuser\nthree\nassistant\n"


def test_a_refused_turn_is_reported_and_forgotten(scripted, monkeypatch, capsys):
    url, _ = scripted(api_key="key")
    assert chat(monkeypatch, "a" * 600 + "\nshort\n", "--url", url, "--api-key", "key") == 1
    shown = capsys.readouterr()
    assert shown.out == "ok\n" and "context length is 512" in shown.err


def test_no_server(monkeypatch, capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert chat(monkeypatch, "", "--url", f"127.0.0.1:{unused.getsockname()[1]}") == 1
    assert "No model is served at" in capsys.readouterr().err


def test_a_local_model(folder, monkeypatch, capsys):
    flags = [str(folder), *QUICK, "--seed", "1", "--max-tokens", "6", "--log-level", "error"]
    assert chat(monkeypatch, "hi\n/clear\nhi\n", *flags) == 0
    shown = capsys.readouterr()
    half = len(shown.out) // 2
    assert shown.out[:half] == shown.out[half:] != "\n"
    assert shown.err.count("6 tokens, first after") == 2


def test_input_that_ends_in_a_continuation_is_still_asked(scripted, monkeypatch):
    url, core = scripted()
    assert chat(monkeypatch, "one\\\nlast \\\n", "--url", url) == 0
    assert TOKENIZER.decode(core.jobs[0].prompt, skip_special_tokens=True) == "user\none\nlast\nassistant\n"
