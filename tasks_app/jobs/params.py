"""A job's parameters: their defaults, the values that a run is given, and what it keeps of those.

A run has them twice. `params` is for people: all of them, masked. `given_params` has only those that were
chosen for it, and their secrets stay real for as long as a start or a resume could need them.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from tasks_app.core import codec, typed_json
from tasks_app.core.masking import MASK, has_masked_secret, masked_value
from tasks_app.engine.database import bulk
from tasks_app.engine.database.dialects import as_json
from tasks_app.engine.settling import history
from tasks_app.exceptions import InvalidInput, did_you_mean
from tasks_app.models import JobRun
from tasks_app.models.job_runs import JobRunQuerySet
from tasks_app.models.jobs import JOB, Definition

Values = dict[str, Any]  # By name, as JSON values.

MOST_PARAMS = 100
MOST_BYTES = 64 * 1024  # Each value must fit into an environment variable.
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,62}")
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}


def checked_defaults(defaults: object) -> Values | None:
    """Return a job's `params` as they are stored. With none that is NULL, as in its older versions."""
    if not (values := _as_values(defaults)):
        return None
    if len(values) > MOST_PARAMS:
        raise InvalidInput(f"A job has at most {MOST_PARAMS} parameters.")
    by_variable: dict[str, str] = {}
    for name in values:
        if not _NAME.fullmatch(name):
            raise InvalidInput(
                f"{name!r:.80} cannot be the name of a parameter. "
                "Use up to 63 letters, digits and underscores, and begin with a letter."
            )
        if (other := by_variable.setdefault(name.upper(), name)) != name:
            raise InvalidInput(f"The parameters {other!r} and {name!r} would be one environment variable.")
    return values


def checked(job: Definition, given: object) -> Values | None:
    """Return the values that somebody asks a run to have, if they fit the job."""
    values = _as_values(given)
    if has_masked_secret(values) or MASK in values.values():
        raise InvalidInput(f"The parameters have {MASK} in the place of a secret. Give its real value.")
    complete(job.params, values)
    return dict(sorted(values.items())) or None


def complete(defaults: object, given: Values | None) -> Values:
    """Return every parameter's value. The job may have changed since the run was given its own."""
    declared = _declared(defaults)
    return declared | {name: _fitted(declared, name, value) for name, value in (given or {}).items()}


def read(job: Definition, name: str, text: str) -> Any:
    """Return a value that was typed on a command line. Whatever is not meant to be text is JSON."""
    if isinstance(job.params, dict) and isinstance(job.params.get(name), str):
        return text
    try:
        return typed_json.decode(text)
    except (ValueError, RecursionError):
        return text


def columns(job: Definition, given: Values | None) -> dict[str, str | None]:
    """What a new run stores."""
    values = (job.params if isinstance(job.params, dict) else {}) | (given or {})
    return {"params": stored(shown(values)), "given_params": stored(given)}


def shown(values: Values | None) -> Values | None:
    return masked_value(values) if values else None


def stored(values: Values | None) -> str | None:
    return as_json(values) if values else None


def inherited(follower: Definition, runs: Iterable[JobRun]) -> Values | None:
    """What the runs were given, as far as the follower has such parameters.

    No secret is passed on: it was meant for one job, and others may be allowed to edit the follower.
    """
    values: Values = {}
    for run in runs if follower.params else ():
        if run.given_params == {}:  # As `retention` leaves a run that had some. With none it is None.
            raise InvalidInput("The parameters of a run that it follows are no longer kept.")
        for name, value in (shown(run.given_params) or {}).items():
            is_passed_on = name in _declared(follower.params) and MASK not in as_json(value)
            if is_passed_on and values.setdefault(name, value) != value:
                raise InvalidInput(f"The jobs that it follows were given different values of {name!r}.")
    return checked(follower, values) if values else None


def forget_secrets(runs: JobRunQuerySet) -> None:
    """For runs that can neither start nor resume any more."""
    given = runs.filter(given_params__isnull=False).values_list("id", "given_params")
    masked = {pk: kept for pk, real in given if (kept := shown(real)) != real}
    bulk.update_rows(JobRun, [{"id": pk, "given_params": stored(kept)} for pk, kept in masked.items()])
    history.trim_owned(JOB, masked.keys())


def _declared(defaults: object) -> Values:
    if not isinstance(defaults, dict | None):
        raise InvalidInput("The job's parameters are damaged: they are no JSON object.")
    return defaults or {}


def _fitted(declared: Values, name: str, value: Any) -> Any:
    """A parameter has the type of its default, or any type if that is None. No error quotes a value."""
    if name not in declared:
        known = f" It has: {', '.join(declared)}." if declared else " It has none."
        raise InvalidInput(f"The job has no parameter {name!r:.80}.{did_you_mean(name, declared) or known}")
    wanted = type(declared[name])
    if declared[name] is not None and type(value) is not wanted and (wanted, type(value)) != (float, int):
        raise InvalidInput(
            f"The parameter {name!r} must be {_KINDS[wanted]}, as its default is, "
            f"not {_KINDS.get(type(value), 'null')}."
        )
    return value


def _as_values(given: object) -> Values:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InvalidInput(f"Parameters are a mapping of names to values, not {type(given).__name__}.")
    text = codec.encode(dict(given), "parameters")
    if len(text.encode()) > MOST_BYTES:
        raise InvalidInput(f"The parameters take more than {MOST_BYTES:,} bytes. Pass a reference instead.")
    values: Values = codec.decode(text)
    for name, value in values.items():
        if isinstance(value, str) and "\0" in value:
            raise InvalidInput(f"The parameter {name!r:.80} holds a NUL, which no program can be given.")
    return values
