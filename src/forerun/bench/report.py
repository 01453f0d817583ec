"""Results as JSON-able records, and as tables."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from forerun.bench.race import Result

Record = dict[str, Any]

# A title, the record's key, a scale and a format. A line that no contestant fills is left out.
_LINES = (
    ("decode, tok/s", "decode_rate", 1, "{:,.1f}"),
    ("  vs first", "decode_ratio", 1, "{:.2f}x"),
    ("  vs rival", "rival_ratio", 1, "{:.2f}x"),
    ("total, tok/s", "total_rate", 1, "{:,.1f}"),
    ("  vs first", "total_ratio", 1, "{:.2f}x"),
    ("first token, ms", "first_token_seconds", 1e3, "{:,.0f}"),
    ("prefill, tok/s", "prefill_rate", 1, "{:,.0f}"),
    ("tokens per step", "tokens_per_step", 1, "{:.2f}"),
    ("step, ms", "step_seconds", 1e3, "{:,.2f}"),
    ("bandwidth", "bandwidth_share", 1, "{:.0%}"),
    ("peak memory, GB", "peak_bytes", 1e-9, "{:.1f}"),
)


def records(results: Sequence[Result], hardware: Mapping[str, Any], remote: Sequence[str] = ()) -> list[Record]:
    """One point's results. The contestants named in `remote` may run on other hardware."""
    first, means = results[0].mean, {result.name: result.mean for result in results}
    rows = []
    for result in results:
        mean, profile, rival = result.mean, result.profile, means.get(result.rival or "")
        here = profile.device == hardware["device"] and result.name not in remote
        read_rate = _ratio(profile.weight_bytes, mean.step_seconds) if here else None
        rows.append(
            {
                "contestant": result.name,
                "point": asdict(result.point),
                **asdict(profile),
                **asdict(mean),
                "decode_ratio": _ratio(mean.decode_rate, first.decode_rate),
                "total_ratio": _ratio(mean.total_rate, first.total_rate),
                "rival": result.rival if rival else None,
                "rival_ratio": _ratio(mean.decode_rate, rival.decode_rate) if rival else None,
                "bandwidth_share": _ratio(read_rate, hardware["read_bytes_per_second"]),
                "tokens": result.tokens,
                "tasks": {task: asdict(figures) for task, figures in result.tasks.items()},
            }
        )
    return rows


def _ratio(amount: float | None, base: float | None) -> float | None:
    return amount / base if amount and base else None


def label(record: Record) -> str:
    length = record["simulated_length"]
    return record["contestant"] + (f" (simulated {length:g})" if length else "")


def describe_point(point: Mapping[str, Any]) -> str:
    """Axes that are absent are left unsaid."""
    parts = {
        "streams": "{} stream" + "s" * (point.get("streams") != 1),
        "context": "context {}",
        "temperature": "temperature {:g}",
        "top_p": "top-p {:g}" if point.get("top_p") != 1 else "",
        "simulated_length": "simulated length {:g}",
    }
    return ", ".join(text.format(point[key]) for key, text in parts.items() if text and point.get(key) is not None)


def table(records: Sequence[Record]) -> Table:
    """One point, with a column for each contestant."""
    result = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    result.add_column(no_wrap=True)
    for record in records:
        result.add_column(Text(label(record).replace(" ", "\n")), justify="right", overflow="fold")
    if any(record["drafters"] for record in records):
        result.add_row("drafters", *(Text("\n".join(record["drafters"]) or "-") for record in records))
    for title, key, scale, form in _LINES:
        if any(record[key] is not None for record in records):
            result.add_row(title, *(_cell(record[key], scale, form) for record in records))
    if len(tasks := records[0]["tasks"]) > 1:
        result.add_section()
        result.add_row("decode by task")
        for task in tasks:
            rates = (record["tasks"][task]["decode_rate"] for record in records)
            result.add_row(Text(f"  {task}"), *(_cell(rate, 1, "{:,.1f}") for rate in rates))
    return result


def _cell(value: float | None, scale: float, form: str) -> str:
    return "-" if value is None else form.format(value * scale)
