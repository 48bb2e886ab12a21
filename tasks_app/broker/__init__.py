"""`belfry://`: a kombu transport on the project's database, for projects that want no broker.

It carries remote control, events, and the calls that are not stored as tasks. `transport` speaks kombu's
interface, `store` has the SQL, `access` chooses the connection, and `watcher` waits for messages and keeps
the leases. None of them needs the models, since `celery inspect` does not set Django up.
"""
