import pytest

from tasks_app import InvalidInput, backlog
from tasks_app.models import WorkerTask
from tests.sample.adopted import plus
from tests.sample.basics import add
from tests.support.statements import round_trips

pytestmark = pytest.mark.usefixtures("db")


def test_it_counts_what_is_due_and_has_not_started():
    _ready, held, running = (add.enqueue(number) for number in range(3))
    WorkerTask.objects.filter(pk=held.id).update(parked=True, limit_key=1)
    WorkerTask.objects.filter(pk=running.id).update(lock_token=1)
    plus.delay(1, 2)
    plus.apply_async((1, 2), countdown=60)
    plus.apply_async((1, 2), queue="mail")

    assert [backlog(queue) for queue in ("default", "celery", "mail", "idle")] == [3, 3, 1, 0]
    with round_trips(at_most=2):
        assert (backlog(), backlog(up_to=2)) == (4, 2)


@pytest.mark.parametrize("wrong", [{"queue": ""}, {"queue": 7}, {"up_to": 0}, {"up_to": "5"}])
def test_wrong_arguments_are_refused(wrong):
    with pytest.raises(InvalidInput):
        backlog(**wrong)
