"""OTRS's SchedulerDB, as a face on Belfry's own tables: what is added here, the workers run.

Where the original logs an error and returns a false value, these functions raise InvalidInput.
"""

from tasks_app.scheduler_db.cron_events import next_event_get, next_event_list, previous_event_get
from tasks_app.scheduler_db.future_tasks import (
    future_task_add,
    future_task_delete,
    future_task_get,
    future_task_list,
    future_task_summary,
    future_task_to_execute,
    schedule_task,
)
from tasks_app.scheduler_db.locks import (
    task_cleanup,
    task_delete,
    task_lock,
    task_lock_update,
    task_unlock_expired,
)
from tasks_app.scheduler_db.recurrent_tasks import (
    recurrent_task_delete,
    recurrent_task_execute,
    recurrent_task_get,
    recurrent_task_list,
    recurrent_task_summary,
    recurrent_task_unlock_expired,
    recurrent_task_worker_info_set,
)
from tasks_app.scheduler_db.scheduled_jobs import (
    cron_task_cleanup,
    cron_task_summary,
    cron_task_to_execute,
    generic_agent_task_cleanup,
    generic_agent_task_summary,
    generic_agent_task_to_execute,
)
from tasks_app.scheduler_db.worker_tasks import (
    seconds_to_string,
    task_add,
    task_get,
    task_list,
    task_list_unlocked,
    task_summary,
)

__all__ = [
    "cron_task_cleanup",
    "cron_task_summary",
    "cron_task_to_execute",
    "future_task_add",
    "future_task_delete",
    "future_task_get",
    "future_task_list",
    "future_task_summary",
    "future_task_to_execute",
    "generic_agent_task_cleanup",
    "generic_agent_task_summary",
    "generic_agent_task_to_execute",
    "next_event_get",
    "next_event_list",
    "previous_event_get",
    "recurrent_task_delete",
    "recurrent_task_execute",
    "recurrent_task_get",
    "recurrent_task_list",
    "recurrent_task_summary",
    "recurrent_task_unlock_expired",
    "recurrent_task_worker_info_set",
    "schedule_task",
    "seconds_to_string",
    "task_add",
    "task_cleanup",
    "task_delete",
    "task_get",
    "task_list",
    "task_list_unlocked",
    "task_lock",
    "task_lock_update",
    "task_summary",
    "task_unlock_expired",
]
