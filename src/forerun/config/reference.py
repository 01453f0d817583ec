"""The text of docs/flags.md. Write it with `python -m forerun.config.reference > docs/flags.md`."""

from collections.abc import Iterable

from forerun.config.flags import default_in_words
from forerun.config.settings import OPTIONS, flag
from forerun.config.sglang_flags import FOREIGN

_HEAD = """# Flags

Generated from the settings by `python -m forerun.config.reference > docs/flags.md`.

Each flag is also a YAML key and, with underscores, an `Engine` keyword. Every switch `--x` has a `--no-x`.
[Configuration](configuration.md) tells how defaults are chosen, and `forerun config` shows them for a launch line.
"""


def reference() -> str:
    sections = [_HEAD]
    for group in dict.fromkeys(option.group for option in OPTIONS.values()):
        rows = [
            (_flags([name, *option.aliases]), option.kind.wanted, default_in_words(option), option.help)
            for name, option in OPTIONS.items()
            if option.group == group
        ]
        sections.append(_section(group, ("Flag", "Value", "Default", "Meaning"), rows))
    for title, refused in (("SGLang flags without effect", False), ("SGLang flags that are refused", True)):
        by_reason: dict[str, list[str]] = {}
        for name, foreign in FOREIGN.items():
            if (foreign.neutral is not None) == refused:
                unless = f" (unless `{foreign.neutral[0]}`)" if foreign.neutral and foreign.kind.metavar else ""
                by_reason.setdefault(foreign.why, []).append(_flags([name, *foreign.aliases]) + unless)
        sections.append(
            _section(title, ("Flags", "Why"), [(", ".join(names), why) for why, names in by_reason.items()])
        )
    return "\n".join(sections)


def _flags(names: Iterable[str]) -> str:
    return " or ".join(f"`{flag(name)}`" for name in names)


def _section(title: str, headers: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return f"## {title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in (headers, ["---"] * len(headers), *rows))


if __name__ == "__main__":
    print(reference(), end="")
