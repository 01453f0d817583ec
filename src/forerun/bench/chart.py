"""Decode speed as an SVG bar chart: by task for one point, and by point for a sweep."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from forerun.bench.report import Record, describe_point, label

# Names are text and never formulas, and the same figures give the same file.
_STYLE: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "forerun", "text.parse_math": False, "font.size": 9}


def draw(points: Sequence[Sequence[Record]], machine: str, path: Path) -> None:
    """`points[i][j]` is contestant j at point i."""
    first = points[0]
    fixed = {key: value for key, value in first[0]["point"].items() if all(p[0]["point"][key] == value for p in points)}
    groups: dict[str, list[float | None]] = {}
    for rows in points:
        varying = describe_point({key: value for key, value in rows[0]["point"].items() if key not in fixed})
        groups[varying.replace(", ", "\n") or "geometric\nmean"] = [row["decode_rate"] for row in rows]
    if len(points) == 1:
        by_task = {task: [row["tasks"][task]["decode_rate"] for row in first] for task in first[0]["tasks"]}
        groups = by_task | groups if len(by_task) > 1 else by_task

    with rc_context(_STYLE):
        figure = Figure(figsize=(max(7, 2 + len(groups) * max(0.9, 0.2 * len(first))), 4), layout="constrained")
        axes = figure.subplots()
        width = 0.84 / len(first)
        for index, row in enumerate(first):
            places = [group + (index - (len(first) - 1) / 2) * width for group in range(len(groups))]
            rates = [rates[index] or math.nan for rates in groups.values()]
            swept = row["simulated_length"] and "simulated_length" not in fixed
            name = f"{row['contestant']} (simulated)" if swept else label(row)
            bars = axes.bar(places, rates, width, label=name, hatch="//" if row["simulated_length"] else None)
            axes.bar_label(bars, fmt="{:,.0f}", fontsize=7)
        axes.set_xticks(range(len(groups)), list(groups))
        axes.set(ylabel="decode, tokens/s", title=", ".join(filter(None, [machine, describe_point(fixed)])))
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=min(len(first), 3), frameon=False)
        figure.savefig(path, format="svg", metadata={"Date": None})
