"""The XML that the control API answers with."""

from http import HTTPStatus
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from django.contrib.auth import get_user_model
from django.http import HttpResponse

from tasks_app import jobs
from tasks_app.core import xml_text
from tasks_app.core.notation import time_to_string
from tasks_app.models import Job, JobRun

DECLARATION = '<?xml version="1.0" encoding="UTF-8"?>'


def reply(
    code: HTTPStatus, message: str, job: Job | None = None, headers: dict[str, str] | None = None
) -> HttpResponse:
    root = Element("response")
    _fill(root, {"code": str(code.value), "message": message})
    if job:
        _fill(SubElement(root, "job", id=str(job.pk)), _describe(job))
    indent(root)
    # A parser would read a bare carriage return as a line feed.
    xml = tostring(root, encoding="unicode", short_empty_elements=False).replace("\r", "&#13;")
    return HttpResponse(f"{DECLARATION}\n{xml}\n", "text/xml; charset=utf-8", status=code, headers=headers)


def _fill(parent: Element, children: dict[str, str]) -> None:
    for tag, text in children.items():
        SubElement(parent, tag).text = xml_text.writable(text)


def _describe(job: Job) -> dict[str, str]:
    outcome = "OK" if job.last_status == JobRun.Status.SUCCEEDED else "Failed"
    return {
        "status": jobs.statuses([job])[job.pk].value,
        "name": job.name,
        "description": job.description,
        "creator": _display_name(job.created_by),
        "created": time_to_string(job.created_at),
        "editor": _display_name(job.modified_by),
        "edited": time_to_string(job.valid_from),
        "lastrun": time_to_string(job.last_run_at),
        "lastrun_status": outcome if job.last_status else "",
        "lastrun_duration": _duration(job.last_duration),
        "runs": str(job.run_count),
        "average_duration": _duration(job.average_duration),
    }


def _display_name(login: str) -> str:
    """The account's full name. One that has none, or has been deleted, goes by its login."""
    users = get_user_model()
    user = users._default_manager.filter(**{users.USERNAME_FIELD: login}).first()
    return (user.get_full_name() if user and hasattr(user, "get_full_name") else "") or login


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    whole = int(seconds + 0.5)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}"
