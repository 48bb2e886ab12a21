"""The released Belfry and the present one, side by side on one database."""

import json
import subprocess
import sys

import pytest

from tests.support import journal
from tests.support.cluster import ROOT, Cluster
from tests.support.programs import require

RELEASES = {"0.1": "49fbbc6", "0.2.0": "7e676dd"}
CODE = "manage.py", "scheduler_project", "tasks_app"


def only_from(release):
    """Mark a test that is about one of the releases. Any other runs for each."""
    return pytest.mark.parametrize("release", [release], scope="session")


def unpack(folder, release, paths=CODE):
    """A release runs with the libraries of the present environment."""
    commit = RELEASES[release]
    command = [require("git"), "archive", commit, *paths]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"The released commit {commit} is not in this clone: {archive.stderr.decode().strip()}")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder


class Version(Cluster):
    """Processes of the `shop` project, with the Belfry that lies in `root`."""

    def migrate(self):
        _output(self.manage("migrate"))

    def call(self, function, *args):
        """Call a function in a new process, and return its result. Both ways, values are JSON."""
        return json.loads(_output(self.run(_command(function, args))))

    def begin(self, function, *args):
        """Like `call`, but return the process at once."""
        return self.start("client", _command(function, args))


def reached(process, event):
    """Wait for a process to note something in the journal, and return the entry."""
    return process.wait_until(lambda: journal.entries(event))[0]


def _command(function, args):
    return [sys.executable, "-m", "tests.upgrade.shop", function, json.dumps(args)]


def _output(result):
    assert result.returncode == 0, result.stderr
    return result.stdout
