"""Celery tasks for canvases that fail until their cause is mended."""

from celery import chord, shared_task

from tests.support import journal


def mend(label):
    journal.note("mended", label=label)


def _run(label, is_fragile):
    journal.note("ran", label=label)
    if is_fragile and label not in [each.label for each in journal.entries("mended")]:
        raise ConnectionError(label)


@shared_task
def part(*earlier, label, fragile=False, padding=""):
    """Its result shows what it was given, as in "c(a,b)"."""
    _run(label, fragile)
    return f"{label}({_shown(earlier)[1:-1]})" if earlier else label


def _shown(value):
    return f"[{','.join(map(_shown, value))}]" if isinstance(value, list | tuple) else str(value)


@shared_task(bind=True)
def split(self, *earlier):
    members = [part.si(label="left"), part.si(label="right", fragile=True)]
    return self.replace(chord(members, part.s(label="merged")))


@shared_task(bind=True)
def look_ahead(self, *earlier):
    """Note the labels that the request has for what follows."""
    request = self.request
    chain = [link["kwargs"].get("label") for link in request.chain or ()]
    journal.note("ahead", chain=chain, body=request.chord and request.chord["kwargs"])


@shared_task(bind=True)
def redirect(self, *earlier):
    self.request.chain[0]["kwargs"]["label"] = "changed"


@shared_task(bind=True, max_retries=1)
def stumble(self, *earlier):
    if not self.request.retries:
        raise self.retry(countdown=0)
    return "up"


@shared_task
def alarm(task_id):
    journal.note("alarm", id=task_id)
