"""Tasks and bookmarks as the original returns them."""

from typing import TypedDict

from tasks_app.core import codec


class Row(TypedDict, total=False):
    """Times are text, which is empty for none. An id that is unknown gives an empty row."""

    task_id: int
    name: str | None
    type: str
    data: codec.Object
    attempts: int
    execution_time: str
    last_execution_time: str
    lock_key: int
    lock_time: str
    lock_update_time: str
    create_time: str
    change_time: str
