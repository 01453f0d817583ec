"""Separation of the control tokens that a chat template writes from request text that only spells one.

`Escaper` inserts a marker before each character of a request that could begin or end a control token. A token in the
rendered text that has no marker therefore came from the template, however the template cut or joined the request's
strings. `ControlTokens` removes the markers and encodes all other text as plain text.
"""

import re
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

from transformers import AddedToken

from forerun.api import reasoning, tools
from forerun.api.chunked_encoding import TokenLimit, encode_in_chunks
from forerun.api.tokenizer import Tokenizer
from forerun.errors import RequestError

# These delimit reasoning and tool calls inside a turn.
_PARSER_MARKERS = frozenset(
    [tools.ARGS, tools.CALL_ID]
    + [marker for form in tools.FORMATS.values() for marker in (form.trigger, form.end) if marker]
    + [marker for form in reasoning.FORMATS.values() for marker in (form.opening, form.closing)]
)
_PIPED_TAG = re.compile(r"<[|\uff5c].+[|\uff5c]>")
_MARKUP = re.compile(r"[^\w\s▁].*\w")  # unlike the words and runs of whitespace that some vocabularies add
_TOOL_RESULT = re.compile(r"tool.?(response|result|output)", re.IGNORECASE)
_PUNCTUATION = re.compile(r"[^\w\s]")
_NESTING_LEVELS_PER_CHARACTER = 4


@dataclass(frozen=True)
class RenderedChat:
    parts: list[str]  # plain text at even indices, and the template's control tokens at odd indices
    has_escaped_tokens: bool  # whether the plain text spells a control token

    @property
    def text(self) -> str:
        return "".join(self.parts)


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, template_source: str, sample_prompts: str) -> None:
        """`sample_prompts` holds rendered turns of every role, without tool calls."""
        self._tokenizer = tokenizer
        added_tokens = tokenizer.backend.added_tokens_decoder
        template_text = template_source + sample_prompts
        self._ids: dict[str, int] = {
            token.content: token_id for token_id, token in added_tokens.items() if _is_control(token, template_text)
        }
        self._id_set = frozenset(self._ids.values())
        self._pattern = _compile_alternatives(self._ids)
        # A completion's text keeps added tokens that are not special, so clients send them back.
        self._inline_tokens = _PARSER_MARKERS | {
            name
            for name in self._ids.keys() - tokenizer.special_tokens.keys()
            if name in template_source and name not in sample_prompts and not _TOOL_RESULT.search(name)
        }
        self.inline_pattern = _compile_alternatives(self._inline_tokens)
        edges = {edge for name in self._ids for edge in (name[0], name[-1]) if _PUNCTUATION.match(edge)}
        self.escaped_substrings = sorted(edges | {name for name in self._ids if name[0] not in edges})
        # Some templates write a key of a tool's schema between angle brackets.
        self.token_interiors = {name[1:-1] for name in self._ids if _PIPED_TAG.fullmatch(name)}
        self._alias_encoder = _AliasEncoder(tokenizer.backend, self._id_set) if tokenizer.backend.is_fast else None

    def split_text(self, text: str, marker: str | None = None) -> RenderedChat:
        """Split rendered `text` at the control tokens that `marker` does not escape, and remove the markers."""
        if marker is None:
            return RenderedChat(self._pattern.split(text), False)
        parts, start = [], 0
        for match in self._pattern.finditer(text):
            if not text.endswith(marker, 0, match.start()):
                parts += [text[start : match.start()].replace(marker, ""), match[0]]
                start = match.end()
        parts.append(text[start:].replace(marker, ""))
        return RenderedChat(parts, any(map(self._pattern.search, parts[::2])))

    def list_turn_tokens(self, chat: RenderedChat) -> list[str]:
        return [name for name in chat.parts[1::2] if name not in self._inline_tokens]

    def encode_chat(self, chat: RenderedChat, limit: TokenLimit | None) -> list[int]:
        text, control_tokens = chat.text, chat.parts[1::2]
        if not chat.has_escaped_tokens:
            token_ids = self._tokenizer.encode(text, add_special_tokens=False, limit=limit)
            # A normalizer such as NFKC can turn other characters into a control token.
            if not self._alias_encoder or sum(map(self._id_set.__contains__, token_ids)) <= len(control_tokens):
                return token_ids
        if not (encoder := self._alias_encoder):
            raise RequestError(
                "The conversation contains a control token as text. Encoding it needs a tokenizer with a tokenizer.json"
            )
        offsets = list(accumulate(map(len, chat.parts)))
        token_starts, token_ends = offsets[:-1:2], offsets[1::2]

        def encode_range(start: int, end: int) -> list[int]:
            pieces = []
            for index in range(bisect_left(token_starts, start), bisect_right(token_ends, end)):
                pieces += [text[start : token_starts[index]], encoder.aliases[self._ids[control_tokens[index]]]]
                start = token_ends[index]
            return encoder.encode("".join([*pieces, text[start:end]]))

        return encode_in_chunks(text, encode_range, self._tokenizer.decode, limit)


