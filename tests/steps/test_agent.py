from datetime import timedelta

import pytest
from django.contrib.auth.models import Group, User
from django.utils import timezone

from tasks_app import jobs
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.steps.agent import _AgentRun
from tasks_app.models import AgentCursor, Tenant, Worker
from tasks_app.schedules import Cron, Manual
from tests.sample.step_kinds import visit
from tests.support import journal

OLD = {"date_joined": "older than 30 days"}


def users(*ages):
    now = timezone.now()
    return [User.objects.create(username=f"u{age}", date_joined=now - timedelta(days=age)) for age in ages]


def names(rows):
    return [row.username for row in rows]


def test_an_update_reaches_the_matches_and_no_others(run_step):
    users(29, 31, 32, 33)
    changes = {"is_active": False, "last_login": "now", "first_name": "now"}
    spared = {"username": "u32", "is_staff": True}
    began = timezone.now() - timedelta(seconds=1)
    run = run_step(jobs.GenericAgent("auth.User", OLD, "update", changes=changes, exclude=spared))
    assert run.result == {"handled": 2}
    changed = User.objects.filter(is_active=False, first_name="now", last_login__gte=began)
    assert names(changed.order_by("pk")) == ["u31", "u33"]


@pytest.mark.parametrize(
    ("criteria", "expected"),
    [
        (OLD, ["u40"]),
        ({"date_joined": " Newer than  1 week"}, ["u-3", "u1"]),
        ({"date_joined__range": ["20d ago", "now"]}, ["u1", "u10"]),
        ({"date_joined__gt": "in 2 days"}, ["u-3"]),
        ({"date_joined__date__lt": "5 days ago"}, ["u10", "u40"]),
        ({"groups__name__startswith": "g"}, ["u1"]),
    ],
)
def test_a_preview_shows_each_match_once_and_changes_nothing(db, criteria, expected):
    users(-3, 1, 10, 40)[1].groups.set([Group.objects.create(name=name) for name in ("g1", "g2")])
    agent = jobs.GenericAgent("auth.User", criteria, "delete")
    assert (agent.preview().count, names(agent.preview().rows)) == (len(expected), expected)
    assert names(agent.preview(limit=1).rows) == expected[:1]
    assert User.objects.count() == 4


def test_capped_runs_take_turns_over_rows_that_go_on_matching(run_step):
    keys = [user.pk for user in users(*range(31, 38))]
    agent = jobs.GenericAgent(
        "auth.User", OLD, "call", task=visit.type, arguments={"label": "x"}, limit=3, chunk_size=2
    )
    for _ in range(3):
        run = run_step(agent)
    assert [(entry.pk, entry.label) for entry in journal.entries("visit")] == [
        (key, "x") for key in keys + keys[:2]
    ]
    assert run.output == "Handled 3 of the matching rows.\nThe next run goes on with the others.\n"


def test_deleting_goes_on_until_nothing_is_left(run_step):
    users(1, *range(31, 36))
    agent = jobs.GenericAgent("auth.User", OLD, "delete", limit=2, pause=0.001)
    assert [run_step(agent).result["handled"] for _ in range(4)] == [2, 2, 1, 0]
    assert names(User.objects.all()) == ["u1"]
    assert not AgentCursor.objects.exists()


def test_a_protected_row_is_reported_and_holds_up_no_other(run_step):
    tenants = [Tenant.objects.create(name=f"t{number}") for number in range(4)]
    jobs.define("protector", steps=[jobs.Shell("true")], tenant=tenants[0])
    agent = jobs.GenericAgent("tasks_app.Tenant", {"name__startswith": "t"}, "delete", limit=2)
    assert f"refused 1 of the rows. The first is {tenants[0].pk}: Cannot delete" in run_step(agent).error
    assert run_step(agent).status == "succeeded"
    assert list(Tenant.objects.all()) == tenants[:1]


def test_a_row_that_stops_matching_after_it_was_found_is_spared(run_step, monkeypatch):
    users(31, 32)
    handle = _AgentRun._handle

    def rejuvenate_and_handle(sweep, keys):
        User.objects.filter(username="u32").update(date_joined=timezone.now())
        handle(sweep, keys)

    monkeypatch.setattr(_AgentRun, "_handle", rejuvenate_and_handle)
    assert run_step(jobs.GenericAgent("auth.User", OLD, "delete")).result == {"handled": 1}
    assert names(User.objects.all()) == ["u32"]


