"""The totals and the exit status of ops/test."""

import subprocess
import sys

import pytest

from tests.support.cluster import ROOT

SUITE = """
from tests.support.programs import require

def test_passes(): pass
def test_fails(): assert False
def test_skips(): require("no-such-program")
"""


@pytest.mark.parametrize(
    ("arguments", "status", "total"),
    [
        (["-k", "not fails"], 0, "1 passed, 0 failed, 1 skipped"),
        (["-k", "not fails", "--no-skips", "--backend=sqlite"], 1, "1 passed, 0 failed, 1 skipped"),
        (["--backend=sqlite"], 1, "1 passed, 1 failed, 1 skipped"),
    ],
)
def test_the_total_and_the_status_tell_the_truth(tmp_path, arguments, status, total):
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -p tests.support.plugin -p no:django")
    command = [sys.executable, "-m", "tests.support.runner", "-n0", *arguments, tmp_path]

    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    advice = "Skipped 1: no-such-program is missing: apt-get install no-such-program"
    assert result.stdout.splitlines()[-2:] == [advice, total]
    assert result.returncode == status
