"""Handing tasks to the processes that run them, and taking them back from processes that have died.

`claim` reads the head of a queue (`heads`), asks the gate what may start, and locks that. `unlimited` is its
shortcut for tasks that have no limits. Start `marks` record how far a claim has got, which `rescue` needs.
"""
