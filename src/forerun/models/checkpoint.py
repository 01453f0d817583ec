"""Finding a checkpoint's files, in a folder or on the hub."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from forerun.errors import LaunchError
from forerun.models.snapshot import FileSnapshot

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt", "mask_embedding.pt"]
_WEIGHT_FILES = ["model.safetensors", "pytorch_model.bin"]
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json"]
_MAX_JSON_BYTES = 256 << 20  # the largest tokenizers have about 50 MiB


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    revision: str | None
    download_dir: str | None
    snapshot: FileSnapshot = field(default_factory=FileSnapshot, compare=False, repr=False)  # for every read

    @classmethod
    def find(cls, name: str, revision: str | None = None, download_dir: str | None = None) -> "Checkpoint":
        """Fetches only the small files, so that a bad setting fails before the weights are downloaded."""
        return cls(name, _fetch(name, revision, download_dir, _SMALL_FILES, _Silent), revision, download_dir)

    @staticmethod
    def fetch_file(name: str, download_dir: str | None) -> Path:
        """A file named as owner/repository/path."""
        parts = name.split("/", 2)
        if len(parts) < 3 or name.startswith(("/", ".", "~")):
            raise LaunchError(f"There is no file {name}.")
        return _fetch("/".join(parts[:2]), None, download_dir, parts[2:]) / parts[2]

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).exists() for name in _TOKENIZER_FILES)

    def has_file(self, name: str) -> bool:
        return self.snapshot.has_file(self.folder / name)

    def read_json(self, name: str) -> dict[str, Any]:
        with self.snapshot.open_file(self.folder / name) as file:
            if (size := os.fstat(file.fileno()).st_size) > _MAX_JSON_BYTES:
                raise LaunchError(f"{name} of {self.name} has {size} bytes, and the limit is {_MAX_JSON_BYTES}.")
            encoded = file.read(size)
        try:
            content = json.loads(encoded)
        except (ValueError, RecursionError) as error:
            raise LaunchError(f"Cannot read {name} of {self.name}: {error}") from error
        if not isinstance(content, dict):
            raise LaunchError(f"{name} of {self.name} must hold a JSON object.")
        return content

    def indexed_tensors(self) -> list[str]:
        """The names of its tensors, if it is sharded."""
        index = f"{_WEIGHT_FILES[0]}.index.json"
        return list(self._weight_map(index)) if self.has_file(index) else []

    def weight_files(self) -> list[Path]:
        for whole in _WEIGHT_FILES:
            index = f"{whole}.index.json"
            sharded = self.has_file(index)
            names = sorted(set(self._weight_map(index).values())) if sharded else [whole]
            folder = self.folder
            if not all(os.path.exists(folder / name) for name in names):
                folder = _fetch(self.name, self.revision, self.download_dir, names)
            missing = [name for name in names if not os.path.exists(folder / name)]
            if not missing:
                return [folder / name for name in names]
            if sharded:
                raise LaunchError(f"{self.name} lacks {missing[0]!r:.200}, which its {index} lists.")
        raise LaunchError(
            f"{self.name} has no weights: neither {' nor '.join(_WEIGHT_FILES)}. For random ones, load it as dummy."
        )

    def _weight_map(self, index: str) -> dict[str, str]:
        files = self.read_json(index).get("weight_map")
        if not isinstance(files, dict) or not files or not all(isinstance(file, str) for file in files.values()):
            raise LaunchError(f"{index} of {self.name} needs a weight_map from tensors to file names.")
        return files


class _Silent(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


def _fetch(
    name: str, revision: str | None, download_dir: str | None, patterns: Sequence[str], progress: Any = None
) -> Path:
    try:
        folder = Path(name).expanduser()
        if folder.is_dir():
            return folder
    except (OSError, RuntimeError) as error:  # no permission, too long a name, or an unknown user's home
        raise LaunchError(f"Cannot look for {name}: {error}") from error
    if folder.exists() or name.startswith(("/", ".", "~")):
        raise LaunchError(f"{name} is not a folder. Give the folder that holds config.json, or a hub name.")
    try:
        return Path(
            snapshot_download(
                name, revision=revision, cache_dir=download_dir, allow_patterns=list(patterns), tqdm_class=progress
            )
        )
    except Exception as error:  # the hub's client and its HTTP library have no common base class
        reason = " ".join(str(error).split())
        raise LaunchError(f"{name} is not a folder, and the Hugging Face hub did not give it: {reason}") from error
