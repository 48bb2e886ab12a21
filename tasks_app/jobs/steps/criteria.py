"""Stored criteria and changes, as arguments for Django's `filter` and `update`."""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import date, datetime
from typing import Any

from django.conf import settings
from django.core.exceptions import EmptyResultSet, FieldDoesNotExist, FieldError, ValidationError
from django.db import (
    Error,
    connections,
    models,
    router,
    transaction,
)
from django.utils import timezone
from django.utils.text import capfirst

from tasks_app.core.durations import parse_duration
from tasks_app.engine.database import db_errors
from tasks_app.exceptions import InvalidInput, did_you_mean

Criteria = dict[str, Any]  # Values by lookup, such as `order__created__lt`.
Changes = dict[str, Any]  # New values by field.

# The kinds of field whose one value may be a list or a mapping.
_CONTAINERS = ("JSONField", "ArrayField", "HStoreField", "RangeField")
_PLAIN_LOOKUPS = frozenset(models.Field().get_lookups())
# What a field or a lookup raises for a value that it cannot convert.
_MISFITS = (ArithmeticError, AttributeError, FieldError, TypeError, ValidationError, ValueError)
_AGE = re.compile(r"(older|newer) than (.+)")
_MOMENT = re.compile(r"now|in (?P<ahead>.+)|(?P<ago>.+) ago")


def lookups(model: type[models.Model], criteria: Criteria, now: datetime) -> list[tuple[str, Any]]:
    """Return lookups with their values. Only a date or time field reads text as a relative time."""
    resolved = []
    for typed_path, typed in criteria.items():
        path, value = typed_path, typed
        field, rest = _follow(model, path)
        if isinstance(field, models.DateField):
            if not rest and (age := _AGE.fullmatch(_words(value))):
                path, value = f"{path}__{'lt' if age[1] == 'older' else 'gt'}", f"{age[2]} ago"
            value = _moments(field, value, now)
        if rest[-1:] in (["in"], ["range"]) and not isinstance(value, list):
            raise InvalidInput(f"The criterion {path!r} needs a list, not {value!r:.80}.")
        if rest[-1:] == ["range"] and len(value) != 2:
            raise InvalidInput(f"The criterion {path!r} needs two values, its ends, not {value!r:.80}.")
        if rest[-1:] in (["in"], ["range"]):
            for item in value:
                _check_single(field, item, f"Each value of the criterion {path!r}")
        elif not rest or rest[-1] in _PLAIN_LOOKUPS or _is_transform(field, rest[-1]):
            several = path.removesuffix("__exact") + "__in"
            hint = f" For any of several, write {several!r}." if rest in ([], ["exact"]) else ""
            _check_single(field, value, f"The criterion {path!r}", hint)
        if rest[-1:] in (["regex"], ["iregex"]):
            _check_pattern(model, path, value)
        if rest[-1:] == ["isnull"] and not isinstance(value, bool):
            raise InvalidInput(f"The criterion {path!r} is True or False, not {value!r:.80}.")
        try:
            # Django converts some values, such as a year, only as it writes the SQL.
            with suppress(EmptyResultSet):
                query = model._default_manager.filter(models.Q((path, value))).values("pk").query
                query.get_compiler(router.db_for_write(model)).as_sql()
        except _MISFITS as error:
            raise InvalidInput(
                f"The criteria do not fit {model._meta.label}: {typed_path!r} cannot be {typed!r:.80}. "
                + _cause(error, None if rest and _is_transform(field, rest[0]) else field)
            ) from None
        resolved.append((path, value))
    return resolved


def _cause(error: Exception, field: object) -> str:
    if isinstance(error, ValidationError):
        return error.messages[0]
    if isinstance(error, TypeError) and isinstance(field, models.DateField):
        return 'Write a time as text, such as "2027-03-01" or "30 days ago".'
    return f"{capfirst(str(error).removesuffix('.'))}."


def savepoint(alias: str) -> AbstractContextManager[object]:
    """For a query that the database may refuse. It keeps the caller's transaction usable."""
    return transaction.atomic(alias) if connections[alias].in_atomic_block else nullcontext()


