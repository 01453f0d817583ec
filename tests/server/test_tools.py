"""Tools, reasoning and grammars in chat, for each family. llguidance itself judges what a job's grammar allows."""

import json

import httpx
import llguidance.hf
import openai
import pytest

from tests.api.families import TOOLS
from tests.tiny import END, VOCABULARY

HELLO = [{"role": "user", "content": "Hi"}]
OSLO, TIME = '{"name": "get", "arguments": {"city": "Oslo"}}', '{"name": "get_time", "arguments": {}}'
TAGGED = f"<tool_call>\n{OSLO}\n</tool_call>\n<tool_call>\n{TIME}\n</tool_call>"
XML_OSLO = "<function=get>\n<parameter=city>\nOslo\n</parameter>\n</function>"
XML_TIME = "<function=get_time>\n</function>"
TWO_CALLS = {
    "qwen-xml": TAGGED.replace(OSLO, XML_OSLO).replace(TIME, XML_TIME),
    "qwen": TAGGED,
    "qwen-in-letters": TAGGED,
    "llama": f"{OSLO}; {TIME}".replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS][{OSLO}, {TIME}]",
    "mistral-newer": '[TOOL_CALLS]get[ARGS]{"city": "Oslo"}[TOOL_CALLS]get_time[ARGS]{}',
}
OBJECT = {"response_format": {"type": "json_object"}}


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", _strict_response_validation=True)


def judge(url, core, tokenizer, route="/v1/chat/completions", **body):
    """Sends a request, and returns a test of whether its grammar takes a text as a whole answer."""
    response = httpx.post(url + route, json={"messages": HELLO} | body)
    assert response.status_code == 200, response.text
    vocabulary = llguidance.hf.from_tokenizer(tokenizer, VOCABULARY, END)
    grammar = core.jobs[-1].grammar

    def allows(text):
        matcher, tokens = llguidance.LLMatcher(vocabulary, grammar), tokenizer.encode(text)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    return allows


@pytest.mark.parametrize("name", TWO_CALLS)
def test_parallel_calls_whole_streamed_and_sent_back(family, name):
    url, core, say, tokenizer = family(name)
    say(TWO_CALLS[name])
    with client_of(url) as client:
        ask = {"model": "", "messages": HELLO, "tools": TOOLS}
        choices = [client.chat.completions.create(**ask).choices[0]]
        # First a token to a delta, and then one delta that closes a call and opens the next.
        tokens = tokenizer.encode(TWO_CALLS[name])
        for runs in (core.runs, [tokens[:9], tokens[9:-5], tokens[-5:], [END]]):
            core.runs = runs
            with client.chat.completions.stream(**ask | {"tools": openai.omit}, extra_body={"tools": TOOLS}) as stream:
                choices.append(stream.get_final_completion().choices[0])
        for choice in choices:
            calls = choice.message.tool_calls
            found = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
            assert found == [("get", {"city": "Oslo"}), ("get_time", {})]
            assert choice.finish_reason == "tool_calls" and not choice.message.content and calls[0].id != calls[1].id
        assert core.jobs[0].grammar is None and "get_time" in tokenizer.decode(core.jobs[0].prompt)

        say("Sunny")
        result = {"role": "tool", "tool_call_id": choices[0].message.tool_calls[0].id, "content": "sun"}
        reply = client.chat.completions.create(**ask | {"messages": [*HELLO, choices[0].message, result]})
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Sunny", "stop")
        if name == "qwen":
            assert f"<tool_call>{OSLO}</tool_call>" in tokenizer.decode(core.jobs[-1].prompt)


