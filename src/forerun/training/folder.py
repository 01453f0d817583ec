"""The output folder: a run's saved state, and then the draft. A file is replaced whole or not at all."""

import fcntl
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from forerun.errors import LaunchError
from forerun.models.drafts.config import FORMAT_KEY
from forerun.models.drafts.fields import check_format

STATE_FORMAT = 1
STATE, ANSWERS, CONFIG = "training.state", "answers.jsonl", "config.json"
WEIGHTS, CARD, SUMMARY = "model.safetensors", "README.md", "training.json"
_UNFINISHED = ".unfinished"  # a subfolder, in which files are written


@contextmanager
def writing(path: Path, comfort: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise LaunchError(f"Cannot write {path}: {reason}. {comfort}; put that right and run this again.") from None


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def claim(self, overwrite: bool, held: ExitStack) -> None:
        """Make it, and keep other runs out for as long as `held` is open."""
        with writing(self.path, "Nothing was changed"):
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY)
            held.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise LaunchError(f"Another run is training into {self.path}.") from None
            except OSError:
                pass  # Network file systems cannot lock a folder.
            self.check(overwrite)
            (self.path / _UNFINISHED).mkdir(exist_ok=True)
            held.callback(self._clear)

    def check(self, overwrite: bool) -> None:
        names = [name for name in (CONFIG, WEIGHTS, CARD, SUMMARY) if os.path.exists(self.path / name)]
        if CONFIG in names:
            ours = False
            with suppress(OSError, ValueError, TypeError):
                ours = FORMAT_KEY in json.loads((self.path / CONFIG).read_bytes())
        else:
            ours = not names or (self.path / STATE).exists()  # it was stopped while it put the draft in place
        if not ours:
            raise LaunchError(
                f"{self.path} holds a {names[0]} that forerun train did not write. Give another --output."
            )
        if CONFIG in names and not overwrite:
            raise LaunchError(
                f"{self.path} holds a finished draft. Give another --output, or --overwrite to replace it."
            )

    def saved_notes(self) -> dict[str, Any] | None:
        if not os.path.exists(self.path / STATE):
            return None
        with self._reading_state() as file:
            notes = json.loads(file.metadata()["forerun"])
            check_format(notes.pop("format", None), STATE_FORMAT, f"The training state {self.path / STATE}")
            return notes

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        with self._reading_state() as file:
            for name, tensor in tensors.items():
                tensor.copy_(file.get_tensor(name).view(tensor.shape))

    def save_state(self, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> None:
        metadata = {"forerun": json.dumps({"format": STATE_FORMAT, **notes})}
        self._replace({STATE: partial(save_file, dict(tensors), metadata=metadata)})

    def save_draft(self, tensors: Mapping[str, Tensor], config: Any, summary: Any, card: str) -> None:
        """The config comes last, since it marks the draft as finished."""
        texts = {CARD: card, SUMMARY: json.dumps(summary) + "\n", CONFIG: json.dumps(config, indent=2) + "\n"}
        writers: dict[str, Callable[[Path], Any]] = {
            WEIGHTS: partial(save_file, dict(tensors), metadata={"format": "pt"})
        }
        self._replace(writers | {name: partial(Path.write_bytes, data=text.encode()) for name, text in texts.items()})
        (self.path / STATE).unlink(missing_ok=True)

    def _replace(self, writers: Mapping[str, Callable[[Path], Any]]) -> None:
        """All are on the disk before any takes its place."""
        comfort = "The last saved state is intact" if (self.path / STATE).exists() else "No state was saved yet"
        self._clear(keep=True)
        for name, write in writers.items():
            with writing(self.path / name, comfort):
                write(self.path / _UNFINISHED / name)
                # safetensors makes files that only their owner can read.
                (self.path / _UNFINISHED / name).chmod((self.path / _UNFINISHED).stat().st_mode & 0o666)
                _sync(self.path / _UNFINISHED / name)
        with writing(self.path, comfort):
            if CONFIG in writers:
                (self.path / CONFIG).unlink(missing_ok=True)  # so that it never stands beside another draft's weights
            for name in writers:
                (self.path / _UNFINISHED / name).replace(self.path / name)
            _sync(self.path)

    def _clear(self, keep: bool = False) -> None:
        with suppress(OSError):
            for file in (self.path / _UNFINISHED).iterdir():
                file.unlink()
            if not keep:
                (self.path / _UNFINISHED).rmdir()

    @contextmanager
    def _reading_state(self) -> Iterator[Any]:
        try:
            with safe_open(self.path / STATE, "pt") as file:
                yield file
        except LaunchError:
            raise
        except (OSError, SafetensorError, ValueError, LookupError, TypeError, RuntimeError) as error:
            raise LaunchError(f"{self.path / STATE} is damaged ({error}). Delete it to start afresh.") from None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
