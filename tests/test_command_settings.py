"""`forerun train`, `check` and `bench` apply or reject each engine setting that would change their result."""

import shlex

import pytest

from forerun.check import examination
from forerun.cli.main import main
from tests import tiny

TRAIN = "train MODEL --data data.jsonl --output draft"
URL = "bench MODEL --url remote=http://127.0.0.1:0"


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        (TRAIN, "--speculative-draft-model-path draft"),
        (TRAIN, "--speculative-draft-model-revision main"),
        (TRAIN, "--speculative-draft-load-format dummy"),
        (TRAIN, """--speculative-draft-override-args '{"taps": [1]}'"""),
        (TRAIN, "--speculative-block-size 4"),
        (TRAIN, "--speculative-token-map tokens.pt"),
        (TRAIN, "--speculative-draft-window-size 64"),
        (TRAIN, "--speculative-algorithm DFLASH"),
        (TRAIN, """--preferred-sampling-params '{"top_k": 2}'"""),
        (TRAIN, "--sampling-defaults model"),
        (TRAIN, "--random-seed 0"),
        (TRAIN, "--default-sampling-seed 0"),
        (TRAIN, "--allow-auto-truncate"),
        ("check MODEL", """--preferred-sampling-params '{"top_k": 2}'"""),
        ("check MODEL", "--sampling-defaults model"),
        ("bench MODEL", "--sampling-defaults model"),
        ("bench MODEL", "--default-sampling-seed 1"),
        ("bench MODEL --transformers", "--quantization int8"),
        ("bench MODEL --transformers", """--preferred-sampling-params '{"min_p": 0.5}'"""),
        (URL, "--speculative-algorithm NGRAM"),
        (URL, "--chat-template template.jinja"),
    ],
)
def test_unsupported_setting_is_rejected(command, flag, capsys, tmp_path):
    assert main(shlex.split(f"{command} {flag}".replace("MODEL", str(tmp_path)))) == 1
    message = capsys.readouterr().err
    assert flag.split()[0] in message and "is not supported by" in message


def test_chat_template_of_one_benchmark_backend_is_rejected(capsys, tmp_path):
    assert main(["bench", str(tmp_path), "--engine", "other=--chat-template template.jinja"]) == 1
    assert "--chat-template is not supported by --engine other" in capsys.readouterr().err


def test_check_applies_template_kwargs_and_seeds(tmp_path, monkeypatch):
    def collect_jobs(*flags):
        jobs = []
        monkeypatch.setattr(examination, "examine", lambda given, settings, warm_up, checked, _: jobs.extend(checked))
        main(["check", str(tmp_path), "--device=cpu", f"--chat-template={tmp_path / 'custom.jinja'}", *flags])
        return jobs

    def collect_seeds(*flags):
        return [job.sampling.seed for job in collect_jobs(*flags)]

    tiny.save_model(tmp_path, tokenizer=True)
    (tmp_path / "custom.jinja").write_text("{{ greeting if messages }}!")
    job, *_ = collect_jobs('--default-chat-template-kwargs={"greeting": "Hi"}')
    assert tiny.byte_tokenizer().decode(job.prompt).strip() == "Hi!"
    assert collect_seeds("--default-sampling-seed=7") == [7] * 4
    assert collect_seeds("--random-seed=1") == collect_seeds("--random-seed=1") != collect_seeds("--random-seed=2")