@pytest.mark.parametrize("name", TWO_CALLS)
def test_the_grammar_of_each_tool_choice(family, name):
    url, core, _, tokenizer = family(name)
    two = TWO_CALLS[name]
    one = two.replace(f"\n<tool_call>\n{TIME}\n</tool_call>", "").replace(f", {TIME}", "").partition(";")[0]
    one = one.removesuffix("[TOOL_CALLS]get_time[ARGS]{}").removesuffix(f"\n<tool_call>\n{XML_TIME}\n</tool_call>")
    texts = [
        two,
        one,
        "Hello",
        two.replace('"Oslo"', "1").replace("=city", "=days"),
        two.replace("get_time", "get_date"),
        "{}",
    ]
    strict = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
    subsets = [{"mode": mode, "tools": [{"function": {"name": "get"}}]} for mode in ("auto", "required")]
    may_get, must_get = ({"tool_choice": {"type": "allowed_tools", "allowed_tools": subset}} for subset in subsets)
    for body, allowed in [
        ({"tool_choice": "required"}, [two, one]),
        (must_get, [one]),
        (may_get, [one, "Hello"] + ["{}"] * (name != "llama")),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [one]),
        ({"tool_choice": {"type": "function", "function": {"name": "get"}}}, [one]),
        ({"tool_choice": {"type": "function", "function": {"name": "get_time"}}}, []),
        ({"tools": strict}, [two, one, "Hello"] + ["{}"] * (name != "llama")),
        (OBJECT, [one, "{}"] if name == "llama" else [two, one, "{}"]),
    ]:
        assert list(filter(judge(url, core, tokenizer, **{"tools": TOOLS} | body), texts)) == allowed, body


@pytest.mark.parametrize(
    ("schema", "good", "value", "bad"),
    [
        ({"type": "string"}, '1 < "2"\n', '1 < "2"\n', "a</parameter>"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12", "</parameter>"),
        ({"type": "string", "enum": ["c", "cm"]}, "cm", "cm", "m"),
        ({"type": "integer", "maximum": 20}, "12", 12, "21"),
        ({"type": "array", "items": {"$ref": "#/$defs/Flag"}}, "[true, false]", [True, False], "[1]"),
    ],
)
def test_xml_arguments_are_held_to_their_schemas_and_read_back(family, schema, good, value, bad):
    url, core, say, tokenizer = family("qwen-xml")
    properties = {"optional": {"type": "string"}, "x": schema}
    parameters = {"properties": properties, "required": ["x"], "$defs": {"Flag": {"type": "boolean"}}}
    body = {"tools": [{"function": {"name": "f", "parameters": parameters}}], "tool_choice": "required"}
    call = "<tool_call>\n<function=f>\n<parameter=x>\n{}\n</parameter>\n</function>\n</tool_call>".format
    allows = judge(url, core, tokenizer, **body)
    assert allows(call(good)) and not allows(call(bad)) and not allows(call(good).replace("=x", "=optional"))
    say(call(good))
    message = httpx.post(f"{url}/v1/chat/completions", json={"messages": HELLO} | body).json()["choices"][0]["message"]
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"x": value}


def test_a_schema_that_xml_cannot_be_held_to_is_called_in_json(family):
    url, core, _, tokenizer = family("qwen-xml")
    parameters = {"properties": {"city": {"type": "string", "pattern": "^O"}}}
    tools = [{"function": {"name": "get", "parameters": parameters}}, TOOLS[1]]
    allows = judge(url, core, tokenizer, tools=tools, tool_choice="required")
    mixed = TAGGED.replace(TIME, XML_TIME)
    assert allows(mixed) and not allows(mixed.replace("Oslo", "Rome")) and not allows(TWO_CALLS["qwen-xml"])


def test_a_template_that_needs_alternating_roles_gets_neighbours_joined(family):
    url, core, _, tokenizer = family("gemma")
    roles = ["user", "system", "user", "assistant", "assistant", "user"]
    messages = [{"role": role, "content": str(at)} for at, role in enumerate(roles)]
    assert httpx.post(f"{url}/v1/chat/completions", json={"messages": messages}).is_success
    assert tokenizer.decode(core.jobs[-1].prompt) == "<|start|>user 1 0\n\n2<|start|>assistant 3\n\n4<|start|>user 5"


def test_tool_choice_none_shows_and_parses_nothing(family):
    url, core, say, tokenizer = family("qwen")
    say(TAGGED)
    reply = httpx.post(f"{url}/v1/chat/completions", json={"messages": HELLO, "tools": TOOLS, "tool_choice": "none"})
    assert reply.json()["choices"][0]["message"] == {"role": "assistant", "content": TAGGED}
    assert "get_time" not in tokenizer.decode(core.jobs[0].prompt)


