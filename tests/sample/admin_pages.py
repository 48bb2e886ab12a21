from celery import shared_task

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
