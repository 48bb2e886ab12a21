"""`iterate` goes through a queryset once, over any number of attempts."""

import tracemalloc
from contextlib import suppress

import pytest
from django.contrib.auth.models import Group, Permission, User
from django.contrib.sessions.models import Session
from django.db import connections, transaction
from django.utils import timezone

from tasks_app.engine.tasks import cursors
from tasks_app.exceptions import InvalidInput
from tasks_app.models import StartMark, TaskRun, Worker
from tasks_app.testing import as_task, run_due
from tests.sample.checkpointed import visit, visit_later
from tests.support import journal

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def letters():
    Group.objects.bulk_create(Group(name=letter) for letter in "abcde")


@pytest.fixture
def task():
    with as_task(visit) as task:
        yield task


def seen(rows):
    return [row for row in rows]  # noqa: C416


def visited():
    return "".join(entry.name for entry in journal.entries("visited"))


@pytest.mark.parametrize(
    ("start", "order"),
    [
        (lambda: visit.enqueue(fails_at="d"), "abcde"),
        (lambda: visit.enqueue(most=1), "abcde"),
        (lambda: visit_later.enqueue(most=1), "abcde"),
        (lambda: visit.enqueue(fails_at="d", in_one_transaction=True), "abcabcde"),
        (lambda: visit.using(atomic=True).enqueue(fails_at="d"), "abcabcde"),
    ],
    ids=["a failure", "Retry", "a coroutine", "a rollback", "an atomic task"],
)
def test_the_next_attempt_goes_on_after_the_last_row_that_is_done(letters, start, order):
    start()

    run_due()

    assert visited() == order


def test_rows_from_a_replica_are_not_done_if_their_writes_were_rolled_back(letters, task, request):
    connections["replica"] = replica = connections["default"].copy("replica")
    request.addfinalizer(lambda: (replica.close(), connections.__delitem__("replica")))

    with suppress(ValueError), transaction.atomic():
        for group in task.iterate(Group.objects.using("replica")):
            if group.name == "d":
                raise ValueError
    cursors.save_loops(task)

    task.loops = ()
    assert len(seen(task.iterate(Group.objects.using("replica")))) == 5


def test_a_hand_over_repeats_no_row(letters, monkeypatch):
    monkeypatch.setattr(cursors, "SAVE_SECONDS", 0)
    Worker.objects.create(id="inline", pid=1, is_stopping=True)
    visit.enqueue()

    run_due()

    assert visited() == "abcde"
    assert TaskRun.objects.filter(status="postponed").count() == 5


def test_keys_may_be_text_or_composite_and_the_loop_may_delete_its_rows(task):
    Session.objects.bulk_create(Session(key, "", timezone.now()) for key in "cab")
    StartMark.objects.bulk_create(StartMark(token=n % 2, position=n) for n in range(4))

    marks = [row.pk for row in task.iterate(StartMark.objects.all(), size=1)]
    sessions = [(row.pk, row.delete())[0] for row in task.iterate(Session.objects.all(), size=2)]

    assert (marks, sessions) == ([(0, 0), (0, 2), (1, 1), (1, 3)], ["a", "b", "c"])


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [
        (lambda: Group.objects.all()[:3], "sliced"),
        (lambda: Group.objects.order_by("name"), "no other order"),
        (lambda: Group.objects.order_by("-pk"), "no other order"),
        (lambda: Group.objects.order_by("pk").reverse(), "no other order"),
        (lambda: Group.objects.extra(order_by=["name"]), "no other order"),
        (lambda: Group.objects.values("name"), "model instances"),
        (lambda: Group.objects, "takes a queryset"),
    ],
)
def test_what_it_could_not_go_on_in_is_refused(letters, task, rows, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        next(task.iterate(rows()))


@pytest.mark.parametrize("collect", [list, sorted, [].extend])
def test_collecting_the_rows_is_refused_before_any_counts_as_done(letters, task, collect):
    with pytest.raises(InvalidInput, match="cannot be collected"):
        collect(task.iterate(Group.objects.all(), name="rows"))

    assert len(seen(task.iterate(Group.objects.all(), name="rows"))) == 5


def test_a_page_is_done_only_when_the_next_is_asked_for(letters, task, monkeypatch):
    monkeypatch.setattr(cursors, "SAVE_SECONDS", 0)
    first, again = (task.iterate(Group.objects.all(), name="rows", size=2).pages() for _ in range(2))

    pages = [next(first), next(first), *again]

    assert ["".join(row.name for row in page) for page in pages] == ["ab", "cd", "cd", "e"]


def test_a_models_own_ordering_and_an_order_by_key_are_no_objection(letters, task):
    assert Permission._meta.ordering
    assert seen(task.iterate(Permission.objects.all())) == list(Permission.objects.order_by("pk"))
    assert len(seen(task.iterate(Group.objects.order_by("id")))) == 5


def test_each_loop_has_a_cursor_of_its_own(letters, task):
    User.objects.create(username="Ada")
    task.checkpoint("mine")
    assert [len(seen(task.iterate(model.objects.all()))) for model in (Group, User)] == [5, 1]

    with pytest.raises(InvalidInput, match="Give each a name"):
        task.iterate(Group.objects.filter(name="a"))

    assert [len(seen(task.iterate(Group.objects.all(), name=name))) for name in "xyx"] == [5, 5, 0]
    assert task.last_checkpoint == "mine"


def test_other_arguments_get_another_cursor(letters, task):
    assert len(seen(task.iterate(Group.objects.all()))) == 5

    task.data, task.loops = '{"tenant":2}', ()

    assert len(seen(task.iterate(Group.objects.all()))) == 5


@pytest.mark.once
def test_it_takes_flat_memory_and_a_query_for_each_page(task, django_assert_num_queries):
    Group.objects.bulk_create(Group(name=str(number)) for number in range(20_000))

    def peak(rows, name):
        tracemalloc.start()
        try:
            return sum(1 for _ in task.iterate(rows, name=name)), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few, little = peak(Group.objects.filter(name__endswith="0"), "few")
    with django_assert_num_queries(21):
        many, much = peak(Group.objects.all(), "many")

    assert (few, many) == (2_000, 20_000)
    assert much < 2 * little
