"""Fork 32 processes that race for two places, again and again. Prints each round's admitted ids."""

import json
import multiprocessing
from datetime import timedelta

from django.db import connections, transaction

import scheduler_project.setup  # noqa: F401
from tasks_app import LimitReached
from tests.sample.basics import add

PROCESSES, ROUNDS = 32, 8


def in_a_transaction(task):
    with transaction.atomic():
        handle = task.enqueue(1)
        add.using(queue="other").enqueue(2)
    return handle.id


def rolled_back(task):
    with transaction.atomic():
        task.enqueue(1)
        transaction.set_rollback(True)


WAYS = [
    lambda task: task.enqueue(1).id,
    lambda task: task.enqueue_many([{"a": 1}])[0].id,
    lambda task: task.using(run_after=timedelta(hours=1)).enqueue(1).id,
    in_a_transaction,
    rolled_back,
]


def contend(number, start, answers):
    for lap in range(ROUNDS):
        task = add.using(name=f"round {lap}", maximum_parallel_instances=2)
        start.wait(60)
        try:
            answers.put((lap, WAYS[(number + lap) % len(WAYS)](task)))
        except LimitReached:
            answers.put((lap, None))


def main():
    forking = multiprocessing.get_context("fork")
    start, answers = forking.Barrier(PROCESSES), forking.Queue()
    connections.close_all()
    for number in range(PROCESSES):
        forking.Process(target=contend, args=(number, start, answers), daemon=True).start()
    admitted = [[] for _ in range(ROUNDS)]
    for _ in range(PROCESSES * ROUNDS):
        lap, task_id = answers.get(timeout=60)
        if task_id:
            admitted[lap].append(task_id)
    print(json.dumps(admitted))


if __name__ == "__main__":
    main()