def test_a_template_without_tools_gets_them_in_words(family):
    url, core, say, tokenizer = family("plain")
    say(f"<tool_call>{TIME}</tool_call>")
    with client_of(url) as client:
        ask = {"model": "", "tools": TOOLS[1:]}
        message = client.chat.completions.create(**ask, messages=HELLO).choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "noon"}
        client.chat.completions.create(**ask, messages=[*HELLO, message, result])
    system, _, call, result, _ = tokenizer.decode(core.jobs[1].prompt).split("<|end|>\n")
    assert '{"name": "get_time"}' in system and TIME in call and result.startswith("<|start|>user") and "noon" in result


def test_a_template_that_takes_one_call_or_keeps_one_system_message_loses_nothing(family, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{{ (messages | selectattr('role', 'eq', 'system') | list | last or {}).content }}{{ tools or '' }}"
        "{% for m in messages if m.role != 'system' %}|{{ m.content }}{% if m.tool_calls %}"
        "{{ m.tool_calls[0].id if m.tool_calls | length == 1 else raise_exception('one call') }}{% endif %}{% endfor %}"
    )
    url, core, _, tokenizer = family("plain", chat_template=str(tmp_path / "t.jinja"))
    messages = [
        {"role": "system", "content": "S1"},
        *HELLO,
        {"role": "assistant", "content": "So ", "tool_calls": [{"id": at, "function": {"name": "f"}} for at in "abcd"]},
        *({"role": "tool", "tool_call_id": at, "content": at.upper()} for at in "acb"),
        {"role": "system", "content": "S2"},
        *HELLO,
    ]
    httpx.post(f"{url}/v1/chat/completions", json={"messages": messages}).raise_for_status()
    assert tokenizer.decode(core.jobs[0].prompt) == "S1\n\nS2|Hi|So a|A|c|C|b|B|d|Hi"


def test_ids_from_another_server_are_shortened_for_a_template_that_needs_it(family, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{% set ids = m.tool_calls | map(attribute='id') if m.tool_calls else [] %}"
        "{% for id in ([m.tool_call_id] if m.role == 'tool' else ids) %}"
        "{{ id if id | length == 9 else raise_exception('nine') }} {% endfor %}{{ m.content }} {% endfor %}"
        "{# tools [TOOL_CALLS] #}"
    )
    url, core, _, tokenizer = family("plain", chat_template=str(tmp_path / "t.jinja"))
    names = ["toolu_0123456789a", "toolu_0123456789b", "abcdefgh9"]
    calls = {"role": "assistant", "tool_calls": [{"id": name, "function": {"name": "f"}} for name in names]}
    results = [{"role": "tool", "tool_call_id": name} for name in reversed(names)]
    httpx.post(f"{url}/v1/chat/completions", json={"messages": [*HELLO, calls, *results]}).raise_for_status()
    _, *shown = tokenizer.decode(core.jobs[0].prompt).split()
    assert shown == shown[::-1] and len(set(shown)) == 3 and shown[2] == "abcdefgh9"


def test_a_separate_template_for_tools_gets_descriptions_and_names(family):
    url, core, _, tokenizer = family("hermes")
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "get_time"}}]}
    body = {"messages": [*HELLO, call, {"role": "tool", "tool_call_id": "a", "content": "noon"}], "tools": TOOLS}
    for choice in ("auto", "none"):
        httpx.post(f"{url}/v1/chat/completions", json=body | {"tool_choice": choice}).raise_for_status()
    shown, hidden = (tokenizer.decode(job.prompt) for job in core.jobs)
    assert "get(city days) - ;get_time() - ;" in shown and "get_time gave noon" in shown
    assert TIME in hidden and "noon" in hidden


def test_an_unknown_format_is_never_guessed(family):
    url, core, _, tokenizer = family("unknown")
    body = {"messages": HELLO, "tools": TOOLS}
    assert "--tool-call-parser" in httpx.post(f"{url}/v1/chat/completions", json=body).json()["message"]
    assert judge(url, core, tokenizer, **body, tool_choice="required")(TAGGED)
    url, _, say, _ = family("unknown", tool_call_parser="llama3")
    say(TIME)
    assert httpx.post(f"{url}/v1/chat/completions", json=body).json()["choices"][0]["finish_reason"] == "tool_calls"


