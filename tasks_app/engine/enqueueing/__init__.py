"""Putting tasks into the queue.

`enqueue` writes new tasks in the caller's transaction, once `admission` has let them in. Tasks for later wait
in a table of their own until `future` moves them. `drafts` are tasks whose type the caller's code lacked.
"""
