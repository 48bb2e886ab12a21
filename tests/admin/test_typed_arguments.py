"""What people type as a call's arguments is held against the annotations. What code passes is not."""

from decimal import Decimal
from pathlib import Path
from typing import Literal
from uuid import UUID

import pytest
from celery import shared_task

from tasks_app import task, testing
from tasks_app.api.tasks import Task
from tasks_app.core.typed_arguments import fitted_arguments
from tasks_app.exceptions import InvalidInput
from tasks_app.models import ApiToken, TaskRun, WorkerTask, WorkflowRun
from tasks_app.workflows import messages, workflow
from tests.sample.basics import add
from tests.support.pages import form_of, post

REFUSAL = "does not fit its annotation"


@task
def varied(
    *rest: int,
    ratio: float = 0,
    lines: list[int] | None = None,
    size: Literal["s", "m"] = "s",
    later: "int" = 0,
    unset: int = None,  # noqa: RUF013
    path: Path | None = None,
    unknown: "Missing" = None,  # noqa: F821
    code: str = "",
    either: int | str = 0,
    plain=None,
    **others: bool,
):
    pass


@shared_task(autoretry_for=[OSError])
def bill(order: int = 0, customer: UUID | None = None, total: float = 0):
    pass


@workflow
def review(flow, document: int):
    pass


@pytest.mark.once
@pytest.mark.parametrize(
    ("called", "name", "fitting", "wrong"),
    [
        (varied, "rest", [1, 2], ["one"]),
        (varied, "ratio", 1, "nan"),
        (varied, "lines", None, [1.5]),
        (varied, "size", "m", "xl"),
        (varied, "later", 1, True),
        (varied, "unset", None, "abc"),
        (varied, "any_other", True, 2),
        (bill, "order", 1, "abc"),
        (bill, "customer", {"__type__": "uuid", "__value__": {"hex": UUID(int=1).hex}}, "abc"),
        (bill, "total", {"__type__": "decimal", "__value__": str(Decimal(1))}, "abc"),
    ],
)
def test_a_value_must_fit_its_annotation(called, name, fitting, wrong):
    assert fitted_arguments(Task.of(called).task_type, {name: fitting}) == {name: fitting}

    with pytest.raises(InvalidInput, match=f"The argument '{name}' of .* does not fit its annotation"):
        fitted_arguments(Task.of(called).task_type, {name: wrong})


@pytest.mark.once
def test_a_value_that_can_mean_only_one_thing_is_converted():
    typed = {"rest": ["1", 2], "ratio": "0.5", "later": 3.0, "code": 7, "either": "7", "flag": "false"}

    fitted = fitted_arguments(Task.of(varied).task_type, typed)

    assert repr([*fitted.values()]) == repr([[1, 2], 0.5, 3, "7", "7", False])


def test_an_annotation_that_says_nothing_of_json_takes_anything(admin_client):
    post(
        admin_client,
        "workertask/add/",
        {"type": varied.type, "arguments": '{"path": "a", "unknown": 1, "plain": 2}'},
    )

    assert WorkerTask.objects.count() == 1


def send_everywhere(admin_client, admin_user, text):
    """Give the text for an `int` in each way that there is, and return the answers."""
    add.enqueue(1).cancel()
    call = {"type": add.type, "arguments": {"a": text}}
    headers = {"Authorization": f"Bearer {ApiToken(user=admin_user, name='test').issue()}"}
    requests = {
        "tasks": call,
        "batches": {"tasks": [call]},
        f"tasks/{TaskRun.objects.get().task_id}/retry": {"arguments": {"a": text}},
        "workflow-runs": {"workflow": review.name, "options": {"document": text}},
    }
    answers = [
        admin_client.post(f"/api/v1/{path}", body, "application/json", headers=headers)
        for path, body in requests.items()
    ]
    form = {"type": add.type, "arguments": f'{{"a": "{text}"}}'}
    return [*answers, post(admin_client, "workertask/add/", form)]


def test_the_admin_and_the_api_take_digits_for_an_int(admin_client, admin_user):
    send_everywhere(admin_client, admin_user, "42")

    assert [row.data for row in WorkerTask.objects.filter(type=add.type)] == [{"a": 42}] * 4
    assert messages.options(WorkflowRun.objects.get().message) == {"document": 42}


def test_the_admin_and_the_api_refuse_other_text_for_an_int(admin_client, admin_user):
    assert all(REFUSAL in answer.text for answer in send_everywhere(admin_client, admin_user, "abc"))
    assert (WorkerTask.objects.count(), WorkflowRun.objects.count()) == (0, 0)


def test_code_may_pass_what_does_not_fit_and_an_edit_may_keep_it(admin_client):
    add.enqueue("1", 2)
    [failure] = testing.run_due(allow_failures=True)
    path = f"workertask/add/?like={failure.pk}"

    post(admin_client, path, form_of(admin_client, path) | {"arguments": '{"a": "1", "b": 3}'})

    assert WorkerTask.objects.get().data == {"a": "1", "b": 3}
