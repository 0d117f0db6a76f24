"""Turns results into Markdown tables and the README's chart."""

import statistics
from pathlib import Path
from typing import Any

from benchmarks.speed import Result


def markdown(rows: list[Result]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([_cell(row.get(c, "")) for c in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def geometric_means(steps: list[Result]) -> dict[int, float]:
    """The step's speed-up over the workloads, by thread count."""
    counts = sorted({row["threads"] for row in steps})
    return {n: statistics.geometric_mean(r["speed-up"] for r in steps if r["threads"] == n) for n in counts}


def chart(steps: list[Result], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for threads, shift, colour, label in (
        (1, -0.2, "#9ecae1", "one thread"),
        (2, 0.2, "#2171b5", "two threads"),
    ):
        rows = [row for row in steps if row["threads"] == threads]
        places = [i + shift for i in range(len(rows))]
        bars = axes.bar(places, [row["speed-up"] for row in rows], 0.38, color=colour, label=label)
        axes.bar_label(bars, fmt="%.1f\N{MULTIPLICATION SIGN}", padding=2)
        axes.set_xticks(range(len(rows)), [row["workload"] for row in rows])
    axes.axhline(1, color="#444444", linestyle="--", linewidth=1, label="FBGEMM (uses one core either way)")
    axes.set_title("Training step: hashbag on raw ids against FBGEMM on mapped ids", loc="left")
    axes.set_xlabel(machine, color="#666666", fontsize="small")
    axes.set_ylabel("times as fast")
    axes.margins(y=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(ncols=3, frameon=False, loc="upper left")
    figure.savefig(path, dpi=130, metadata={"Software": None})
