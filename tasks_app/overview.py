"""The first page: is it healthy, and if not, where to look. Each part is worked out only if it is shown."""

from collections.abc import Iterator
from datetime import timedelta
from functools import cached_property
from typing import NamedTuple

from django.http import HttpRequest

from tasks_app import conf, notifications, summaries
from tasks_app.engine import recurrence
from tasks_app.engine.gate import overrides
from tasks_app.models import Beat, FutureTask, Job, Notification, Worker
from tasks_app.operations import amounts, clock, states
from tasks_app.operations.accounts import access
from tasks_app.operations.amounts import Amount
from tasks_app.operations.monitoring import counts, diagnosis, health, statistics
from tasks_app.operations.reading import schedules
from tasks_app.templatetags.belfry_admin import list_url

ROWS = 6
SUMMARY_ROWS = 20


class Tile(NamedTuple):
    label: str
    value: Amount
    url: str
    is_bad: bool = False


class Overview:
    """`pages` names the models whose lists the user may open."""

    def __init__(self, request: HttpRequest, pages: set[str]) -> None:
        self.user = request.user
        self.pages = pages
        self.is_operator = access.is_operator(request.user)
        self.is_outsider = access.tenants(request.user) == []
        self.may_switch = "Queue" in pages and access.may(request.user, access.OPERATE)
        self.period, self.other_period = (
            ("day", "hour") if request.GET.get("period") == "day" else ("hour", "day")
        )
        self.now = clock.now()
        self.since = self.now - timedelta(days=1)
        self.suspension = recurrence.suspension()
        self.flower_url = conf.FLOWER_URL.value if self.is_operator else ""
        self.is_mail_configured = notifications.is_mail_configured()

    @cached_property
    def problems(self) -> list[str]:
        """The health check names jobs and queues, so it is for operators who may see them."""
        return [*diagnosis.absences(), *health.check()]

    @property
    def sees_health(self) -> bool:
        return access.may_monitor(self.user) and "Queue" in self.pages

    @cached_property
    def queues(self) -> list[counts.QueueState]:
        return counts.queue_states(self.since) if "Queue" in self.pages else []

    @cached_property
    def paused_types(self) -> list[str]:
        return overrides.paused_types() if "TaskRun" in self.pages else []

    @cached_property
    def unserved(self) -> list[str]:
        return [each.name for each in self.queues if each.waiting.number and not each.workers]

    def tiles(self) -> list[Tile]:
        tiles = []
        if self.queues:
            waiting, running, failed = (
                amounts.total([getattr(each, part) for each in self.queues])
                for part in ("waiting", "running", "failed")
            )
            failures = list_url("taskrun", outcome="failures", since=self.since.isoformat())
            tiles += [
                Tile("Waiting", waiting, list_url("workertask", state="waiting")),
                Tile("Running", running, list_url("workertask", state="running")),
                Tile("Failed in 24 hours", failed, failures, is_bad=True),
            ]
        if "FutureTask" in self.pages:
            tiles.append(Tile("For later", amounts.capped(FutureTask.objects.all()), list_url("futuretask")))
        if "Job" in self.pages:
            failing = access.visible(self.user, Job.objects.filter(states.JOBS["failing"].rows))
            tiles.append(
                Tile("Failing jobs", amounts.capped(failing), list_url("job", state="failing"), is_bad=True)
            )
        if "Notification" in self.pages:
            unread = access.visible(self.user, Notification.objects.unread())
            tiles.append(
                Tile("Unread notifications", amounts.capped(unread), list_url("notification", read="no"))
            )
        return tiles

    @cached_property
    def stretches(self) -> list[statistics.Stretch]:
        return statistics.over_time(statistics.Period[self.period.upper()])

    def workers(self) -> list[tuple[Worker, int]]:
        shown, tasks = Worker.objects.order_by("-last_seen")[:50], counts.tasks_by_worker()
        return [(worker, tasks[worker.pk]) for worker in sorted(shown, key=lambda each: each.pk)]

    def beats(self) -> list[Beat]:
        return list(Beat.objects.order_by("id")[:50])

    def coming(self) -> list[schedules.Entry]:
        return schedules.coming(self.user, ROWS)

    def tables(self) -> Iterator[tuple[summaries.Table, list[list[str | int]], Amount]]:
        for table in summaries.everything(SUMMARY_ROWS, amounts.COUNT_CAP):
            cells = [[row[column["key"]] for column in table["columns"]] for row in table["rows"]]
            yield table, cells, Amount.up_to_cap(table["left_out"])

    @property
    def sees_summaries(self) -> bool:
        return self.is_operator and {"Job", "WorkerTask", "FutureTask"} <= self.pages
