"""Making sure that the ranks are alike: in their settings and files at launch, and in every step afterwards."""

import hashlib
import os
import zlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from forerun.config.settings import NAMES, OPTIONS, SERVING, Settings, flag
from forerun.engine.launch import tokenizer_files
from forerun.engine.memory import free_and_total
from forerun.engine.messages import Update
from forerun.engine.plan import Plan
from forerun.errors import EngineError, LaunchError, RequestError
from forerun.models.checkpoint import Checkpoint
from forerun.models.snapshot import FileSnapshot
from forerun.models.staging import StagedWeights
from forerun.runtime.ranks import Ranks

# What each machine has its own value of. Files may lie anywhere, so it is their contents that are compared.
_OWN = {
    *(name for name, option in OPTIONS.items() if option.group == SERVING),
    *("model_path", "tokenizer_path", "revision", "download_dir", "trust_remote_code"),
    *("speculative_draft_model_path", "speculative_draft_model_revision", "speculative_token_map"),
    *("node_rank", "dist_init_addr", "dist_timeout", "base_gpu_id", "cpu_threads", "mem_fraction_static"),
}
_WHOLE_FILE, _SAMPLES, _SAMPLE_BYTES = 32 << 20, 256, 4096


def common_settings(settings: Settings, given: Mapping[str, Any], device_name: str, ranks: Ranks) -> Settings:
    """Refuse ranks that differ. Defaults can follow free memory, so all take those that rank 0 has chosen."""
    if ranks.size == 1:
        return settings
    shared = [name for name in NAMES if name not in _OWN]
    traits = {flag(name): given.get(name) for name in shared}
    traits |= {"PyTorch": torch.__version__.partition("+")[0], "the device": device_name}
    first, *others = ranks.poll("traits", traits | _files(settings))
    for rank, theirs in enumerate(others, 1):
        if name := next((name for name in first | theirs if first.get(name) != theirs.get(name)), None):
            shown = ["none" if side.get(name) is None else side[name] for side in (theirs, first)]
            raise LaunchError(f"The ranks differ in {name}: rank {rank} has {shown[0]}, and rank 0 has {shown[1]}")
    values = asdict(settings)
    chosen = ranks.decide("settings", {name: values[name] for name in shared})
    chosen["speculative_drafters"] = tuple(chosen["speculative_drafters"])
    return replace(settings, **chosen)


def check_checkpoint_unchanged(checkpoint: Checkpoint, ranks: Ranks) -> None:
    """Call after loading. A rank that finished before the files were replaced would differ from the other ranks."""
    ranks.poll("loaded", None)
    checkpoint.snapshot.check_unchanged()


def commit_on_all_ranks(
    stage: Callable[[int], AbstractContextManager[tuple[StagedWeights, list[int]]]], ranks: Ranks
) -> None:
    """Two-phase commit: no rank changes its weights until all have staged files with the same checksums.

    `stage` takes the bytes of host memory that it may use.
    """
    with ExitStack() as stack:
        checksums, failure = None, None
        try:
            free_bytes, _ = free_and_total(torch.device("cpu"))
            staged, checksums = stack.enter_context(stage(free_bytes // (2 * ranks.size)))
        except RequestError as error:
            failure = str(error)
        results = ranks.poll("weights", (checksums, failure))
        for rank, (checksums, failure) in enumerate(results):
            if failure or checksums != results[0][0]:
                prefix = f"Rank {rank}: " if ranks.size > 1 else ""
                raise RequestError(prefix + (failure or "the checkpoint's files differ from those that rank 0 read."))
        staged.commit()


def all_or_none(change: Callable[[], None], ranks: Ranks) -> None:
    """Make a change that a RequestError refuses, and wait until every rank has done the same."""
    try:
        change()
    except RequestError as error:
        if not all(ranks.poll("refusal", str(error))):
            raise EngineError(f"some ranks took new weights that others refused: {error}") from error
        raise
    if refusal := next(filter(None, ranks.poll("refusal", None)), None):
        raise EngineError(f"some ranks took new weights that others refused: {refusal}")


def check_same_plan(plan: Plan | None, ranks: Ranks) -> None:
    """A rank that has gone astray stops here, before it joins a collective of another shape or other tokens."""
    if ranks.size > 1:
        entries = plan and [(entry.job.id, entry.row, *entry[2:4]) for entry in plan.entries]
        _check_same("plan", plan and (entries, plan.growth, plan.orders), ranks)


def check_same_tokens(updates: list[Update], ranks: Ranks) -> None:
    if ranks.size > 1:
        _check_same("tokens", [(update.id, update.tokens, update.finish) for update in updates], ranks)


def _check_same(topic: str, value: object, ranks: Ranks) -> None:
    digest = zlib.crc32(repr(value).encode())
    if ranks.decide(topic, digest) != digest:
        raise EngineError(f"the ranks disagree about a step's {topic}")


def _files(settings: Settings) -> dict[str, str | None]:
    """A digest of each set of files that a core reads."""

    def checkpoint(name: str, revision: str | None, load_format: str) -> str:
        found = Checkpoint.find(name, revision, settings.download_dir)
        configs = [found.folder / name for name in ("config.json", "generation_config.json")]
        return _digest([*configs, *([] if load_format == "dummy" else found.weight_files())])

    digests: dict[str, str | None] = {
        "the model's files": checkpoint(settings.model_path, settings.revision, settings.load_format),
        "--speculative-token-map": settings.speculative_token_map and "one",
    }
    if not settings.skip_tokenizer_init:
        digests["the tokenizer"] = _digest([tokenizer_files(settings).folder / "tokenizer.json"])
    if draft := settings.speculative_draft_model_path:
        revision, load_format = settings.speculative_draft_model_revision, settings.speculative_draft_load_format
        digests["the draft's files"] = checkpoint(draft, revision, load_format)
    return digests


def _digest(paths: list[Path]) -> str:
    """Of those that exist. A large file is sampled at even intervals, since reading it would take as long as a load."""
    digest = hashlib.sha256()
    for path in filter(Path.exists, paths):
        with FileSnapshot().open_file(path) as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(str(size).encode())
            if size <= _WHOLE_FILE:
                digest.update(file.read())
                continue
            for sample in range(_SAMPLES):
                file.seek((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
                digest.update(file.read(_SAMPLE_BYTES))
    return f"digest {digest.hexdigest()[:12]}"
