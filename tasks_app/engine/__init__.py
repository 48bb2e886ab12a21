"""Storing tasks, handing them out and recording how they end. docs/architecture.md follows one through.

A task's life:  `enqueueing` writes it, `claiming` locks it once the `gate` allows, and `settling` records it.
Beneath those:  `tasks` has the values that they share, `rings` wakes the workers, and `database` speaks SQL.
Above them:     `control` cancels and retries tasks, `queues` pauses queues, and `recurrence` fires schedules.

The engine imports no feature. Features register with it, through `hooks`, `duties` and `settling.owners`.
"""
