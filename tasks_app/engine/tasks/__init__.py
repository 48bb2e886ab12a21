"""A task at each stage of its life, as the other parts of the engine pass it to one another.

A `NewTask` (`new_tasks`) has yet to be stored, and carries the `keys` by which limits know it. A
`ClaimedTask` (`claimed`) is locked by a process (`task_locks`), which may need a permit (`permits`) to start
it and may save `checkpoints` and `cursors` as it runs. An `Outcome` (`outcomes`) says how the attempt ended.
"""
