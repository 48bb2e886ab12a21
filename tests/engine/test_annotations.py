"""Annotations bring back what JSON cannot hold, and change nothing else."""

import json
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from django.contrib.auth.models import Group
from django.core.management import call_command
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks_app import InvalidInput, Retry, Task, TaskHandle, current_task, jobs, task
from tasks_app.core import codec, masking, registry
from tasks_app.core.annotated import task_type_for
from tasks_app.core.options import TaskOptions
from tasks_app.engine.tasks import keys
from tasks_app.models import WorkerTask
from tasks_app.testing import assert_enqueued, run_due
from tests.support.pages import form_of, post

pytestmark = [pytest.mark.django_db, pytest.mark.quick_on_sqlite]

ID, AT = UUID(int=7), datetime(2027, 3, 1, 9, tzinfo=UTC)
TYPED = '{"event": "00000000-0000-0000-0000-000000000007", "at": "2027-03-01T09:00:00Z"}'


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


@dataclass(eq=False)
class Note:
    about: Any


class Customer(pydantic.BaseModel):
    since: date = pydantic.Field(alias="customerSince")
    code: int = pydantic.Field(0, repr=False)


class Span(NamedTuple):
    start: date
    length: timedelta


class Payment(TypedDict):
    amount: Decimal


@task
def deliver(event: UUID, at: datetime = None) -> tuple[UUID, datetime | None]:  # noqa: RUF013
    assert isinstance(event, UUID)
    return event, at


@task
async def total(*lines: "Line", unknown: "Missing" = None, **fees: Decimal) -> Decimal:  # noqa: F821
    return sum(line.price for line in lines) + sum(fees.values())


@dataclass(frozen=True)
class Line:
    price: Decimal
    colour: Colour = Colour.RED


@task
def next_day(day: date) -> date:
    if current_task().attempt == 1:
        raise Retry(0, data={"day": day + timedelta(days=1)})
    return day


def echo_of(annotation):
    def echo(value):
        return value

    echo.__annotations__ = {"value": annotation, "return": annotation}
    return task_type_for("echo", echo, TaskOptions())


def round_trip(annotation, value):
    task_type = echo_of(annotation)
    stored = json.loads(task_type.encode({"value": value}))
    return task_type.result_in(json.loads(codec.encode(task_type.call(stored), "result")))


DECIMALS = st.decimals(allow_nan=False)
LEAVES = {
    datetime: st.datetimes(timezones=st.sampled_from([None, UTC])),
    date: st.dates(),
    time: st.times(),
    timedelta: st.timedeltas(),
    UUID: st.uuids(),
    Decimal: DECIMALS,
    Colour: st.sampled_from(Colour),
    Line: st.builds(Line, DECIMALS, st.sampled_from(Colour)),
    Span: st.builds(Span, st.dates(), st.timedeltas()),
    Payment: st.fixed_dictionaries({"amount": DECIMALS}),
    Customer: st.builds(Customer, customerSince=st.dates(), code=st.integers(0, 9)),
    set[Colour]: st.sets(st.sampled_from(Colour)),
    frozenset[UUID]: st.frozensets(st.uuids(), max_size=3),
    str: st.text(),
    int: st.integers(-(2**63), 2**63),
}


def containers(kind, values):
    return st.sampled_from(
        [
            (list[kind], st.lists(values, max_size=3)),
            (tuple[kind, ...], st.lists(values, max_size=3).map(tuple)),
            (tuple[int, kind], st.tuples(st.integers(0, 9), values)),
            (dict[str, kind], st.dictionaries(st.text(), values, max_size=3)),
            (dict[int, kind], st.dictionaries(st.integers(-9, 9), values, max_size=3)),
            (kind | None, st.none() | values),
        ]
    )


@pytest.mark.once
@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.data())
def test_values_come_back_the_same(data):
    kind, values = data.draw(st.sampled_from(list(LEAVES.items())))
    for _ in range(data.draw(st.integers(0, 3))):
        kind, values = data.draw(containers(kind, values))
    value = data.draw(values)

    back = round_trip(kind, value)

    assert (back, type(back)) == (value, type(value))


@pytest.mark.parametrize("face", ["enqueue", "many", "job", "job by type", "command", "admin"])
def test_every_face_converts(face, request):
    if face == "enqueue":
        deliver.enqueue(ID, AT)
    elif face == "many":
        deliver.enqueue_many([{"event": ID, "at": AT}])
    elif face.startswith("job"):
        step = jobs.Call(deliver if face == "job" else deliver.type, event=ID, at=AT)
        jobs.run(job := jobs.define("j", steps=[step]))
        assert jobs.define("j", steps=[step]).version == job.version
    elif face == "command":
        call_command("schedule_task", deliver.type, "--data", TYPED)
    else:
        client, path = request.getfixturevalue("admin_client"), "workertask/add/"
        post(client, path, form_of(client, path) | {"type": deliver.type, "arguments": TYPED})

    waiting = assert_enqueued(deliver, ID, at=AT)
    assert waiting.arguments == {"event": ID, "at": AT}
    assert WorkerTask.objects.get().data == json.loads(TYPED)
    run_due()
    assert TaskHandle(waiting.id).wait("1s") == (ID, AT)


