"""Ordinary Celery tasks, which go through the broker and not the database."""

from pathlib import Path

from celery import shared_task

from tests.support.waiting import wait_until


@shared_task(durable=False)
def touch(path):
    Path(path).touch()


@shared_task(acks_late=True, durable=False)
def note_start_then_wait(log, gate):
    with Path(log).open("a") as file:
        file.write("started\n")
    wait_until(Path(gate).exists)
