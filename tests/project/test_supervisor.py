import signal
import sys

import pytest

from tests.support.cluster import ROOT
from tests.support.processes import Process
from tests.support.waiting import wait_until

SUPERVISE = """
import os, sys
from tasks_app.management.up.supervisor import Supervisor
commands = {name: ["sh", "-c", script] for name, script in zip(["first", "second"], sys.argv[1:])}
with Supervisor(commands, os.environ) as supervisor:
    supervisor.wait_for_stop()
"""
INTERRUPT_ANOTHER_THREAD = """
import os, signal, threading
from tasks_app.management.up.supervisor import Supervisor
with Supervisor({"only": ["sleep", "600"]}, os.environ) as supervisor:
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    supervisor.wait_for_stop()
"""


@pytest.fixture
def supervise(tmp_path):
    started = []

    def supervise(*scripts, code=SUPERVISE):
        started.append(Process([sys.executable, "-c", code, *scripts], tmp_path / "log", cwd=ROOT))
        return started[-1]

    yield supervise
    for process in started:
        process.kill()


def test_a_service_that_ends_is_named_and_takes_the_others_along(supervise):
    supervisor = supervise("exec sleep 600", "exit 3")
    assert supervisor.wait() == 1
    assert "The second ended with status 3" in supervisor.log
    assert supervisor.family() == []


def test_a_signal_that_reaches_another_thread_is_obeyed(supervise):
    assert supervise(code=INTERRUPT_ANOTHER_THREAD).wait() == 0


def test_a_second_interrupt_kills_what_the_first_waits_for(supervise):
    supervisor = supervise("trap 'echo asked' TERM; sleep 600 & echo started; wait; wait")
    supervisor.wait_for_log("started")
    supervisor.signal(signal.SIGINT)
    supervisor.wait_for_log("asked")
    assert supervisor.running

    supervisor.signal(signal.SIGINT)

    assert supervisor.wait() == 0
    wait_until(lambda: not supervisor.family())
