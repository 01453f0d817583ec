"""The entry point. A command's module is imported only when it is chosen."""

import sys
from collections.abc import Sequence
from importlib import import_module

from forerun import __version__
from forerun.config.given import suggest
from forerun.errors import EngineError, LaunchError, RequestError
from forerun.runtime.host_memory import describe_allocation_failure

COMMANDS = {
    "serve": "Serve a model over HTTP.",
    "chat": "Chat with a model in the terminal.",
    "bench": "Time engines and servers side by side.",
    "train": "Train a draft for a model.",
    "check": "Tell whether a draft works with a model, and how well.",
    "config": "Print each setting, who decided it and why.",
}


def main(argv: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print("usage: forerun COMMAND [flags]\n\nLLM inference with exact speculative decoding.\n\ncommands:")
        print("\n".join(f"  {name:8}{purpose}" for name, purpose in COMMANDS.items()))
        print("\nforerun COMMAND --help lists a command's flags.")
        return 0
    if command == "--version":
        print(f"forerun {__version__}")
        return 0
    try:
        if command not in COMMANDS:
            raise LaunchError(f"{command!r} is not one of {', '.join(COMMANDS)}{suggest(command, COMMANDS)}")
        return import_module(f"forerun.cli.{command}").run(rest)
    except (LaunchError, RequestError, EngineError) as error:
        return _report_error(str(error))
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if message := describe_allocation_failure(error):
            return _report_error(message)
        raise


def _report_error(message: str) -> int:
    """Print `message` on one line, and return the exit status."""
    line = "".join(c if c.isprintable() else " " for c in message)
    print(f"forerun: error: {line}", file=sys.stderr)
    return 1