class Escaper:
    """Escapes the strings of one request."""

    def __init__(self, control_tokens: ControlTokens, max_markers: int) -> None:
        # Digits pass through tojson, repr and case filters. Only the first is a 9, so two markers cannot overlap.
        self.marker = f"9{secrets.randbits(36):012o}"
        self.marker_count = 0
        self._control_tokens = control_tokens
        self._max_markers = max_markers
        # A template that indents JSON takes time and memory in proportion to the sum of the values' depths.
        self._remaining_levels = _NESTING_LEVELS_PER_CHARACTER * max_markers

    def escape_message(self, message: dict[str, Any]) -> dict[str, Any]:
        """System and assistant content keeps the tokens that mark reasoning and tool calls inside a turn."""
        parts = [message["content"]]
        if message["role"] in ("system", "assistant"):
            parts = self._control_tokens.inline_pattern.split(message["content"])
        parts[::2] = map(self._escape_text, parts[::2])
        return self.escape_value(message | {"role": "", "content": ""}) | {
            "role": message["role"],
            "content": "".join(parts),
        }

    def escape_value(self, value: Any, depth: int = 1) -> Any:
        """Escape every string in a JSON value, including the keys."""
        if isinstance(value, str):
            return self._escape_text(value)
        if not isinstance(value, (list, tuple, dict, Mapping)):
            return value
        self._remaining_levels -= depth * len(value)
        if self._remaining_levels < 0:
            raise RequestError(
                "messages, tools and chat_template_kwargs are too large: the nesting depths of their values may sum "
                f"to {_NESTING_LEVELS_PER_CHARACTER * self._max_markers}"
            )
        if isinstance(value, (list, tuple)):
            return [self.escape_value(item, depth + 1) for item in value]
        return {self.escape_value(key): self.escape_value(item, depth + 1) for key, item in value.items()}

    def _escape_text(self, text: str) -> str:
        marker = self.marker
        if text in self._control_tokens.token_interiors:
            return self._replace_substring(text, text, marker + text)
        if marker in text:  # The request gets it back when the inner copy is removed.
            text = self._replace_substring(text, marker, marker[0] + marker + marker[1:])
        for substring in self._control_tokens.escaped_substrings:
            if substring in text:
                text = self._replace_substring(text, substring, marker + substring)
        return text

    def _replace_substring(self, text: str, substring: str, replacement: str) -> str:
        self.marker_count += text.count(substring)
        if self.marker_count > self._max_markers:
            raise RequestError(f"The conversation with its tools is over the limit of {self._max_markers} characters")
        return text.replace(substring, replacement)


class _AliasEncoder:
    """The tokenizer's own pipeline, in which a control token matches only under a secret alias.

    The text between two aliases is encoded in one piece, so prefix spaces, lstrip and rstrip work as they normally do.
    """

    def __init__(self, backend: Any, control_ids: Collection[int]) -> None:
        original = backend.backend_tokenizer
        self._pipeline = type(original)(original.model)  # The vocabulary is shared, not copied.
        self._pipeline.normalizer, self._pipeline.pre_tokenizer = original.normalizer, original.pre_tokenizer
        secret = secrets.token_hex(16)
        self.aliases = {token_id: f"<{secret}:{token_id}>" for token_id in control_ids}
        added_tokens = dict(backend.added_tokens_decoder)
        # A vocabulary that lists a control token can produce it from plain text. It is then spelled by character.
        self._original_ids = {
            token_id: [
                piece.id for letter in added_tokens[token_id].content for piece in original.model.tokenize(letter)
            ]
            for token_id in control_ids
            if token_id != backend.unk_token_id and original.model.id_to_token(token_id) is not None
        }
        for token_id, alias in self.aliases.items():
            token = added_tokens[token_id]
            added_tokens[token_id] = AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
        self._pipeline.add_tokens(list(added_tokens.values()))
        for token_id, token in added_tokens.items():
            self._original_ids[self._pipeline.token_to_id(token.content)] = [token_id]

    def encode(self, text: str) -> list[int]:
        (encoding,) = self._pipeline.encode_batch_fast([text])  # Unlike `encode`, this releases the GIL.
        return [token_id for local_id in encoding.ids for token_id in self._original_ids.get(local_id, (local_id,))]


def _is_control(token: Any, template_text: str) -> bool:
    name = token.content
    if token.special:
        return not name.isspace()
    return name in _PARSER_MARKERS or bool(
        _PIPED_TAG.fullmatch(name) or (_MARKUP.match(name) and (name in template_text or _TOOL_RESULT.search(name)))
    )


def _compile_alternatives(names: Iterable[str]) -> re.Pattern[str]:
    """Capture the longest of `names`. The pattern is a trie, so its speed does not depend on their number."""

    def build_trie(suffixes: Iterable[str]) -> str:
        branches = [
            re.escape(first) + build_trie(suffix[1:] for suffix in group) if first else ""
            for first, group in groupby(suffixes, lambda suffix: suffix[:1])
        ]
        return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"

    ordered = sorted(names, reverse=True)  # The empty suffix, which ends a name, is tried last.
    return re.compile(f"({build_trie(ordered) if ordered else '(?!)'})")
