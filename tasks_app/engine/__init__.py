"""The life of a task, in the order of its modules.

`enqueue` stores it and rings the `doorbell`. A pool process answers with a `drain`: it takes a `claim`
within the `limits`, lets `execute` turn each task of the `batch` into one of the `outcomes`, and has them
`settle`d. Each worker's `upkeep` brings `future` tasks in, lets a `watch` stop what must stop, and calls
`rescue` for the tasks of the dead. `recurrence` turns the slots of schedules into tasks, and `control`
holds what users and operators may do to a task. Features plug in through `owners` and `hooks`. Beneath
them all, `db`, `bulk` and `dialects` speak SQL.
"""
