"""What goes wrong. Each fault is a generator: it strikes, yields the seconds until it goes on, and heals."""

import signal
from contextlib import suppress

import psutil
from django.db import Error, connections

from tasks_app import conf
from tasks_app.engine.database import db, db_errors
from tasks_app.engine.tasks import task_locks
from tasks_app.models import WorkerTask
from tests.campaign.fleet import LOCK_TIMEOUT

BRIEF, LONG = 0.5, LOCK_TIMEOUT + 1.5
AIM = 0.75


class Faults:
    def __init__(self, fleet, smtp, chance, with_redis):
        self.fleet, self.smtp, self.chance = fleet, smtp, chance
        self.postgres, self.redis = fleet.cluster.postgres, with_redis and fleet.cluster.redis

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

    def restart_redis(self):
        self.redis.stop()
        yield self._a_while()
        self.redis.start()

    def freeze_redis(self):
        yield from self._freeze(self.redis)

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
        try:
            keys = set(WorkerTask.objects.exclude(lock_token=None).values_list("lock_key", flat=True))
        except Error as error:
            if not db_errors.is_transient(error):
                raise
            db.disconnect()
            return []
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
