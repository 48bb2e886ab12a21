"""Workflows and hooks."""

import asyncio
import logging
import time
from datetime import timedelta

from tasks_app.workflows import JobQueue, Step, Workflow
from tests.support import journal

logger = logging.getLogger("sample")


def first(flow):
    flow.options.setdefault("trail", []).append("first")
    logger.warning("First of %d.", 2)
    if gate := flow.options.get("gate"):
        journal.note("at gate")
        journal.wait_at(gate)


def fragile(flow):
    flow.options["trail"].append("fragile")
    journal.note("fragile")
    if len(journal.entries("fragile")) <= flow.options.get("failures", 0):
        raise ValueError("It broke.")


async def last(flow):
    await asyncio.sleep(0)
    flow.options["trail"].append("last")
    return flow.options.get("result")


def park(flow):
    seconds = flow.options.get("seconds")
    flow.wait_for(
        "go",
        deadline=None if seconds is None else timedelta(seconds=seconds),
        on_deadline=flow.options.get("on_deadline", "fail"),
        event_id=flow.options.get("event_id"),
    )


def woken(flow):
    journal.note("woken")
    return {"event": flow.event}


plain = Workflow("plain", steps=[first, Step(fragile, attempts=2, backoff=0), last])
patient = Workflow("patient", steps=[park, woken])
twice = Workflow("twice", steps=[park, Step(park, name="again"), woken])
mixed = Workflow("mixed", steps=[first, Step("bill", queue="billing"), last])


def relay_step(index):
    def step(flow):
        journal.note("enter", run=flow.id, step=index)
        if flow.meta.get("priority"):
            journal.wait_at("relay")
        time.sleep(0.002)
        flow.options["trail"].append(index)
        journal.note("leave", run=flow.id, step=index)

    return Step(step, name=f"leg{index}", queue="odd" if index % 2 else "even")


relay = Workflow("relay", steps=[relay_step(index) for index in range(5)])

billing = JobQueue("billing")
billing.view("by_order", lambda document: document["message"]["data"]["options"]["order"])


def bill(message):
    options = message["data"].setdefault("options", {})
    journal.note("bill", locked=billing.job_locked)
    options.setdefault("trail", []).append("bill")
    match options.get("then"):
        case "park":
            message["meta"]["wait_for"] = "go"
            billing.stop_here()
        case "error":
            message["error"] = "No credit."
        case "raise":
            raise ValueError("It broke.")
        case "forget":
            return None
        case "give up":
            billing.job_failed(message | {"error": "No credit."})
            return None
        case "mark failed":
            message["error"] = "No credit."
            billing.job_failed(message)
        case "finish":
            message["status"] = "done"
    return message


billing.hooks(bill=bill)
