"""Results as text, JSON and a chart."""

import json
import os
import platform
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from .figures import Measure, Result, Verdict


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def machine() -> str:
    memory = psutil.virtual_memory().total / 2**30
    system = f"{platform.system()} {platform.machine()}"
    return f"{os.cpu_count()} cores, {memory:.0f} GiB, {system}, Python {platform.python_version()}"


def as_text(results: list[Result]) -> Iterator[str]:
    for result in results:
        yield f"\n{result.measure.title} ({result.measure.unit})"
        first, base = next(iter(result.medians.items()))
        width = max(map(len, result.rounds))
        for subject, value in result.medians.items():
            values = result.rounds[subject]
            line = f"  {subject:<{width}} {number(value):>10}"
            if len(values) > 1:
                line += f"  ({number(min(values))} to {number(max(values))})"
            if subject != first and value and first.startswith("belfry"):
                line += f"  {first} is {base / value:.2f} x this"
            yield line
        for verdict in result.verdicts:
            yield f"  {_describe(result.measure, verdict)}"


def _describe(measure: Measure, verdict: Verdict) -> str:
    target = verdict.target
    unit = f"x {target.times}" if target.times else measure.unit
    goal = f"{target.subject} at {'least' if measure.is_rate else 'most'} {number(target.bound)} {unit}"
    if verdict.reached is None:
        return f"[not measured] {goal}"
    return f"[{'met' if verdict.met else 'MISSED'}] {goal}: {number(verdict.reached)}"


def write_json(results: list[Result], path: Path, **context: Any) -> None:
    measures = [
        {
            "title": result.measure.title,
            "unit": result.measure.unit,
            "rounds": result.rounds,
            "medians": result.medians,
            "targets": [asdict(verdict) for verdict in result.verdicts],
        }
        for result in results
    ]
    path.write_text(json.dumps({"machine": machine(), **context, "measures": measures}, indent=2) + "\n")


def write_chart(results: list[Result], path: Path) -> None:
    """Draw a panel of bars for each measure, the best on top."""
    # Imported late, to keep it out of the memory of runs that draw nothing.
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    heights = [len(result.rounds) + 2 for result in results]
    figure = Figure(figsize=(8, 0.26 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False, height_ratios=heights)[:, 0]
    for panel, result in zip(panels, results, strict=True):
        medians = result.medians
        subjects = sorted(medians, key=medians.__getitem__, reverse=not result.measure.is_rate)
        values = [medians[subject] for subject in subjects]
        colours = ["#b45309" if subject.startswith("belfry") else "#94a3b8" for subject in subjects]
        panel.bar_label(panel.barh(subjects, values, color=colours), list(map(number, values)), padding=4)
        better = "more" if result.measure.is_rate else "less"
        title = f"{result.measure.title} ({result.measure.unit}, {better} is better)"
        panel.set_title(title, loc="left", fontsize=10, fontweight="bold")
        panel.margins(x=0.12)
        panel.set_xticks([])
        panel.tick_params(left=False)
        panel.spines[:].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "belfry"}):
        figure.savefig(path, format="svg", metadata={"Date": None})
