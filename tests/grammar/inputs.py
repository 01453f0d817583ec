"""Grammars and helpers that several test files share."""

from llguidance import LLMatcher, LLTokenizer

BYTE_TOKENIZER = LLTokenizer("byte")


def make_reference_chain(length):
    definitions = {str(index): {"type": "array", "items": {"$ref": f"#/$defs/{index + 1}"}} for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): {"type": "null"}}}


def is_accepted(matcher: LLMatcher, text):
    copy, tokens = matcher.deep_copy(), list(text.encode())
    return copy.try_consume_tokens(tokens) == len(tokens) and copy.is_accepting()
