from celery import Celery

app = Celery("bare", include=["bare.tasks"])
app.config_from_object("django.conf:settings", namespace="CELERY")
