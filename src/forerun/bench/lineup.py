"""The kinds of entries, and the standard comparisons."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from forerun.bench.contestant import Contestant, Entry, Profile
from forerun.bench.endpoint import Endpoint
from forerun.bench.processes import in_worker
from forerun.bench.servers import forerun_server, serve
from forerun.bench.workload import Room
from forerun.config.flags import make_parser, parse
from forerun.config.given import check_given
from forerun.errors import LaunchError

_DRAFT = "speculative_draft_model_path"


@dataclass(frozen=True)
class Llama:
    """Where llama.cpp and its files are."""

    server: Path
    model: Path | None
    draft: Path | None
    quantised: tuple[tuple[str, Path], ...] = ()  # a value of --quantization, and the file that it is compared with


@dataclass(frozen=True)
class Lineup:
    shared: Mapping[str, Any]  # settings beneath each entry's own
    room: Room
    hardware: Mapping[str, Any]
    llama: Llama | None = None

    def entries(self, named: Sequence[tuple[str, str]]) -> list[Entry]:
        """`named` holds kinds and their NAME=FLAGS. The standard entries of each side join unless it has its own."""
        kinds = {kind for kind, _ in named}
        if self.llama and self.llama.quantised:
            return self._checked([*self._quantised_pairs(self.llama), *self._named(named)])
        entries = self._standard_llamas() if self.llama and "llama" not in kinds else []
        entries += self._named(named)
        if not kinds & {"engine", "server", "url"}:
            entries += self._standard_forerun("server" if self.llama else "engine")
        return self._checked(entries)

    def _named(self, named: Sequence[tuple[str, str]]) -> list[Entry]:
        return [self._entry(kind, *text.partition("=")[::2]) for kind, text in named]

    def _checked(self, entries: list[Entry]) -> list[Entry]:
        names = [entry.name for entry in entries]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise LaunchError(f"two contestants are named {repeated[0]!r}")
        return entries

    def _entry(self, kind: str, name: str, rest: str) -> Entry:
        if not name.strip() or not name.isprintable() or name.startswith("-") or "://" in name:
            raise LaunchError(f"--{kind} takes NAME={'URL' if kind == 'url' else 'FLAGS'}, and {name!r} is not a name")
        if kind == "url":
            return Entry(name, rest, lambda _: nullcontext(Endpoint(rest)), restartable=False)
        if kind == "transformers":
            start = partial(_start, "transformers_peer", check_given(self.shared))
            return Entry(name, "generate", lambda _: in_worker(start))
        try:
            words = shlex.split(rest)
        except ValueError as error:
            raise LaunchError(f"--{kind} {name}: {error}") from None
        if kind == "llama":
            return self._llama(name, words)
        return self._forerun(kind, name, {**self.shared, **parse(make_parser(name, ""), words)[0]})

    def _forerun(self, kind: str, name: str, settings: Mapping[str, Any]) -> Entry:
        given = check_given(settings)
        if self.hardware["device"] == "cuda" and "mem_fraction_static" not in given:
            given.setdefault("max_total_tokens", self.room.total_tokens)  # or the first would take all the memory

        def start(length: float | None) -> AbstractContextManager[Contestant]:
            full = given | ({"speculative_simulate_acc_len": length} if length else {})
            return forerun_server(full) if kind == "server" else in_worker(partial(_start, "engine", full))

        description = " ".join([kind, *(f"{key}={value}" for key, value in given.items())])
        return Entry(name, description, start, simulates=given.get("speculative_algorithm") != "NONE")

    def _llama(self, name: str, flags: Sequence[str], model: Path | None = None) -> Entry:
        if self.llama is None or (model := model or self.llama.model) is None:
            raise LaunchError("--llama needs --llama-server and --gguf")
        slots, device = self.room.streams, self.hardware["device"]
        command = [str(self.llama.server), "--model", str(model), "--offline", "--cache-ram", "0"]
        command += ["--parallel", str(slots), "--ctx-size", str(slots * self.room.stream_tokens)]
        command += ["--kv-unified"] * (slots > 1)  # on a CPU, twice as fast as a cache per slot
        command += ["--threads", str(self.hardware["cpu_threads"]), *(["--device", "none"] * (device == "cpu")), *flags]
        known = Profile(device, model.stat().st_size)
        return Entry(name, shlex.join(command), lambda _: serve(command, known))

    def _quantised_pairs(self, llama: Llama) -> list[Entry]:
        """llama.cpp's plain decoding of each file, and Forerun at that many bits with the shared flags."""
        entries = []
        for format, file in llama.quantised:
            peer = self._llama(f"llama.cpp {file.stem}", [], file)
            ours = self._forerun("server", f"forerun {format}", {**self.shared, "quantization": format})
            entries += [peer, replace(ours, rival=peer.name)]
        return entries

    def _standard_llamas(self) -> list[Entry]:
        assert self.llama
        flags = {"plain": [], "lookup": ["--spec-type", "ngram-simple"]}
        if self.llama.draft:
            flags["draft"] = ["--spec-draft-model", str(self.llama.draft), "--spec-type", "draft-simple,ngram-mod"]
        return [self._llama(f"llama.cpp {name}", words) for name, words in flags.items()]

    def _standard_forerun(self, kind: str) -> list[Entry]:
        """Plain decoding, and speculation as the shared flags have it. llama.cpp's lookup always gets a rival."""
        common = {key: value for key, value in self.shared.items() if not key.startswith("speculative_")}
        variants = [("plain", "plain", common | {"speculative_algorithm": "NONE"})]
        if _DRAFT not in self.shared:
            variants.append((self.shared.get("speculative_algorithm", "default"), "lookup", dict(self.shared)))
        else:
            variants += [("default", "lookup", common)] if self.llama else []
            variants.append(("draft", "draft", dict(self.shared)))
        return [
            replace(self._forerun(kind, f"forerun {name}", settings), rival=f"llama.cpp {rival}")
            for name, rival, settings in variants
        ]


def _start(module: str, given: Mapping[str, Any]) -> AbstractContextManager[Contestant]:
    """Runs in the worker, which alone imports the contestant's libraries."""
    return import_module(f"forerun.bench.{module}").start(given)
