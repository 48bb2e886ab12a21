import json
from dataclasses import dataclass
from io import StringIO

import pytest
from django.core.management import call_command

from tasks_app import jobs
from tasks_app.core import masking
from tasks_app.core.masking import masked, masked_text, preview
from tasks_app.models import Notification, TaskRun
from tasks_app.testing import run_due
from tests.support.pages import read

pytestmark = pytest.mark.once


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("PGPASSWORD=hunter2 psql", "PGPASSWORD=******** psql"),
        ("dump --db-password hunter2 shop", "dump --db-password ******** shop"),
        ("> Authorization: Bearer hunter2\n> Host: shop", "> Authorization: Bearer ********\n> Host: shop"),
        ("> X-Api-Key: hunter2", "> X-Api-Key: ********"),
        ('{"password": "hunter 2", "id": 7}', '{"password": ********, "id": 7}'),
        ("    api_key = 'hunter2'", "    api_key = ********"),
        ("curl -H 'PRIVATE-TOKEN: hunter2' -H 'A: b'", "curl -H 'PRIVATE-TOKEN: ********' -H 'A: b'"),
        ("curl -fsu me:hunter2 shop; ls", "curl -fsu me:******** shop; ls"),
        ("mysqldump -P3306 -phunter2 shop", "mysqldump -P3306 -p******** shop"),
        ("sshpass -p hunter2 ssh shop", "sshpass -p ******** ssh shop"),
        ("psql postgres://me:hunter2@db/shop", "psql postgres://me:********@db/shop"),
        ("ALTER ROLE me PASSWORD 'hunter''s 2';", "ALTER ROLE me PASSWORD ********;"),
        ("CREATE USER me IDENTIFIED BY 'hunter2'", "CREATE USER me IDENTIFIED BY ********"),
        (f"TOKEN='{'hunter 2' * 100}' sync", "TOKEN=******** sync"),
        (r'post "{\"token\": \"hunter 2\", \"id\": 7}"', r'post "{\"token\": ********, \"id\": 7}"'),
        ("{b'secret': b'hunter 2'}", "{b'secret': ********}"),
        ("log_in(password=b'hunter 2')", "log_in(password=********)"),
        ('{"password": 123456 }', '{"password": ******** }'),
        ("db:\n  password: hunter2\n  port: 1", "db:\n  password: ********\n  port: 1"),
        (r"TOKEN=hunter\ 2 SECRET='hunter'-2! sync", "TOKEN=******** SECRET=******** sync"),
        ("curl --user=me:hunter2 shop", "curl --user=me:******** shop"),
        ("MYSQL_PWD=hunter2 DB_PASS=hunter2 mysql", "MYSQL_PWD=******** DB_PASS=******** mysql"),
        ("sync --db-pass hunter2 shop", "sync --db-pass ******** shop"),
        ("Server=db;Pwd=hunter2", "Server=db;Pwd=********"),
        ("docker login -u me -p x registry", "docker login -u me -p ******** registry"),
        ("docker login \\\n -u me \\\n -p  x", "docker login \\\n -u me \\\n -p  ********"),
        ("mysqldump \\\n -phunter2 shop", "mysqldump \\\n -p******** shop"),
        ("redis-cli -h db -a hunter2 ping", "redis-cli -h db -a ******** ping"),
        ("KEY=a&b API_KEY=a&b=c sync", "KEY=******** API_KEY=******** sync"),
        ("cd&&STRIPE_KEY=a&b&&sync", "cd&&STRIPE_KEY=********&&sync"),
        ("GET /a?key=hunter2&page=2&my_token=x&b=c", "GET /a?key=********&page=2&my_token=********&b=c"),
        *((text, text) for text in ("PWD=/srv bypass=1 key=7", "tokenizer=base max_tokens=4096")),
        ("DB_PASS_PROD=hunter2 sync", "DB_PASS_PROD=******** sync"),
        ("SMTP_PASS2=hunter2 sync", "SMTP_PASS2=******** sync"),
        ("pay(stripe_key='hunter2', cache_key='a')", "pay(stripe_key=********, cache_key='a')"),
        ("echo x | docker login --password-stdin reg", "echo ******** | docker login --password-stdin reg"),
        *((text, text) for text in ("max_pass_count=3 passes=2 monkey=1", "sort --sort-key name")),
        ("docker run -p 80:80 shop", "docker run -p 80:80 shop"),
        ("Wrong password: try again", "Wrong password: try again"),
        ("mysql -p shop; mkdir -pv a", "mysql -p shop; mkdir -pv a"),
        ("pg_dump --no-password shop", "pg_dump --no-password shop"),
        ("Invalid token: it has expired", "Invalid token: it has expired"),
    ],
)
def test_a_value_that_follows_the_name_of_a_secret_is_masked(text, shown):
    assert masked_text(text) == shown
    assert (
        masked({"command": text}) == json.loads(preview(json.dumps({"command": text}))) == {"command": shown}
    )


@pytest.mark.parametrize(
    "command", ["TOKEN=hunter2;echo $TOKEN", "echo $(sign --token hunter2)", "TOKEN='hunter'2 sync"]
)
def test_output_that_repeats_a_secret_as_the_shell_read_it_is_masked(command):
    assert masked_text("Got hunter2.", json.dumps({"command": command})) == "Got ********."


