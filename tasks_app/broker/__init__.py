"""`belfry://`: a kombu transport on the project's database, for projects that want no broker.

It carries remote control, events, and the calls that are not stored as tasks.

    transport, channel   Kombu's interface.
    dispatcher           Hands the messages of a connection's queues to their consumers.
    leases               The messages that a channel has taken and has yet to acknowledge.
    watcher              The thread that waits for messages and renews the leases.
    store                The SQL.
    access               Chooses the database connection for that SQL.

None of them needs the models, since `celery inspect` does not set Django up.
"""
