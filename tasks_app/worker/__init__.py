"""All that runs in a Celery worker.

In its main process, `lifecycle` joins the worker, the `dispatcher` gives pool processes their turns, and the
`supervisor` keeps `upkeep` alive. In a pool process, the `runner` claims what it has `capacity` for, and has
each task `execute`d in a `sequence` on the main thread, or in `slots` on threads and the `event_loop`. Every
running task shows on the `board`, from which upkeep's `watchdog` stops what must stop.
"""
