import json
import signal
from datetime import UTC, datetime, timedelta

import pytest
from django.core.management import CommandError, call_command

from tasks_app import jobs
from tasks_app.engine import queues
from tasks_app.engine.database import db as engine_db
from tasks_app.models import FutureTask, Job, WorkerTask
from tests.sample.basics import add, echo, fail
from tests.support.cluster import MANAGE


@pytest.fixture
def schedule(db, capsys):
    def run(*arguments):
        call_command("schedule_task", *arguments)
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("options", [[], ["--every", "1h"]])
def test_text_for_an_int_is_refused(schedule, options):
    with pytest.raises(CommandError, match=r"The argument 'a' of .* Expected `int`, got `str`"):
        schedule(add.type, "--data", '{"a": "abc"}', *options)
    assert (WorkerTask.objects.count(), Job.objects.count()) == (0, 0)


def test_a_task_is_stored_with_its_options(schedule):
    options = "--name n --queue mail --priority -3 --attempts 4 --timeout 10m --max-running 2 --json"
    printed = schedule(add.type, "--data", '{"a": 1}', *options.split())

    task = WorkerTask.objects.get(id=json.loads(printed.out)["id"])
    assert (task.type, task.name, task.data) == (add.type, "n", {"a": 1})
    assert task.options == {"queue": "mail", "priority": -3, "attempts": 4, "timeout": 600, "max_running": 2}
    assert "No worker is running for the queue 'mail'" in printed.err


@pytest.mark.once
class TestInput:
    @pytest.mark.parametrize("typed", ["2031-03-01 09:00", "2031-03-01T08:00Z", "2031-03-01T10:00:00+02:00"])
    def test_a_time_is_read_and_shown_in_the_zone(self, schedule, typed):
        printed = schedule(echo.type, "--at", typed, "--tz", "europe/berlin")

        assert FutureTask.objects.get().execution_time == datetime(2031, 3, 1, 8, tzinfo=UTC)
        assert "2031-03-01 09:00:00 Europe/Berlin" in printed.out

    def test_a_delay_counts_from_now(self, schedule):
        before = engine_db.now()
        schedule(echo.type, "--in", "5m")
        assert before <= FutureTask.objects.get().execution_time - timedelta(minutes=5) <= engine_db.now()

    def test_a_past_time_and_a_paused_queue_are_pointed_out(self, schedule):
        queues.pause("default")
        warnings = schedule(echo.type, "--at", "2020-01-01").err
        assert "has passed" in warnings
        assert "is paused" in warnings

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
    def test_data_comes_from_a_file_as_editors_save_it(self, schedule, tmp_path, encoding):
        (tmp_path / "data.json").write_text('{"value":\r\n "Zoë"}\r\n', encoding=encoding)
        schedule(echo.type, "--data", f"@{tmp_path}/data.json")
        assert WorkerTask.objects.get().data == {"value": "Zoë"}

    @pytest.mark.parametrize("size", [101, 1000])
    def test_data_over_the_limit_is_refused(self, schedule, settings, tmp_path, size):
        settings.SCHEDULER_MAX_PAYLOAD_BYTES = 100
        (tmp_path / "data.json").write_text(json.dumps({"value": "x" * size}))
        with pytest.raises(CommandError, match="SCHEDULER_MAX_PAYLOAD_BYTES"):
            schedule(echo.type, "--data", f"@{tmp_path}/data.json")

    @pytest.mark.parametrize(
        ("arguments", "cause"),
        [
            ([], "Say what to run"),
            (["tasks_app.helo"], "Did you mean 'tasks_app.hello'"),
            (["tasks_app.helo", "--every", "1h"], "Did you mean 'tasks_app.hello'"),
            (["--shell", "df", "now"], "Put quotes around"),
            (["--shell", "df", "--data", "{}"], "does not go with --shell"),
            (["--shell", " "], "command"),
            ([echo.type, "--data", "{'value': 1}"], "not valid JSON.*double quotes"),
            ([echo.type, "--data", "// Ada\n{}"], "line 1, column 1, near '// Ada"),
            ([echo.type, "--data", "@/dev/null"], "it is empty"),
            ([echo.type, "--data", "[1]"], "must be a JSON object"),
            ([echo.type, "--data", '{"value": 1, "value": 2}'], "'value' twice"),
            ([echo.type, "--data", '{"value": NaN}'], "'value' is nan"),
            ([echo.type, "--data", "[" * 100_000], "levels deep"),
            ([echo.type, "--data", "@/no/such/file"], "cannot read '/no/such/file'"),
            ([echo.type, "--data", '{"valeu": 1}'], "Did you mean 'value'"),
            ([add.type, "--cron", "@daily"], "needs the argument 'a'"),
            ([echo.type, "--at", "03/04/2031 09:00"], "ambiguous"),
            ([echo.type, "--at", ""], "not a time"),
            ([echo.type, "--in", "soon"], "not a duration"),
            ([echo.type, "--at", "09:00", "--in", "5m"], "not allowed with"),
            ([echo.type, "--cron", "61 * * * *"], "Bad minute '61'"),
            ([echo.type, "--cron", "0 0 0 * * *"], "--every"),
            ([echo.type, "--cron", ""], "5 fields"),
            ([echo.type, "--every", "0"], "at least"),
            ([echo.type, "--every", "1h", "--wait"], "runs once"),
            ([echo.type, "--every", "1h", "--name", " "], "name must be text"),
            (
                [echo.type, "--every", "1h", "--maximum-parallel-instances", "-1"],
                "maximum_parallel_instances",
            ),
            ([echo.type, "--tz", "Berlin"], "Did you mean 'Europe/Berlin'"),
            ([echo.type, "--attempts", "0"], "attempts cannot be 0"),
            ([echo.type, "--queue", "a,b"], "comma"),
        ],
    )
    def test_bad_input_gets_one_line_and_stores_nothing(self, schedule, arguments, cause):
        with pytest.raises(CommandError, match=cause) as refusal:
            schedule(*arguments)

        assert "\n" not in str(refusal.value)
        assert not any(model.objects.exists() for model in (WorkerTask, FutureTask, Job))

    def test_a_full_limit_refuses(self, schedule):
        schedule(echo.type, "--maximum-parallel-instances", "1")
        with pytest.raises(CommandError, match="limited to 1"):
            schedule(echo.type, "--maximum-parallel-instances", "1")
        assert WorkerTask.objects.count() == 1


