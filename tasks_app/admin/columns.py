"""Columns that several lists have."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any
from urllib.parse import urlencode

from django.contrib import admin
from django.utils.html import format_html
from django.utils.text import Truncator

from tasks_app.templatetags.belfry_admin import NOTHING


def column(field: str, title: str, present: Callable[[Any], str]) -> Any:
    def cell(row: Any) -> str:
        return present(attrgetter(field)(row))

    cell.__name__ = field
    return admin.display(cell, description=title)


def narrowing(field: str) -> Any:
    """A column whose values lead to the rows that have the same."""

    def link(value: str | None) -> str:
        if not value:
            return NOTHING
        return format_html('<a class="plain" href="?{}">{}</a>', urlencode({field: value}), value)

    return column(field, field, link)


def brief(text: str) -> str:
    return Truncator(text[:200].strip().partition("\n")[0]).chars(90)