@pytest.mark.parametrize(
    "name",
    [
        "MYSQL_PWD",
        "DB_PASS",
        "dbPass",
        "PGPASS",
        "STRIPE_KEY",
        "auth",
        "authToken",
        "DB_PASS_PROD",
        "SMTP_PASS2",
        "stripe_key",
    ],
)
def test_names_of_secrets(name):
    assert masked({name: "hunter2"}) == {name: "********"}


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"tokenizer": "base"}, "The database has no base."),
        ({"token_type": "bearer", "secret_name": "database"}, "No bearer for the database."),
        ({"secretary": "Adams", "key": "order", "PWD": "/srv"}, "Adams left the order in /srv."),
        ({"password": "base"}, "The database is based on nothing."),
        ({"token": 1234}, "Order 9912345 is late."),
    ],
)
def test_text_that_repeats_no_secret_stays_whole(arguments, text):
    assert masked_text(text, json.dumps(arguments)) == text


def test_a_secret_that_is_a_plain_word_is_masked_wherever_it_stands_as_one():
    shown = masked_text(r"base, 'a\nbase', -pbase, a%20base, x_base", '{"password": "base"}')
    assert shown == r"********, 'a\n********', -p********, a%20********, x_********"


@pytest.mark.parametrize("form", ["{}", "password='{}'", "db://me:{}@host"])
def test_no_cut_leaves_a_part_of_a_secret(form):
    secret = "QWZ" * 4 + (" " if "'" in form else "-") + "XJV" * 4
    arguments = json.dumps({"token": secret}) if form == "{}" else ""
    for offset in range(50):
        pad = "." * offset
        text = f"{pad} {form.format(secret)} {'.' * 100_000} {form.format(secret)} {pad}"
        shown = masked_text(text, arguments, edge=50)
        assert "left out" in shown
        assert not set(shown) & set("QWZXJV"), shown


def test_output_that_was_cut_through_a_secret_shows_neither_half():
    output = "Got hunter\n[… 1,024 bytes left out …]\nr2-and-more. Done."
    assert masked_text(output, '{"token": "hunter2-and-more"}') == (
        "Got ********\n[… 1,024 bytes left out …]\n********. Done."
    )


def test_only_the_ends_of_a_long_error_are_searched(monkeypatch):
    searched, search = [], masking._introduced
    monkeypatch.setattr(masking, "_introduced", lambda text: searched.append(len(text)) or search(text))
    assert len(masked_text("token=a " * 1_500_000, edge=1000)) < 5000
    assert 0 < sum(searched) <= 2 * (1000 + masking.CUT_MARGIN)


def test_a_kind_of_ones_own_is_masked_whatever_it_says_of_itself():
    @dataclass(frozen=True)
    class LogIn(jobs.Step):
        password: str

        def describe(self):
            return f"Log in\nwith {self.password}"

    assert LogIn("hunter2").describe() == "Log in ↵ with ********"


@pytest.mark.parametrize(
    "step",
    [
        jobs.Shell("TOKEN='my hunter2'; echo $TOKEN $DB; exit 1", env={"DB": "redis://:hunter22@db"}),
        jobs.Command("check", ["--password", "it's hunter2", "--token=my hunter2"], cwd="/absent"),
        jobs.SQL("ALTER ROLE absent PASSWORD 'hunter2'"),
    ],
    ids=["shell", "command", "sql"],
)
def test_a_secret_typed_into_a_step_shows_only_in_the_form_that_edits_it(
    step, admin_client, transactional_db, caplog
):
    run = jobs.run(job := jobs.define("sync", steps=[step]))
    run_due(allow_failures=True)
    waiting = step.as_task().enqueue_data(step.data)

    pages = [f"job/{job.pk}/change/", f"job/{job.pk}/history/", f"jobrun/{run.pk}/change/"]
    pages += [f"taskrun/{TaskRun.objects.get().pk}/change/", f"workertask/{waiting.id}/change/"]
    shown = {page: read(admin_client, page) for page in pages}
    for arguments in ("show", "sync"), ("output", str(run.pk)):
        call_command("jobs", *arguments, stdout=(output := StringIO()))
        shown[arguments[0]] = output.getvalue()
    shown |= {
        "flower": preview(json.dumps(step.data)),
        "mail": Notification.objects.get().body,
        "log": caplog.text,
    }

    assert [place for place, text in shown.items() if "hunter" in text] == []
    assert "********" in shown["show"]
    assert "hunter2" in admin_client.get(f"/admin/tasks_app/job/{job.pk}/edit/").text


def test_a_result_does_not_repeat_a_secret_argument_and_a_count_of_tokens_is_none():
    arguments = {"password": 'say "hunter2"', "max_tokens": 4096, "tokens": ["hunter3"]}
    result = json.dumps({"said": arguments["password"], "used": 4096})
    assert preview(result, stored_arguments=json.dumps(arguments)) == '{"said": "********", "used": 4096}'
    assert masked(arguments) == {"password": "********", "max_tokens": 4096, "tokens": "********"}
