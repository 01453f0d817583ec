"""`forerun bench`: engines and servers, timed side by side."""

import json
import shlex
import shutil
import signal
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from forerun.bench import report
from forerun.bench.contestant import Entry
from forerun.bench.lineup import Lineup, Llama
from forerun.bench.prompts import SAMPLES, Encoder, read_prompts
from forerun.bench.race import race
from forerun.bench.workload import Room, Stage, Sweep, plan
from forerun.cli.unsupported import reject_model_sampling_defaults, reject_settings
from forerun.config.flags import make_parser, of_kind, parse
from forerun.config.given import check_given
from forerun.config.kinds import integer, number
from forerun.errors import LaunchError

_TEMPLATE_SETTINGS = ("tokenizer_path", "chat_template", "default_chat_template_kwargs")
_SEED_SETTINGS = {"default_sampling_seed": "each request has its own fixed seed"}
# Settings that the benchmark process itself reads: to load the tokenizer, and to describe the hardware.
_CLIENT_SETTINGS = (
    *("model_path", "revision", "download_dir", "trust_remote_code"),
    *("device", "base_gpu_id", "cpu_threads", "log_level"),
)


def run(argv: Sequence[str]) -> int:
    shared, own = parse(_parser(), argv)
    if shared.keys() & {"api_key", "admin_api_key"}:  # nor may a key reach the command that --json records
        raise LaunchError("forerun bench takes no key. Its own servers need none, and a --url must be open.")
    llama = _llama(own)
    _check_settings(shared, own)
    _check_outputs(own)
    stages = _stages(own, shared)

    from forerun.bench.machine import describe

    hardware = describe(shared)
    entries = Lineup(shared, Room.needed_by(stages), hardware, llama).entries(own.contestants)
    if own.simulate and not any(entry.simulates for entry in entries):
        raise LaunchError("--simulate needs an --engine or a --server that speculates")
    heading = {
        "command": shlex.join(["forerun", "bench", *argv]),
        "hardware": hardware,
        "contestants": {entry.name: entry.description for entry in entries},
    }
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the contestants are stopped
    try:
        _measure(entries, stages, heading, own)
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _check_settings(shared: Mapping[str, Any], args: Namespace) -> None:
    """Reject each setting that would change a result, but would not reach the backend that it is given for."""
    kinds = {kind for kind, _ in args.contestants} | ({"llama"} if args.llama_server else set())
    per_backend = "pass it in the FLAGS of an --engine or a --server"
    reject_model_sampling_defaults(shared, "forerun bench")
    reject_settings(shared, "forerun bench", _SEED_SETTINGS)
    if kinds == {"url"}:
        used = (*_CLIENT_SETTINGS, *(_TEMPLATE_SETTINGS if args.context else ()))
        reason = "a running server keeps its own settings"
        reject_settings(shared, "--url", {name: reason for name in shared if name not in used})
    for kind in sorted(kinds - {"engine", "server"}):
        reject_settings(shared, f"--{kind}", {"preferred_sampling_params": per_backend})
    if "transformers" in kinds:
        quantized = {name: value for name, value in shared.items() if value != "auto"}
        reject_settings(quantized, "--transformers", dict.fromkeys(("quantization", "kv_cache_dtype"), per_backend))
    for kind, text in args.contestants:
        if kind in ("engine", "server"):
            name, _, flags = text.partition("=")
            context = f"--{kind} {name}"
            try:
                words = shlex.split(flags)
            except ValueError as error:
                raise LaunchError(f"{context}: {error}") from None
            settings, _ = parse(make_parser(name, ""), words)
            reason = "all backends get the same token ids, so pass it as a shared flag"
            reject_settings(settings, context, dict.fromkeys(_TEMPLATE_SETTINGS, reason) | _SEED_SETTINGS)
            reject_model_sampling_defaults(settings, context)


def _measure(entries: Sequence[Entry], stages: Sequence[Stage], heading: Mapping[str, Any], own: Namespace) -> None:
    """The files are rewritten after each point, so that a sweep cut short keeps what it measured."""
    from forerun.bench.machine import raise_bandwidth

    hardware, console, errors = heading["hardware"], Console(markup=False, highlight=False), Console(stderr=True)
    machine = hardware["name"] + (f", {hardware['cpu_threads']} threads" if hardware["device"] == "cpu" else "")
    remote = [entry.name for entry in entries if not entry.restartable]
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # It redraws only between waves: a drawing thread would take time from the contestant.
    bar = Progress(*columns, console=errors, auto_refresh=False, transient=True, redirect_stdout=False)
    task = bar.add_task("", total=len(entries) * sum(len(stage.waves) for stage in stages))

    def progress(doing: str, waves: int) -> None:
        bar.start()
        bar.update(task, description=doing, advance=waves, refresh=True)
        if not errors.is_terminal and not waves:
            errors.out(f"[{bar.tasks[0].completed}/{bar.tasks[0].total}] {doing}", highlight=False)

    measured = []
    with bar, closing(race(entries, stages, progress)) as finished:
        for results in finished:
            bar.stop()
            measured.append(results)
            raise_bandwidth(hardware)
            points = [report.records(point, hardware, remote) for point in measured]
            reads = f"{machine}, reading {hardware['read_bytes_per_second'] / 1e9:,.1f} GB/s"
            console.print(f"{report.describe_point(points[-1][0]['point'])}\n{reads}", style="bold")
            console.print(report.table(points[-1]))
            if own.json:
                document = {**heading, "results": [record for rows in points for record in rows]}
                own.json.write_text(json.dumps(document, indent=1) + "\n")
            if own.chart:
                from forerun.bench.chart import draw

                draw(points, machine, own.chart)


