import pytest

from tasks_app import Concurrency, InvalidInput, scheduler_db
from tasks_app.models import FutureTask, WorkerTask
from tests.sample.basics import fail

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize(("when", "model"), [(None, WorkerTask), ("2100-01-01 00:00", FutureTask)])
def test_schedule_task_takes_task_options(when, model):
    for account in 1, 1, 2:
        options = {"ordered": "{account}", "limits": [Concurrency(5)]}
        scheduler_db.schedule_task("T", {"account": account}, execution_time=when, **options)

    one, same, other = model.objects.order_by("id").values_list("order_key", flat=True)
    assert one == same != other


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fair": "{nobody}"}, "no argument"),
        ({"debounce": "5s"}, "needs unique"),
        ({"uniqe": True}, "'unique'"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, cause):
    with pytest.raises(InvalidInput, match=cause):
        scheduler_db.schedule_task(fail.type, {}, **options)
