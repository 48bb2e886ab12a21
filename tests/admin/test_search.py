"""Whatever a page prints of a row finds that row."""

import re
from datetime import date
from decimal import Decimal
from uuid import UUID

import pytest
from playwright.sync_api import expect

from tasks_app import Batch, jobs, testing
from tasks_app.models import TaskRun, Tenant, WorkerTask
from tasks_app.operations.reading import search, searchable
from tasks_app.workflows import Workflow
from tests.sample.admin_pages import connect, export
from tests.sample.basics import add, fail
from tests.support.browser import press
from tests.support.pages import ROOT, read

CUSTOMER = UUID("1b9d6bcd-bbfd-4b2d-9b5d-ab8dfbbd4bed")
CALL_ID = "6ec0bd7f-11c0-43da-975e-2a8ad9ebae0b"
ARGUMENTS = {
    "order_id": 1077,
    "customer": CUSTOMER,
    "total": Decimal("19.90"),
    "day": date(2027, 1, 31),
    "path": "D:\\exports\\jan.csv",
    "to": "Émile Иванов",
    "token": "hunter2",
}


def found(client, model, text):
    rows = client.get(f"{ROOT}{model}/", {"q": text}).context["cl"].result_list
    return [row.task_id if model == "taskrun" else row.pk for row in rows]


@pytest.fixture
def task_id(transactional_db):
    """A Celery call, beside one that differs in each value."""
    export.delay(
        order_id=10770, customer=UUID(int=0), total=Decimal(5), path="D:\\exports\\feb.csv", to="Emile"
    )
    export.apply_async(kwargs=ARGUMENTS, task_id=CALL_ID)
    return WorkerTask.objects.get(external_id=CALL_ID).pk


def test_a_task_is_found_by_each_value_and_id_before_and_after_it_runs(admin_client, task_id):
    texts = [
        *(str(CUSTOMER), str(CUSTOMER).upper(), CUSTOMER.hex, "1b9d6bcd-bb…", "19.90", "2027-01-31"),
        *("order_id: 1077", "order_id:1077", '{"order_id": 1077}', "{'order_id': 1077}", "order_id=1077,"),
        *("D:\\exports\\jan.csv", '"D:\\\\exports\\\\jan.csv"', "émile", "ÉMILE", "иванов", "1077 default"),
        *(f"belfry-{task_id}", f"task #{task_id}", f"{export.name} #{task_id}"),
        *(CALL_ID.upper(), CALL_ID[:6], CALL_ID[:8].upper(), CALL_ID[:11]),
    ]
    for model in "workertask", "taskrun":
        assert [text for text in texts if found(admin_client, model, text) != [task_id]] == []
        testing.run_due()


def test_celerys_tags_are_shown_as_values(admin_client, task_id):
    page, row = read(admin_client, f"workertask/{task_id}/change/"), read(admin_client, "workertask/")

    assert f'"customer": "{CUSTOMER}",\n  "total": "19.90",\n  "day": "2027-01-31"' in page
    assert f'customer="{CUSTOMER}", total="19.90"' in row
    assert "__type__" not in page + row


def test_the_start_of_an_id_is_found_beyond_the_rows_that_a_search_reads(admin_client, task_id, monkeypatch):
    monkeypatch.setattr(search, "SEARCHED_ROWS", 1)
    add.enqueue_many([{"a": 1}] * 3)

    assert found(admin_client, "workertask", CALL_ID[:8]) == [task_id]
    assert found(admin_client, "workertask", "1077") == []


def test_digits_that_begin_a_uuid_find_it(admin_client, transactional_db):
    export.delay(customer=UUID("12345678-9012-4000-8000-000000000000"))

    assert len(found(admin_client, "workertask", "12345678")) == 1


def test_an_error_that_looks_like_a_title_is_searched_as_words(admin_client):
    other = add.enqueue(1)
    broken = fail.enqueue(f"Order #{other.id}")
    testing.run_due(allow_failures=True)

    assert found(admin_client, "taskrun", f"Order #{other.id}") == [broken.id]
    assert found(admin_client, "taskrun", str(TaskRun.objects.get(task_id=other.id))) == [other.id]


def test_what_a_caller_shows_in_the_place_of_its_arguments_is_found(admin_client, transactional_db):
    export.apply_async(kwargs={"card": "4242424242"}, kwargsrepr="{'card': 'Visa of Zoë'}")

    for model in "workertask", "taskrun":
        assert [len(found(admin_client, model, text)) for text in ("'visa of ZOË'", "4242424242")] == [1, 0]
        testing.run_due()


