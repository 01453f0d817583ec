"""`forerun chat`: a conversation in the terminal, with a local model or with a server."""

import contextlib
import json
import re
import sys
import time
from argparse import ArgumentParser
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

import httpx
from rich.console import Console

from forerun.config.flags import make_parser, parse
from forerun.config.given import check_given
from forerun.errors import EngineError, LaunchError, RequestError

# All but tab and newline of what a terminal would obey, and the marks that reverse the order of text.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

HELP = "/clear starts over, /exit or Ctrl-D leaves, and Ctrl-C stops an answer. End a line with \\ to continue it."

# OpenAI's names for the sampling flags, and the engine's.
SAMPLING = {"temperature": "temperature", "top_p": "top_p", "seed": "sampling_seed", "max_tokens": "max_new_tokens"}

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Delta:
    text: str
    tokens: int  # in the answer so far
    steps: int | None  # after the first token; known at the end, if the answer was speculated
    notice: str | None


Ask = Callable[[Messages], Generator[Delta, None, None]]


def run(argv: list[str]) -> int:
    given, flags = parse(_parser(), argv)
    sampling = {name: value for name, value in vars(flags).items() if name in SAMPLING and value is not None}
    key = given.pop("api_key", None)
    if flags.url and given:
        raise LaunchError(f"--url uses the server's model and settings, so it cannot go with {min(given)}")
    with _remote(flags.url, key, sampling) if flags.url else _local(check_given(given), sampling) as (name, ask):
        return converse(name, ask, flags.system)


def _parser() -> ArgumentParser:
    parser = make_parser("forerun chat", "Chat with a model in the terminal.")
    parser.add_argument("--url", help="A running server, such as http://127.0.0.1:30000, in place of a local model.")
    parser.add_argument("--system", metavar="TEXT", help="The system message.")
    parser.add_argument("--temperature", type=float, metavar="X", help="0 is greedy. Default: the model's.")
    parser.add_argument("--top-p", type=float, metavar="X", help="Default: the model's.")
    parser.add_argument("--seed", type=int, metavar="N", help="Makes answers repeat. Default: random.")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="The longest answer. Default: as much as fits.")
    return parser


def converse(name: str, ask: Ask, system: str | None) -> int:
    """Answers go to standard output, and all else to standard error. Returns the exit status."""
    notes = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True, style="dim")
    interactive = sys.stdin.isatty()
    if interactive:
        import readline  # noqa: F401 (it gives `input` line editing and history)

        notes.print(f"{printable(name)}\n{HELP}")
    opening = [{"role": "system", "content": system}] if system else []
    messages = opening
    status = 0
    while (line := _read(interactive)) not in (None, "/exit", "/quit"):
        if line == "/clear":
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                answer, summary = _show(ask(asked))
            except RequestError as error:
                notes.print(printable(str(error)), style="not dim red")
                status = 0 if interactive else 1
            else:
                notes.print(printable(summary))
                messages = [*asked, {"role": "assistant", "content": answer}]
    return status


def printable(text: str) -> str:
    return CONTROLS.sub(lambda found: "" if found[0] == "\r" else ascii(found[0])[1:-1], text)


def _read(interactive: bool) -> str | None:
    line = ""
    try:
        line = input("\n> " if interactive else "")
        while line.endswith("\\"):
            line = line[:-1] + "\n" + input("  " if interactive else "")
    except EOFError:
        if interactive:
            print()
        if interactive or not line:
            return None
    return line.removesuffix("\\").removeprefix("\ufeff").strip()


def _show(deltas: Generator[Delta, None, None]) -> tuple[str, str]:
    """Print an answer as it comes. Returns it, and a line about its speed."""
    asked = time.perf_counter()
    parts: list[str] = []
    first = last = None
    began = ended = asked
    with contextlib.closing(deltas), contextlib.suppress(KeyboardInterrupt):
        for last in deltas:
            ended = time.perf_counter()
            if first is None:
                first, began = last, ended
            parts.append(last.text)
            print(printable(last.text), end="", flush=True)
    print(flush=True)
    if first is None or last is None:
        return "", "No tokens"
    facts = [f"{last.tokens} tokens", f"first after {began - asked:.2f} s"]
    if last.tokens > first.tokens:
        facts.append(f"{(last.tokens - first.tokens) / (ended - began):.1f} tokens/s")
    if last.steps:
        facts.append(f"{(last.tokens - 1) / last.steps:.2f} tokens per step")
    return "".join(parts), ", ".join(facts) + (f". {last.notice}" if last.notice else "")


@contextlib.contextmanager
def _local(given: dict[str, Any], sampling: dict[str, Any]) -> Iterator[tuple[str, Ask]]:
    print(printable(f"Loading {given['model_path']}"), file=sys.stderr)
    from forerun import Engine

    params = {SAMPLING[name]: value for name, value in sampling.items()}
    with Engine(**given | {"incremental_streaming_output": True}) as engine:

        def ask(messages: Messages) -> Generator[Delta, None, None]:
            with contextlib.closing(engine.chat(messages, params, stream=True)) as chunks:
                for chunk in chunks:
                    info = chunk["meta_info"]
                    yield Delta(
                        chunk["text"], info["completion_tokens"], info.get("spec_verify_ct"), info.get("simulated")
                    )

        # A bad flag or a missing template should not wait for the first question.
        engine.chat([{"role": "user", "content": "Hello"}], params | {"max_new_tokens": 0})
        yield engine.get_model_info()["served_model_name"], ask


@contextlib.contextmanager
def _remote(url: str, key: str | None, sampling: dict[str, Any]) -> Iterator[tuple[str, Ask]]:
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    options = {"include_usage": True, "continuous_usage_stats": True}
    fixed = sampling | {"stream": True, "stream_options": options, "return_spec_tokens_details": True}
    fixed["separate_reasoning"] = False  # It is shown as it comes, as with a local model.
    authorization = {"Authorization": f"Bearer {key}"} if key else {}
    with httpx.Client(timeout=httpx.Timeout(10, read=None), headers=authorization) as client:
        try:
            name = client.get(f"{base}/v1/models", timeout=10).raise_for_status().json()["data"][0]["id"]
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise LaunchError(f"No model is served at {base}: {error}") from None

        def ask(messages: Messages) -> Generator[Delta, None, None]:
            body = json.dumps(fixed | {"model": name, "messages": messages})
            headers = {"Content-Type": "application/json"}
            try:
                with client.stream("POST", f"{base}/v1/chat/completions", content=body, headers=headers) as response:
                    yield from _deltas(response)
            except (httpx.HTTPError, json.JSONDecodeError) as error:
                raise EngineError(f"The server at {base} failed to answer: {error}") from None

        yield name, ask


def _deltas(response: httpx.Response) -> Iterator[Delta]:
    if response.is_error:
        response.read()
        raise RequestError(response.json().get("message", response.text))
    for line in response.iter_lines():
        if line.startswith("data: {"):
            event = json.loads(line.removeprefix("data: "))
            if "error" in event:
                raise EngineError(event["error"]["message"])
            text = "".join(choice["delta"].get("content") or "" for choice in event["choices"])
            tokens = (event.get("usage") or {}).get("completion_tokens", 0)
            details = (event.get("sglext") or {}).get("spec_tokens_details") or {}
            yield Delta(text, tokens, details.get("spec_verify_ct"), event.get("simulated"))
