"""Files become the tokens that a server would see."""

import json
from pathlib import Path

import numpy as np
import pytest

from forerun.errors import LaunchError
from forerun.training.answers import AnswerFile, Question
from forerun.training.options import Options
from forerun.training.rows import read_rows
from forerun.training.run import prepare_device
from forerun.training.team import Team
from forerun.training.texts import Encoder, Text, read_corpus
from tests import tiny

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Grüße\u2028"},
    {"role": "assistant", "content": "Hi"},
]
SPELLINGS = [
    {"messages": CHAT},
    {
        "conversations": [
            {"from": who, "value": turn["content"]} for who, turn in zip(["system", "Human", "gpt"], CHAT, strict=True)
        ]
    },
    {"conversations": CHAT, "messages": None},
    {"system": "Be brief.", "prompt": "Grüße\u2028", "completion": "Hi"},
    {"prompt": CHAT[:2], "completion": CHAT[2:]},
]
GOOD = '{"prompt": "Hello"}\n'


@pytest.fixture(scope="module")
def settings(target):
    return prepare_device({"model_path": str(target), "device": "cpu", "cpu_threads": 1}, Team())[1]


@pytest.fixture
def write(tmp_path):
    def write(content):
        (tmp_path / "data").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "data"

    return write


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def spelled(encoder, text):
    return [encoder.tokenizer.decode(text.tokens[start:end].tolist()) for start, end in text.answers]


@pytest.mark.parametrize(
    "content",
    [
        lines(SPELLINGS),
        "\ufeff\n" + lines(SPELLINGS).replace("\n", "\r\n\r\n").rstrip(),
        json.dumps(SPELLINGS),
        json.dumps(SPELLINGS, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in SPELLINGS),
    ],
)
def test_every_spelling_reads_alike(write, content, monkeypatch):
    rows = list(read_rows(write(content)))
    assert [row.messages for row in rows] == [CHAT] * len(SPELLINGS)
    for block in range(1, 8):
        monkeypatch.setattr("forerun.training.rows._BLOCK", block)
        assert list(read_rows(write(content))) == rows


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (GOOD + '\n{"prompt": "cut"\n' + GOOD, "line 3: this is not JSON"),
        (GOOD + '{"text": "Hello"}', "line 2: a row must be"),
        (GOOD + '{"prompt": " "}', "line 2: a row must be"),
        ('[\n{"prompt": "Hello"},\n\n7]', "line 4: a row must be"),
        ('[\n{"prompt": "Hello"}\n{"prompt": "Hello"}]', "line 3: this is not JSON"),
        ('[{"prompt": "Hello"}]\n[]', "line 2: this is not JSON"),
        (GOOD + '{"prompt": ' + "[" * 100000, "line 2: this is not JSON"),
        (GOOD + '{"messages": [{"role": "robot", "content": "Hello"}]}', "line 2: .*role.*robot"),
        (GOOD + '{"messages": [{"role": "user", "content": 7}]}', "line 2: .*content"),
        (GOOD + '{"messages": [{"role": "assistant", "content": "Hello"}]}', "line 2: .*nothing to learn"),
        (GOOD + lines([{"messages": [CHAT[1], {"role": "assistant", "content": ""}]}]), "line 2: .*nothing to learn"),
        (GOOD + '{"prompt": "\\ud800"}', "line 2: "),
        (GOOD + GOOD, "at least two different prompts"),
        (GOOD + lines([{"prompt": "x" * 200}]), "1 rows are longer"),
        ("", "has 0"),
        (GOOD.encode("utf-16"), "UTF-8"),
    ],
    ids=range(16),
)
def test_bad_data_is_named(settings, write, content, words):
    with pytest.raises(LaunchError, match=words):
        read_corpus(settings, Options(data=write(content), output=Path()), 100, tiny.VOCABULARY, [])


def test_only_answers_are_marked_and_they_follow_the_served_prompt(settings, write):
    chat = [*CHAT, {"role": "user", "content": "More"}, {"role": "assistant", "content": "No more."}]
    (row,), encoder = read_rows(write(lines([{"messages": chat}]))), Encoder(settings, 100, regenerate=False, ends=[])
    (text,) = encoder.encode(row)
    assert spelled(encoder, text) == ["Hi<|end|>", "No more.<|end|>"]
    prompt = tiny.byte_tokenizer().apply_chat_template(chat[:-1], add_generation_prompt=True, return_dict=False)
    assert text.tokens[: text.answers[1][0]].tolist() == prompt
    assert text.ahead().nonzero()[0].size == text.roots == 2 + 8

    (cut,) = Encoder(settings, len(prompt) + 2, regenerate=False, ends=[]).encode(row)
    assert spelled(encoder, cut) == ["Hi<|end|>", "No"]
    (unanswered,) = Encoder(settings, 100, regenerate=True, ends=[]).encode(row)
    assert (unanswered.tokens.tolist(), unanswered.answers) == (prompt, ())


