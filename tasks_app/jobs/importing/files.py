"""Jobs as plain JSON values, to be kept in a repository and loaded from there. They hold no secret."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from difflib import unified_diff
from itertools import islice
from typing import Any, Literal, NamedTuple

from django.db import transaction

from tasks_app.core import codec
from tasks_app.core.masking import MASK, masked
from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import as_json
from tasks_app.exceptions import InvalidInput, WrongState
from tasks_app.jobs.defining import definitions, fields
from tasks_app.jobs.defining.definitions import JobReference
from tasks_app.jobs.defining.fields import Audit
from tasks_app.models import Job
from tasks_app.models.jobs import ChangeReason, Columns

SECRET = "<secret>"
FROM_ENVIRONMENT = "$env"

Path = tuple[str, ...]  # The keys that lead to a value, without the places in lists.
# By its path and by what an export shows there, each stored value that holds a secret, as JSON.
Secrets = dict[tuple[Path, str], set[str]]


class Loaded(NamedTuple):
    name: str
    tenant: str | None
    change: Literal["created", "updated", "unchanged"]
    difference: list[str]


def export(jobs: Iterable[JobReference]) -> list[Columns]:
    """Return definitions that `load` takes, without the fields that are at their defaults."""
    return [_hidden(_definition(job if isinstance(job, Job) else definitions.get(job))) for job in jobs]


def load(
    given: Sequence[Columns], *, dry_run: bool = False, by: Any = None, comment: str = ""
) -> list[Loaded]:
    """Define the jobs, all or none. No other job is touched. A dry run checks all, and stores nothing."""
    if not isinstance(given, list | tuple) or not all(isinstance(each, dict) for each in given):
        raise InvalidInput("The jobs are a list of objects, each with a name and steps.")
    with transaction.atomic():
        db.take_write_lock()
        tenants = {repr(each.get("tenant")): each.get("tenant") for each in given}
        ids = {text: fields.tenant_id(tenant) for text, tenant in tenants.items()}
        keys = [(ids[repr(each.get("tenant"))], fields.name(each.get("name"))) for each in given]
        names = {spelling for _, name in keys for spelling in fields.spellings(name)}
        namesakes = Job.objects.filter(name__in=names).select_related("tenant")
        locked = namesakes.order_by("id").select_for_update(of=["self"], no_key=True)
        known = {(job.tenant_id, job.name): job for job in locked}
        before = [definitions.named(known, *key) for key in keys]
        complete = list(map(_completed, given, before))
        after = definitions.store(complete, Audit(by, ChangeReason.IMPORT, comment), kept=["is_active"])
        report = list(map(_compared, before, after))
        transaction.set_rollback(dry_run)
    return report


def as_text(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def _definition(job: Job) -> Columns:
    usual = fields.defaults()
    own = {name: value for name in fields.NAMES if (value := getattr(job, name)) != usual[name]}
    if isinstance(job.schedule, dict) and "schedule" in own:
        own["schedule"] = {name: value for name, value in job.schedule.items() if value not in (None, [])}
    definition: Columns = codec.decode(
        as_json({"name": job.name, "tenant": job.tenant and job.tenant.name} | own)
    )
    return {name: value for name, value in definition.items() if value is not None}


def _hidden(definition: Columns) -> Columns:
    """Names stay as they are, or a job could not be found again."""
    parts = {name: value for name, value in definition.items() if name not in ("name", "tenant", "schedule")}
    hidden: Columns = _marked(parts, masked(parts))
    return definition | hidden


def _marked(stored: Any, shown: Any) -> Any:
    """Tell masks from asterisks that were there before, as in a banner that a script prints."""
    if isinstance(shown, dict):
        return {key: _marked(stored[key], item) for key, item in shown.items()}
    if isinstance(shown, list):
        return list(map(_marked, stored, shown))
    return shown.replace(MASK, SECRET) if isinstance(shown, str) and shown != stored else shown


def _completed(given: Columns, job: Job | None) -> Columns:
    if job and job.origin and job.origin != given.get("origin"):
        raise WrongState(f"The job {job.name!r} is maintained by {job.origin}, so a file cannot replace it.")
    secrets: Secrets = defaultdict(set)
    if job:
        stored = _definition(job)
        for path, shown, value in _with_secrets(stored, _hidden(stored), ()):
            secrets[path, shown].add(value)
    try:
        return {name: _restored(value, (name,), secrets) for name, value in given.items()}
    except InvalidInput as error:
        raise InvalidInput(f"In the job {given['name']!r:.80}: {error}") from None


def _with_secrets(stored: Any, shown: Any, path: Path) -> Iterator[tuple[Path, str, str]]:
    if SECRET not in (text := _canonical(shown)):
        return
    yield path, text, as_json(stored)
    if isinstance(shown, dict):
        for key, item in shown.items():
            yield from _with_secrets(stored[key], item, (*path, key))
    elif isinstance(shown, list):
        for own, item in zip(stored, shown, strict=True):
            yield from _with_secrets(own, item, path)


def _restored(value: Any, path: Path, secrets: Secrets) -> Any:
    """A secret comes back from the largest unchanged part around it, if only one stored value fits that."""
    text = _canonical(value)
    if SECRET not in text and FROM_ENVIRONMENT not in text:
        return value
    if len(fitting := secrets.get((path, text), ())) == 1:
        return codec.decode(*fitting)
    if isinstance(value, list):
        return [_restored(item, path, secrets) for item in value]
    if isinstance(value, dict) and value.keys() == {FROM_ENVIRONMENT}:
        if (variable := str(value[FROM_ENVIRONMENT])) not in os.environ:
            raise InvalidInput(f"The environment has no variable {variable!r:.80} for {'.'.join(path)}.")
        return os.environ[variable]
    if isinstance(value, dict):
        return {key: _restored(item, (*path, key), secrets) for key, item in value.items()}
    if SECRET not in text:
        return value
    found = "several stored values fit" if fitting else "no stored value fits"
    raise InvalidInput(
        f"{'.'.join(path)} holds {SECRET}, and {found} it. "
        f'Write {{"{FROM_ENVIRONMENT}": "NAME"}} to take the whole value from an environment variable.'
    )


def _canonical(value: object) -> str:
    try:
        return json.dumps(value, sort_keys=True)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"A loaded job holds only what JSON can: {error}.") from None


def _compared(before: Job | None, after: Job) -> Loaded:
    tenant = after.tenant.name if after.tenant else None
    if before and before.version == after.version:
        return Loaded(after.name, tenant, "unchanged", [])
    old, new = (as_text(export([job])[0]).split("\n") if job else [] for job in (before, after))
    lines = islice(unified_diff(old, new, lineterm="", n=2), 3, None)
    difference = [" …" if line.startswith("@@") else line for line in lines] or [" Only a secret differs."]
    return Loaded(after.name, tenant, "updated" if before else "created", difference)
