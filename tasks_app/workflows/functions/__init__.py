"""A workflow that is a plain function.

Its run is an ordinary `WorkflowRun` with a single step, whose task calls the function. Each call on the flow
is recorded before the next begins. To wait, the function ends its task. Afterwards it runs again from the
top, and the calls that are on record return at once.

    decorator   `@workflow`, and the tasks that run and undo the function.
    flow        What the function is given, and may ask for.
    replay      One pass through the function: matching its calls with their records, and ending its task.
    attempts    Running one step: its timeout, its transaction, and whether another attempt follows.
    waits       Events, sleeps and children, for which the run is parked.
    identity    Telling whether arguments, or code, are the same as before.

The rows are in `workflows.recorded`, since undoing and resuming need them too.
"""
