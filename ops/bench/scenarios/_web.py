"""A filled site behind the web server of `up`, and people who visit it."""

import json
import re
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, Request, build_opener

from tests.support.servers import HOST, free_port, is_listening

from ..site import Site
from ..sizes import milliseconds

IMPORTS = [f"{__package__}._workflows"]
PASSWORD = "only for the benchmark"
ADMIN = "/admin/tasks_app/"
# Far above the ids of the real rows that are copied.
FIRST_COPY = 10**9
QUEUE = "CASE n % 4 WHEN 0 THEN 'default' ELSE 'queue' || n % 4 END"
CALL = {
    "type": "'shop.task' || n % 21",
    "data": """'{"order":' || n || ',"customer":"c' || n % 1000 || '@example.org","token":"hunter2"}'""",
}

SEARCHES = (
    "q=absent q=hunter2 q=1 q=%231 q=order+77 q=example.org q=%C3%A9mile q=%D0%AF%D0%BD q=1b9d6bcd-bbfd "
    "q=%22order%22:+77,+%22customer%22:+%22c77@example.org%22"
)
QUERIES = {
    "job/": "q=absent q=job state=failing state=running state=inactive tenant=acme p={last_page}",
    "jobrun/": "q=absent status=failed status=skipped status=unfinished job={job} p={last_page}",
    "workertask/": f"{SEARCHES} state=running state=held state=waiting&queue=queue1 queue=absent",
    "futuretask/": f"{SEARCHES} queue=absent p={{last_page}}",
    "taskrun/": f"{SEARCHES} q=refused outcome=failures outcome=failures&q=absent outcome=lost "
    "outcome=failures&queue=absent outcome=open like={failure} p={last_page}",
    "workertask/all/": f"{SEARCHES} type=shop.task1 queue=absent",
    "taskrun/failures/": "type=shop.task1",
    "taskrun/types/": "period=hour period=month type=shop.task1",
    "taskbatch/": "q=absent",
    "taskcanvas/": "q=absent",
    "workflowrun/": "q=absent status=unfinished status=waiting",
    "notification/": "q=absent read=no mail=refused",
    "recurrenttask/": "q=absent q=job p={last_page}",
}
WITH_PAGES = ("job", "jobrun", "workertask", "futuretask", "taskrun", "workflowrun", "notification")
PAGES = {
    "overview": ["", "?period=day", "?summaries", "queue/", "limitoverride/"],
    "list": [
        *QUERIES,
        *(f"{path}?{query}" for path, queries in QUERIES.items() for query in queries.split()),
        *("worker/", "beat/", "tenant/", "apitoken/", "job/actions/"),
    ],
    "row's page": [*(f"{model}/{{{model}}}/change/" for model in WITH_PAGES), "job/{job}/history/"],
    "form": [
        *("job/add/", "job/add/agent/", "job/{job}/edit/", "job/{job}/delete/"),
        *("workertask/add/", "tenant/add/", "apitoken/add/"),
    ],
}
MEMBERS_PAGES = ["", "job/", "jobrun/", "jobrun/?status=failed", "notification/"]
CALLS = ["status", "deactivate", "activate", "run", "suspend", "resume"]


class Filled(NamedTuple):
    ids: dict[str, int]  # Of a real row of each model.
    token: str


