from celery import shared_task

from tasks_app import task
from tests.support import journal


@shared_task
def note(event):
    journal.note(event)


@shared_task(bind=True)
def own_id(self):
    return self.request.id


@shared_task
def bill(amount):
    return f"billed {amount}"


@task(max_running=5)
def churn():
    """Keeps Belfry's queue full until an ordinary Celery task has had its turn."""
    journal.note("churn")
    if not journal.entries("ordinary"):
        churn.enqueue()
