"""Conversations as the tokens that a server would see, with the answers marked."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from forerun.api.chat import ChatTemplate, joined_text
from forerun.api.frontend import MAX_CHARACTERS
from forerun.api.tokenizer import Tokenizer
from forerun.config.settings import Settings
from forerun.engine.launch import tokenizer_files
from forerun.errors import LaunchError, RequestError
from forerun.training.options import Options
from forerun.training.rows import Row, read_rows

_LEAST_ANSWER = 2  # tokens: a root, and one to guess
_LONGEST = 2 * MAX_CHARACTERS  # a row, with what its template adds
_HELD_OUT_SHARE = 8  # at most one prompt in so many


class Text(NamedTuple):
    line: int
    tokens: np.ndarray  # int32
    answers: tuple[tuple[int, int], ...]  # where each starts and ends; none while the target has yet to answer

    @property
    def prompt(self) -> np.ndarray:
        return self.tokens[: self.answers[0][0]] if self.answers else self.tokens

    @property
    def roots(self) -> int:
        """Its positions that a draft starts from: every token of an answer but the last."""
        return sum(end - start - 1 for start, end in self.answers)

    def ahead(self) -> np.ndarray:
        """For each position, how many tokens of the same answer follow it."""
        ahead = np.zeros(len(self.tokens), np.int64)
        for start, end in self.answers:
            ahead[start:end] = np.arange(end - start)[::-1]
        return ahead

    def answered(self, answer: Sequence[int]) -> "Text":
        tokens = np.concatenate([self.tokens, np.asarray(answer, np.int32)])
        return Text(self.line, tokens, ((len(self.tokens), len(tokens)),))


class Corpus(NamedTuple):
    training: list[Text]
    held_out: list[Text]  # prompts alone: tokens per step are counted on the target's own answers
    too_long: int  # rows left out
    end_tokens: list[int]  # the model's and its tokenizer's

    def digest(self) -> str:
        digest = hashlib.sha256()
        for text in self.training:
            digest.update(text.tokens.tobytes() + repr(text.answers).encode())
        return digest.hexdigest()[:16]


class Encoder:
    def __init__(self, settings: Settings, max_length: int, regenerate: bool, ends: Sequence[int]) -> None:
        if settings.skip_tokenizer_init:
            raise LaunchError(f"Training needs a tokenizer, and {settings.model_path} has none. Give --tokenizer-path.")
        self.tokenizer = Tokenizer.load(str(tokenizer_files(settings).folder), settings.trust_remote_code)
        self._template = ChatTemplate(self.tokenizer, asdict(settings), _LONGEST)
        self.end_tokens = sorted(token for token in {*ends, self.tokenizer.end_token} if token is not None)
        self._chats = bool(settings.chat_template or self.tokenizer.backend.chat_template)
        self._max_length, self._regenerate = max_length, regenerate

    def encode(self, row: Row) -> list[Text]:
        """Nothing if it is too long. Several texts if the template rewrites earlier turns, as to drop reasoning."""
        messages = row.messages
        if len(str(messages)) > MAX_CHARACTERS:
            return []
        while self._regenerate and messages and messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        if messages and messages[-1]["role"] != "assistant":
            prompt = self._prompt(row, messages)
            return [Text(row.line, np.array(prompt, np.int32), ())] if self._has_room(prompt) else []

        texts: list[Text] = []
        turns = [at for at, message in enumerate(messages) if at and message["role"] == "assistant"]
        for at in turns:
            prompt = self._prompt(row, messages[:at])
            if not self._has_room(prompt):
                return texts
            answer = self._answer(prompt, messages[: at + 1])[: self._max_length - len(prompt)]
            if len(answer) >= _LEAST_ANSWER:
                text = Text(row.line, np.array(prompt, np.int32), ()).answered(answer)
                if texts and np.array_equal(texts[-1].tokens, text.tokens[: len(texts[-1].tokens)]):
                    text = text._replace(answers=texts.pop().answers + text.answers)
                texts.append(text)
        if not texts:
            raise RequestError("it has nothing to learn from: end it with a prompt, or with an answer to one")
        return texts

    def _has_room(self, prompt: list[int]) -> bool:
        return len(prompt) + _LEAST_ANSWER <= self._max_length

    def _prompt(self, row: Row, messages: list[dict[str, Any]]) -> list[int]:
        if row.plain and not self._chats:
            return self._encode_prompt(joined_text("prompt", messages[0]["content"], _LONGEST))
        return self._encode_chat(messages)

    def _answer(self, prompt: list[int], messages: list[dict[str, Any]]) -> list[int]:
        """The last message as the template spells it after the prompt, or else its text alone."""
        if self._chats:
            whole = self._encode_chat(messages)
            ends = [at for at in range(len(prompt), len(whole)) if whole[at] in self.end_tokens]
            if whole[: len(prompt)] == prompt and ends:
                return whole[len(prompt) : ends[0] + 1]
        end = self.tokenizer.end_token
        content = joined_text("an answer", messages[-1].get("content") or "", _LONGEST)
        return self._encode_completion(content) + ([] if end is None else [end])

    def _encode_prompt(self, text: str) -> list[int]:
        return self.tokenizer.encode(text)

    def _encode_chat(self, messages: list[dict[str, Any]]) -> list[int]:
        return self._template.encode(messages)

    def _encode_completion(self, text: str) -> list[int]:
        return self._template.encode_assistant_text(text)


class VerbatimEncoder(Encoder):
    """The encoding of release 0.1.0, which parsed control tokens in all text. Its saved runs resume with it."""

    def _encode_prompt(self, text: str) -> list[int]:
        return self.tokenizer.backend.encode(text, verbose=False)

    def _encode_chat(self, messages: list[dict[str, Any]]) -> list[int]:
        return self._encode_completion(self._template.render_verbatim(messages))

    def _encode_completion(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)


def read_corpus(
    settings: Settings,
    options: Options,
    max_length: int,
    vocabulary: int,
    ends: Sequence[int],
    encoder_class: type[Encoder] = Encoder,
) -> Corpus:
    encoder, path = encoder_class(settings, max_length, options.regenerate, ends), options.data
    texts, too_long = list[Text](), 0
    for row in islice(read_rows(path), options.limit):
        try:
            encoded = encoder.encode(row)
        except RequestError as error:
            raise LaunchError(f"{path}, line {row.line}: {error}") from None
        if any(text.tokens.max() >= vocabulary for text in encoded):
            raise LaunchError(f"{path}, line {row.line}: it has tokens beyond the model's vocabulary of {vocabulary}.")
        texts += encoded
        too_long += not encoded
    return Corpus(*_hold_out(texts, options.held_out, path, too_long), too_long, encoder.end_tokens)


def _hold_out(texts: list[Text], most: int, path: Path, too_long: int) -> tuple[list[Text], list[Text]]:
    """By a hash of the prompt, so that no repeat of a held-out prompt is trained on."""
    keys = [hashlib.sha256(text.prompt.tobytes()).digest() for text in texts]
    distinct = sorted(set(keys))
    if len(distinct) < 2:
        advice = f" Another {too_long} rows are longer than --max-length." if too_long else ""
        raise LaunchError(f"Training needs at least two different prompts, and {path} has {len(distinct)}.{advice}")
    chosen = set(distinct[: min(most, max(len(distinct) // _HELD_OUT_SHARE, 1))])
    held_out = {key: Text(text.line, text.prompt, ()) for key, text in zip(keys, texts, strict=True) if key in chosen}
    return [text for key, text in zip(keys, texts, strict=True) if key not in chosen], list(held_out.values())
