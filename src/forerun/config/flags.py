"""Settings from a command line and the YAML file that it names."""

import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml

from forerun.config.given import KNOWN, convert, convert_all, field_name, suggest
from forerun.config.kinds import SWITCH, Kind
from forerun.config.settings import KEYS, OPTIONS, Option, flag
from forerun.config.sglang_flags import FOREIGN, LIST
from forerun.errors import LaunchError

_LINK = re.compile(r"\[(.*?)\]\(.*?\)")  # in help, for docs/flags.md
_FLAG_NAME = re.compile(r"-[\w-]*")


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LaunchError(re.sub(r"(?<=ambiguous option: )(\S+?)=\S*", r"\1", message))  # The value may be a key.


class _Loader(yaml.SafeLoader):
    """Also reads 1e6 and 1e-05 as numbers, as JSON does. YAML 1.1 would leave them as text."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), None)


def default_in_words(option: Option) -> str:
    if option.decided:
        return option.decided
    if option.kind is SWITCH:
        return "on" if option.default else "off"
    return "none" if option.default is None else str(option.default)


def make_parser(prog: str, description: str) -> ArgumentParser:
    """A parser of every setting. A command adds its own flags to it."""
    parser = _Parser(prog, usage="%(prog)s [MODEL] [flags]", description=description)
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="The same as --model-path.")
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings, keyed by flag name. Flags beat it.")
    groups = {title: parser.add_argument_group(title) for title in dict.fromkeys(o.group for o in OPTIONS.values())}
    for name, known in KNOWN.items():
        how: dict[str, Any] = {"metavar": known.kind.metavar, "nargs": "+" if known.kind is LIST else None}
        if known.kind is SWITCH:
            how = {"action": BooleanOptionalAction if name in OPTIONS else "store_true"}
        spellings = map(flag, (name, *known.aliases))
        if isinstance(known, Option):
            words = _LINK.sub(r"\1", known.help)
            text = f"{words} Default: {default_in_words(known)}."
            groups[known.group].add_argument(*spellings, dest=name, default=SUPPRESS, help=text, **how)
        else:
            parser.add_argument(*spellings, dest=name, default=SUPPRESS, help=SUPPRESS, **how)
    return parser


def of_kind(kind: Kind) -> dict[str, Any]:
    """Keywords for `add_argument`, for a command's own flag."""

    def convert(text: str) -> object:
        try:
            return kind(text)
        except ValueError as error:
            raise ArgumentTypeError(error) from None

    return {"type": convert, "metavar": kind.metavar}


def parse(parser: ArgumentParser, argv: Sequence[str] | None) -> tuple[dict[str, Any], Namespace]:
    """The settings given, with the file's beneath the command line's, and the command's own flags."""
    namespace, unknown = parser.parse_known_args(argv)
    own = vars(namespace)
    model, file = own.pop("positional_model"), own.pop("config")
    if model and model.startswith("--"):  # argparse treats an argument that contains a space as positional.
        unknown.insert(0, model)
    if unknown:
        raise LaunchError(_describe_unknown_arguments(unknown, own))
    if file == "":
        raise LaunchError("--config must be a path, not an empty string")
    typed = convert_all([("model_path", model), *((name, own.pop(name)) for name in list(own) if name in KNOWN)])
    merged = (read_yaml(Path(file).expanduser()) if file else {}) | typed
    for name in KEYS:
        if name in merged and merged[name] is None:
            raise LaunchError(f"--config {file}: {name} is empty. Put the key in single quotes, or remove the line")
    return {name: value for name, value in merged.items() if value is not None}, namespace


def _describe_unknown_arguments(unknown: list[str], parsed: dict[str, Any]) -> str:
    """The message omits any text that may be an API key."""
    has_key = any(name in parsed for name in KEYS)
    match = next(filter(None, map(_FLAG_NAME.match, unknown)), None)
    if match is None:
        return "unexpected argument " + ("(not shown: it may be part of a key)" if has_key else repr(unknown[0]))
    flags = [flag(name) for name in (*OPTIONS, *FOREIGN, *parsed)]
    if match[0] in flags:
        return f"{match[0]} and its value must be separate arguments, or joined by ="
    return f"unknown flag {match[0]!r}{suggest(match[0], flags)}"


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the settings by field name. An API key that is present but empty has the value None.

    Errors give a line number and never quote the file, because a typo can put an API key in any name or value.
    """
    try:
        loader = _Loader(path.read_bytes())
        root = loader.get_single_node()
        if root is None:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise LaunchError("it must be a mapping of flag names to values")
        settings: dict[str, Any] = {}
        for name_node, value_node in root.value:
            try:
                _add_setting(settings, loader, name_node, value_node)
            except LaunchError as error:
                raise LaunchError(f"line {name_node.start_mark.line + 1}: {error}") from None
        return settings
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        position = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        problem = f"invalid YAML{position}. Indent with spaces, and quote a value that starts with punctuation"
    except yaml.YAMLError:
        problem = "it must be UTF-8 or UTF-16 text without control characters"
    except RecursionError:
        problem = "its values are nested too deeply"
    except (OSError, LaunchError) as error:
        problem = " ".join(str(error).split())
    raise LaunchError(f"--config {path}: {problem}")


def _add_setting(settings: dict[str, Any], loader: yaml.SafeLoader, name_node: yaml.Node, node: yaml.Node) -> None:
    name = field_name(name_node.value, redact=True)
    try:
        value = _value(loader, node)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError):  # PyYAML's scalar constructors raise all four.
        raise LaunchError(f"{name} contains an unsupported YAML tag or an invalid value") from None
    if value is None and name not in KEYS:
        return
    converted = None if value is None else convert(name, value, redact=True)
    if settings.setdefault(name, converted) != converted:
        raise LaunchError(f"{name} is given twice")


def _value(loader: yaml.SafeLoader, node: yaml.Node) -> object:
    """A scalar stays as it was typed, as on a command line: YAML would read a revision 1.10 as 1.1, and 010 as 8."""
    if isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null"):
        return node.value
    return loader.construct_object(node, deep=True)
