import ctypes
import os
import pwd
import signal
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from threading import get_ident
from types import SimpleNamespace

import psutil
import pytest

from tasks_app import jobs
from tasks_app.exceptions import Interrupted, InvalidInput
from tasks_app.jobs.steps import process
from tests.support.waiting import wait_until

pytestmark = pytest.mark.once


def test_a_command_gets_its_directory_variables_and_input(run_step, tmp_path):
    step = jobs.Shell('pwd\r\necho "$WORD" >&2\r\ncat', cwd=tmp_path, env={"WORD": "a $b"}, stdin="Grüße\n")
    run = run_step(step)
    assert (run.status, run.exit_code, run.output) == ("succeeded", 0, f"{tmp_path}\na $b\nGrüße\n")


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("has_gnu_env", [True, False])
def test_a_command_starts_in_the_state_that_cron_gives(run_step, monkeypatch, request, has_gnu_env):
    if not has_gnu_env:
        monkeypatch.setattr(process, "GNU_RESET", ["/usr/bin/env", "--no-such-option"])
    process._signal_reset.cache_clear()
    request.addfinalizer(process._signal_reset.cache_clear)
    probe = """
        test -p /dev/stdin && test -p /dev/stdout && test /dev/stdout -ef /dev/stderr && echo pipes
        test "$(cut -d' ' -f5-7 /proc/$$/stat)" = "$$ $$ 0" && echo own session
        ls /proc/$$/fd
        exec grep -E 'Sig(Blk|Ign)' /proc/self/status
    """
    leaked = os.dup2(1, 200)
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGHUP)}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    try:
        output = run_step(jobs.Shell(probe)).output
    finally:
        os.close(leaked)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert output == f"pipes\nown session\n0\n1\n2\nSigBlk:\t{0:016}\nSigIgn:\t{0:016}\n"


def test_commands_on_threads_are_interrupted_one_by_one(monkeypatch, tmp_path):
    tasks, followed = {}, set()
    monkeypatch.setattr(process, "current_task", lambda: tasks[get_ident()])

    def run(number):
        tasks[get_ident()] = SimpleNamespace(
            number=number, slot=None, params={}, publish_output=lambda _: followed.add(number)
        )
        script = (
            f"trap 'echo stopped; exit' TERM; mkfifo {number}; echo ready; read word <{number}; echo $word"
        )
        jobs.Shell(script, cwd=tmp_path).run()

    with ThreadPoolExecutor(20) as pool:
        results = [pool.submit(run, number) for number in range(20)]
        wait_until(lambda: len(followed) == 20)
        for thread, task in tasks.items():
            if task.number % 2:
                raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
                raise_in(ctypes.c_ulong(thread), ctypes.py_object(Interrupted))
        assert {type(result.exception(30)) for result in results[1::2]} == {Interrupted}
        for number in range(0, 20, 2):
            (tmp_path / str(number)).write_text("finished\n")
    assert [result.exception() for result in results[::2]] == [None] * 10
    last_lines = {(task.number % 2, task.output.splitlines()[-1]) for task in tasks.values()}
    assert last_lines == {(0, "finished"), (1, "stopped")}


def test_input_that_nobody_reads_blocks_nothing(run_step):
    assert run_step(jobs.Shell("true", stdin="x" * 500_000)).status == "succeeded"


def test_the_shell_is_the_steps_and_never_the_workers(run_step, monkeypatch):
    monkeypatch.setenv("SHELL", "/bin/false")
    assert run_step(jobs.Shell("echo $0")).output == "/bin/sh\n"
    assert run_step(jobs.Shell("echo {a,b}", env={"SHELL": "/bin/bash"})).output == "a b\n"


def test_only_harmless_and_named_variables_are_inherited(run_step, monkeypatch, settings):
    for name in ("SECRET_KEY", "PGPASSWORD", "ANYTHING_ELSE"):
        monkeypatch.setenv(name, "hush")
    monkeypatch.setenv("WANTED", "yes")
    settings.SCHEDULER_SHELL_PASS_ENV = "WANTED"
    output = run_step(jobs.Shell("env")).output
    assert "hush" not in output
    assert "SCHEDULER_" not in output
    assert {"WANTED=yes", f"PATH={os.environ['PATH']}"} <= set(output.splitlines())


