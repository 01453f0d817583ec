"""Text to tokens, and each token to the bytes that it adds to a text."""

import json
import re
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from forerun.api.chunked_encoding import TokenLimit, encode_in_chunks
from forerun.api.lark import Speller
from forerun.errors import LaunchError

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)).difference(_PRINTABLE))
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + at): byte for at, byte in enumerate(_OTHERS)}


class Tokenizer:
    def __init__(self, backend: Any, add_bos_token: bool | None = None, add_eos_token: bool | None = None) -> None:
        """`add_bos_token` and `add_eos_token`, unless they are None, override whether `backend` adds those tokens."""
        self.backend = backend  # a tokenizer of transformers
        added = backend.added_tokens_decoder.items()
        self.special_tokens: dict[str, int] = {token.content: number for number, token in added if token.special}
        self.special_ids = frozenset(self.special_tokens.values())
        # llguidance takes an added token for a marker, and not for text, if it is special or looks like <this>.
        tags = {token.content: number for number, token in added if token.content[:1] + token.content[-1:] == "<>"}
        self.speller = Speller(self.special_tokens | tags)
        self.end_token: int | None = backend.eos_token_id
        # Decoded alone, a SentencePiece token would lose its leading space.
        self._lead: list[int] = backend.encode("a", add_special_tokens=False)
        self._lead_length = len(self.decode(self._lead))
        self._bytes: dict[int, bytes] = {}
        self._bos_id: int | None = backend.bos_token_id
        wrapped_ids = backend.encode("a")
        start = wrapped_ids.index(self._lead[0]) if self._lead else len(wrapped_ids)
        self._prefix_ids: list[int] = wrapped_ids[:start]
        self._suffix_ids: list[int] = wrapped_ids[start + len(self._lead) :]
        if add_bos_token is not None and self._bos_id is not None:
            other_ids = [token_id for token_id in self._prefix_ids if token_id != self._bos_id]
            self._prefix_ids = [*other_ids, self._bos_id] if add_bos_token else other_ids
        if add_eos_token is not None and self.end_token is not None:
            other_ids = [token_id for token_id in self._suffix_ids if token_id != self.end_token]
            self._suffix_ids = [self.end_token, *other_ids] if add_eos_token else other_ids

    @classmethod
    def load(cls, folder: str, trust_remote_code: bool) -> "Tokenizer":
        try:
            config = get_tokenizer_config(folder)  # Transformers discards both keys when there is a tokenizer.json.
            return cls(_load_backend(folder, trust_remote_code), *map(config.get, ("add_bos_token", "add_eos_token")))
        except Exception as error:  # The tokenizers library raises plain Exceptions.
            reason = " ".join(str(error).split())
            raise LaunchError(f"Cannot load the tokenizer in {folder}: {reason}") from error

    def encode(self, text: str, add_special_tokens: bool = True, limit: TokenLimit | None = None) -> list[int]:
        """Control tokens in `text` are parsed. Text that starts with BOS does not get another."""

        def encode_range(start: int, end: int) -> list[int]:
            return self.backend.encode(text[start:end], add_special_tokens=False, verbose=False)

        token_ids = encode_in_chunks(text, encode_range, self.decode, limit)
        if not add_special_tokens:
            return token_ids
        has_bos = token_ids[:1] == [self._bos_id]
        token_ids[:0] = [token_id for token_id in self._prefix_ids if not (has_bos and token_id == self._bos_id)]
        token_ids += self._suffix_ids
        return token_ids

    def decode(self, tokens: list[int], skip_special_tokens: bool = False) -> str:
        return self.backend.decode(tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)

    def token_bytes(self, token: int) -> bytes:
        """These may be part of a character. A token that only pads the model's vocabulary has none."""
        found = self._bytes.get(token)
        if found is None:
            found = self._bytes[token] = self._spell(token)
        return found

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def _spell(self, token: int) -> bytes:
        text = self.decode([*self._lead, token])[self._lead_length :]
        if "\ufffd" in text:
            name = self.backend.convert_ids_to_tokens(token)
            if byte := BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if all(letter in BYTE_OF for letter in name):
                return bytes(BYTE_OF[letter] for letter in name)
        return text.encode()


def _load_backend(directory: str, trust_remote_code: bool) -> Any:
    backend = AutoTokenizer.from_pretrained(directory, trust_remote_code=trust_remote_code)
    # LlamaTokenizer replaces the file's pipeline with SentencePiece's, which garbles a byte-level vocabulary.
    # Checkpoints such as DeepSeek-R1-Distill-Llama name that class, and transformers 5.17 obeys them.
    path = Path(directory, "tokenizer.json")
    if type(backend) is LlamaTokenizer and path.exists():
        pipeline = json.loads(path.read_bytes())
        if '"ByteLevel"' in json.dumps([pipeline.get("pre_tokenizer"), pipeline.get("decoder")]):
            return PreTrainedTokenizerFast.from_pretrained(directory)
    return backend
