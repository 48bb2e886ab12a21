"""What the project had before Belfry must go on working, and neither it nor its broker may stop the tasks."""

from datetime import datetime
from uuid import uuid4

from django.contrib.auth.models import User
from django.db import transaction
from django_celery_beat.models import IntervalSchedule, PeriodicTask

from tasks_app.models import TaskRun
from tests.sample.campaign_project import tick, welcome
from tests.support import journal

CUSTOMERS = User.objects.filter(last_name="a customer")


def add_schedule():
    each_second = IntervalSchedule.objects.create(every=1, period="seconds")
    PeriodicTask.objects.create(name="tick", task=tick.name, interval=each_second)


def end_schedule():
    row = PeriodicTask.objects.get(name="tick")
    row.enabled = False
    row.save()


def sign_up():
    """One transaction of the project's. A part of it is rolled back, and the rest commits."""

    def add_customer():
        welcome.delay(User.objects.create(username=uuid4().hex, last_name="a customer").username)

    with transaction.atomic():
        add_customer()
        with transaction.atomic():
            add_customer()
            transaction.set_rollback(True)
        add_customer()


def happened():
    return {"a transaction of the project's": CUSTOMERS.exists()}


def split_transactions():
    """A customer is on record if and only if its call ran, and that call saw it."""
    welcomed = {(entry.username, entry.is_known) for entry in journal.entries("welcomed")}
    return [*welcomed ^ {(customer.username, True) for customer in CUSTOMERS.all()}]


def stopped_schedules(since):
    return [] if TaskRun.objects.filter(type=tick.name, finished_at__gte=since).exists() else [tick.name]


def calls_that_were_not_stored():
    started = {entry.call.partition(",")[0] for entry in journal.entries("celery start")}
    stored = TaskRun.objects.exclude(external_id=None).exclude(status="forwarded")
    return [*started - {*stored.values_list("external_id", flat=True)}]


def ran_a_task(began, ended):
    """Whether one was both enqueued and run between these times."""
    runs = TaskRun.objects.filter(finished_at__range=(began, ended), create_time__gte=began)
    return runs.filter(status="succeeded").exists()


def standstills_without_the_broker():
    periods = [(entry.began, entry.ended) for entry in journal.entries("broker away")]
    return [period for period in periods if not ran_a_task(*map(datetime.fromisoformat, period))]


def ran_beside_a_receiver(began, ended):
    """Whether a process began the step of a job while one of its own receivers was busy."""
    busy = [entry for entry in journal.entries("slow receiver") if began <= entry.began <= ended]
    steps = [entry for entry in journal.entries("job step") + journal.entries("slot") if entry.at >= began]
    return any(step.pid == each.pid and each.began < step.at < each.at for each in busy for step in steps)


def standstills_behind_receivers():
    periods = [(entry.began, entry.at) for entry in journal.entries("receivers were slow")]
    return [period for period in periods if not ran_beside_a_receiver(*period)]
