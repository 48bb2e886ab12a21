"""Sets of tasks that end together.

batch      `Batch`, which is all that users see.
members    Keeping a batch's counter as members join, end and are retried, and ending the batch.
waiting    The task by which a step of a job or a workflow waits for a batch.
counters   Counting on many workers at once. Celery's chords use it too.
"""
