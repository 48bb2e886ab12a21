"""Open every admin page and call the control API beside 5 million runs, a million tasks and 100,000 jobs."""

import statistics
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from ..figures import Figure, Measure, Target
from ..lab import Lab

PAGE = Measure("Open the slowest admin page", "ms", (Target(300),))
CALL = Measure("Answer the slowest control API call", "ms", (Target(300),))

REPEATS = 3
# Far above the ids of the real rows that are copied.
FIRST_COPY = 10**9
QUEUE = "CASE n % 4 WHEN 0 THEN 'default' ELSE 'queue' || n % 4 END"
LISTS = {
    "": ["period=day", "summaries"],
    "job/": ["q=absent", "q=job", "state=failing", "state=running", "state=inactive", "tenant=acme", "p=200"],
    "jobrun/": ["q=absent", "status=failed", "status=skipped", "status=unfinished", "job={job}", "p=200"],
    "workertask/": [
        "q=absent",
        "q=1",
        "state=running",
        "state=held",
        "state=waiting&queue=queue1",
        "queue=absent",
    ],
    "futuretask/": ["q=absent", "queue=absent"],
    "taskrun/": [
        "q=absent",
        "q=1",
        "outcome=failures",
        "outcome=failures&queue=absent",
        "outcome=lost",
        "p=200",
    ],
    "notification/": ["q=absent", "read=no", "mail=refused"],
    "recurrenttask/": ["q=absent"],
}
OTHER_PAGES = [
    *("queue/", "worker/", "beat/", "tenant/", "tenant/add/", "workflowrun/", "apitoken/", "job/actions/"),
    *("job/add/", "job/add/agent/", "workertask/add/"),
    *("job/{job}/change/", "job/{job}/edit/", "job/{job}/history/", "job/{job}/delete/"),
    *("jobrun/{jobrun}/change/", "workertask/{workertask}/change/", "futuretask/{futuretask}/change/"),
    *("taskrun/{taskrun}/change/", "notification/{notification}/change/"),
]
MEMBERS_PAGES = ["", "job/", "jobrun/", "jobrun/?status=failed", "notification/"]
ACTIONS = ["status", "deactivate", "activate", "run", "suspend", "resume"]


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry"):
        with lab.site(system) as site:
            ids = site.call(fill, lab.scaled(1_000_000))
            for measure, visit in (PAGE, open_pages), (CALL, call_the_api):
                times = site.call(visit, ids)
                for name in sorted(times, key=times.__getitem__)[-5:]:
                    print(f"{times[name]:6.0f} ms  {name}", file=sys.stderr)
                yield measure.of("belfry", max(times.values()))


def fill(million: int) -> dict[str, int]:
    """Return the id of a real row of each model. The runs are of the last day; one in fifty failed."""
    from django.contrib.auth.models import Permission, User
    from django.db import connection

    from tasks_app import jobs, models, testing
    from tasks_app.tasks import hello

    from ._rows import multiply

    User.objects.create_superuser("operator")
    member = User.objects.create_user("member", is_staff=True)
    member.user_permissions.set(Permission.objects.filter(codename__startswith="view_"))
    models.Tenant.objects.create(name="acme").members.add(member)
    job = jobs.define("first", schedule="0 3 * * *", steps=[jobs.Shell("exit 1")])
    jobs.run(job)
    testing.run_due(allow_failures=True)
    hello.enqueue()
    hello.using(run_after=timedelta(days=1)).enqueue()
    kinds = [models.JobRun, models.TaskRun, models.WorkerTask, models.FutureTask, models.Notification]
    ids = {kind.__name__.lower(): kind.objects.get().pk for kind in kinds} | {"job": job.pk}

    count = max(million // 10, 1)
    copies = jobs.define_many(
        {
            "name": f"job {n}",
            "schedule": f"{n % 60} 3 * * *",
            "steps": job.steps,
            "tenant": None if n % 100 else "acme",
        }
        for n in range(count)
    )
    status = "CASE n % 50 WHEN 0 THEN 'failed' ELSE 'succeeded' END"
    moment = f"now() - interval '1 day' * (1 - n / {5 * million}.0)"
    unowned = {"owner_kind": "NULL", "owner_id": "NULL", "traceback": "''"}
    task_id = f"{2 * FIRST_COPY} + n"
    multiply(
        models.TaskRun,
        5 * million,
        task_id=task_id,
        status=status,
        finished_at=moment,
        queue=QUEUE,
        **unowned,
    )
    multiply(models.JobRun, million, job_id=f"{copies[0].pk} + n % {count}", status=status)
    multiply(models.WorkerTask, million, queue=QUEUE)
    multiply(models.FutureTask, count, id=f"{FIRST_COPY} + n")
    multiply(models.Notification, count)
    with connection.cursor() as cursor:
        cursor.execute("VACUUM ANALYZE")
        cursor.execute("CHECKPOINT")
    return ids


def open_pages(ids: dict[str, int]) -> dict[str, float]:
    from django.contrib.auth.models import User

    from tasks_app.admin.lists import COUNT_CAP
    from tasks_app.models import Job

    pages = [
        *LISTS,
        *(f"{path}?{query}" for path, queries in LISTS.items() for query in queries),
        *OTHER_PAGES,
    ]
    if Job.objects.count() < COUNT_CAP:
        pages = [page for page in pages if not page.endswith("p=200")]
    times = {}
    for username, paths in ("operator", pages), ("member", MEMBERS_PAGES):
        client = _client()
        client.force_login(User.objects.get(username=username))
        for path in paths:
            url = "/admin/tasks_app/" + path.format(**ids)
            times[f"{url} as {username}"] = _milliseconds(client, url)
    return times


def call_the_api(ids: dict[str, int]) -> dict[str, float]:
    from django.contrib.auth.models import User

    from tasks_app.models import ApiToken

    secret = ApiToken(name="bench", user=User.objects.get(username="operator")).issue()
    url = f"/.Node/?do=875&login=operator&password={secret}&id={ids['job']}&action="
    return {action: _milliseconds(_client(), url + action, repeats=1) for action in ACTIONS}


def _client() -> Any:
    from django.test import Client

    return Client(headers={"host": "localhost"})


def _milliseconds(client: Any, url: str, repeats: int = REPEATS) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        response = client.get(url)
        times.append((time.perf_counter() - began) * 1000)
        if response.status_code != 200:
            raise RuntimeError(f"{url} answered {response.status_code}.")
    return statistics.median(times)
