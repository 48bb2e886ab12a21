"""Running a project's own Celery tasks, canvases and django-celery-beat rows as Belfry's tasks.

`publishing` catches a call just before the broker, `messages` is its stored form, and `transactions` ties it
to the caller's commit. `tasks` makes each Celery task a task type, which `attempts` runs in Celery's tracer.
`endings` tells Celery of those that the tracer never saw. `backend` and `chords` are the result backend.
"""
