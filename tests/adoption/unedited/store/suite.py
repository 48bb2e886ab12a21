from unittest import mock

from celery import chord
from celery.contrib.testing.worker import start_worker
from django.contrib.auth.models import Group, User
from django.db import transaction
from django.test import SimpleTestCase, TestCase, TransactionTestCase

from store.celery import add, app


def test_with_the_database_blocked():
    assert add.delay(1, 2).state == "PENDING"


class Calls:
    """What holds in every kind of test case."""

    def test_the_call_is_in_the_broker(self):
        app.control.purge()
        add.delay(1, 2)

        with app.connection_for_write() as broker:
            assert broker.default_channel.queue_declare("celery", passive=True).message_count == 1

    def test_mocks_of_celery_see_the_call(self):
        for name in (
            "celery.app.task.Task.apply_async",
            "celery.Celery.send_task",
            "kombu.Producer.publish",
        ):
            with mock.patch(name) as mocked:
                add.delay(1, 2)
            mocked.assert_called_once()

    def test_a_mock_of_on_commit_sees_nothing(self):
        with mock.patch("django.db.transaction.on_commit") as on_commit:
            add.delay(1, 2)

        on_commit.assert_not_called()


class WithDatabase(Calls):
    def test_query_count(self):
        with transaction.atomic(), self.assertNumQueries(1):
            User.objects.create(username="ann")
            add.delay(1, 2).revoke()
            chord([add.s(1, 2), add.s(3, 4)])(add.si(5, 6))

    def test_no_rows_are_there_at_first(self):
        assert not Group.objects.exists()


class Simple(Calls, SimpleTestCase):
    pass


class RolledBack(WithDatabase, TestCase):
    def test_commit_callbacks(self):
        with self.captureOnCommitCallbacks(execute=True) as callbacks:
            add.delay_on_commit(1, 2)
            add.delay(3, 4)

        assert len(callbacks) == 1


class OnAnotherDatabase(Calls, TestCase):
    databases = {"archive"}


class Committing(WithDatabase, TransactionTestCase):
    databases = {"default", "archive"}

    def test_a_worker_runs_the_call_of_an_open_transaction(self):
        with start_worker(app, perform_ping_check=False, shutdown_timeout=60), transaction.atomic():
            assert add.delay(2, 3).get(timeout=60) == 5
