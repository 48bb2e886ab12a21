"""What goes wrong. Each fault is a generator: it strikes, yields the seconds until it goes on, and heals."""

import signal
import time
from contextlib import suppress

import psutil
from django.db import connections
from django.utils import timezone

from tasks_app import conf
from tasks_app.engine.database import db, db_errors
from tasks_app.engine.tasks import task_locks
from tasks_app.models import WorkerTask
from tests.campaign import project
from tests.campaign.fleet import LOCK_TIMEOUT
from tests.sample.campaign_project import SLOW_RECEIVERS
from tests.support import journal

BRIEF, LONG = 0.5, LOCK_TIMEOUT + 1.5
AIM = 0.75
PATIENCE = 150


class Faults:
    def __init__(self, fleet, smtp, chance, with_redis):
        self.fleet, self.smtp, self.chance = fleet, smtp, chance
        self.postgres, self.redis = fleet.cluster.postgres, with_redis and fleet.cluster.redis
        self.database = fleet.database

    def menu(self):
        """Each fault with its weight, under the name of what it takes. That can have one at a time."""
        faults = [
            ("pool", self.kill_a_pool_process, 3),
            ("pool", self.terminate_a_pool_process, 3),
            ("pool", self.freeze_a_pool_process, 2),
            ("worker", self.kill_a_worker, 1),
            ("worker", self.terminate_a_worker, 1),
            ("worker", self.cut_a_workers_power, 1),
            ("worker", self.freeze_a_worker, 2),
            ("worker", self.deploy_all_at_once, 0.5),
            ("worker", self.deploy_one_by_one, 0.5),
            ("beat", self.kill_a_beat, 1),
            ("beat", self.terminate_a_beat, 1),
            ("beat", self.freeze_a_beat, 2),
            ("mail", self.take_the_mail_server_away, 1),
            ("receivers", self.slow_the_receivers, 0.5),
        ]
        if self.redis:
            faults += [
                ("redis", self.restart_redis, 1),
                ("redis", self.freeze_redis, 1),
                ("redis", self.empty_redis, 1),
            ]
        if self.postgres:
            faults += [
                ("postgres", self.crash_postgres, 1.5),
                ("postgres", self.keep_postgres_away, 0.5),
                ("postgres", self.cut_connections, 2),
                ("postgres", self.leave_too_few_connections, 0.5),
                ("postgres", self.time_statements_out, 0.5),
                ("postgres", self.make_postgres_read_only, 0.5),
                ("network", self.silence_connections, 1),
                ("snapshot", self.hold_a_snapshot, 1),
            ]
        return faults

    def kill_a_pool_process(self):
        self._signal(self._pool_process(), signal.SIGKILL)
        yield 0

    def terminate_a_pool_process(self):
        self._signal(self._pool_process(), signal.SIGTERM)
        yield 0

    def freeze_a_pool_process(self):
        victim = self._pool_process()
        self._signal(victim, signal.SIGSTOP)
        yield self._a_while()
        self._signal(victim, signal.SIGCONT)

    def kill_a_worker(self):
        yield from self._end(self.fleet.workers, signal.SIGKILL)

    def terminate_a_worker(self):
        yield from self._end(self.fleet.workers, signal.SIGTERM)

    def cut_a_workers_power(self):
        victim = self.chance.choice(self.fleet.workers)
        self.fleet.told_to_end.add(victim)
        victim.kill()
        yield 0

    def freeze_a_worker(self):
        yield from self._freeze(self.chance.choice(self.fleet.workers))

    def deploy_all_at_once(self):
        yield from self._replace([*self.fleet.workers])

    def deploy_one_by_one(self):
        for worker in [*self.fleet.workers]:
            yield from self._replace([worker])

    def kill_a_beat(self):
        yield from self._end(self.fleet.beats, signal.SIGKILL)

    def terminate_a_beat(self):
        yield from self._end(self.fleet.beats, signal.SIGTERM)

    def freeze_a_beat(self):
        yield from self._freeze(self.chance.choice(self.fleet.beats))

    def take_the_mail_server_away(self):
        self.smtp.stop()
        yield LONG
        self.smtp.start()

    def slow_the_receivers(self):
        began = time.monotonic()
        journal.open_gate(SLOW_RECEIVERS)
        yield LONG
        yield from _until(lambda: project.ran_beside_a_receiver(began, time.monotonic()))
        journal.close_gate(SLOW_RECEIVERS)
        journal.note("receivers were slow", began=began)

    def restart_redis(self):
        self.redis.stop()
        yield from self._do_without_the_broker()
        self.redis.start()

    def freeze_redis(self):
        self.redis.freeze()
        yield from self._do_without_the_broker()
        self.redis.thaw()

    def empty_redis(self):
        self.redis.flush()
        yield 0

    def crash_postgres(self, seconds=BRIEF):
        self.postgres.stop("immediate")
        yield seconds
        self.postgres.start()

    def keep_postgres_away(self):
        yield from self.crash_postgres(LONG)

    def cut_connections(self):
        self.postgres.cut_connections()
        yield 0

    def leave_too_few_connections(self):
        """All must connect again, and those that come last get none."""
        self.database.limit_connections(self.database.connections() // 2)
        self.postgres.cut_connections()
        yield from self._until_postgres_says("too many connections")
        self.database.limit_connections(-1)

    def time_statements_out(self):
        """So soon that some statements of every kind are cancelled, while others get through."""
        with self.database.setting("statement_timeout", "3ms"):
            yield from self._until_postgres_says("due to statement timeout")

    def make_postgres_read_only(self):
        with self.database.setting("default_transaction_read_only", "on"):
            yield from self._until_postgres_says("in a read-only transaction")

    def silence_connections(self):
        self.fleet.proxy.silence()
        yield LONG + 2
        self.fleet.proxy.drop_silent()  # As keepalives would, for the connections of tasks.

    def hold_a_snapshot(self):
        dump = connections.create_connection("default")
        with db_errors.suppress_transient():
            dump.cursor().execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM auth_group")
        yield 2 * LONG
        dump.close()

    def _do_without_the_broker(self):
        began = timezone.now()
        yield self._a_while()
        yield from _until(lambda: _unless_away(lambda: project.ran_a_task(began, timezone.now())))
        journal.note("broker away", began=began.isoformat(), ended=timezone.now().isoformat())

    def _until_postgres_says(self, words):
        start = len(self.database.log_since(0))
        yield LONG
        assert (yield from _until(lambda: words.encode() in self.database.log_since(start))), words

    def _a_while(self):
        return self.chance.choice([BRIEF, BRIEF, LONG])

    def _pool_process(self):
        """Mostly one that is running a task, or else any child of a worker, so upkeep too."""
        children = [child for worker in self.fleet.workers for child in worker.children(recursive=False)]
        if self.chance.random() < AIM:
            children = self._busy(children) or children
        place = self.chance.random()
        return children[int(place * len(children))] if children else None

    def _busy(self, processes):
        locked = WorkerTask.objects.exclude(lock_token=None)
        keys = _unless_away(lambda: set(locked.values_list("lock_key", flat=True))) or ()
        return [each for each in processes if task_locks.lock_key(conf.NODE_ID.value, each.pid) in keys]

    def _signal(self, process, number):
        if process:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _end(self, group, number):
        victim = self.chance.choice(group)
        self.fleet.told_to_end.add(victim)
        victim.signal(number)
        yield 0

    def _replace(self, old):
        """Tell workers to stop, and kill those that take too long."""
        self.fleet.told_to_end.update(old)
        for worker in old:
            worker.signal(signal.SIGTERM)
        yield 1
        for worker in old:
            worker.kill()

    def _freeze(self, victim):
        victim.freeze()
        yield self._a_while()
        victim.thaw()


def _until(condition):
    """Let a fault last until something has happened, however slow the machine. Return whether it has."""
    deadline = time.monotonic() + PATIENCE
    while not (has_happened := condition()) and time.monotonic() < deadline:
        yield BRIEF
    return has_happened


def _unless_away(query):
    with db_errors.suppress_transient():
        return query()
    db.disconnect()
    return None
