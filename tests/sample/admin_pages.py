from celery import shared_task
from kombu import Exchange, Queue

from tasks_app import task


@task
def sign_in(user, password, extra=None):
    return {"user": user, "session_token": password[::-1], "greeting": f"Your word is {password}"}


@shared_task
def connect(user, password):
    raise ConnectionError(f"{user} cannot get in with {password}")


@shared_task
def export(**details):
    pass


@shared_task(bind=True)
def retry_through_the_broker(self):
    """What is routed to a topic is never stored."""
    raise self.retry(countdown=0, queue=Queue("theirs", Exchange("theirs", "topic"), "#"))