@pytest.mark.once
class TestJobs:
    def test_a_job_is_created_kept_or_replaced(self, schedule):
        clock = ["--shell", "date", "--name", "clock", "--tz", "Asia/Tokyo"]
        created = schedule(*clock, "--cron", "0 3 * * *")
        assert "Created the job 'clock'" in created.out
        assert "03:00:00 Asia/Tokyo" in created.out
        assert "No beat is running" in created.err
        assert "Kept" in schedule(*clock, "--cron", "0 3 * * *").out

        replaced = json.loads(schedule(*clock, "--every", "15m", "--json").out)
        job = jobs.get(replaced["id"])
        assert (replaced["action"], job.version, job.schedule["kind"]) == ("replaced", 2, "every")
        assert datetime.fromisoformat(replaced["next_run_at"]) == job.next_run_at

    def test_a_job_with_no_name_replaces_no_other(self, schedule):
        for value in (1, 2, 1):
            schedule(echo.type, "--data", json.dumps({"value": value}), "--every", "1h")
        assert sorted(job.steps[0]["data"]["value"] for job in Job.objects.all()) == [1, 2]

    def test_a_job_that_is_maintained_elsewhere_is_left_alone(self, schedule):
        jobs.define("clock", steps=[jobs.Call(echo)], origin="settings")
        with pytest.raises(CommandError, match="maintained by settings"):
            schedule("--shell", "date", "--name", "clock", "--every", "1h")

    def test_a_replaced_job_says_that_it_is_still_inactive(self, schedule):
        jobs.define("clock", steps=[jobs.Call(echo)], is_active=False)
        assert "inactive" in schedule("--shell", "date", "--name", "clock", "--every", "1h").err

    def test_the_limits_of_a_job_count_its_own_runs(self, schedule):
        limits = ["--maximum-parallel-instances", "3", "--max-running", "2"]
        schedule("--shell", "date", "--name", "clock", "--every", "1h", *limits)
        job = jobs.get("clock")
        assert (job.max_parallel_runs, job.steps[0]["options"]) == (3, {"max_running": 2, "name": "clock"})


@pytest.mark.once
def test_wait_shows_the_outcome_and_exits_with_it(cluster, capsys):
    waiting = cluster.start("wait", [*MANAGE, "schedule_task", echo.type, "--wait"])
    waiting.wait_for_log("No worker is running")
    cluster.worker(concurrency=1)
    waiting.wait_for_log("succeeded")

    shell = cluster.manage("schedule_task", "--shell", "echo so far; exit 7", "--wait")
    assert shell.returncode == 7
    assert "so far\n" in shell.stdout

    call_command("schedule_task", add.type, "--data", '{"a": 1, "b": 2}', "--wait", "--json")
    report = json.loads(capsys.readouterr().out)
    assert (report["status"], report["result"]) == ("succeeded", 3)

    with pytest.raises(CommandError, match="ValueError: It broke"):
        call_command("schedule_task", fail.type, "--wait")


@pytest.mark.once
def test_ctrl_c_ends_the_wait_and_not_the_task(cluster):
    waiting = cluster.start("wait", [*MANAGE, "schedule_task", echo.type, "--wait"])
    waiting.wait_for_log("No worker is running")
    waiting.signal(signal.SIGINT)
    waiting.wait_for_log("goes on")
    assert WorkerTask.objects.count() == 1


@pytest.mark.once
def test_a_database_that_cannot_be_used_gets_one_line(cluster, tmp_path):
    unmigrated = cluster.manage("schedule_task", echo.type, env={"SCHEDULER_HOME": tmp_path})
    no_server = {"DATABASE_URL": f"postgres:///belfry?host={tmp_path}"}
    down = cluster.manage("schedule_task", echo.type, env=no_server)

    for result, cause in ((unmigrated, "Run the `migrate` command"), (down, "database is not available")):
        [line] = result.stderr.splitlines()
        assert result.returncode == 1
        assert cause in line
