"""Run Belfry and its peers in turn, and print medians, ratios and targets."""

import argparse
import signal
import sys
import time
import traceback
from collections.abc import Collection
from pathlib import Path
from types import ModuleType

from . import report, scenarios
from .figures import Figure, collate
from .lab import open_lab
from .systems import SYSTEMS


def parse_arguments(available: dict[str, ModuleType]) -> argparse.Namespace:
    listing = "\n".join(f"  {name:<16}{scenarios.summary(module)}" for name, module in available.items())
    parser = argparse.ArgumentParser(
        prog="ops/bench/run",
        description=__doc__,
        epilog=f"scenarios:\n{listing}\n\nsystems:\n  {', '.join(SYSTEMS)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "scenarios", nargs="*", metavar="SCENARIO", help="default: all but those run on request"
    )
    parser.add_argument(
        "--systems", default=",".join(SYSTEMS), metavar="A,B", help="names, or their beginnings"
    )
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument("--scale", type=float, default=1.0, help="multiply loads and durations by this")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every round's figures")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="write a bar chart as SVG")
    arguments = parser.parse_args()

    def matching(kind: str, name: str, matches: list[str], known: Collection[str]) -> list[str]:
        if not matches:
            parser.error(f"there is no {kind} {name!r}; choose from {', '.join(known)}")
        return matches

    for name in arguments.scenarios:
        matching("scenario", name, [known for known in available if known == name], available)
    arguments.systems = {
        system
        for name in arguments.systems.replace(",", " ").split()
        for system in matching(
            "system", name, [known for known in SYSTEMS if known.startswith(name)], SYSTEMS
        )
    }
    if arguments.rounds < 1 or not arguments.scale > 0:
        parser.error("--rounds and --scale must be above zero")
    for path in filter(None, [arguments.json, arguments.chart]):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    return arguments


def main() -> int:
    available = scenarios.discover()
    arguments = parse_arguments(available)
    chosen = arguments.scenarios or [name for name in available if not scenarios.on_request(available[name])]
    # Unwind on SIGTERM as on Ctrl-C, so that no server or worker is left behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    figures: list[Figure] = []
    failed: set[str] = set()
    with open_lab(arguments.systems, arguments.scale) as lab:
        for round_number in range(1, arguments.rounds + 1):
            for name in chosen:
                print(f"Round {round_number} of {arguments.rounds}: {name}", file=sys.stderr)
                began = time.monotonic()
                try:
                    for figure in available[name].run(lab):
                        figures.append(figure)
                        value = (
                            f"{report.number(figure.value)} {figure.measure.unit} ({figure.measure.title})"
                        )
                        print(
                            f"  {time.monotonic() - began:4.0f} s  {figure.subject}: {value}", file=sys.stderr
                        )
                except Exception:
                    traceback.print_exc()
                    failed.add(name)

    results = collate(figures)
    print(f"\nMedians of {arguments.rounds} round(s) at scale {arguments.scale:g} on {report.machine()}")
    print(*report.as_text(results), sep="\n")
    if arguments.json:
        report.write_json(results, arguments.json, scale=arguments.scale, failed=sorted(failed))
    if arguments.chart and results:
        report.write_chart(results, arguments.chart)
    if failed:
        print(f"\nFailed: {', '.join(sorted(failed))}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
