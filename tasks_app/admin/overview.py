"""The first page: is it healthy, and if not, where to look. Each part is worked out only if it is shown."""

from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import urlencode

from django.http import HttpRequest

from tasks_app import conf, notifications, summaries
from tasks_app.admin import access, services, traffic, wording
from tasks_app.admin.columns import list_url
from tasks_app.admin.lists import COUNT_CAP, capped_count
from tasks_app.admin.traffic import Bar, Tally
from tasks_app.engine import recurrence
from tasks_app.models import Beat, FutureTask, Job, JobRun, Notification, RecurrentTask, Worker
from tasks_app.models.jobs import JOB
from tasks_app.operations import clock, health

ROWS = 6
SUMMARY_ROWS = 20
# The width of a bar, and how many there are.
PERIODS = {"hour": (timedelta(minutes=1), 60), "day": (timedelta(minutes=30), 48)}


class Tile(NamedTuple):
    label: str
    value: Tally
    url: str
    is_bad: bool = False


class Chart(NamedTuple):
    title: str
    style: str
    bars: list[tuple[Bar, str]]
    total: Tally
    peak: int
    url: str
    share: str = ""  # Of all attempts.


class Overview:
    """`pages` names the models whose lists the user may open."""

    def __init__(self, request: HttpRequest, pages: set[str]) -> None:
        self.request = request
        self.pages = pages
        self.is_operator = access.is_operator(request)
        self.is_outsider = access.tenants(request) == []
        self.may_switch = "Queue" in pages and access.may(request, access.OPERATE)
        self.period = "day" if request.GET.get("period") == "day" else "hour"
        self.now = clock.now()
        self.since = self.now - timedelta(days=1)
        self.suspension = recurrence.suspension()
        self.flower_url = conf.FLOWER_URL.value if self.is_operator else ""
        self.is_mail_configured = notifications.is_mail_configured()

    @cached_property
    def problems(self) -> list[str]:
        """The health check names jobs and queues, so it is for operators who may see them."""
        return health.check()

    @property
    def sees_health(self) -> bool:
        return self.is_operator and {"Job", "Queue"} <= self.pages

    @cached_property
    def queues(self) -> list[traffic.QueueState]:
        return traffic.queue_states(self.since) if "Queue" in self.pages else []

    @cached_property
    def unserved(self) -> list[str]:
        return [each.name for each in self.queues if each.waiting.number and not each.workers]

    def tiles(self) -> list[Tile]:
        tiles = []
        if self.queues:
            waiting, running, failed = (
                traffic.total([getattr(each, part) for each in self.queues])
                for part in ("waiting", "running", "failed")
            )
            failures = list_url("taskrun", outcome="failures", since=self.since.isoformat())
            tiles += [
                Tile("Waiting", waiting, list_url("workertask", state="waiting")),
                Tile("Running", running, list_url("workertask", state="running")),
                Tile("Failed in 24 hours", failed, failures, is_bad=True),
            ]
        if "FutureTask" in self.pages:
            tiles.append(Tile("For later", _tally(FutureTask.objects.all()), list_url("futuretask")))
        if "Job" in self.pages:
            failing = self._jobs.filter(is_active=True, last_status=JobRun.Status.FAILED)
            tiles.append(Tile("Failing jobs", _tally(failing), list_url("job", state="failing"), is_bad=True))
        if "Notification" in self.pages:
            unread = Notification.objects.visible_to(self.request.user).unread()
            tiles.append(Tile("Unread notifications", _tally(unread), list_url("notification", read="no")))
        return tiles

    def charts(self) -> list[Chart]:
        finished, failed = traffic.bars(self.now, *PERIODS[self.period])
        throughput = _chart("Throughput", "succeeded", finished)
        failures = _chart("Failures", "failed", failed, outcome="failures")
        if failures.total.number and not failures.total.is_capped:
            failures = failures._replace(share=f"{failures.total.number / throughput.total.number:.2%}")
        return [throughput, failures]

    def workers(self) -> list[tuple[Worker, str]]:
        shown = list(Worker.objects.order_by("-last_seen")[:50])
        services.count_tasks(shown)
        return [(worker, services.state(worker)) for worker in sorted(shown, key=lambda each: each.pk)]

    def beats(self) -> list[tuple[Beat, str]]:
        return [(beat, services.state(beat)) for beat in Beat.objects.order_by("id")[:50]]

    def coming(self) -> list[tuple[Job, str]]:
        bookmarks = RecurrentTask.objects.filter(owner_kind=JOB, next_execution_time__isnull=False)
        if not self.is_operator:
            bookmarks = bookmarks.filter(owner_id__in=self._jobs.values("id"))
        first = list(bookmarks.order_by("next_execution_time").values_list("owner_id", flat=True)[:ROWS])
        soonest = self._jobs.filter(id__in=first).with_next_run().order_by("next_run_at", "name")
        return [(job, wording.schedule(job.schedule)) for job in soonest]

    def summaries(self) -> list[tuple[Any, list[list[str]]]]:
        """Asked for by a link, since they count whole tables."""
        tables = summaries.everything(SUMMARY_ROWS)
        return [
            (each, [[row[column["key"]] for column in each["columns"]] for row in each["rows"]])
            for each in tables
        ]

    @property
    def sees_summaries(self) -> bool:
        return self.is_operator and {"Job", "WorkerTask", "FutureTask"} <= self.pages

    @cached_property
    def _jobs(self) -> Any:
        return Job.objects.visible_to(self.request.user)


def _tally(rows: Any) -> Tally:
    count = capped_count(rows)
    return Tally(count, count == COUNT_CAP)


def _chart(title: str, style: str, bars: list[Bar], **filters: str) -> Chart:
    runs = list_url("taskrun")
    linked = [
        (
            bar,
            f"{runs}?{urlencode({**filters, 'since': bar.start.isoformat(), 'before': bar.end.isoformat()})}",
        )
        for bar in bars
    ]
    total = traffic.total([Tally(bar.runs, not bar.is_exact) for bar in bars])
    url = list_url("taskrun", **filters, since=bars[0].start.isoformat())
    return Chart(title, style, linked, total, max(bar.runs for bar in bars), url)
