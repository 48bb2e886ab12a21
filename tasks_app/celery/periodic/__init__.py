"""django-celery-beat's `PeriodicTask` rows under Belfry's scheduler.

Each row has a bookmark. `timing` says when a row is due, `firing` turns that into the task that `calls`
describes, and `bookmarks` notices the rows that have changed. `declared` makes rows of the beat schedule.
"""
