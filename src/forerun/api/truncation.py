"""Truncation of a chat that exceeds the context, by dropping its oldest turns."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache

from forerun.api.reshaping import Conversation
from forerun.errors import RequestError


def encode_recent_turns(
    conversation: Conversation, encode: Callable[[Conversation], list[int]], context_length: int, max_new_tokens: int
) -> list[int]:
    """Encode all system messages and the most recent turns that leave room for the completion.

    The room is `max_new_tokens`, up to half of `context_length`. The last turn may take part of it.
    """
    max_prompt_tokens = context_length - max(1, min(max_new_tokens, context_length // 2))
    turn_starts = _find_turn_starts(conversation)

    @cache
    def encode_turns(turn_count: int) -> list[int]:
        start = turn_starts[turn_count - 1]
        return encode(
            [message for message in conversation[:start] if message["role"] == "system"] + conversation[start:]
        )

    def is_too_long(turn_count: int) -> bool:
        return len(encode_turns(turn_count)) > max_prompt_tokens

    if len(encode_turns(1)) >= context_length:
        raise RequestError(
            f"The last turn, with the system messages and tools, has at least {len(encode_turns(1))} tokens, but the "
            f"context length is {context_length} tokens. --allow-auto-truncate drops only earlier turns"
        )
    # Doubling first keeps every render within twice the number of turns that fit.
    upper_bound = 2
    while upper_bound <= len(turn_starts) and not is_too_long(upper_bound):
        upper_bound *= 2
    candidates = range(upper_bound // 2 + 1, min(upper_bound, len(turn_starts) + 1))
    return encode_turns(upper_bound // 2 + bisect_left(candidates, True, key=is_too_long))


def _find_turn_starts(conversation: Conversation) -> list[int]:
    """Return the indices, latest first, of the user messages that do not separate a tool call from its result."""
    turn_starts = []
    precedes_result = False
    for index in reversed(range(len(conversation))):
        role = conversation[index]["role"]
        if role in ("assistant", "tool"):
            precedes_result = role == "tool"
        elif role == "user" and not precedes_result:
            turn_starts.append(index)
    return turn_starts or [0]
