"""A canvas in the admin, in the JSON API and in code."""

import pytest
from celery import chain, chord, current_app, group
from django.contrib.auth.models import Permission, User

from tasks_app import Batch, Canvas, TaskHandle
from tasks_app.exceptions import WrongState
from tasks_app.models import ApiToken, LoggedAction, TaskRun
from tests.sample.adopted import divide, plus, total
from tests.sample.basics import add
from tests.sample.canvases import mend, part
from tests.support import journal
from tests.support.pages import read

pytestmark = [pytest.mark.usefixtures("transactional_db"), pytest.mark.once]


@pytest.fixture
def broken(run_due):
    members = [part.si(label="x", fragile=True), *[part.si(label="a") for _ in range(20)]]
    result = (part.si(label="first") | group(members) | part.si(label="y") | part.si(label="z")).delay()
    run_due()
    return result


def test_the_page_draws_the_stages_and_leads_to_the_failure(admin_client, broken):
    canvas, failure = Canvas.of(broken), TaskHandle.of(broken)
    page = read(admin_client, f"taskcanvas/{canvas.id}/change/")

    for text in (
        "Stage 2: 21 side by side",
        f"20 \N{MULTIPLICATION SIGN} {part.name}",
        "Stage 4",
        "not sent",
        "ConnectionError: x",
    ):
        assert text in page
    assert f"/taskrun/{failure.run.pk}/change/" in page
    assert ('value="resume"' in page, 'value="cancel"' in page) == (True, False)
    assert f"/taskcanvas/{canvas.id}/change/" in read(admin_client, f"taskrun/{failure.run.pk}/change/")


def test_the_list_of_its_attempts_has_the_parts_that_a_batch_owns(admin_client, run_due):
    with Batch() as batch:
        result = (part.si(label="a").set(batch=batch.id) | part.si(label="z")).delay()
    (part.si(label="of") | part.si(label="another")).delay()
    run_due()
    page = admin_client.get(f"/admin/tasks_app/taskcanvas/{result.id}/change/")

    listed = admin_client.get(page.context["urls"]["ended"]).context["cl"].result_list
    assert {run.task_id for run in listed} == {each.task_id for each in Canvas.of(result).parts}


def test_a_long_chain_is_folded(admin_client, run_due):
    result = chain(part.si(label=str(n), fragile=n == 20) for n in range(50)).delay()
    run_due()
    page = admin_client.get(f"/admin/tasks_app/taskcanvas/{result.id}/change/")

    titles = [(box.title, box.state) for box in page.context["boxes"]]
    assert titles == [("Stages 1 to 20", "succeeded"), ("Stage 21", "failed"), ("Stages 22 to 50", "unsent")]


def test_any_id_leads_to_the_canvas(admin_client, broken):
    canvas = Canvas.of(broken)
    member = next(each for each in canvas.parts if each.chord)

    for celery_id in broken.id, member.id, member.chord, canvas.parts[0].id:
        assert Canvas.of(celery_id) == canvas
        for page in "workertask/all/", "taskcanvas/":
            assert f"/taskcanvas/{canvas.id}/change/" in read(admin_client, f"{page}?q={celery_id}")
    assert "ConnectionError: x" in read(admin_client, f"taskrun/?q={broken.id}")
    assert TaskHandle.of(member.chord) == TaskHandle.of(broken) == canvas.failures[0]
    assert Canvas.of(canvas.failures[0]) == canvas


def test_a_call_that_is_still_to_come_has_no_handle():
    result = (part.si(label="a") | part.si(label="z")).delay()

    with pytest.raises(WrongState, match=r"unsent call of canvas .*Canvas\.of"):
        TaskHandle.of(result)
    with pytest.raises(WrongState, match="No stored canvas"):
        Canvas.of(part.delay(label="alone"))


