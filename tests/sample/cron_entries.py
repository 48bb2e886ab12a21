"""Functions that only SCHEDULER_CRON_TASKS registers."""

from tasks_app import task


def greet(name, punctuation="!"):
    return f"Hello, {name}{punctuation}"


@task(type="sample.sweep", queue="housekeeping", timeout=30)
def sweep(days=1):
    return days
