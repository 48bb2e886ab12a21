"""Storing tasks, in the order of a task's life.

`enqueue` has `storing` write `new_tasks`, due now or in the `future`, and `wakeups` tells the workers. A
`claim` locks what the `gate` allows, with start `marks` if need be. The `outcomes` of attempts are
`settle`d, and `owners` hear of them. `rescue` ends the attempts of the dead, `recurrence` turns the slots
of schedules into tasks, and `control` holds what users may do to a task. Beneath them all, `connection`,
`db`, `bulk` and `dialects` speak SQL.
"""
