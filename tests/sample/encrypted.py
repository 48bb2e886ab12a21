"""Work of every kind that puts its argument wherever it can. Only the first of each declares encryption."""

import logging

from celery import chord, shared_task

from tasks_app import Batch, Concurrency, Retry, current_task, task
from tasks_app.exceptions import CallFailed
from tasks_app.workflows import Step, Workflow, workflow
from tests.support import journal

logger = logging.getLogger("clinic")


def _spread(value, gate=None, fails=False):
    running = current_task()
    logger.warning("Working on %s", value)
    running.publish_output(f"At {value}")
    running.checkpoint({"seen": value})
    if gate:
        journal.wait_at(gate)
    if fails:
        raise ValueError(f"Refused {value}")
    return {"seen": running.last_checkpoint["seen"]}


@task(encrypt=True, on_crash="fail")
def spread(value, gate=None, fails=False):
    return _spread(value, gate, fails)


@task(encrypt=True)
def echo(value):
    return value


@task(encrypt=True, atomic=True)
def atomic(value, fails=False):
    return _spread(value, fails=fails)


@task(encrypt=True)
async def coroutine(value):
    await current_task().acheckpoint(value)
    await child.aenqueue(value)
    return value


@task(encrypt=True)
def again(value, is_second=False):
    if is_second:
        return [value, current_task().last_checkpoint]
    current_task().checkpoint(value)
    raise Retry("1h", data={"value": value, "is_second": True})


@task(
    encrypt=True, unique="{value}", ordered="{value}", fair="{value}", limits=[Concurrency(1, key="{value}")]
)
def limited(value):
    journal.note("limited")
    return value


@task
def child(value, fails=False):
    return _spread(value, fails=fails)


@task
def gather(batch_id):
    return [run.decrypted().result for run in Batch.get(batch_id).row.member_runs]


@task(encrypt=True)
def parent(value):
    child.enqueue(value)
    child.enqueue_many([{"value": value}])
    link.delay(value)
    plain_function.start({"value": value})
    with Batch("children", on_finish=gather) as batch:
        child.using(batch=batch).enqueue(value)


@shared_task(encrypt=True, bind=True)
def call(self, value, gate=None, fails=False):
    self.update_state(state="BUSY", meta={"message": value})
    return _spread(value, gate, fails)


@shared_task(encrypt=True, bind=True)
def call_twice(self, value):
    if not self.request.retries:
        raise self.retry(exc=OSError(f"Refused {value}"), countdown=0)
    return value


@shared_task(encrypt=True)
def call_unbound(value):
    return value


@shared_task(encrypt=True)
async def call_coroutine(value):
    return value


@shared_task(encrypt=True, throws=(KeyError,))
def call_as_expected(value):
    raise KeyError(value)


@shared_task(encrypt=True, bind=True)
def replaced(self, value):
    return self.replace(chord([link.s(value), link.s(value)], link.s(value)))


@shared_task
def link(*values):
    return [*values]


@shared_task
def unlucky(value):
    if not journal.is_open("luck"):
        raise OSError("No luck")
    return value


def _repeat(value):
    return value


def _refuse(value):
    raise ValueError(f"Refused {value}")


def _take_back(value):
    journal.note("undone", value=value)


@workflow
def plain_function(flow, value):
    return flow.run(_repeat, value)


@workflow(encrypt=True)
def function(flow, value, fails=False):
    seen = [flow.run(Step(_repeat, undo=_take_back), value), flow.call(child, value)["seen"]]
    seen += [each["seen"] for each in flow.map(child, [{"value": value}] * 2)]
    seen.append(flow.call(plain_function, value))
    for refusing in (
        lambda: flow.run(Step(_refuse, attempts=2, backoff=0), value),
        lambda: flow.call(child, value, fails=True),
    ):
        try:
            refusing()
        except CallFailed as failure:
            seen.append(failure.text.removeprefix("Refused "))
    seen.append(flow.wait_for("approval", event_id=value)["by"])
    flow.sleep(0.01)
    if fails:
        flow.run(_refuse, value)
    return seen


@workflow
def careless(flow, value):
    return flow.call(echo, value)


def _fan_out(flow):
    flow.map(child, [{"value": flow.options["value"]}])


def _note(flow):
    flow.options["mapped"] = flow.result
    return flow.options["value"]


def _undo_note(flow):
    journal.note("undone", value=flow.result)


def _wait(flow):
    flow.wait_for("approval", deadline="1h")
    return flow.result


def _finish(flow):
    if flow.options.get("fails") and not journal.is_open("luck"):
        _refuse(flow.options["value"])
    return [flow.options["mapped"], flow.event]


steps = Workflow("encrypted steps", [_fan_out, _wait, Step(_note, undo=_undo_note), _finish], encrypt=True)
