"""Each wrong set-up is explained by a system check."""

import pytest
from celery import Celery, current_app
from django.core.checks import run_checks
from django.db import connection
from django.db.backends.postgresql.psycopg_any import IsolationLevel
from django_celery_beat.schedulers import DatabaseScheduler
from kombu.transport import memory

from tasks_app import checks, conf, jobs
from tasks_app.beat import Scheduler
from tasks_app.models import Beat
from tasks_app.schedules import Cron


class TheirScheduler(DatabaseScheduler):
    pass


class OwnScheduler(Scheduler):
    pass


class Mute(memory.Transport):
    """Like the SQLAlchemy transport, which needs a package that Belfry does not."""

    implements = memory.Transport.implements.extend(exchange_type=frozenset(["direct", "topic"]))


class ReplicaRouter:
    def db_for_read(self, model, **_):
        return "replica"


class NoMigrationRouter:
    def allow_migrate(self, db, app_label, **_):
        return app_label != "tasks_app"


def found():
    return {message.id: f"{message.msg} {message.hint}" for message in run_checks(tags=["belfry"])}


@pytest.fixture
def app(monkeypatch):
    app = Celery(set_as_current=False, fixups=[], broker="memory://")
    monkeypatch.setattr(checks, "app", app)
    return app


def test_a_right_set_up_is_silent(db):
    assert run_checks(tags=["belfry", "database"], databases=["default"]) == []


def about_beat():
    messages = run_checks(tags=["belfry", "database"], databases=["default"])
    return "".join(f"{each.msg} {each.hint}" for each in messages if each.id == "belfry.W001")


@pytest.fixture
def waiting_job(db):
    jobs.define("nightly", schedule=Cron("0 3 * * *"), steps=[jobs.Shell("true")])


@pytest.fixture
def use_scheduler(monkeypatch):
    return lambda name: monkeypatch.setitem(current_app.conf.changes, "CELERY_BEAT_SCHEDULER", name)


def test_another_beat_is_no_fault_until_a_job_waits(db, use_scheduler, settings):
    use_scheduler("celery.beat:PersistentScheduler")
    assert not about_beat()

    settings.SCHEDULER_CRON_TASKS = {"any": {}}
    assert "Jobs wait for Belfry's beat" in about_beat()

    Beat.objects.create(id="beside", host="here", pid=1)
    assert not about_beat()


@pytest.mark.parametrize("scheduler", ["celery.beat:PersistentScheduler", "django", DatabaseScheduler])
def test_our_beat_is_recommended_in_the_place_of_a_standard_one(waiting_job, use_scheduler, scheduler):
    use_scheduler(scheduler)
    assert "CELERY_BEAT_SCHEDULER = 'tasks_app.beat.Scheduler'" in about_beat()


@pytest.mark.parametrize("scheduler", ["no.such:Thing", TheirScheduler])
def test_a_project_keeps_a_scheduler_of_its_own(waiting_job, use_scheduler, scheduler):
    use_scheduler(scheduler)
    assert "Keep your beat, and run `celery beat --scheduler tasks_app.beat.JobScheduler`" in about_beat()
    assert "CELERY_BEAT_SCHEDULER" not in about_beat()


@pytest.mark.parametrize("scheduler", ["tasks_app.beat:Scheduler", OwnScheduler])
def test_other_ways_to_name_our_scheduler(waiting_job, use_scheduler, scheduler):
    use_scheduler(scheduler)
    assert not about_beat()


def test_an_unsupported_database(monkeypatch):
    monkeypatch.setattr(connection, "vendor", "mysql")
    assert "Use PostgreSQL" in found()["belfry.E002"]


@pytest.mark.postgres
def test_another_isolation_level(db, monkeypatch):
    with connection.cursor() as cursor:
        cursor.execute("SET LOCAL default_transaction_isolation = 'repeatable read'")
    [on_the_server] = run_checks(tags=["database"], databases=["default"])
    assert (on_the_server.id, "'repeatable read'" in on_the_server.hint) == ("belfry.E003", True)

    monkeypatch.setitem(connection.settings_dict["OPTIONS"], "isolation_level", IsolationLevel.SERIALIZABLE)
    assert "Remove 'isolation_level'" in found()["belfry.E003"]


@pytest.mark.postgres
@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
def test_migrate_refuses_a_database_that_cannot_hold_all_text(cluster, encoding):
    name = encoding.lower()
    cluster.postgres.execute(f"CREATE DATABASE {name} ENCODING {encoding} TEMPLATE template0")

    result = cluster.manage(
        "migrate", env={"DATABASE_URL": f"{cluster.postgres.url.rpartition('/')[0]}/{name}"}
    )

    assert result.returncode == 1
    assert f"(belfry.E008) The database's encoding is {encoding}." in result.stderr


@pytest.mark.parametrize("router", [ReplicaRouter(), NoMigrationRouter()])
def test_a_router_that_moves_belfry(settings, router):
    settings.DATABASE_ROUTERS = [router]
    assert "off the default database" in found()["belfry.E004"]


def test_time_zones_switched_off(settings):
    settings.USE_TZ = False
    assert "USE_TZ = True" in found()["belfry.E005"]


def test_every_bad_setting_is_named_once(settings):
    settings.INSTALLED_APPS = [*settings.INSTALLED_APPS]  # Django makes each app ready again.
    names = [name for name in conf.declared if name != "SCHEDULER_MIDDLEWARE"]  # That one stops the start.
    for name in names:
        setattr(settings, name, object())
    messages = [message.msg for message in run_checks(tags=["belfry"]) if message.id == "belfry.E006"]
    assert [message.split()[2] for message in messages] == list(names)


@pytest.mark.parametrize(
    ("transport", "expected"),
    [("redis", set()), ("pyamqp", set()), ("belfry", set()), (Mute, set()), ("pigeon", {"belfry.W002"})],
)
def test_any_broker_will_do_that_celery_can_load(app, transport, expected):
    app.conf.broker_transport = transport
    assert found().keys() == expected