@pytest.mark.once
def test_an_agent_is_scheduled_by_three_lists(db):
    rule = {"model": "auth.User", "criteria": OLD, "action": "delete"}
    job = jobs.define_agent("a", minutes=[40, 5], hours=[8], weekdays=[0, 4], tz="UTC", queue="q", **rule)
    assert job.schedule == Cron("5,40 8 * * 4,7", "UTC").to_json()
    assert (job.steps, job.options) == ([jobs.GenericAgent(**rule).to_json()], {"queue": "q"})
    assert jobs.define_agent("a", minutes=[0], hours=[], weekdays=[1], **rule).schedule == Manual().to_json()
    with pytest.raises(InvalidInput, match="weekdays"):
        jobs.define_agent("a", minutes=[0], hours=[0], weekdays=[7], **rule)


@pytest.mark.once
@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"criteria": {}}, "no criteria"),
        ({"model": "auth.Usr"}, "Did you mean 'auth.User'"),
        ({"criteria": {"usernme": "a"}}, "Did you mean 'username'"),
        ({"criteria": {"username__like": "a"}}, "Unsupported lookup 'like'"),
        ({"criteria": {"pk__in": "123"}}, "needs a list"),
        ({"criteria": {"last_login__isnull": "false"}}, "True or False"),
        ({"criteria": {"date_joined__lt": "a while ago"}}, "not a duration"),
        ({"criteria": {"date_joined__lt": "soon"}}, "do not fit auth.User"),
        ({"changes": {"is_active": False}}, "no other action takes them"),
        ({"action": "update"}, "needs `changes`"),
        ({"action": "update", "changes": {"id": 1}}, "cannot change 'id'"),
        ({"action": "update", "changes": {"groups__name": "a"}}, "cannot change"),
        ({"action": "update", "changes": {"is_active": "perhaps"}}, "cannot be 'perhaps'"),
        ({"action": "update", "changes": {"is_active": None}}, "cannot be null"),
        ({"action": "call", "task": "tests.sample.basics.add"}, "no argument 'pk'"),
        ({"limit": 0}, "limit"),
    ],
)
def test_a_rule_that_cannot_work_is_refused_when_it_is_written(db, rule, message):
    with pytest.raises(InvalidInput, match=message):
        jobs.define_agent("a", **{"model": "auth.User", "criteria": OLD, "action": "delete", **rule})


@pytest.mark.once
@pytest.mark.parametrize(
    ("timing", "message"),
    [
        ({"minutes": 0, "hours": [8], "weekdays": [1]}, "minutes are a list"),
        ({"minutes": [0], "hours": "15", "weekdays": [1]}, "hours are a list"),
        ({"schedule": "0 3 * * *", "tz": "Asia/Tokyo"}, "either a schedule"),
    ],
)
def test_timing_that_would_be_misread_is_refused(db, timing, message):
    with pytest.raises(InvalidInput, match=message):
        jobs.define_agent("agent", model="auth.Group", criteria={"name": "x"}, action="delete", **timing)


@pytest.mark.once
@pytest.mark.parametrize("criteria", [{"date_joined": "older than 30"}, {"date_joined__lt": "1.5 ago"}])
def test_an_age_without_a_unit_is_refused(db, criteria):
    with pytest.raises(InvalidInput, match="needs a unit"):
        jobs.define_agent("agent", model="auth.User", criteria=criteria, action="delete")


@pytest.mark.parametrize(
    "fields",
    [
        {"exclude": {"username": ["a", "b"]}},
        {"exclude": {"username__iexact": ["a", "b"]}},
        {"exclude": {"username__in": [["a", "b"]]}},
        {"exclude": {"groups__name": {"a": 1}}},
        {"exclude": {"groups": [1, 2]}},
        {"criteria": {"username__contains": ["a"]}},
        {"changes": {"first_name": ["a"]}},
    ],
)
def test_a_list_is_refused_where_one_value_belongs(db, fields):
    usual = {"criteria": OLD, "action": "update", "changes": {"is_active": False}}
    with pytest.raises(InvalidInput, match="takes one value"):
        jobs.GenericAgent("auth.User", **usual | fields).check()


def test_a_json_column_may_be_compared_with_a_list(db):
    Worker.objects.create(id="mailer", host="host", pid=1, queues=["a", "b"])
    assert jobs.GenericAgent("tasks_app.Worker", {"queues": ["a", "b"]}, "delete").preview().count == 1
