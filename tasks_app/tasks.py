"""An example to try: `manage.py schedule_task tasks_app.hello --data '{"name": "Ada"}' --wait`."""

from tasks_app.api.tasks import task


@task(type="tasks_app.hello")
def hello(name: str = "world") -> str:
    return f"Hello, {name}!"