def _is_transform(field: Any, word: str) -> bool:
    return isinstance(field, models.Field) and field.get_transform(word) is not None


def _check_single(field: Any, value: object, subject: str, hint: str = "") -> None:
    """For a text column Django would use the list's repr, so an exclusion would spare nobody."""
    if isinstance(value, list | dict) and not field.get_internal_type().endswith(_CONTAINERS):
        raise InvalidInput(f"{subject} takes one value, not {value!r:.80}.{hint}")


def _check_pattern(model: type[models.Model], path: str, pattern: object) -> None:
    """Each database has its own syntax, and would find a fault only when it comes to a row."""
    connection: Any = connections[router.db_for_write(model)]
    try:
        with savepoint(connection.alias), connection.cursor() as cursor:
            cursor.execute(f"SELECT '' {connection.operators['regex']}", [str(pattern)])
    except Error as error:
        if db_errors.is_transient(error):
            raise
        raise InvalidInput(
            f"The criterion {path!r} needs a regular expression, not {pattern!r:.80}."
        ) from error


def assignments(model: type[models.Model], changes: Changes, now: datetime) -> Changes:
    resolved = {}
    for name, value in changes.items():
        field, rest = _follow(model, name)
        if rest or field not in model._meta.concrete_fields or field.primary_key:
            raise InvalidInput(f"An agent cannot change {name!r}: name a column other than the primary key.")
        _check_single(field, value, f"The field {name!r}")
        if value is None and not field.null:
            raise InvalidInput(f"The field {name!r} cannot be null.")
        if isinstance(field, models.DateField):
            value = _moments(field, value, now)
        try:
            resolved[field.attname] = field.to_python(value)
            field.run_validators(resolved[field.attname])
            field.get_db_prep_save(resolved[field.attname], connections[router.db_for_write(model)])
        except _MISFITS as error:
            raise InvalidInput(
                f"The field {name!r} cannot be {value!r:.80}: {_cause(error, field)}"
            ) from None
    return resolved


def check_names(model: type[models.Model], paths: Iterable[str]) -> None:
    """Raise InvalidInput for a field that the model lacks, without asking the database."""
    for path in paths:
        field, rest = _follow(model, path)
        if rest and field.is_relation and not (field.get_lookup(rest[0]) or _is_transform(field, rest[0])):
            raise InvalidInput(f"{field.related_model._meta.label} has no field {rest[0]!r}.")


def _follow(model: type[models.Model], path: str) -> tuple[Any, list[str]]:
    """Return the field that a path such as `order__created__lt` leads to, and the words that remain."""
    field: Any = None
    words = path.split("__")
    while words and (owner := model if field is None else field.related_model):
        try:
            field = owner._meta.pk if words[0] == "pk" else owner._meta.get_field(words[0])
        except FieldDoesNotExist:
            if field is not None:
                break
            hint = did_you_mean(words[0], [each.name for each in model._meta.get_fields()])
            raise InvalidInput(f"{model._meta.label} has no field {words[0]!r}.{hint}") from None
        del words[0]
    return field, words


def _moments(field: "models.DateField[Any, Any]", value: Any, now: datetime) -> Any:
    if isinstance(value, list):
        return [_moments(field, item, now) for item in value]
    if not (relative := _MOMENT.fullmatch(_words(value))):
        return value
    if (span := relative["ahead"] or relative["ago"]) and not any(map(str.isalpha, span)):
        # Elsewhere a bare number is seconds. Read so, "older than 30" would match nearly every row.
        raise InvalidInput(f"The relative time {span!r:.80} needs a unit, as in '30 days'.")
    moment = now + parse_duration(relative["ahead"] or "0") - parse_duration(relative["ago"] or "0")
    local: date = timezone.make_naive(moment)
    return moment if settings.USE_TZ and isinstance(field, models.DateTimeField) else field.to_python(local)


def _words(value: Any) -> str:
    return " ".join(value.lower().split()) if isinstance(value, str) else ""
