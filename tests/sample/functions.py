"""Workflows that are functions."""

import asyncio
import os
import signal
import time
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

from django.contrib.auth.models import Group

from tasks_app import current_task
from tasks_app.workflows import CallFailed, Step, Workflow, workflow
from tests.sample.batched import celery_charge, charge, is_mended
from tests.support import journal


def act(what, fails=False):
    journal.note("did", what=what)
    if fails and not is_mended():
        raise ValueError(f"No {what}.")
    return what


def take_back(what, fails=False, *, result):
    act(f"undo {result}", fails=result == "stuck")


@workflow
def review(flow, text: str):
    drafts = [flow.run(act, text)]
    while not (answer := flow.wait_for("verdict", deadline="3d"))["good"]:
        drafts.append(flow.run(act, answer["change"]))
        flow.progress(len(drafts), 5)
    flow.sleep("1h")
    return flow.run(act, " ".join(drafts))


@workflow
def fallback(flow):
    try:
        flow.run(act, "card", fails=True)
    except CallFailed as failure:
        flow.sleep(1)
        return [failure.step, failure.name, failure.text, flow.run(act, "invoice", fails=True)]


@dataclass
class Invoice:
    due: date
    total: Decimal


def draw_up(day: date) -> Invoice:
    return Invoice(day, Decimal("1.10"))


@workflow
def typed(flow, day: date) -> Invoice:
    invoice = flow.run(draw_up, day)
    flow.sleep(0)
    return Invoice(invoice.due.replace(year=day.year + 1), invoice.total * 2)


@workflow
def child(flow, customer: int):
    flow.run(act, f"greet {customer}")
    if customer == 0:
        flow.wait_for("go")
    return flow.run(act, f"bill {customer}", fails=customer < 0)


@workflow
def parent(flow, customers: list[int], of="child"):
    called = {"child": child, "task": charge, "celery": celery_charge}[of]
    first = flow.call(called, 1)
    return [first, *flow.map(called, [{"customer": each} for each in customers])]


@workflow
def journey(flow, stops: list[str], ends="fails"):
    for stop in stops:
        flow.run(act if stop == "mail" else Step(act, undo=take_back), stop)
    if ends == "waits":
        flow.wait_for("go")
    return flow.run(act, "pay", fails=True)


@workflow
def nightly(flow, region):
    flow.sleep(1)
    return flow.run(act, f"{region} {current_task().slot:%d %H:%M}", fails=region == "mars")


async def act_later(what):
    await asyncio.sleep(0)
    return act(what)


@workflow
async def asynchronous(flow, at_once=False):
    first = await flow.run(act_later, "one")
    if at_once:
        await asyncio.gather(flow.run(act, "a"), flow.run(act, "b"))
    await flow.sleep(0)
    return [first, await flow.run(act, "two"), await flow.call(charge, 3)]


def add_group(name, dies):
    Group.objects.create(name=f"{name} {len(journal.entries('group'))}")
    journal.note("group")
    die_once(name if dies else None)


def die_once(name):
    if name and name not in [each.name for each in journal.entries("died")]:
        journal.note("died", name=name)
        os.kill(os.getpid(), signal.SIGKILL)


@workflow
def mortal(flow):
    flow.run(act, "before")
    for name in "abcd":  # More crashes than one task may have, each at another step.
        flow.run(Step(add_group, atomic=True), name, dies=True)
    try:
        flow.run(Step(die_once, on_crash="fail"), "fragile")
    except CallFailed as failure:
        return failure.name


def dawdle():
    journal.note("dawdle")
    time.sleep(100)


@workflow
def impatient(flow):
    flow.run(act, "before")
    try:
        flow.run(Step(dawdle, timeout=0.2, attempts=2, backoff=0))
    except CallFailed as failure:
        return [failure.name, failure.text, flow.run(act, "after")]


async def dawdle_later():
    try:
        await asyncio.sleep(100)
    finally:
        act("coroutine ended")


@workflow
def impatient_with_a_coroutine(flow):
    try:
        flow.run(Step(dawdle_later, timeout=0.2))
    except CallFailed as failure:
        return [failure.name, flow.run(act, "after")]


@workflow
async def impatient_coroutine(flow):
    names = []
    for step in dawdle, dawdle_later:
        try:
            await flow.run(Step(step, timeout=0.2))
        except CallFailed as failure:
            names.append(failure.name)
    return [*names, await flow.run(act, "after")]


async def dawdle_in_a_list(flow):
    await dawdle_later()


impatient_list = Workflow("impatient_list", [Step(dawdle_in_a_list, timeout=0.2)])


if os.environ.get("SAMPLE_VERSION") == "new":

    @workflow
    def versioned(flow):
        flow.wait_for("go")
        return flow.run(act, "new")
else:

    @workflow
    def versioned(flow):
        flow.wait_for("go")
        return "old"


def linger():
    journal.note("lingering")
    journal.wait_at("never")


@workflow
def interrupted(flow):
    flow.run(Step(act, undo=take_back), "hotel")
    try:
        flow.run(linger)
    finally:
        flow.run(act, "finally")


def wait_at_gate():
    journal.note("at gate")
    journal.wait_at("deploy")


@workflow
def long_lived(flow):
    flow.run(wait_at_gate)
    return flow.run(act, "after")
