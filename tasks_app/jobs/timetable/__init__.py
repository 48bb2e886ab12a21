"""When each job is due, and the record of the slots for which it did not run.

slots            A job's schedule, and which of its overdue slots run.
bookmarks        The row by which a beat finds a job that is due.
links            Which jobs follow which.
skips            The record of a job's own slots that did not run.
follow_up_skips  The same for the jobs that follow it.
"""
