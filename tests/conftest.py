import pytest
from django.apps import apps
from django.core.management import call_command
from django.db import connection, connections, transaction
from django.test import TransactionTestCase
from hypothesis.internal.conjecture import providers

from tasks_app.celery import durability
from tasks_app.core import features
from tasks_app.core.celery_internals import project_app
from tasks_app.engine.database.connection import close_idle
from tests.support import journal
from tests.support.cluster import Cluster
from tests.support.plugin import BACKEND
from tests.support.servers import HOST, Nats, Smtp, Webhook

FILLED_BY_MIGRATE = {"auth_permission", "django_content_type"}
SHOWN_LOG_LENGTH = 20_000

features.load()  # So that no test depends on whether an earlier one has needed them.
durability.is_asked_by_test = True  # These tests are about stored calls, unlike those of a project.


@pytest.fixture(scope="session")
def backend(pytestconfig):
    """The run's back end: its `name`, its `home` folder, and its `postgres` and `redis` or None."""
    return pytestconfig.stash[BACKEND]


@pytest.fixture(scope="session")
def django_db_setup(backend, django_test_environment, django_db_blocker):
    """Use the configured database itself, since other processes have to see it too."""
    backend.start()
    with django_db_blocker.unblock():
        call_command("migrate", run_syncdb=True, verbosity=0)
        delete_all_rows()  # The groups, so that the first test begins as all others do.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TransactionTestCase, "_fixture_teardown", lambda case: delete_all_rows())
        yield
    with django_db_blocker.unblock():
        connections.close_all()


def delete_all_rows():
    """Many times quicker than Django's flush, which truncates and then makes every permission again."""
    tables = {model._meta.db_table for model in apps.get_models(include_auto_created=True)}
    with transaction.atomic(), connection.cursor() as cursor:
        for table in sorted(tables.intersection(connection.introspection.table_names()) - FILLED_BY_MIGRATE):
            cursor.execute(f"DELETE FROM {connection.ops.quote_name(table)}")


@pytest.fixture(scope="session", autouse=True)
def same_examples_in_every_run():
    """Even when seeded, Hypothesis draws on the constants of whichever modules earlier tests imported."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(providers, "_get_local_constants", providers.Constants)
        yield


@pytest.fixture(autouse=True)
def fresh_engine_connections():
    """An earlier test may have cut those that this process keeps."""
    close_idle()


@pytest.fixture(autouse=True)
def empty_file_broker(backend):
    """Its messages are in a file of their own, so no rollback and no flush removes an earlier test's."""
    backend.empty_file_broker()


@pytest.fixture(autouse=True)
def empty_journal():
    journal.clear()


@pytest.fixture(autouse=True)
def result_backend():
    """Celery keeps the first that it chooses, which is none in a test that switches stored calls off."""
    return project_app().backend


@pytest.fixture
def cluster(transactional_db, backend, tmp_path_factory):
    backend.empty_broker()
    cluster = Cluster(backend, tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.close()
    backend.start()
    connections.close_all()  # The test may have cut them.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (cluster := (getattr(item, "funcargs", None) or {}).get("cluster")):
        report.sections += [(each.log_path.name, each.log[-SHOWN_LOG_LENGTH:]) for each in cluster.processes]
    return report


@pytest.fixture
def smtp(settings, monkeypatch):
    """A mail server, which this process and any that are started later send to."""
    with Smtp() as server:
        settings.EMAIL_BACKEND = "django.core.mail.backends.smtp.EmailBackend"
        settings.EMAIL_HOST, settings.EMAIL_PORT = HOST, server.port
        monkeypatch.setenv("EMAIL_URL", server.url)
        yield server


@pytest.fixture
def webhook():
    with Webhook() as server:
        yield server


@pytest.fixture
def nats(settings, monkeypatch):
    """A NATS server, which this process and any that are started later know as NATS_URL."""
    with Nats() as server:
        settings.NATS_URL = server.url
        monkeypatch.setenv("NATS_URL", server.url)
        yield server