@pytest.mark.parametrize(
    ("name", "variables", "thought", "settings"),
    [
        ("qwen", {}, "<think>\nI é\n</think>", {}),
        ("qwen", {"opened": True}, "I é\n</think>", {}),
        ("qwen", None, "I é\n</think>", {"default_chat_template_kwargs": {"opened": True}}),
        ("qwen", {}, "<think>I é</think>", {"reasoning_parser": "deepseek-r1"}),
        ("qwen-in-letters", {}, "I é</think>", {"reasoning_parser": "deepseek-r1"}),
        ("qwen-in-letters", {}, "<think>\nI é\n</think>", {}),
        ("mistral-newer", {}, "[THINK]I é[/THINK]", {}),
    ],
)
def test_reasoning_is_separate_counted_and_free_of_the_grammar(family, name, variables, thought, settings):
    url, core, say, tokenizer = family(name, **settings)
    say(thought + "\n\nYes")
    with client_of(url) as client:

        def ask(stream=False, **extra):
            options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
            extra |= {"chat_template_kwargs": variables}
            return client.chat.completions.create(model="", messages=HELLO, extra_body=extra, **options)

        whole = ask()
        assert (whole.choices[0].message.reasoning_content, whole.choices[0].message.content) == ("I é", "Yes")
        assert whole.usage.completion_tokens_details.reasoning_tokens == len(tokenizer.encode(thought))
        for streamed in (True, False):
            *chunks, last = ask(stream=True, stream_reasoning=streamed)
            deltas = [chunk.choices[0].delta.model_dump() for chunk in chunks]
            thoughts = [delta["reasoning_content"] for delta in deltas if "reasoning_content" in delta]
            assert "".join(thoughts) == "I é" and (streamed or len(thoughts) == 1)
            assert "".join(delta["content"] or "" for delta in deltas) == "Yes" and last.usage == whole.usage
        assert "I é" in ask(separate_reasoning=False).choices[0].message.content

    allows = judge(url, core, tokenizer, chat_template_kwargs=variables, **OBJECT)
    assert allows(thought + '{"a": 1}') and allows(thought + "\n\n{}")
    assert not any(map(allows, [thought, thought + "Yes", thought + "Yes{}", thought + '{"a":1}', "I é"]))
    assert allows("{}") == (not variables and not settings)


def test_without_thinking_the_grammar_starts_at_once(family):
    url, core, _, tokenizer = family("qwen")
    begun = [*HELLO, {"role": "assistant", "content": "<think>So"}]
    for route, body, thinks in [
        ("/v1/chat/completions", {"chat_template_kwargs": {"enable_thinking": False}}, False),
        ("/v1/chat/completions", {"reasoning_effort": "none"}, False),
        ("/v1/chat/completions", {"messages": begun, "continue_final_message": True}, True),
        ("/v1/completions", {"prompt": "Hi"}, False),
        ("/v1/completions", {"prompt": "Hi<think>\n"}, True),
    ]:
        allows = judge(url, core, tokenizer, route, **body, **OBJECT)
        assert (allows("{}"), allows("a</think>{}"), allows("<think>a</think>{}")) == (not thinks, thinks, False)


@pytest.mark.parametrize("name", ["qwen", "qwen-in-letters"])
def test_structural_tags(family, name):
    url, core, _, tokenizer = family(name)
    structures = [
        {"begin": "<fn=a>", "schema": {"type": "integer"}, "end": "</fn>"},
        {"begin": "<fn=b>", "schema": {"type": "boolean"}, "end": "</fn>"},
        {"begin": "<tool_call>\n", "schema": {"type": "null"}, "end": "</tool_call>"},
    ]
    tag = {"type": "structural_tag", "structures": structures, "triggers": ["<fn=", "<tool_call>"]}
    allows = judge(url, core, tokenizer, response_format=tag)
    assert all(map(allows, ["free <f", "x<fn=a>1</fn> y <fn=b>true</fn>", "<tool_call>\nnull</tool_call>."]))
    assert not any(map(allows, ["<fn=a>true</fn>", "x <fn=c>", "<tool_call>\n1</tool_call>"]))


@pytest.mark.parametrize(("strict", "status"), [(False, 200), (True, 400)])
def test_only_a_strict_tool_is_refused_for_its_pattern(family, strict, status):
    url, *_ = family("qwen")
    schema = {"properties": {"pattern": {"type": "string", "pattern": "^(?!a)b$"}}}
    tools = [{"type": "function", "function": {"name": "get", "parameters": schema, "strict": strict}}]
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "tool_choice": "required"}
    assert httpx.post(f"{url}/v1/chat/completions", json=body).status_code == status
