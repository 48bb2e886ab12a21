"""Steps in real workers that are cut short, or that flood their output."""

import signal
import subprocess
import sys

import psutil
import pytest

from tasks_app import jobs
from tasks_app.models import WorkerTask
from tests.steps.test_sql import ENDLESS, groups, insert
from tests.support.processes import is_running
from tests.support.waiting import wait_until

# The shell cleans up when it is asked to stop. Its grandchild has to be killed.
STUBBORN = """
trap 'echo cleaned up; exit' TERM
echo waiting
sh -c 'sh -c "trap \\"\\" TERM; echo $1 \\$\\$ >pids; exec sleep 100"; :' sh $$ &
wait
"""


def run_stubborn_job(folder, **options):
    (folder / "pids").write_text("")
    steps = [jobs.Shell(STUBBORN, cwd=folder, **options), jobs.Shell("touch later", cwd=folder)]
    return jobs.run(jobs.define("stubborn", steps=steps))


def pids_in(folder):
    return [int(pid) for pid in (folder / "pids").read_text().split()]


def start_stubborn_job(folder):
    """Return the run, with its shell and the grandchild, once both are up."""
    return run_stubborn_job(folder), wait_until(lambda: pids_in(folder))


def time_out_stubborn_job(folder):
    """Like `start_stubborn_job`. On a busy machine, a short timeout can come before they are up."""
    for timeout in 1, 5, 25:
        run = jobs.wait(run_stubborn_job(folder, timeout=timeout), timeout=60)
        if pids := pids_in(folder):
            return run, pids
    raise AssertionError("The step never got going.")


def ending_of(run, pids, folder):
    step = jobs.wait(run, timeout=60).step_runs.get()
    wait_until(lambda: not any(map(is_running, pids)))
    assert not (folder / "later").exists()
    return step


@pytest.mark.once
def test_no_process_survives_a_timeout_a_cancel_or_a_killed_worker(cluster, tmp_path):
    worker = cluster.worker(concurrency=1)

    interrupted = jobs.run(jobs.define("interrupted", steps=[jobs.Shell("kill -s INT $$")]))
    assert jobs.wait(interrupted, timeout=60).exit_code == 128 + signal.SIGINT

    step = ending_of(*time_out_stubborn_job(tmp_path), tmp_path)
    assert step.status == "timed_out"
    assert step.output.startswith("waiting\n")

    run, pids = start_stubborn_job(tmp_path)
    wait_until(WorkerTask.objects.filter(output="waiting\n").exists)
    jobs.cancel(run)
    step = ending_of(run, pids, tmp_path)
    assert (step.status, step.output) == ("cancelled", "waiting\ncleaned up\n")

    run, pids = start_stubborn_job(tmp_path)
    wait_until(WorkerTask.objects.filter(output="waiting\n").exists)
    psutil.Process(pids[0]).parent().kill()
    step = ending_of(run, pids, tmp_path)
    assert (step.status, step.output) == ("lost", "waiting\n")

    run, pids = start_stubborn_job(tmp_path)
    assert all(map(is_running, pids))
    worker.signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, pids)))


# Each leaves the shell's process group in another way.
DETACH = f"{sys.executable} -c 'import os, sys; os.setsid(); os.execv(sys.argv[1], sys.argv[1:])'"
SCATTERED = f"""
stay='trap "" TERM; echo $$ >>pids; exec sleep 100'
timeout 600 sh -c "$stay" >/dev/null 2>&1 &
(env -i timeout 600 /bin/sh -c "$stay" >/dev/null 2>&1 &)
env -i {DETACH} /bin/sh -c "$stay" >/dev/null 2>&1 &
({DETACH} /bin/sh -c "$stay" >/dev/null 2>&1 &)
echo $$ >shell
wait
"""


@pytest.mark.once
def test_processes_with_a_group_or_a_session_of_their_own_are_stopped_too(cluster, tmp_path):
    def start():
        (tmp_path / "pids").write_text("")
        (tmp_path / "shell").write_text("")
        run = jobs.run(jobs.define("scattered", steps=[jobs.Shell(SCATTERED, cwd=tmp_path)]))
        wait_until(lambda: len(pids_in(tmp_path)) == 4 and (tmp_path / "shell").read_text())
        return run, pids_in(tmp_path)

    cluster.worker(concurrency=1)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        run, pids = start()
        jobs.cancel(run)
        assert ending_of(run, pids, tmp_path).status == "cancelled"

        run, pids = start()
        psutil.Process(int((tmp_path / "shell").read_text())).parent().kill()
        assert ending_of(run, pids, tmp_path).status == "lost"
        assert bystander.poll() is None


@pytest.mark.once
def test_resume_after_a_cancel_starts_no_second_copy(cluster, tmp_path):
    (tmp_path / "backup.sh").write_text("trap '' TERM; echo $$ >>pids; exec sleep 100")
    (tmp_path / "pids").write_text("")
    cluster.worker(concurrency=2)
    run = jobs.run(jobs.define("backup", steps=[jobs.Shell("timeout 600 sh backup.sh; :", cwd=tmp_path)]))
    [first] = wait_until(lambda: pids_in(tmp_path))
    jobs.cancel(run)
    assert jobs.wait(run, timeout=60).status == "cancelled"
    assert not is_running(first)

    jobs.resume(run)
    [second] = wait_until(lambda: pids_in(tmp_path)[1:])
    assert is_running(second)
    jobs.cancel(run)
    wait_until(lambda: not is_running(second))


def test_a_flood_of_binary_output_is_capped_stored_and_mailed_and_sql_can_be_stopped(cluster, smtp):
    cluster.worker(concurrency=1, env={"SCHEDULER_JOB_FAILURE_EMAIL_TO": "ops@example.com"})
    flood = r"""
        printf 'first\0\377\376'
        head -c 50000000 /dev/zero
        head -c 50000000 /dev/zero | tr '\0' '\377' >&2
        printf '\0last'; exit 3
    """
    run = jobs.wait(jobs.run(jobs.define("flood", steps=[jobs.Shell(flood)])), timeout=60)
    output = run.step_runs.get().output
    assert (run.status, run.exit_code) == ("failed", 3)
    assert (output[:8], output[-5:]) == ("first\ufffd\ufffd\ufffd", "\ufffdlast")
    assert f"{100_000_013 - 256 * 1024:,} bytes left out" in output
    assert len(output) < 257 * 1024
    assert "flood" in wait_until(lambda: smtp.messages)[0]["Subject"]

    endless = jobs.define("endless", steps=[jobs.SQL(insert("a") + ENDLESS, timeout=0.5)])
    step = jobs.wait(jobs.run(endless), timeout=60).step_runs.get()
    assert (step.status, groups()) == ("timed_out", set())
    assert "sql.py" in step.traceback  # It stopped by itself, and did not have to be killed.
