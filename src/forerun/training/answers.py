"""Having the target answer prompts, and keeping what it wrote."""

import fcntl
import hashlib
import json
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from forerun.engine.core import Core
from forerun.engine.messages import Job, Sampling
from forerun.errors import LaunchError
from forerun.models.drafts.fields import check_format
from forerun.training.folder import writing
from forerun.training.team import Team
from forerun.training.texts import Text

FORMAT, _FORMAT_KEY = 1, "forerun_answers_format"
_MAX_HEADER_BYTES = 4096
_KEPT_AT_ONCE = 32
_SAY_EVERY = 20.0


class Question(NamedTuple):
    key: str  # of all that decides the answer, so that a file can be shared by any runs
    prompt: Text
    max_new_tokens: int
    temperature: float

    @classmethod
    def ask(cls, target: str, prompt: Text, max_new_tokens: int, temperature: float) -> "Question":
        digest = hashlib.sha256(f"{target} {max_new_tokens} {temperature:g} ".encode() + prompt.tokens.tobytes())
        return cls(digest.hexdigest()[:32], prompt, max_new_tokens, temperature)


class AnswerFile(NamedTuple):
    """JSON Lines: a version, and then keys and tokens. It only grows. Completions can repeat private prompts."""

    path: Path

    @classmethod
    def find_default(cls, target_fingerprint: str) -> "AnswerFile":
        """In the user's XDG state directory, so that it is neither published nor lost with the output directory."""
        directory = Path(os.environ.get("XDG_STATE_HOME", ""))
        if not directory.is_absolute():
            try:
                directory = Path.home() / ".local" / "state"
            except RuntimeError:
                raise LaunchError("There is no home directory. Set XDG_STATE_HOME or --answers.") from None
        return cls(directory / "forerun" / "answers" / f"{target_fingerprint}.jsonl")

    def has_header(self) -> bool:
        """Whether this is a file of completions, and not an unrelated file of the same name."""
        try:
            with self.path.open("rb") as file:
                return _FORMAT_KEY in _parse(file.readline(_MAX_HEADER_BYTES))
        except OSError:
            return False

    def move_to(self, destination: "AnswerFile") -> None:
        """Append every row to `destination`, and delete this file once they are on disk."""
        with writing(self.path, "No completion was lost"):
            if self.path.resolve() != destination.path.resolve():
                with self.path.open("rb") as source, destination._open_for_append() as file:
                    source.readline()
                    file.write(b"\n")
                    shutil.copyfileobj(source, file)
                    file.flush()
                    os.fsync(file.fileno())
            self.path.unlink()

    def read(self, questions: Sequence[Question], vocabulary: int) -> dict[str, list[int]]:
        wanted, found = {question.key: question for question in questions}, {}
        try:
            with self.path.open("rb") as file:
                if header := file.readline():
                    check_format(_parse(header).get(_FORMAT_KEY), FORMAT, f"The file of answers {self.path}")
                for row in map(_parse, file):
                    match row:
                        case {"key": str(key), "tokens": [_, *_] as tokens} if key in wanted:
                            valid = all(type(token) is int and 0 <= token < vocabulary for token in tokens)
                            if valid and len(tokens) <= wanted[key].max_new_tokens:
                                found[key] = tokens
        except FileNotFoundError:
            pass
        except OSError as error:
            raise LaunchError(f"Cannot read the answers in {self.path}: {error.strerror}.") from None
        return found

    def add(self, answers: Mapping[str, list[int]]) -> None:
        rows = [{"key": key, "tokens": tokens} for key, tokens in answers.items()]
        with self._open_for_append() as file:
            # Each row begins with its line break, so one that a kill cut short spoils no other.
            file.write("".join("\n" + json.dumps(row, separators=(",", ":")) for row in rows).encode())

    @contextmanager
    def _open_for_append(self) -> Iterator[BinaryIO]:
        """Locked, and with its header written. A new file is readable only by its owner."""
        with writing(self.path, "The completions so far are kept, and --answers selects another file"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with open(self.path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if not file.seek(0, os.SEEK_END):
                    file.write(json.dumps({_FORMAT_KEY: FORMAT}).encode())
                yield file


def _parse(line: bytes) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return row if isinstance(row, dict) else {}


def write_answers(
    given: Mapping[str, Any], questions: list[Question], ends: list[int], file: AnswerFile, team: Team
) -> dict[str, list[int]]:
    answers: dict[str, list[int]] = {}
    team.first(lambda: file.add({}))
    with closing(Core(given)) as core:
        finished = _answer(core, team.share(questions), ends)
        start = said = time.perf_counter()
        while len(answers) < len(questions):
            new = {key: tokens for part in team.gather(list(islice(finished, _KEPT_AT_ONCE))) for key, tokens in part}
            team.first(lambda: file.add(new))  # noqa: B023 (called at once)
            answers |= new
            if (now := time.perf_counter()) > said + _SAY_EVERY or len(answers) == len(questions):
                rate, left = sum(map(len, answers.values())) / (now - start), len(questions) / len(answers) - 1
                team.say(
                    f"Answered {len(answers):,} of {len(questions):,} prompts at {rate:,.0f} tokens/s"
                    + (f"; about {left * (now - start) / 60:.0f} minutes are left" if left else "")
                )
                said = now
    return answers


def _answer(core: Core, questions: list[Question], ends: list[int]) -> Iterator[tuple[str, list[int]]]:
    """As they finish. The engine always has more waiting than it can run."""
    waiting, open_answers = enumerate(questions), defaultdict[int, list[int]](list)
    room = 2 * core.settings.max_running_requests
    while True:
        for index, (key, prompt, most, temperature) in islice(waiting, room):
            if len(prompt.tokens) + most > core.ready.context_length:
                raise LaunchError(
                    f"The KV pool holds {core.ready.context_length} tokens, too few to answer line {prompt.line}. "
                    "Raise --max-total-tokens or --mem-fraction-static, or lower --max-length."
                )
            core.submit(Job(index, prompt.tokens.tolist(), most, Sampling(int(key[:15], 16), temperature), ends))
        if core.idle:
            return
        room = 0
        for update in core.step():
            open_answers[update.id] += update.tokens
            if update.finish == "non_finite":
                raise LaunchError("The target produced NaN or infinite logits. Use --dtype bfloat16 or float32.")
            if update.finish:
                room += 1
                yield questions[update.id].key, open_answers.pop(update.id)