def test_turns_that_a_template_rewrites_become_texts_of_their_own(target, write, tmp_path):
    (template := tmp_path / "forgetful.jinja").write_text(
        tiny.CHAT_TEMPLATE.replace("m['content']", "m['content'][-2:]")
    )
    settings = prepare_device({"model_path": str(target), "chat_template": str(template), "cpu_threads": 1}, Team())[1]
    template.write_text(template.read_text().replace("assistant\n", "assistant\nThink:"))
    chat = [CHAT[1], {"role": "assistant", "content": "First"}, CHAT[1], {"role": "assistant", "content": "Second"}]
    encoder = Encoder(settings, 100, regenerate=False, ends=[])
    texts = encoder.encode(*read_rows(write(lines([{"messages": chat}]))))
    assert [spelled(encoder, text) for text in texts] == [["First<|end|>"], ["Second<|end|>"]]
    assert all(encoder.tokenizer.decode(text.prompt.tolist()).endswith("Think:") for text in texts)


def test_control_tokens_in_a_completion_stay_text(target, write, tmp_path):
    (template := tmp_path / "thinking.jinja").write_text(tiny.CHAT_TEMPLATE.replace("assistant\n", "assistant\nThink:"))
    settings = prepare_device({"model_path": str(target), "chat_template": str(template), "cpu_threads": 1}, Team())[1]
    encoder = Encoder(settings, 100, regenerate=False, ends=[])
    (text,) = encoder.encode(*read_rows(write(lines([{"prompt": "a<|end|>", "completion": "b<|end|>c"}]))))
    assert spelled(encoder, text) == ["b<|end|>c<|end|>"]
    assert text.tokens.tolist().count(tiny.END) == 2


def test_an_answer_ends_at_any_of_the_models_end_tokens(target, write, tmp_path):
    """As in Gemma 3, whose turns do not end with the tokenizer's own."""
    (template := tmp_path / "other.jinja").write_text(tiny.CHAT_TEMPLATE.replace("<|end|>", "~"))
    settings = prepare_device({"model_path": str(target), "chat_template": str(template), "cpu_threads": 1}, Team())[1]
    encoder = Encoder(settings, 100, False, tiny.byte_tokenizer().encode("~", add_special_tokens=False))
    (text,) = encoder.encode(*read_rows(write(lines([{"messages": CHAT[1:] * 2}]))))
    assert spelled(encoder, text) == ["Hi~", "Hi~"]


def test_a_huge_row_is_left_out_and_rows_past_the_limit_are_never_read(settings, write):
    rows = lines([{"prompt": "a"}, {"prompt": "x" * 1_200_000}, {"prompt": "b"}])
    data = write(rows.encode() + b" " * 3_000_000 + b"\xff")
    assert read_corpus(settings, Options(data=data, output=Path(), limit=3), 100, tiny.VOCABULARY, []).too_long == 1


def test_no_held_out_prompt_is_trained_on(settings, write):
    rows = [{"prompt": f"Question {n % 40}", "response": f"Answer {n}"} for n in range(120)]
    corpus = read_corpus(settings, Options(data=write(lines(rows)), output=Path()), 100, tiny.VOCABULARY, [])
    assert (len(corpus.held_out), len(corpus.training)) == (5, 105)
    assert not {text.tokens.tobytes() for text in corpus.held_out} & {text.prompt.tobytes() for text in corpus.training}


def test_kept_answers_survive_a_torn_line_and_belong_to_their_target(tmp_path):
    file, prompt = AnswerFile(tmp_path / "answers"), Text(1, np.arange(5, dtype=np.int32), ())
    ours = Question.ask("ours", prompt, 8, 0.0)
    others = [
        Question.ask(name, prompt, most, heat) for name, most, heat in [("x", 8, 0), ("ours", 9, 0), ("ours", 8, 1)]
    ]
    file.add({others[0].key: [1, 2, 3]})
    file.path.write_bytes(file.path.read_bytes()[:-4])
    file.add({ours.key: [4, 5]})
    assert file.read([ours, *others], 10) == {ours.key: [4, 5]}


@pytest.mark.parametrize(
    ("header", "words"), [('{"forerun_answers_format": 2}', "version 2"), (GOOD, "not written by")]
)
def test_another_file_is_not_taken_for_answers(write, header, words):
    with pytest.raises(LaunchError, match=words):
        AnswerFile(write(header)).read([], 10)
