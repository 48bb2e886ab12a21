"""All that runs in a Celery worker.

In its main process, `lifecycle` joins the worker, `bootsteps` start the `loop` in whichever pool `hosts` it,
and the `supervisor` keeps `upkeep` alive, whose `listening` lines up the `ready_queues`. The loop claims from
the next on its `agenda` what it has `capacity` for, and has each task `execute`d in a `sequence` on the main
thread, or by `runners` on threads and the `event_loop`. Every running task shows on the `board`, from which
upkeep's `watchdog` stops what must stop.
"""
