import json

import pytest

from forerun.bench.prompts import SAMPLES, Encoder, read_prompts
from forerun.bench.workload import Room, Sweep, plan
from forerun.errors import LaunchError
from tests.tiny import byte_tokenizer


def row(task, text):
    return json.dumps({"task": task, "messages": [{"role": "user", "content": text}]}, ensure_ascii=False)


def texts(prompts):
    return [prompt.messages[0]["content"] for prompt in prompts]


def test_halves_split_each_task(tmp_path):
    rows = [row(task, f"{task}\u2028{n}") for n in range(3) for task in "ab"]
    (tmp_path / "p").write_text("\r\n\r\n".join(rows), "utf-8-sig")
    assert texts(read_prompts(tmp_path / "p", "odd")) == ["a\u20281", "b\u20281"]
    assert texts(read_prompts(tmp_path / "p", "even", ["b"])) == ["b\u20280", "b\u20282"]


@pytest.mark.parametrize("bad", ["{", "[]", '{"messages": []}', '{"messages": [{"role": "User.", "content": "a"}]}'])
def test_a_bad_row_is_named(tmp_path, bad):
    (tmp_path / "p").write_text(f"{row('a', 'fine')}\n{bad}")
    with pytest.raises(LaunchError, match="line 2"):
        read_prompts(tmp_path / "p")


def test_one_stream_goes_by_task_and_more_mix_them():
    prompts = read_prompts(SAMPLES)
    one, many = plan(Sweep(streams=[1, 6], rounds=3), prompts, None)
    assert [wave.task for wave in one.waves] == ["chat", "math", "code", "edit"] * 3
    assert [(wave.task, len({prompt.key for prompt in wave.prompts})) for wave in many.waves] == [("mixed", 6)] * 3
    warm = {prompt.key for prompt in many.warm_up.prompts}
    assert len(warm) == 6 and warm.isdisjoint(prompt.key for prompt in prompts)
    with pytest.raises(LaunchError, match="17 streams need"):
        plan(Sweep(streams=[17]), prompts, None)


def test_top_p_is_not_swept_when_greedy():
    points = Sweep(temperatures=[0, 0.8], top_ps=[0.9, 0.95]).points()
    assert [(point.temperature, point.top_p) for point in points] == [(0, 1), (0.8, 0.9), (0.8, 0.95)]


def test_random_ids_never_repeat():
    stages = plan(Sweep(streams=[1, 3], contexts=[20, 50], max_new_tokens=10), None, None)
    prompts = [(s.point.context, p) for s in stages for wave in (s.warm_up, *s.waves) for p in wave.prompts]
    assert len({prompt.key for _, prompt in prompts}) == len(prompts) == 24
    assert all(len(prompt.ids) == context for context, prompt in prompts)
    room = Room.needed_by(stages)
    assert room.streams == 3 and room.total_tokens == 3 * room.stream_tokens > 3 * 60


def test_text_is_padded_to_the_context(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    prompts, encoder = read_prompts(SAMPLES), Encoder({"model_path": str(tmp_path)})
    (stage,) = plan(Sweep(contexts=[1000], rounds=1), prompts, encoder)
    padded = [wave.prompts[0] for wave in stage.waves]
    assert all(abs(len(prompt.ids) - 1000) < 5 for prompt in padded)
    assert all(long.endswith(short) for long, short in zip(texts(padded), texts(prompts[::4]), strict=True))
    with pytest.raises(LaunchError, match="too little text"):
        plan(Sweep(contexts=[100_000]), prompts, encoder)
