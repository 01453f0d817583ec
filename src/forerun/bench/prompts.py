"""Prompts: read from a file, padded to a context, or made of random token ids."""

import json
import random
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forerun.config.settings import OPTIONS
from forerun.errors import LaunchError, RequestError

SAMPLES = Path(__file__).with_name("samples.jsonl")
SYNTHETIC = "synthetic"
_ORDINARY_IDS = range(32, 256)  # in every vocabulary, and clear of the special tokens that often come first
_ROLES = ("system", "user", "assistant", "tool")
_WARM_UP_TOPICS = ("tides", "bread", "glaciers", "bicycles", "bees", "maps", "violins")


@dataclass(frozen=True)
class Prompt:
    task: str
    messages: list[dict[str, Any]] | None  # None: there are only ids
    ids: list[int] | None = None  # None: there is no tokenizer at hand, and a server will make them

    @property
    def key(self) -> str:
        return json.dumps(self.messages or self.ids)


def read_prompts(path: Path, half: str | None = None, tasks: Sequence[str] | None = None) -> list[Prompt]:
    """JSON Lines of `task` and `messages`. A half counts from 0 within each task. Repeats are dropped."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise LaunchError(f"cannot read prompts from {path}: {error}") from None
    by_task: dict[str, list[Prompt]] = {}
    for number, line in enumerate(lines, 1):
        if line.strip():
            prompt = _parse(line, f"{path}, line {number}")
            by_task.setdefault(prompt.task, []).append(prompt)
    if missing := [task for task in tasks or () if task not in by_task]:
        raise LaunchError(f"{path} has no task {missing[0]!r}; it has {', '.join(by_task)}")
    part = {None: slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}[half]
    chosen = {prompt.key: prompt for task in tasks or by_task for prompt in by_task[task][part]}
    if not chosen:
        raise LaunchError(f"{path} has no prompts{f' in its {half} half' if half else ''}")
    return list(chosen.values())


def _parse(line: str, where: str) -> Prompt:
    try:
        row = json.loads(line)
    except ValueError as error:
        raise LaunchError(f"{where} is not JSON, and each line must be one object: {error}") from None
    match row:
        case {"messages": [_, *_] as messages} if all(map(_is_message, messages)):
            task = row.get("task") or "chat"
            if isinstance(task, str) and task.isprintable():
                return Prompt(task.strip(), [{"role": m["role"], "content": m["content"]} for m in messages])
            raise LaunchError(f"{where}: `task` must be a name")
    raise LaunchError(f"{where} needs `messages`, each with a text `content` and a `role` of {', '.join(_ROLES)}")


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") in _ROLES and isinstance(message.get("content"), str)


def warm_up_prompts(count: int) -> list[Prompt]:
    """Prompts that no measurement uses."""
    topics = (_WARM_UP_TOPICS[index % len(_WARM_UP_TOPICS)] for index in range(count))
    texts = (f"Give {index + 5} facts about {topic}, with a reason for each." for index, topic in enumerate(topics))
    return [Prompt("warm-up", [{"role": "user", "content": text}]) for text in texts]


def synthetic_prompts(count: int, length: int, generator: random.Random) -> list[Prompt]:
    return [Prompt(SYNTHETIC, None, generator.choices(_ORDINARY_IDS, k=length)) for _ in range(count)]


class Encoder:
    """The model's tokenizer and chat template, for contestants that take ids and for sizing their memory."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        from forerun.api.chat import ChatTemplate
        from forerun.api.tokenizer import Tokenizer
        from forerun.models.checkpoint import Checkpoint

        settings = {name: option.default for name, option in OPTIONS.items()} | dict(given)
        path = given.get("tokenizer_path", given["model_path"])
        revision = given.get("revision") if path == given["model_path"] else None
        hint = "--context N without --prompts needs no tokenizer"
        try:
            directory = Checkpoint.find(path, revision, given.get("download_dir")).folder
            self._tokenizer = Tokenizer.load(str(directory), settings["trust_remote_code"])
        except LaunchError as error:
            raise LaunchError(f"cannot load the tokenizer of {path} ({hint}): {error}") from None
        if not settings["chat_template"] and not self._tokenizer.backend.chat_template:
            raise LaunchError(f"{path} has no chat template; give --chat-template ({hint})")
        self._template = ChatTemplate(self._tokenizer, settings, sys.maxsize)

    def encode(self, prompt: Prompt) -> Prompt:
        try:
            return replace(prompt, ids=self._template.encode(prompt.messages))
        except RequestError as error:
            raise LaunchError(f"cannot encode a prompt of the task {prompt.task!r}: {error}") from None

    def pad(self, prompt: Prompt, context: int, others: Sequence[Prompt], generator: random.Random) -> Prompt:
        """Put other prompts' text before the last message, up to about `context` tokens. A longer prompt stays."""
        missing = context - len(self.encode(prompt).ids or ())
        filler: list[int] = []
        for other in generator.sample(others, len(others)):
            if len(filler) < missing and other.messages and other.key != prompt.key:
                filler += self._tokenizer.encode(other.messages[-1]["content"] + "\n\n", add_special_tokens=False)
        if len(filler) < missing:
            raise LaunchError(f"the prompts hold too little text to fill a context of {context} tokens")
        if missing > 0 and prompt.messages:
            *earlier, last = prompt.messages
            content = f"{self._tokenizer.decode(filler[:missing])}\n\n{last['content']}"
            prompt = replace(prompt, messages=[*earlier, {**last, "content": content}])
        return self.encode(prompt)
