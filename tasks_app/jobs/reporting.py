"""Telling people about a job's trouble."""

import logging

from tasks_app.models import JobRun

logger = logging.getLogger("belfry")


def overrun(run: JobRun) -> None:
    """Called once, in the firing's transaction, for a run that is still going two slots later."""
    logger.warning("%s is still going two slots later.", run)


def damaged(run: JobRun) -> None:
    """Called in the firing's transaction with the failed run that stands for a job that cannot fire."""
    logger.error("%s cannot fire: %s", run.job, run.error)
