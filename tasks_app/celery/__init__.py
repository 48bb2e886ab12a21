"""Running a project's own Celery tasks, canvases and django-celery-beat rows as Belfry's tasks.

The life of a call, in reading order:

    publishing  Catches it just before the broker, if `durability` says that it is to be stored.
    messages    Its stored form.
    calling     Writes it in the caller's transaction, alone or with the rest of its group.
    tasks       Makes each Celery task a task type, so that a worker can claim the call.
    attempts    Runs it in Celery's `tracer`, with the help of `running`.
    backend     The result backend, with the help of `results`.

`canvases` follows chains, groups and chords, `controlling` revokes and retries, and `periodic` has schedules.
"""
