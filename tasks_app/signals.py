"""Django signals about tasks, jobs and workflows. The sender is the task's type, or the name of the job or
the workflow, so compare it in the receiver.

A receiver's error is logged and changes nothing. All but `task_started` follow the commit.
"""

from django.dispatch import Signal

task_enqueued = Signal()  # task_id
task_started = Signal()  # task_id, attempt
task_succeeded = Signal()  # task_id, attempt, result
task_failed = Signal()  # task_id, attempt, error, exception, final
workflow_ended = Signal()  # run_id, status, error
job_run_changed = Signal()  # job_id, run_id, status: as a run starts, and as it ends
