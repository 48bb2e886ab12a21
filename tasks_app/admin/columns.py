"""Columns that several lists have."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from django.contrib import admin
from django.utils.html import format_html
from django.utils.text import Truncator

from tasks_app.models import Tenant
from tasks_app.templatetags.belfry_admin import NOTHING


def column(field: str, title: str, present: Callable[[Any], str]) -> Any:
    def cell(row: Any) -> str:
        return present(attrgetter(field)(row))

    cell.__name__ = field
    return admin.display(cell, description=title)


def narrowing(field: str, parameter: str = "") -> Any:
    """A column whose values narrow the list to the rows that have the same."""

    def cell(row: Any) -> str:
        if not (value := attrgetter(field)(row)):
            return NOTHING
        url = row.list.get_query_string({parameter or field: str(value)})
        return format_html('<a class="plain" href="{}">{}</a>', url, value)

    cell.__name__ = parameter or field
    return admin.display(cell, description=parameter or field)


def tenant_column(field: str) -> list[Any]:
    return [narrowing(field, "tenant")] if Tenant.objects.exists() else []


def brief(text: str) -> str:
    return Truncator(text[:200].strip().partition("\n")[0]).chars(90)
