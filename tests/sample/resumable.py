from tasks_app import task
from tests.support import journal


@task
def fail_once():
    journal.note("tried")
    if len(journal.entries("tried")) == 1:
        raise ValueError("The first time.")