@pytest.mark.parametrize(
    ("step", "code", "error"),
    [
        (jobs.Shell("exit 3"), 3, "The command exited with code 3."),
        (jobs.Shell("kill 0"), 143, "The command was ended by signal 15"),
        (jobs.Shell("true", env={"SHELL": "/no/shell"}), 127, "exited with code 127"),
        (jobs.Shell("true", cwd="/no/folder"), 255, "cannot start in '/no/folder': No such file"),
        (jobs.Shell("true", run_as="no-such-user"), 255, "There is no user 'no-such-user'"),
        (jobs.Command("check", cwd="/no/folder"), 255, "cannot start in '/no/folder'"),
    ],
)
def test_a_failure_names_its_cause(run_step, step, code, error):
    run = run_step(step)
    assert (run.status, run.exit_code) == ("failed", code)
    assert error in run.error


def test_run_as_switches_user_or_says_that_it_may_not(run_step):
    nobody = pwd.getpwnam("nobody")
    run = run_step(jobs.Shell("id -u; id -G; echo $USER $HOME >/dev/stderr", run_as="nobody"))
    if os.geteuid() == 0:
        assert run.output.split() == [str(nobody.pw_uid), str(nobody.pw_gid), "nobody", nobody.pw_dir]
    else:
        assert "as 'nobody': Operation not permitted" in run.error


def test_a_finished_command_may_leave_a_process_in_the_background(run_step):
    run = run_step(jobs.Shell("sleep 100 & echo $!"))
    left = psutil.Process(int(run.output))
    try:
        assert run.status == "succeeded"
        assert left.status() != psutil.STATUS_ZOMBIE
    finally:
        left.kill()


def test_a_step_leaves_no_process_or_descriptor_behind(run_step):
    run_step(jobs.Shell("true"))
    me = psutil.Process()
    children, descriptors = set(me.children()), me.num_fds()
    run_step(jobs.Shell("echo"))
    run_step(jobs.Shell("echo", cwd="/no/folder"))
    assert set(me.children()) <= children
    wait_until(lambda: me.num_fds() <= descriptors)


def test_output_takes_flat_memory(run_step):
    tracemalloc.start()
    run = run_step(jobs.Shell("echo first; head -c 50000000 /dev/zero | tr '\\0' x; echo last"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    edge = 128 * 1024
    marker = f"\n[… {50_000_011 - 2 * edge:,} bytes left out …]\n"
    assert run.output == "first\n".ljust(edge, "x") + marker + "last\n".rjust(edge, "x")
    assert peak < 10_000_000


def test_a_management_command_gets_its_arguments_settings_and_directory(run_step, tmp_path, monkeypatch):
    (tmp_path / "other_settings.py").write_text("from tests.settings import *\nCOLOUR = 'green'\n")
    monkeypatch.syspath_prepend(tmp_path)
    code = "import os, django.conf; print(django.conf.settings.COLOUR, os.getcwd(), '$HOME'); exit(4)"
    run = run_step(jobs.Command("shell", ["-v0", "-c", code], config="other_settings", cwd=tmp_path))
    assert (run.status, run.exit_code, run.output) == ("failed", 4, f"green {tmp_path} $HOME\n")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jobs.Shell(" \n"), "needs a command"),
        (lambda: jobs.Shell(["ls", "-l"]), "The command of a Shell step is not valid: Expected `str`"),
        (lambda: jobs.Shell("a\0b"), "NUL"),
        (lambda: jobs.Shell("x" * 200_000), "at most 131,071 bytes"),
        (lambda: jobs.Shell("true", env={"A=B": "c"}), "name of an environment variable"),
        (lambda: jobs.Shell("true", env={"PORT": 80}), "The env of a Shell step"),
        (lambda: jobs.Command("migrate --plan"), "Its arguments go in `args`"),
        (lambda: jobs.Command("migrate", "--plan"), "The args of a Command step"),
        (
            lambda: jobs.Step.from_json({"type": "belfry.shell", "data": {"command": ""}}),
            "^A shell step needs",
        ),
    ],
)
def test_bad_steps_are_refused_when_they_are_written(make, message):
    with pytest.raises(InvalidInput, match=message):
        make()
