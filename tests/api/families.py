"""Byte tokenizers with each family's markers, and small templates in its documented format."""

from tests.tiny import byte_tokenizer

QWEN = """{% if tools %}<|start|>system
{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}<|start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant
{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif opened %}<think>\n{% endif %}{% endif %}"""

QWEN_XML = QWEN.replace(
    "{{ call.function | tojson }}",
    """<function={{ call.function.name }}>{% for key, value in call.function.arguments | items %}
<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function>""",
)

GEMMA = """{% set system = messages[0].role == 'system' %}{% for m in messages[1 if system else 0:] %}
{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('roles must alternate') }}{% endif %}
<|start|>{{ m.role }} {% if system and loop.first %}{{ messages[0].content }} {% endif %}{{ m.content }}{% endfor %}"""

LLAMA = """{% if tools %}Answer {"name": name, "parameters": values} for {{ tools | tojson }}{% endif %}
{% for m in messages %}<|start_header_id|>{{ m.role }}: {{ m.content }}{% endfor %}<|start_header_id|>assistant: """

MISTRAL = """{{ tools | tojson }}{% for m in messages %}[INST]{{ m.content }}{% for call in m.tool_calls or [] %}
{% if call.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}[TOOL_CALLS]CALL
{% endfor %}{% endfor %}"""

HERMES = {
    "default": "{% for m in messages %}{{ m.content }}{% endfor %}",
    "tool_use": """{% for tool in tools | map(attribute='function') %}
{{ tool.name + '(' + tool.parameters.properties | join(' ') + ') - ' + tool.description }};{% endfor %}
{% for m in messages %}{{ m.name + ' gave ' if m.role == 'tool' }}{{ m.content }}{% for call in m.tool_calls or [] %}
<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}""",
}


def _tokenizer(template, added=(), special=()):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(added))
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


FAMILIES = {
    "qwen": lambda: _tokenizer(QWEN, added=["<think>", "</think>", "<tool_call>", "</tool_call>"]),
    "qwen-xml": lambda: _tokenizer(QWEN_XML, added=["<think>", "</think>", "<tool_call>", "</tool_call>"]),
    "hermes": lambda: _tokenizer(HERMES),
    "gemma": lambda: _tokenizer(GEMMA),
    "qwen-in-letters": lambda: _tokenizer(QWEN),
    "llama": lambda: _tokenizer(LLAMA, special=["<|python_tag|>"]),
    "mistral": lambda: _tokenizer(MISTRAL, special=["[TOOL_CALLS]"]),
    "mistral-newer": lambda: _tokenizer(
        MISTRAL.replace("CALL\n", "[ARGS][THINK][/THINK]\n"), special=["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"]
    ),
    "plain": byte_tokenizer,
    "unknown": lambda: _tokenizer("{{ tools }}{{ messages }}"),
}

WEATHER = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/City"}, "days": {"type": "integer"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"City": {"type": "string"}},
}
TOOLS = [
    {"type": "function", "function": {"name": "get", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "get_time"}},
]
