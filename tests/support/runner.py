"""What ops/test runs: one pytest for each back end, side by side, then their total."""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

BACKENDS = ["sqlite", "postgres"]
PROCESSES = 6  # More than two cores call for, because many tests wait on other processes.
NO_TESTS_SELECTED = 5


def parse_arguments():
    parser = argparse.ArgumentParser("ops/test", epilog="Other arguments go to pytest.", allow_abbrev=False)
    parser.add_argument("--backend", choices=BACKENDS, help="run on this back end only")
    parser.add_argument("--no-skips", action="store_true", help="fail if a test is skipped")
    return parser.parse_known_args()


def run_passes(backends, arguments, folder):
    """Return each pass's exit status. The first prints as it goes, and the other when it has ended."""

    def start(backend, output=None):
        options = [f"--backend={backend}", f"--junitxml={folder / backend}.xml"]
        options += [f"--numprocesses={PROCESSES // len(backends)}", "--dist=worksteal"]
        options += [f"--override-ini=cache_dir=.pytest_cache/{backend}"]
        command = [sys.executable, "-m", "pytest", *options, *arguments]
        return subprocess.Popen(command, stdout=output, stderr=output)

    held_back = folder / "output"
    with held_back.open("w") as output:
        passes = [start(backends[0]), *(start(backend, output) for backend in backends[1:])]
    try:
        statuses = [each.wait() for each in passes]
    except KeyboardInterrupt:  # It reached them too, and they have servers to stop.
        statuses = [each.wait() for each in passes]
    print(held_back.read_text(errors="replace"))
    return statuses


def count_outcomes(reports):
    """Return the numbers of passed and failed tests, and of skipped ones for each reason."""
    passed, failed, skipped = 0, 0, Counter()
    for report in reports:
        for case in ElementTree.parse(report).iter("testcase"):
            if case.find("failure") is not None or case.find("error") is not None:
                failed += 1
            elif (skip := case.find("skipped")) is not None:
                skipped[skip.get("message")] += 1
            else:
                passed += 1
    return passed, failed, skipped


def main():
    options, arguments = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="belfry-test-") as folder:
        statuses = run_passes([options.backend] if options.backend else BACKENDS, arguments, Path(folder))
        passed, failed, skipped = count_outcomes(Path(folder).glob("*.xml"))
    for reason, count in skipped.most_common():
        print(f"Skipped {count}: {reason}")
    print(f"{passed} passed, {failed} failed, {skipped.total()} skipped")
    succeeded = 0 in statuses and set(statuses) <= {0, NO_TESTS_SELECTED}
    return 0 if succeeded and not (options.no_skips and skipped) else 1


if __name__ == "__main__":
    sys.exit(main())
