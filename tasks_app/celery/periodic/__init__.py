"""Celery's schedules under Belfry's scheduler. Each has a bookmark, so any number of beats fire a slot once.

Where django-celery-beat is installed, a schedule is one of its `rows`. `timing` says when a row is due,
`firing` turns that into the task that `calls` describes, and `bookmarks` notices the rows that have changed.

`declared` gives each entry of the beat schedule its place: a row, through `storing`, or else a bookmark of
its own, which `entries` fires. `schedulers` tells Belfry's beat from others.
"""