def _stages(own: Namespace, shared: Mapping[str, Any]) -> list[Stage]:
    sweep = Sweep(
        own.streams,
        own.context or [None],
        own.temperature,
        own.top_p,
        own.simulate or [None],
        own.rounds,
        own.max_new_tokens,
        own.warm_up_tokens,
        own.ignore_eos,
    )
    if min(own.temperature) < 0 or min(own.simulate or [1]) < 1:
        raise LaunchError("--temperature must be at least 0, and --simulate at least 1")
    if own.context and not own.prompts:
        if own.half or own.tasks:
            raise LaunchError("--context without --prompts makes random ids, which have no --half or --tasks")
        return plan(sweep, None, None)
    prompts = read_prompts(own.prompts or SAMPLES, own.half, own.tasks)
    only_urls = {kind for kind, _ in own.contestants} == {"url"} and not own.llama_server
    return plan(sweep, prompts, None if only_urls and not own.context else Encoder(check_given(shared)))


def _llama(own: Namespace) -> Llama | None:
    if not (own.llama_server or own.gguf or own.draft_gguf or own.quantised):
        return None
    if not (own.llama_server and (own.gguf or own.quantised)):
        raise LaunchError("llama.cpp needs both --llama-server and --gguf, or --quantised for the latter")
    program = shutil.which(Path(own.llama_server).expanduser())
    if program is None:
        raise LaunchError(f"--llama-server {own.llama_server} is not a program")
    for file in filter(None, (own.gguf, own.draft_gguf, *(file for _, file in own.quantised))):
        if not file.is_file():
            raise LaunchError(f"there is no GGUF file {file}")
    return Llama(Path(program).absolute(), own.gguf, own.draft_gguf, tuple(own.quantised))


def _check_outputs(own: Namespace) -> None:
    if own.chart and find_spec("matplotlib") is None:
        raise LaunchError("--chart needs matplotlib: pip install 'forerun[chart]'")
    for file in filter(None, (own.json, own.chart)):
        if file.is_dir() or not file.parent.is_dir():
            raise LaunchError(f"cannot write {file}: it must be a file in a folder that exists")


def _format_and_file(text: str) -> tuple[str, Path]:
    format, _, file = text.partition("=")
    if not file:
        raise ArgumentTypeError(f"{text!r} is not of the form int8=model-q8_0.gguf")
    return format, Path(file).expanduser()


def _tagged(kind: str) -> Callable[[str], tuple[str, str]]:
    return lambda text: (kind, text)


def _parser() -> ArgumentParser:
    parser = make_parser(
        "forerun bench",
        "Time engines and servers side by side. Settings are shared by the contestants, beneath each one's own flags. "
        "With none named, plain decoding meets speculation.",
    )
    parser.set_defaults(contestants=[])
    add = parser.add_argument_group("Contestants (ratios are to the first)").add_argument
    for kind, metavar, text in (
        ("engine", "NAME[=FLAGS]", "Forerun's Engine, without HTTP."),
        ("server", "NAME[=FLAGS]", "A Forerun server, started on loopback."),
        ("url", "NAME=URL", "An OpenAI-compatible server that is already running."),
        ("llama", "NAME[=FLAGS]", "A llama-server with these flags, in place of the standard ones."),
    ):
        add(f"--{kind}", dest="contestants", action="append", type=_tagged(kind), metavar=metavar, help=text)
    peer = ("transformers", "transformers")
    add("--transformers", dest="contestants", action="append_const", const=peer, help="The generate of transformers.")
    add("--llama-server", metavar="PROGRAM", help="Compare with llama.cpp: plain, with lookup, and with a draft.")
    add("--gguf", type=Path, metavar="FILE", help="The model, for llama.cpp.")
    add("--draft-gguf", type=Path, metavar="FILE", help="The draft, for llama.cpp.")
    text = "In place of the standard comparison: each --quantization against llama.cpp's plain decoding of a file."
    add("--quantised", type=_format_and_file, nargs="+", default=[], metavar="FORMAT=FILE", help=text)

    count = of_kind(integer(1, 2**20))
    add = parser.add_argument_group("Work (several values make a sweep)").add_argument
    add("--prompts", type=Path, metavar="FILE", help="JSON Lines of task and messages. Default: a few samples.")
    add("--half", choices=("even", "odd"), help="Only every other prompt of each task, counting from 0.")
    add("--tasks", nargs="+", metavar="TASK", help="Only these tasks.")
    add("--rounds", **count, default=2, help="Prompts a task at one stream; waves at more. Default: 2.")
    add("--max-new-tokens", **count, default=96, help="Default: 96.")
    add("--warm-up-tokens", **of_kind(integer(0)), default=32, help="Of each point's untimed wave. Default: 32.")
    add("--ignore-eos", action="store_true", help="Run past end tokens. Text then repeats, which flatters lookup.")
    add("--streams", **of_kind(integer(1, 4096)), nargs="+", default=[1], help="Requests at once. Default: 1.")
    add("--context", **count, nargs="+", help="Prompt tokens: random ids, or the --prompts padded with other text.")
    add("--temperature", **of_kind(number()), nargs="+", default=[0.0], help="Default: 0, which is greedy.")
    add("--top-p", **of_kind(number(0, 1)), nargs="+", default=[1.0], help="Default: 1.")
    add("--simulate", **of_kind(number(0)), nargs="+", help="Force these mean tokens per step on Forerun's drafters.")

    add = parser.add_argument_group("Output").add_argument
    add("--json", type=Path, metavar="FILE", help="Write every figure, with the hardware and the command.")
    add("--chart", type=Path, metavar="FILE", help="Draw decode speed as SVG.")
    return parser
