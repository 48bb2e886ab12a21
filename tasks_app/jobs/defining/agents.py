"""Jobs that are one generic agent, scheduled by lists of minutes, hours and weekdays."""

from collections.abc import Sequence
from typing import Any

from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.defining.definitions import define
from tasks_app.jobs.steps import GenericAgent
from tasks_app.models import Job
from tasks_app.schedules import Cron


def define_agent(
    name: str,
    *,
    minutes: Sequence[int | str] | None = None,
    hours: Sequence[int | str] | None = None,
    weekdays: Sequence[int | str] | None = None,
    tz: str | None = None,
    **given: Any,
) -> Job:
    """Define a job from the fields of `GenericAgent` and those that `define` takes.

    It fires at every combination of the three lists, where weekday 0 is Sunday. If a list is missing
    or empty there is no combination, and the job runs only by hand.
    """
    rule = {own.name: given.pop(own.name) for own in GenericAgent.own_fields() if own.name in given}
    for what, numbers in {"minutes": minutes, "hours": hours, "weekdays": weekdays}.items():
        if isinstance(numbers, int | str):
            raise InvalidInput(f"An agent's {what} are a list of numbers, not {numbers!r:.80}.")
    if "schedule" in given and (minutes or hours or weekdays or tz):
        raise InvalidInput(
            "Give an agent either a schedule, with its own zone, or minutes, hours, weekdays and tz."
        )
    if minutes and hours and weekdays:
        given["schedule"] = Cron.from_lists(minutes, hours, weekdays, tz)
    return define(name, steps=[GenericAgent.from_data(rule)], **given)
