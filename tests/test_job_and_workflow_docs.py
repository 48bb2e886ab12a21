"""The examples on the pages about jobs and workflows, run as they are written."""

import re
import sys
from datetime import UTC, datetime, timedelta
from types import ModuleType

import pytest
from django.core.management import call_command

from tasks_app import jobs
from tasks_app.core import registry
from tasks_app.models import Job, Notification
from tasks_app.testing import advance, run_due
from tasks_app.workflows import steps
from tests.support.cluster import ROOT
from tests.test_docs import blocks

pytestmark = pytest.mark.once


@pytest.fixture(autouse=True)
def forget_what_the_examples_declare(db, monkeypatch):
    monkeypatch.setattr(registry, "_types", dict(registry._types))
    known = set(steps.plans)
    yield
    for name in steps.plans.keys() - known:
        del steps.plans[name]


def execute(*examples, names=None):
    names = names or {"__name__": "manual"}
    exec("\n".join(examples), names)
    return names


def test_a_workflow_waits_for_its_payment():
    declare, start, pay, collect, _saga, schedule = blocks("docs/workflows.md", "python")
    names = execute(declare, start)
    unpaid = names["checkout"].start({"order": 43})
    run_due()
    execute(pay, pay, names=names)
    advance("15d")

    execute(collect, schedule, names=names)
    assert unpaid.wait(0) == "unpaid"
    assert jobs.get("standing order").next_run_at.weekday() == 0


@pytest.fixture
def saga():
    declare, *_, saga, _schedule = blocks("docs/workflows.md", "python")
    return execute(declare, saga)


def test_a_saga_is_undone_in_reverse(saga, capsys):
    [printed] = blocks("docs/workflows.md", "text")
    run = saga["book_trip"].start({"trip": 7}, key=7)
    run_due(allow_failures=True)
    assert (capsys.readouterr().out, run.status) == (printed, "failed")

    run.resume()
    run_due(allow_failures=True)
    assert capsys.readouterr().out == printed


def test_what_the_operator_sees_when_an_undo_fails(saga, capsys, admin_client):
    [printed] = blocks("docs/workflows.md", "text")
    working, tries = saga["cancel_hotel"], []

    def cancel_hotel(trip, result):
        tries.append(result)
        raise ConnectionError("The hotel is down.")

    saga["cancel_hotel"] = cancel_hotel
    run = saga["book_trip"].start({"trip": 7}, key=7)
    advance("1h", allow_failures=True)

    before = capsys.readouterr().out
    assert (before, tries, run.status) == ("Booked the flight\nBooked the hotel\n", ["HO-17"] * 3, "failed")
    declined, undo = Notification.objects.order_by("id")
    assert "The card was declined." in declined.body
    assert "The hotel is down." in undo.body
    assert "undo failed" in admin_client.get("/admin/tasks_app/workflowrun/").text
    address = f"/admin/tasks_app/workflowrun/{run.run.pk}/change/"
    page = admin_client.get(address).text
    assert "The hotel is down." in page[: page.index("It is not wholly undone")]
    assert "being undone because of: " in page

    saga["cancel_hotel"] = working
    saga["book_trip"].get(7).resume()
    run_due()
    assert (before + capsys.readouterr().out, run.status) == (printed, "failed")
    assert "It has been undone:" in admin_client.get(address).text


def test_the_page_on_jobs(tmp_path, capsys):
    define, *others = blocks("docs/jobs.md", "python")
    names = execute(define, "define_jobs()", "define_jobs()")
    execute(*others, names=names)

    assert len(names["backfill"].slots) == 7
    assert jobs.get("nightly").version == 3
    assert [job.schedule["kind"] for job in Job.objects.all()].count("after") == 4
    call_command("jobs", "export")
    (tmp_path / "jobs.json").write_text(capsys.readouterr().out)
    call_command("jobs", "load", str(tmp_path / "jobs.json"))
    assert jobs.get("nightly").version == 3


@pytest.mark.parametrize("is_late", [False, True])
def test_the_report_waits_for_both_imports_and_for_its_time(is_late):
    define, *others = blocks("docs/jobs.md", "python")
    [example] = [block for block in others if "morning report" in block]
    names = execute(define, "from tasks_app.schedules import After", re.sub(r'"\w+\.sh"', '"true"', example))
    weekdays, now = names["weekdays"], datetime.now(UTC)
    slot = weekdays.previous(now - timedelta(days=1)) if is_late else weekdays.next_after(now)

    def reports(runs):
        return [run for run in runs if run.type == "manual.send_report"]

    jobs.run("import sales", slot=slot)
    assert [run.status for run in run_due()] == ["succeeded"]
    jobs.run("import stock", slot=slot)
    if is_late:
        assert len(reports(run_due())) == 1
    else:
        assert not reports(run_due())
        assert not reports(advance(slot + timedelta(minutes=89)))
        assert len(reports(advance("2m"))) == 1


def test_the_test_of_a_workflow_that_fails(monkeypatch):
    declare, test = [block for block in blocks("docs/testing.md", "python") if block.startswith("# shop/")]
    shop, tasks = ModuleType("shop"), ModuleType("shop.tasks")
    shop.tasks = tasks
    monkeypatch.setitem(sys.modules, "shop", shop)
    monkeypatch.setitem(sys.modules, "shop.tasks", tasks)
    functions = [f"def {name}(order): ..." for name in ("reserve", "release", "charge", "refund", "ship")]
    execute(*functions, declare, names=vars(tasks))

    execute(test)["FulfilTests"]().test_an_order_that_cannot_ship_is_undone()


def test_the_page_on_steps(tmp_path):
    examples = [example for example in blocks("docs/steps.md", "python") if "define_agent" not in example]
    names = execute(*examples)
    assert len(jobs.get("nightly").steps) == 5

    jobs.define("arrival", steps=[names["ExpectFile"](str(tmp_path))])
    jobs.run("arrival")
    assert [run.output for run in run_due()] == ["It is there."]


def test_the_page_on_schedules():
    names = execute(*blocks("docs/schedules.md", "python"))
    introduction = (ROOT / "docs/schedules.md").read_text().partition("```")[0]
    schedules = [eval(cell, names) for cell in re.findall(r"\| `(.*)` \|", introduction)]

    assert len({schedule.describe() for schedule in schedules}) == 8
    assert names["nightly"].describe() == "At 02:30 every day (Europe/Berlin)"
    night = datetime(2027, 3, 28, tzinfo=UTC)
    assert names["nightly"].next_after(night) == night.replace(hour=1)