def test_a_call_that_the_first_release_stored_by_position_is_found_by_name(admin_client):
    old = WorkerTask.objects.create(type=connect.name, data={"__celery__": {"args": ["ada", "hunter2"]}})

    assert found(admin_client, "workertask", 'user="ada", password="********"') == [old.pk]
    assert found(admin_client, "workertask", "password=hunter2") == []


def test_a_secret_uuid_is_neither_shown_nor_found_in_any_spelling(admin_client, transactional_db):
    export.delay(token=CUSTOMER, again=CUSTOMER, as_text=str(CUSTOMER))

    pages = read(admin_client, "workertask/") + read(
        admin_client, f"workertask/{WorkerTask.objects.get().pk}/change/"
    )

    assert CUSTOMER.hex[:8] not in pages
    for guess in str(CUSTOMER), CUSTOMER.hex, CUSTOMER.hex[:8].upper():
        assert found(admin_client, "workertask", guess) == []


def test_a_right_guess_at_a_common_secret_takes_no_more_work_than_a_wrong_one(admin_client, monkeypatch):
    monkeypatch.setattr(searchable, "SAMPLE_EVERY", 1)
    for number in range(4):
        export.delay(token=f"sk_live_{number}", source="postgres://ada:hunter2@stock/shop")
        export.apply_async(kwargs={"card": "4242424242"}, kwargsrepr="{'card': 'Visa'}")
    export.delay(note="sk_live_ is a prefix, and hunter2 a joke")
    looked_at, as_shown = [], search._as_shown
    monkeypatch.setattr(search, "_as_shown", lambda *call: looked_at.append(call) or as_shown(*call))

    for text, rows in {"sk_live": 1, "hunter2": 1, "4242424242": 0, "token": 4, "stock/shop": 4}.items():
        looked_at.clear()
        assert (len(found(admin_client, "workertask", text)), len(looked_at)) == (rows, rows), text


@pytest.mark.parametrize(
    "text", ["{}", "\\", "…", "zz\\", "[a-", "ß İ ǅ", "٣", "#" + "9" * 30, "é" * 5000, "%_"]
)
def test_no_text_breaks_a_search(admin_client, text):
    fail.enqueue("Declined")

    for model in "workertask", "job", "jobrun", "workflowrun", "taskcanvas":
        assert found(admin_client, model, text) == []


def step(flow):
    pass


def test_the_other_lists_find_their_names_and_titles(admin_client):
    name, tenant = "Émile's report (daily)", Tenant.objects.create(name="Émile & Co")
    job = jobs.define(name, schedule="@daily", steps=[jobs.Call(fail)], tenant=tenant)
    other = jobs.define("other", schedule="@daily", steps=[jobs.Call(add, a=1)])
    run, _ = jobs.run(job), jobs.run(other)
    with Batch(name) as batch:
        pass
    testing.run_due(allow_failures=True)
    flow = Workflow("searched", [step]).start({}).run

    for model in "job", "jobrun", "recurrenttask", "taskbatch", "notification", "tenant":
        assert len(found(admin_client, model, "“émile")) == 1, model
    assert found(admin_client, "job", name) == [job.pk]
    for model, row in ("jobrun", run), ("taskbatch", batch.row):
        assert found(admin_client, model, str(row)) == found(admin_client, model, f"#{row.pk}") == [row.pk]
    for text in str(flow), flow.key.upper(), flow.key[:12].upper():
        assert found(admin_client, "workflowrun", text) == [flow.pk]


def test_what_a_browser_copies_from_a_page_finds_the_task(in_browser, task_id):
    def copy_and_search(page):
        page.goto(f"workertask/{task_id}/change/")
        arguments = page.inner_text("#arguments")
        lines = [line for line in arguments.splitlines()[1:-1] if "token" not in line]
        copied = [page.inner_text("#page h1"), arguments, *lines]
        page.goto("workertask/all/")
        copied.append(page.locator("td code", has_text="order_id=1077,").inner_text())
        for text in copied:
            page.get_by_label("Search tasks").fill(re.sub(r"\s+", " ", text))
            with page.expect_navigation():
                press(page, "Search")
            expect(page.locator(".calls th a")).to_have_text([f"#{task_id}"])

    in_browser(copy_and_search)