def test_each_annotation_is_resolved_alone_and_late():
    handle = total.enqueue(Line(Decimal("1.10")), Line(Decimal(2)), unknown=[1], post=Decimal("0.5"))
    run_due()

    assert repr(handle.wait(0)) == "Decimal('3.60')"


def test_a_retry_takes_such_arguments_too():
    handle = next_day.enqueue(date(2027, 2, 28))
    run_due()

    assert handle.wait(0) == date(2027, 3, 1)


def test_a_default_of_none_may_be_given():
    handle = deliver.enqueue(ID, None)
    run_due()

    assert handle.wait(0) == (ID, None)


def test_the_hour_that_repeats_keeps_its_instant():
    late = datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))

    assert round_trip(list[datetime], [late]) == [datetime(2027, 10, 31, 1, 30, tzinfo=UTC)]


def test_a_dataclass_needs_no_equality():
    assert round_trip(Note, Note([1])).about == [1]


def test_what_was_stored_and_does_not_fit_stays_as_it_is():
    task_type = echo_of(datetime)

    assert task_type.result_in(task_type.call({"value": "yesterday"})) == "yesterday"


@pytest.mark.parametrize("annotation", [int, list[str], dict[str, Any], bytes, Group, UUID | str, object, 5])
def test_other_annotations_convert_and_cost_nothing(annotation):
    assert round_trip(annotation, str(ID)) == str(ID)
    assert type(echo_of(annotation)) is registry.TaskType
    with pytest.raises(InvalidInput, match="would not come back the same"):
        round_trip(annotation, ID)


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (datetime, "tomorrow", "'value' of echo does not fit"),
        (date, AT, "does not fit"),
        (Colour, "green", "green"),
        (tuple[str], (ID,), "not come back the same"),
        (tuple[Any], (float("nan"),), "not come back the same"),
        (Note, Note(AT), "not come back the same"),
        (Note, Note((1, 2)), "not come back the same"),
        (Customer, {"customerSince": "hunter2"}, r"^(?!.*hunter2).*Customer\.customerSince"),
        (Group, Group(pk=1), "primary key"),
        (tuple[Group], (Group(pk=1),), "primary key"),
    ],
)
def test_a_value_that_would_change_is_refused(annotation, value, message):
    with pytest.raises(InvalidInput, match=message):
        Task(echo_of(annotation)).enqueue(value)
    assert not WorkerTask.objects.exists()


@pytest.mark.parametrize(
    ("annotation", "unique", "one", "same", "other"),
    [
        (UUID, "{value}", str(UUID(int=171)).upper(), UUID(int=171), ID),
        (Line, "{value.price}", Line(Decimal(1)), Line(Decimal(1), Colour.BLUE), Line(Decimal(2))),
        (set[int], "{value}", [0, 8], [8, 0], [0]),
        (set[Colour], True, ["red", "blue"], ["blue", "red"], ["red"]),
        (dict[int, date], True, {1: date.min, 2: date.max}, {2: date.max, 1: date.min}, {1: date.min}),
        (Customer, True, *({"customerSince": "2027-01-01", "code": code} for code in (1, 1, 2))),
    ],
)
def test_keys_are_made_from_converted_values(annotation, unique, one, same, other):
    task_type, options = echo_of(annotation), TaskOptions().replace(unique=unique)

    def key(value):
        stored = json.loads(task_type.encode({"value": value}))
        return keys.of_arguments("echo", task_type.key_arguments(stored), options)

    assert key(one) == key(same) != key(other)


class Login(NamedTuple):
    password: str
    since: date = date.min


@dataclass
class Account:
    login: Login | None


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Login, Login("hunter22")),
        (dict[str, list[Login]], {"all": [Login("hunter22")]}),
        (tuple[int, Account], (1, Account(Login("hunter22")))),
    ],
)
def test_a_secret_in_a_named_tuple_is_masked_and_comes_back(annotation, value):
    task_type = echo_of(annotation)
    stored = task_type.encode({"value": value})

    assert "hunter22" not in masking.preview(stored)
    assert task_type.arguments_in(json.loads(stored)) == {"value": value}
    assert task_type.encode(json.loads(stored)) == stored
