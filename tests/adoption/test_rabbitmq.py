"""RabbitMQ as the broker."""

import psutil
import pytest

from tasks_app.models import TaskRun
from tests.sample.adopted import plus
from tests.sample.basics import echo
from tests.support.servers import HOST, RabbitMQ

WORK = """
import scheduler_project.setup
from celery import chord, current_app
from tests.sample.adopted import plus, total
from tests.sample.basics import add

print(add.enqueue(1, 2).wait(60))
print(chord([plus.s(1, 1), plus.s(2, 2)])(total.s()).get(60))
print(plus.apply_async((3, 4), durable=False).get(60))
print(*current_app.control.inspect(limit=1, timeout=60).ping())
"""


@pytest.mark.postgres
def test_it_carries_rings_messages_and_commands_and_its_crash_loses_no_task(cluster):
    with RabbitMQ() as rabbit:
        family = {process.pid for process in rabbit.process.family()}  # Some of them live for a moment.
        sockets = [each for each in psutil.net_connections() if each.pid in family]
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} <= {HOST, "::1"}
        env = {"CELERY_BROKER_URL": rabbit.url}
        worker = cluster.worker(concurrency=1, env=env)

        worked = cluster.python(WORK, env)

        assert worked.stdout.split() == ["3", "6", "7", worker.name], worked.stderr
        assert TaskRun.objects.filter(type=plus.name).count() == 2  # The third went through the broker.

        rabbit.stop()
        meanwhile = echo.enqueue("kept")
        rabbit.start()
        assert meanwhile.wait(90) == "kept"
