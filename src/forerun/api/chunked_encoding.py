"""Tokenization of long text in chunks. A single tokenizer call needs hundreds of bytes for each of its tokens."""

from collections.abc import Callable
from dataclasses import dataclass

CHUNK_CHARACTERS = 8192
_OVERLAP_TOKENS = 64


@dataclass(frozen=True)
class TokenLimit:
    """Text of up to `max_tokens` tokens is encoded in one call, so its ids are exactly the tokenizer's.

    For longer text, encoding may stop at any prefix of more than `max_tokens` tokens, unless `stop_early` is false.
    """

    max_tokens: int
    stop_early: bool = True


def encode_in_chunks(
    text: str,
    encode_range: Callable[[int, int], list[int]],
    decode: Callable[[list[int]], str],
    limit: TokenLimit | None,
) -> list[int]:
    """Encode `text` with memory proportional to `limit`. `encode_range(start, end)` encodes `text[start:end]`."""
    if limit is None:
        return encode_range(0, len(text))
    # Chunks can yield a few more tokens than a single call. The margin keeps that from rejecting text that fits.
    overflow_count = limit.max_tokens + limit.max_tokens // 4 + _OVERLAP_TOKENS
    single_call_tokens = 2 * limit.max_tokens + 4 * CHUNK_CHARACTERS  # the most that one call may yield
    remaining_bytes = len(text.encode())
    token_ids: list[int] = []
    for start in range(0, len(text), CHUNK_CHARACTERS):
        if len(token_ids) > overflow_count:
            if limit.stop_early:
                break
        elif len(token_ids) + remaining_bytes <= single_call_tokens:  # A token covers at least one byte.
            return encode_range(0, len(text))
        end = min(start + CHUNK_CHARACTERS, len(text))
        overlap_length = min(len(decode(token_ids[-_OVERLAP_TOKENS:])), start, CHUNK_CHARACTERS)
        overlap_start = start - overlap_length
        if not _splice_tokens(token_ids, encode_range(overlap_start, start), encode_range(overlap_start, end)):
            token_ids += encode_range(start, end)
        remaining_bytes -= len(text[start:end].encode())
    return token_ids if len(token_ids) > overflow_count else encode_range(0, len(text))


def _splice_tokens(token_ids: list[int], overlap_ids: list[int], extended_ids: list[int]) -> bool:
    """Extend `token_ids` by a chunk, replacing the final tokens that the chunk changes.

    `overlap_ids` encode the end of the preceding text, and `extended_ids` encode that text followed by the chunk.
    Return false, leaving `token_ids` unchanged, if `overlap_ids` segment the changed text differently.
    """
    pairs = enumerate(zip(overlap_ids, extended_ids, strict=False))
    common_count = next((index for index, (old, new) in pairs if old != new), min(len(overlap_ids), len(extended_ids)))
    changed_ids = overlap_ids[common_count:]
    first_changed = len(token_ids) - len(changed_ids)
    if token_ids[first_changed:] != changed_ids:
        return False
    token_ids[first_changed:] = extended_ids[common_count:]
    return True
