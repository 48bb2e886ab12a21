"""Flow control, batches, runners and start marks at once, on a real worker."""

from tests.support.cluster import ROOT

SHOP = """
import asyncio, time
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID, uuid4
from tasks_app import Batch, Concurrency, Fail, Rate, current_task, task

@task(
    attempts=8, retry_on=(ConnectionError, TimeoutError),
    limits=[Concurrency(5, key="{customer}"), Concurrency(50), Rate(10, "1s", key="{customer}"),
            Rate(500, "1m", scope="partner")],
    fair="{customer}",
    per_process=100,
)
def deliver(customer: int, event: UUID, at: datetime) -> Decimal:
    if customer == 0:
        raise Fail("Gone.")
    time.sleep(0.05)
    return Decimal(event.version + at.year)

@task(ordered="{account}", on_crash="fail", attempts=2, backoff=0.1)
def post(account, number):
    return book(number)

def book(number):
    if number == 1 and current_task().attempt == 1:
        raise ConnectionError
    return time.time()

@task(ordered="{account}", attempts=2, backoff=0.1)
async def post_async(account, number):
    await asyncio.sleep(0.01)
    return book(number)

@task(unique="{document}", debounce=0.2, max_debounce="1m")
async def index(document, version):
    return version

@task
def close_month(batch_id):
    pass
"""

CALLS = """
import scheduler_project.setup
from shop import *
from tasks_app.models import TaskRun, WorkerTask
from tests.support.waiting import wait_while

with Batch("billing", on_finish=close_month, on_success=close_month) as batch:
    at = datetime(2000, 1, 1, tzinfo=UTC)
    sent = [deliver.using(batch=batch).enqueue(n % 3, uuid4(), at) for n in range(45)]
    lines = [[kind.using(batch=batch).enqueue(account, n) for n in range(5)]
             for kind in (post, post_async) for account in "ab"]
    edits = [index.using(batch=batch).enqueue("a", version) for version in range(4)]

counts = batch.wait(40)
assert (counts.pending, counts.succeeded, counts.failed) == (0, 54, 15), counts
assert repr(sent[1].wait(1)) == "Decimal('2004')"
assert all((times := [each.wait(1) for each in line]) == sorted(times) for line in lines)
assert [each.wait(1) for each in edits] == [3] * 4
assert batch.retry_failed() == 15 and batch.wait(40) == counts
wait_while(WorkerTask.objects.exists)
assert TaskRun.objects.filter(type=close_month.type).count() == 1
"""


def test_the_options_hold_together_in_a_batch(cluster):
    (cluster.folder / "shop.py").write_text(SHOP)
    env = {"SCHEDULER_IMPORTS": "shop", "PYTHONPATH": f"{ROOT}:{cluster.folder}"}
    cluster.worker(concurrency=2, env=env)

    called = cluster.python(CALLS, env)

    assert called.returncode == 0, called.stderr
