"""Try Belfry in applications that others wrote, and print a table of what came of it."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from ops.hosts import trial
from ops.hosts.applications import APPLICATIONS
from ops.hosts.installation import UV, Servers
from tests.support.servers import Postgres, Redis, Smtp, Webhook

ROOT = Path(__file__).resolve().parents[2]
BY_NAME = {application.name: application for application in APPLICATIONS}


class KeptPostgres(Postgres):
    """Keeps its data from run to run, since an application's migrations take minutes."""

    def __init__(self, folder: Path) -> None:
        super().__init__(durable=False)
        self.folder = folder
        if not folder.exists():
            folder.mkdir()
            self._prepare()

    def close(self) -> None:
        self.stop()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("ops/hosts/run", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="application", help=f"of {', '.join(BY_NAME)}; by default all"
    )
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path(tempfile.gettempdir(), "belfry-hosts"),
        help="keeps the environments, the databases and the logs; delete it to start anew",
    )
    parser.add_argument("--python", default="3.13", help="the applications' interpreter, by version or path")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in BY_NAME]:
        parser.error(f"unknown application: {', '.join(unknown)}")
    return options


def build_wheel(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    subprocess.run([*UV, "build", "--wheel", "--out-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def print_table(results: list[trial.Result]) -> None:
    print(
        "| Application | Packages added | Calls stored | Its tests | Differences |\n|---|---:|---:|---|---|"
    )
    for each in results:
        stored, harms = f"{each.stored} of {each.calls}", "; ".join(each.harms) or "none"
        print(f"| `{each.application}` | {len(each.added_packages)} | {stored} | {each.tests} | {harms} |")


def main() -> int:
    options = parse_arguments()
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    wheel = build_wheel(folder / "wheel")
    results = []
    with KeptPostgres(folder / "postgres") as postgres, Redis() as redis, Smtp() as smtp, Webhook() as proxy:
        servers = Servers(postgres, redis, smtp, proxy)
        for name in options.names or BY_NAME:
            print(f"Trying {name}; its logs are in {folder / name}", file=sys.stderr)
            try:
                results.append(trial.run(BY_NAME[name], folder / name, options.python, wheel, servers))
            except Exception:
                traceback.print_exc()
                results.append(trial.Result(name, harms=["the trial did not get to its end"]))
    print_table(results)
    return int(any(result.harms for result in results))


sys.exit(main())