class Visitor:
    """A browser that has logged in. It follows redirects, so an action's time includes the next page."""

    def __init__(self, url: str, username: str) -> None:
        self.url = url
        self._cookies = HTTPCookieProcessor()
        self._opener = build_opener(ProxyHandler({}), self._cookies)
        self.get("/admin/login/")
        self.post("/admin/login/?next=/admin/", username=username, password=PASSWORD)

    def get(self, path: str, **headers: str) -> str:
        return self._open(Request(self.url + path, headers=headers))

    def post(self, path: str, **fields: Any) -> str:
        [csrf] = [str(cookie.value) for cookie in self._cookies.cookiejar if "csrf" in cookie.name]
        return self._open(Request(self.url + path, urlencode(fields, True).encode(), {"X-CSRFToken": csrf}))

    def api(self, token: str, path: str, body: object = None, **headers: str) -> Any:
        """Read from the JSON API, or with a body write to it."""
        data = None if body is None else json.dumps(body).encode()
        headers |= {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        return json.loads(self._open(Request(f"{self.url}/api/v1/{path}", data, headers)))

    def _open(self, request: Request) -> str:
        with self._opener.open(request) as response:
            if request.data is None and response.url != request.full_url:
                raise RuntimeError(f"{request.full_url} led to {response.url}.")
            return str(response.read().decode())


def serve(site: Site) -> Visitor:
    """Start the web server, and return an operator."""
    port = free_port()
    site.start("scheduler_project.up.web", f"{HOST}:{port}")
    site.wait_until(lambda: is_listening(port), "the web server")
    return Visitor(f"http://{HOST}:{port}", "operator")


def open_pages(visitor: Visitor, paths: list[str], filled: Filled, repeats: int) -> dict[str, float]:
    urls = [ADMIN + path.format(**filled.ids) for path in paths]
    for url in urls:
        visitor.get(url)  # The first visit also loads the templates.
    return {url: milliseconds(partial(visitor.get, url), repeats) for url in urls}


def act_on_all(visitor: Visitor, path: str, action: str, **answers: object) -> float:
    """Select all that match, and return the time from the confirmation to the page that follows."""
    question = visitor.post(ADMIN + path, action=action, _selected_action=0, select_across=1, index=0)
    [counted] = re.findall(r'name="counted" value="([^"]*)"', question)
    fields = {"action": action, "_selected_action": 0, "counted": counted, "confirmed": "", **answers}

    def confirm() -> None:
        if '<li class="success">' not in visitor.post(ADMIN + path.partition("?")[0], **fields):
            raise RuntimeError(f"{action} did not succeed on {path}.")

    return milliseconds(confirm)


def call_the_api(visitor: Visitor, filled: Filled, secret: str, actions: list[str]) -> dict[str, float]:
    query = urlencode({"do": 875, "login": "operator", "password": secret, "id": filled.ids["job"]})
    return {
        action: milliseconds(partial(visitor.get, f"/.Node/?{query}&action={action}")) for action in actions
    }


def fill(count: int) -> Filled:
    """So many jobs, ten times as many tasks, and fifty times as many runs of the last day, 2% failed."""
    from django.contrib.auth.models import Permission, User
    from django.db import connection

    from tasks_app import jobs, models, testing
    from tasks_app.admin.lists import BoundedList
    from tasks_app.observability import rollup
    from tasks_app.operations.amounts import COUNT_CAP
    from tasks_app.tasks import hello

    from ._rows import multiply
    from ._workflows import workflow

    operator = User.objects.create_superuser("operator", password=PASSWORD)
    member = User.objects.create(username="member", password=operator.password, is_staff=True)
    member.user_permissions.set(Permission.objects.filter(codename__startswith="view_"))
    models.Tenant.objects.create(name="acme").members.add(member)
    job = jobs.define("first", schedule="0 3 * * *", steps=[jobs.Shell("exit 1")])
    jobs.run(job)
    testing.run_due(allow_failures=True)
    hello.enqueue()
    hello.using(run_after=timedelta(days=1)).enqueue()
    kinds = [models.JobRun, models.TaskRun, models.WorkerTask, models.FutureTask, models.Notification]
    ids = {kind.__name__.lower(): kind.objects.get().pk for kind in kinds}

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
    multiply(
        models.TaskRun,
        50 * count,
        task_id=f"{2 * FIRST_COPY} + n",
        status=status,
        finished_at=f"now() - interval '1 day' * (1 - n / {50 * count}.0)",
        queue=QUEUE,
        **CALL,
        error="CASE n % 50 WHEN 0 THEN 'Error' || n % 7 || 'x: order ' || n || ' was refused' ELSE '' END",
        traceback="''",
        **dict.fromkeys(["owner_kind", "owner_id", "owner_step"], "NULL"),
    )
    multiply(models.JobRun, 10 * count, job_id=f"{copies[0].pk} + n % {count}", status=status)
    multiply(models.WorkerTask, 10 * count, queue=QUEUE, **CALL)
    multiply(models.FutureTask, count, id=f"{FIRST_COPY} + n", **CALL)
    multiply(models.Notification, count)
    [flow, *_] = workflow.start_many({"first": 0} for _ in range(max(count // 10, 20)))
    rollup.roll_up()
    with connection.cursor() as cursor:
        cursor.execute("VACUUM ANALYZE")
        cursor.execute("CHECKPOINT")
    last_page = max(min(count, COUNT_CAP) // BoundedList.list_per_page, 1)
    ids |= {"job": job.pk, "workflowrun": flow.run.pk, "last_page": last_page}
    ids["failure"] = models.TaskRun.objects.filter(status="failed").latest("finished_at").pk
    return Filled(ids, models.ApiToken(name="bench", user=operator).issue())
