from celery import Celery

app = Celery("host")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()


@app.on_after_finalize.connect
def add_schedules(sender, **_):
    sender.add_periodic_task(3600, sender.signature("host.shop.tasks.note", ["hour"]), name="hourly")