def test_the_admin_resumes_and_cancels(admin_client, run_due, broken):
    waiting = chord([part.si(label="late").set(countdown=3600)] * 2)(part.si(label="z"))
    mend("x")
    for action, result in ("resume", broken), ("cancel", waiting):
        form = {"action": action, "_selected_action": Canvas.of(result).id, "confirmed": ""}
        admin_client.post("/admin/tasks_app/taskcanvas/", form)
    run_due()

    assert [Canvas.of(each).status for each in (broken, waiting)] == ["succeeded", "cancelled"]
    assert [*LoggedAction.objects.order_by("id").values_list("message", flat=True)] == [
        "Resumed.",
        "Cancelled.",
    ]


def bearer(*permissions):
    user = User.objects.create_user("-".join(permissions))
    user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
    return {"Authorization": f"Bearer {ApiToken(user=user, name='test').issue()}"}


def test_the_api_shows_and_resumes(client, run_due, broken):
    viewer, operator = bearer("view_taskrun"), bearer("view_taskrun", "operate")
    [found] = client.get(f"/api/v1/canvases?celery_id={broken.id}", headers=viewer).json()["items"]
    url = f"/api/v1/canvases/{found['id']}"
    shown = client.get(url, headers=viewer).json()

    assert (shown["status"], shown["counts"]) == ("failed", {"succeeded": 21, "failed": 1, "unsent": 2})
    assert (shown["parts"][-1]["id"], shown["failures"]) == (broken.id, [TaskHandle.of(broken).id])
    assert client.get(f"/api/v1/tasks/{shown['failures'][0]}", headers=viewer).json()["canvas"] == found["id"]
    assert client.get(url, headers=bearer("view_job")).status_code == 403
    assert client.post(f"{url}/resume", headers=viewer).status_code == 403
    assert client.post(f"{url}/cancel", headers=operator).status_code == 409

    mend("x")
    assert client.post(f"{url}/resume", headers=operator).json()["status"] == "running"
    run_due()
    assert current_app.AsyncResult(broken.id).result == "z"


def edit_in_code(client, handle):
    handle.retry(b=2)


def edit_in_the_admin(client, handle):
    form = {"type": divide.name, "arguments": '{"a": 8, "b": 2}'}
    assert client.post(f"/admin/tasks_app/workertask/add/?like={handle.run.pk}", form).status_code == 302


def edit_through_the_api(client, handle):
    url, headers = f"/api/v1/tasks/{handle.id}/retry", bearer("view_taskrun", "view_workertask", "operate")
    for arguments, status in ({"c": 2}, 422), ({"b": 2}, 201), ({"b": 2}, 409):
        answer = client.post(url, {"arguments": arguments}, content_type="application/json", headers=headers)
        assert answer.status_code == status, answer.text


@pytest.mark.parametrize("edit", [edit_in_code, edit_in_the_admin, edit_through_the_api])
def test_an_edited_part_keeps_its_chain_its_chord_and_its_callbacks(admin_client, run_due, results, edit):
    faulty = divide.s(0).set(link=part.s(label="callback"))
    result = chord([plus.s(4, 4) | faulty | plus.s(1), plus.s(1, 1)])(total.s())
    run_due()

    edit(admin_client, TaskHandle.of(result))
    run_due()

    assert current_app.AsyncResult(result.id).result == 7
    assert [each.label for each in journal.entries("ran")] == ["callback"]
    assert (Canvas.of(result).status, TaskRun.objects.filter(type=plus.name).count()) == ("succeeded", 3)


def test_only_a_celery_task_can_take_a_part_s_place(admin_client, run_due):
    result = (divide.s(1, 0) | plus.s(1)).delay()
    run_due()
    url = f"/admin/tasks_app/workertask/add/?like={TaskHandle.of(result).run.pk}"

    assert "is no Celery task" in admin_client.post(url, {"type": add.type, "arguments": '{"a": 1}'}).text
    admin_client.post(url, {"type": plus.name, "arguments": '{"a": 1, "b": 5}'})
    run_due()
    assert current_app.AsyncResult(result.id).result == 7
    assert [each.type for each in Canvas.of(result).parts] == [plus.name] * 2


def test_a_plain_task_is_retried_with_other_arguments(run_due):
    handle = add.enqueue(1, b="two")
    run_due()
    again = handle.retry(b=2)
    run_due()

    assert (handle.status, again.wait(0)) == ("failed", 3)
