"""`forerun config`: what a launch line resolves to, without loading any weights."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from rich.console import Console
from rich.table import Table
from rich.text import Text

from forerun.config.flags import make_parser, parse
from forerun.config.resolve import DEFAULT, Resolved, check_given, resolve


def run(argv: Sequence[str]) -> int:
    parser = make_parser("forerun config", "Print each setting, who decided it and why.")
    parser.add_argument("--json", action="store_true", help="Print the settings and every decision as JSON.")
    given, own = parse(parser, argv)
    checked = check_given(given)

    from forerun.engine.launch import gather_facts

    resolved = resolve(checked, gather_facts(checked))
    if own.json:
        trail = [asdict(decision) for decision in resolved.trail if decision.source != DEFAULT]
        print(json.dumps({"settings": asdict(resolved.settings), "trail": trail, "warnings": resolved.warnings}))
    else:
        show(resolved, Console())
    return 0


def show(resolved: Resolved, console: Console) -> None:
    table = Table(box=None, pad_edge=False)
    for title in ("setting", "value", "decided by", "why"):
        table.add_column(title, overflow="fold", no_wrap=title == "setting")
    for name, decision in resolved.decisions.items():
        why = decision.reason
        if resolved.given.get(name, decision.value) != decision.value:
            why += f" (given: {json.dumps(resolved.given[name])})"
        cells = (name, json.dumps(decision.value), decision.source, why)
        table.add_row(*map(Text, cells), style="dim" if decision.source == DEFAULT else None)
    if not console.is_terminal:
        console.width = 1000  # one line a setting, for grep
    with console.capture() as capture:
        console.print(table)
    console.file.writelines(f"{line.rstrip()}\n" for line in capture.get().splitlines())
    for warning in resolved.warnings:
        console.print(Text(f"warning: {warning}", "yellow"))
