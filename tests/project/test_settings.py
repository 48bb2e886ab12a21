import os
import runpy
import socket
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import connection

from scheduler_project.home import Home
from tests.support.backend import unconfigured_environment
from tests.support.cluster import MANAGE, ROOT


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Read the settings afresh, with only the given variables set."""

    def load(**variables):
        env = unconfigured_environment() | {"SCHEDULER_HOME": str(tmp_path / "home")} | variables
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", env)
            return runpy.run_path(str(ROOT / "scheduler_project" / "settings.py"))

    return load


def test_the_defaults_are_embedded_and_private(load, tmp_path):
    settings = load(DATABASE_URL="", CELERY_BROKER_URL=" ")
    home = tmp_path / "home"

    assert settings["DEBUG"] is False
    assert settings["DATABASES"]["default"]["NAME"] == str(home / "belfry.sqlite3")
    assert settings["CELERY_BROKER_URL"] == "belfry://"
    assert settings["EMAIL_BACKEND"].endswith("dummy.EmailBackend")
    assert settings["SECRET_KEY"] == load()["SECRET_KEY"]
    assert len(settings["SECRET_KEY"]) >= 50
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in [home, *home.iterdir()]}
    files = dict.fromkeys(["belfry.sqlite3", "host-name", "secret-key"], 0o600)
    assert modes == {"home": 0o700, **files}


def test_the_embedded_back_end_keeps_the_first_name_of_its_host(load, monkeypatch):
    first = socket.gethostname()
    assert load()["SCHEDULER_HOST_NAME"] == first
    monkeypatch.setattr(socket, "gethostname", lambda: "dhcp-17.example.com")
    assert load()["SCHEDULER_HOST_NAME"] == first
    assert load(SCHEDULER_HOST_NAME="chosen")["SCHEDULER_HOST_NAME"] == "chosen"


def test_a_missing_driver_names_its_extra(load, monkeypatch):
    monkeypatch.setattr("scheduler_project.environment.find_spec", lambda name: None)
    with pytest.raises(ImproperlyConfigured, match=r"django-belfry\[postgres\]"):
        load(DATABASE_URL="postgres://db/jobs")
    with pytest.raises(ImproperlyConfigured, match=r"django-belfry\[redis\]"):
        load(CELERY_BROKER_URL="redis://broker:6379/0")


def test_without_their_extras_the_optional_apps_are_left_out_and_no_page_is_served(load, monkeypatch):
    for module in "axes", "django_celery_beat":
        monkeypatch.setitem(sys.modules, module, None)

    assert not {"axes", "django_celery_beat"} & {*load()["INSTALLED_APPS"]}
    with pytest.raises(ImproperlyConfigured, match=r"django-belfry\[server\]"):
        runpy.run_module("scheduler_project.wsgi")


def test_production_needs_no_data_folder(load, tmp_path):
    settings = load(
        DATABASE_URL="postgres://belfry:p%40s#s@db/jobs?connect_timeout=3",
        CELERY_BROKER_URL="redis://cache/1",
        EMAIL_URL="smtp+tls://me:secret@mail:587",
        SECRET_KEY="$ecret",
        ALLOWED_HOSTS="web, web.internal",
        SCHEDULER_BASE_URL="https://jobs.example.org/",
    )
    database = settings["DATABASES"]["default"]

    assert (database["PASSWORD"], database["OPTIONS"]["connect_timeout"]) == ("p@s#s", 3)
    assert "CELERY_BROKER_TRANSPORT" not in settings
    assert (settings["EMAIL_HOST"], settings["EMAIL_USE_TLS"]) == ("mail", True)
    assert settings["SECRET_KEY"] == "$ecret"
    assert settings["ALLOWED_HOSTS"] == ["web", "web.internal", "jobs.example.org"]
    assert settings["SESSION_COOKIE_SECURE"]
    assert not (tmp_path / "home").exists()


def test_the_apps_settings_are_passed_on_as_they_are(load):
    given = {"SCHEDULER_LOCK_TIMEOUT": "5", "CN_KEEPLOGS": "3", "NATS_URL": "nats://bus"}
    settings = load(**given, UNRELATED="1")
    assert given.items() <= settings.items()
    assert "UNRELATED" not in settings


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DATABASE_URL", "mysql://me:hunter2@db/jobs"),
        ("DATABASE_URL", "postgres://me:hunter2/x@db/jobs"),
        ("CELERY_BROKER_URL", "redis://:hunter2#x@cache/0"),
        ("DATABASE_URL", "postgres://me:[hunter2]@db/jobs"),
        ("CELERY_BROKER_URL", "redis://:hunter2[@cache/0"),
        ("EMAIL_URL", "me:hunter2@mail"),
        ("EMAIL_URL", "smtp://me:hunter2?x@mail"),
        ("CELERY_BROKER_URL", "redis://:hunter2/x@cache/0"),
        ("CELERY_BROKER_URL", "cache:6379"),
        ("SCHEDULER_BASE_URL", "jobs.example.org"),
        ("SCHEDULER_TIME_ZONE", "Berlin"),
        ("SCHEDULER_TIME_ZONE", "Europe"),
        ("SCHEDULER_HOME", f"{__file__}/home"),
    ],
)
def test_a_bad_variable_is_named_and_its_password_is_not(load, name, value):
    with pytest.raises(ImproperlyConfigured, match=name) as refusal:
        load(**{name: value})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("url", ["sqlite:////srv/a@b/db", "postgres://db:5432/jobs?user=me@example.org"])
def test_an_at_sign_may_stand_in_a_path_or_an_option(load, url):
    assert "@" in str(load(DATABASE_URL=url)["DATABASES"])


def test_a_data_folder_that_cannot_be_filled_is_named(load, tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(ImproperlyConfigured, match=r"File exists\. Set SCHEDULER_HOME"):
        load(SCHEDULER_HOME=str(tmp_path / "taken"))


def test_racing_starts_agree_on_the_secret(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        for name in "abcdefgh":
            (secret,) = set(threads.map(Home(tmp_path).secret, [name] * 8))
            assert len(secret) == 64


@pytest.mark.once
def test_sqlite_is_durable_and_waits_for_writers(db):
    with connection.cursor() as cursor:
        pragmas = ["journal_mode", "synchronous", "busy_timeout"]
        assert [cursor.execute(f"PRAGMA {name}").fetchone()[0] for name in pragmas] == ["wal", 2, 30_000]


@pytest.mark.once
def test_the_command_reports_a_bad_setting_in_one_line(cluster):
    result = cluster.manage("up", env={"SCHEDULER_TIME_ZONE": "Berlin"})
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith("'Berlin' is not a time zone")


@pytest.mark.once
def test_the_command_takes_settings_from_the_working_directory_and_loads_no_page(cluster, tmp_path):
    (tmp_path / "mine.py").write_text("from scheduler_project.settings import *\nprint('imported')")
    code = "import gc, sys; print(gc.isenabled(), 'tasks_app.admin' in sys.modules)"
    result = cluster.run([*MANAGE, "shell", "--settings=mine", "-v0", "-c", code], cwd=tmp_path)
    assert result.stdout == "imported\nTrue False\n"


@pytest.mark.once
def test_check_covers_the_admins_pages(cluster, tmp_path):
    (tmp_path / "mine.py").write_text("from scheduler_project.settings import *\nINSTALLED_APPS += ['shop']")
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "admin.py").write_text(
        "from django.contrib import admin, sessions\n"
        "admin.site.register(sessions.models.Session, list_display=['absent'])"
    )
    result = cluster.run([*MANAGE, "check", "--settings=mine", "--tag=admin"], cwd=tmp_path)
    assert "admin.E108" in result.stderr
    assert "identified 1 issue " in result.stderr


@pytest.mark.once
def test_one_line_sets_up_a_script(cluster):
    code = "import scheduler_project.setup\n"
    code += "from django.contrib.auth.models import User; print(User.objects.count())"
    assert cluster.python(code, env={"DJANGO_SETTINGS_MODULE": None}, fresh=True).stdout == "0\n"
