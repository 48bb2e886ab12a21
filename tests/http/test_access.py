import logging
from base64 import b64encode
from datetime import timedelta
from io import StringIO
from urllib.error import HTTPError

import pytest
from axes.models import AccessAttempt
from django.contrib.auth.models import User
from django.core.management import CommandError, call_command
from django.db.models import F
from django.utils.log import AdminEmailHandler

from tasks_app import jobs
from tasks_app.engine import recurrence
from tasks_app.http.control import ACTIONS
from tasks_app.models import ApiToken
from tests.support.cluster import MANAGE, open_url
from tests.support.servers import HOST, free_port, is_listening

pytestmark = pytest.mark.once

ANONYMOUS = {"login": None, "password": None}


def basic(login, secret):
    return {"Authorization": "Basic " + b64encode(f"{login}:{secret}".encode()).decode()}


def apitoken(*arguments):
    call_command("apitoken", *arguments, stdout=(output := StringIO()))
    return output.getvalue()


def test_a_password_or_a_token_serves_in_the_query_the_body_or_a_header(api, ada):
    for method in ("get", "post"):
        for credentials in (
            {},
            {"password": ada.token},
            {"password": f"{ada.token}\n", "login": None},
            {**ANONYMOUS, "headers": ada.bearer},
            {**ANONYMOUS, "headers": basic("ada", "right")},
            {**ANONYMOUS, "headers": basic("ada", ada.token)},
        ):
            assert api(method, action="resume", **credentials).code == 200, credentials


def test_all_other_callers_are_forbidden(api, ada, account, client):
    viewer = account("viewer", "view_job", "operate")
    retired = account("retired", "use_control_api", is_active=False)
    client.force_login(ada)
    for credentials in (
        ANONYMOUS,
        {"password": "wrong"},
        {"login": "nobody"},
        {"login": "viewer"},
        {"login": "viewer", "password": viewer.token},
        {"login": "viewer", "password": ada.token},
        {"login": "retired"},
        {"login": "retired", "password": retired.token},
        {"password": ApiToken.objects.get(user=ada).digest},
    ):
        assert api(action="suspend", **credentials).code == 403, credentials
    assert recurrence.suspension() is None


def test_the_permission_to_read_allows_only_the_status(api, account):
    job, caller = jobs.define("nightly", steps=[jobs.Shell("date")]), account("monitor", "read_control_api")

    codes = {
        action: api(action=action, id=job.pk, login=None, password=caller.token).code for action in ACTIONS
    }

    assert codes == dict.fromkeys(ACTIONS, 403) | {"status": 200}
    assert (jobs.get(job).is_active, job.runs.count(), recurrence.suspension()) == (True, 0, None)


def test_the_command_makes_a_token_that_is_stored_hashed_and_can_be_revoked(api):
    secret = apitoken("create", "ada", "--name", "deploys").strip()
    token = ApiToken.objects.get(name="deploys")
    assert secret[len(token.hint) :] not in str(vars(token)) + apitoken("list")
    assert "deploys\tnever used" in apitoken("list")

    assert api(action="resume", password=secret).code == 200
    assert "deploys\tlast used" in apitoken("list")

    apitoken("revoke", str(token.pk))
    assert api(action="resume", password=secret).code == 403
    assert "deploys" not in apitoken("list")
    with pytest.raises(CommandError, match="no valid token"):
        apitoken("revoke", str(token.pk))
    with pytest.raises(CommandError, match="no active account 'eve'"):
        apitoken("create", "eve")


def test_guessing_locks_the_login_here_and_in_the_admin_for_a_while(api, ada, account, client):
    User.objects.update(is_staff=True)
    account("bob", "use_control_api")

    def admin_login(password, **address):
        return client.post("/admin/login/", {"username": "ada", "password": password}, **address).status_code

    assert [api(password="guess").code for _ in range(3)] == [403] * 3
    assert [admin_login("guess"), admin_login("guess"), admin_login("right")] == [200, 429, 429]
    assert "Too many" in api(action="resume").message

    assert api(action="resume", password=ada.token).code == 200
    assert api(action="resume", login="bob").code == 200
    assert admin_login("right", REMOTE_ADDR="192.0.2.1") == 302

    AccessAttempt.objects.update(attempt_time=F("attempt_time") - timedelta(minutes=16))
    assert api(action="resume").code == 200


def test_a_site_without_throttling_takes_only_tokens(api, ada, settings):
    settings.AUTHENTICATION_BACKENDS = ["django.contrib.auth.backends.ModelBackend"]
    assert "only API tokens" in api(action="resume").message
    assert api(action="resume", password=ada.token).code == 200


def test_a_host_project_needs_neither_axes_nor_the_admin(transactional_db, ada, cluster):
    script = f"""
import sys, django
from django.conf import settings
from scheduler_project.settings import DATABASES
settings.configure(
    DATABASES={{"default": {{**DATABASES["default"], "ATOMIC_REQUESTS": True}}}},
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "django_celery_beat", "tasks_app"],
    ROOT_URLCONF="tasks_app.http.urls", ALLOWED_HOSTS=["testserver"], SECRET_KEY="test",
)
sys.modules["axes"] = None
django.setup()
from django.test import Client
for secret in ("right", {ada.token!r}):
    print(Client().get("/.Node/", dict(do=875, action="suspend", login="ada", password=secret)).status_code)
"""
    result = cluster.python(script)
    assert result.stdout.split() == ["403", "200"], result.stderr


def test_neither_an_error_report_nor_a_failed_login_keeps_the_query(
    api, client, settings, mailoutbox, monkeypatch
):
    secret = "hunter" + "2"  # A report quotes lines of source.
    api(password="wrong", pasword=secret)
    api("post", password="wrong", pasword=secret)
    assert secret not in str(list(AccessAttempt.objects.values()))

    User.objects.create_superuser("root", password=secret)
    settings.ADMINS = [("Operator", "operator@example.org")]
    monkeypatch.setattr(logging.getLogger("django"), "handlers", [AdminEmailHandler()])
    monkeypatch.setattr(recurrence, "resume", lambda: 1 / 0)
    client.raise_request_exception = False
    address = f"/.Node/?do=875&action=resume&login=root&password={secret}"

    assert client.get(address, REQUEST_URI=address).status_code == 500
    [report] = mailoutbox
    assert "ZeroDivisionError" in report.body
    assert secret not in report.body


def test_runserver_logs_no_query(cluster):
    port = free_port()
    server = cluster.start("runserver", [*MANAGE, "runserver", "--noreload", f"{HOST}:{port}"])
    server.wait_until(lambda: is_listening(port))
    with pytest.raises(HTTPError, match="403"):
        open_url(f"http://{HOST}:{port}/.Node/?do=875&login=ada&password=hunter2")
    server.wait_for_log('"GET /.Node/ HTTP/1.1" 403')
    assert "hunter2" not in server.log
