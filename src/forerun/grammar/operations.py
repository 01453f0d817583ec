"""The llguidance calls that untrusted input can crash or stall. `forerun.grammar.sandbox` runs them in a subprocess."""

import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark

from forerun.errors import RequestError

# With verbose errors, a message would quote the parser's state and the whole grammar.
_LIMITS = LLParserLimits(verbose_errors=False)
_STACK_SIZE_LOCK = threading.Lock()


class CompiledGrammar(NamedTuple):
    """The jobs of a request share one, so `matcher` is only ever copied."""

    tokenizer: LLTokenizer
    matcher: LLMatcher
    first_bitmask: bytes


def load_tokenizer(path: str, vocab_size: int, eos_token_ids: list[int]) -> LLTokenizer:
    """The result covers both the model's `vocab_size` and the tokenizer's ids, since either can be larger."""
    try:
        text = Path(path).read_text(encoding="utf-8")
        definition = json.loads(text)
        added_token_ends = (token["id"] + 1 for token in definition.get("added_tokens", ()))
        token_count = max(vocab_size, len(definition["model"]["vocab"]), *added_token_ends)
        return LLTokenizer(text, token_count, eos_token_ids or None)
    except (OSError, ValueError, KeyError) as error:
        raise RequestError(f"grammars cannot use this model's tokenizer: {error}") from error


def compile_grammar(tokenizer: LLTokenizer, grammar: str) -> CompiledGrammar:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    first_bitmask = matcher.compute_bitmask()  # This builds most of the lexer.
    if matcher.is_error():
        raise RequestError(matcher.get_error())
    return CompiledGrammar(tokenizer, matcher, first_bitmask)


def validate_grammars(grammars: list[str]) -> list[str]:
    """Return each grammar's error message, or an empty string if it is valid. This needs no tokenizer."""
    return [LLMatcher.validate_grammar(grammar) for grammar in grammars]


def convert_gbnf(source: str) -> str:
    try:
        return gbnf_to_lark(source)
    except Exception as error:  # The converter raises plain Exceptions.
        raise RequestError(" ".join(str(error).split())[:500]) from None


def start_thread(target: Callable[[], object], stack_bytes: int) -> threading.Thread:
    """Start a daemon thread with a stack of `stack_bytes`. llguidance's compiler recurses without a depth limit."""
    thread = threading.Thread(target=target, name="forerun-grammar-stack", daemon=True)
    with _STACK_SIZE_LOCK:  # The setting is process-wide, so it is restored at once.
        previous_size = threading.stack_size(stack_bytes)
        try:
            thread.start()
        finally:
            threading.stack_size(previous_size)
    return thread
